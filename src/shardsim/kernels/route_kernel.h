#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/plan/routing.h"
#include "shardsim/tensor/keyed_jagged_tensor.h"

namespace shardsim {

/// How one lookup's ids are checked and split. A *piece* is the part of a lookup that one shard
/// serves; routing sorts a batch by piece.
struct LookupRoute {
  std::int32_t lookup = 0;
  std::string feature;
  TableConfig table;
  Router router;
  std::int32_t row_shard_count = 1;
  std::vector<std::int32_t> pieces;  ///< By column block, then by row shard.
};

struct RouteTable {
  std::vector<LookupRoute> lookups;
  std::vector<std::int64_t> piece_widths;
};

/// A batch sorted by piece. Each piece has all its feature's bags, with the ids that it owns.
struct RoutedIds {
  Tensor<std::int64_t> counts;  ///< Two per piece: its bags, and its ids.
  Tensor<std::int32_t> lengths;
  Tensor<std::int64_t> ids;  ///< May have unused room at its end, as may `weights`.
  /// Left empty, or filled with the batch's weights, or with positions for a feature processor.
  Tensor<float> weights;
  /// Left empty, or filled for sequence lookups: for each lookup, column block and id of the batch,
  /// where its vector starts among the vectors of `ids` laid end to end.
  Tensor<std::int64_t> vector_offsets;
  Tensor<std::int64_t> replaced_ids;  ///< One count for each lookup of the route table.
};

/// The kernels of input distribution.
class RouteKernel {
 public:
  virtual ~RouteKernel() = default;

  /// Fills `routed`. `keys` has the batch's key for each lookup of the table. The work throws
  /// InputError for an id out of range or a bag over a feature processor's length, unless the
  /// lookup's table asks for something else.
  virtual void route(Stream& stream, std::shared_ptr<const RouteTable> table,
                     const KeyedJaggedTensor& batch, std::vector<KeyedJaggedTensor::Key> keys,
                     const StepInfo& step, const RoutedIds& routed) const = 0;

  /// Prefix sums, from 0 to the total.
  [[nodiscard]] virtual Tensor<std::int64_t> offsets_of(
      Stream& stream, const Tensor<std::int32_t>& lengths) const = 0;
};

[[nodiscard]] std::shared_ptr<const RouteKernel> make_cpu_route_kernel();

}  // namespace shardsim
