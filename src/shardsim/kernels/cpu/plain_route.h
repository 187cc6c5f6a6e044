#pragma once

#include <cstdint>
#include <span>

#include "shardsim/kernels/route_kernel.h"

namespace shardsim::cpu {

/// The memory of one call of RouteKernel::route.
struct RouteArrays {
  std::span<const std::int64_t> batch_offsets;
  std::span<const std::int64_t> batch_ids;
  std::span<const float> batch_weights;
  std::span<std::int64_t> counts;
  std::span<std::int32_t> lengths;
  std::span<std::int64_t> ids;
  std::span<float> weights;
  std::span<std::int64_t> vector_offsets;
  std::span<std::int64_t> filled_bags;
  std::span<std::int64_t> replaced_ids;
};

/// Where a piece's next values go in the routed arrays.
struct PieceCursor {
  std::int64_t first_bag = 0;
  std::int64_t id = 0;
  std::int64_t vector = 0;
  std::int64_t filled_bag = 0;
};

/// Routes the usual lookup, one that is pooled and sends every id as it is, in loops that decide
/// nothing id by id.
struct PlainRoute {
  const RouteArrays& arrays;
  const LookupRoute& route;
  const KeyedJaggedTensor::Key& key;
  std::span<const PieceCursor> cursors;  ///< By piece.

  [[nodiscard]] bool applies() const;
  /// Writes the pieces' counts, and their lengths over zeros. Of the cursors it reads `first_bag`.
  /// `shards` has room for the row shard of each id, unless there is only one.
  void count(std::span<std::int32_t> shards) const;
  /// Writes the rest, given what `count` left in `shards`.
  void scatter(std::span<const std::int32_t> shards) const;
};

}  // namespace shardsim::cpu
