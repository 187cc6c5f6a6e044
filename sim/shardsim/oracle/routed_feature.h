#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/jagged_batch.h"
#include "shardsim/oracle/geometry.h"

namespace shardsim::sim::oracle {

/// An id that travels to its owner.
struct SentId {
  std::int64_t id = 0;   ///< A global row, or the raw id under managed collision.
  std::int64_t row = 0;  ///< The local row that it reads, or kNoRow.
  std::int32_t row_shard = 0;
  std::int32_t bag = 0;
  std::int32_t position = 0;  ///< In its bag.
  float weight = 1;           ///< What its row is multiplied by.
};

/// One rank's bags of one lookup. The owners send back one vector for each bag or, in a sequence
/// lookup, for each sent id. Several outputs can be copies of one vector.
struct RoutedFeature {
  bool pooled = true;
  std::vector<std::int64_t> kept_ids;     ///< After truncation and modulo, before replacement.
  std::vector<std::int64_t> kept_bags;    ///< Offsets into `kept_ids`: one per bag, and the total.
  std::vector<SentId> sent;               ///< Bag by bag. Only de-duplication leaves a kept id out.
  std::vector<std::int64_t> vector_of;    ///< For each output.
  std::vector<std::int32_t> by_shard;     ///< Places in `sent`, stably sorted by row shard.
  std::vector<std::int32_t> shard_begin;  ///< Offsets into `by_shard`.
  std::int64_t replaced_count = 0;
  std::int64_t truncated_count = 0;  ///< Bags.
  std::string refusal;               ///< Why the library must refuse these bags, if it must.

  [[nodiscard]] std::int64_t bag_count() const { return count_of(kept_bags) - 1; }
  [[nodiscard]] std::int64_t vector_count() const { return pooled ? bag_count() : count_of(sent); }
  /// The places in `sent` that a vector sums.
  [[nodiscard]] Range ids_of(std::int64_t vector) const {
    return pooled ? Range{kept_bags[vector], kept_bags[vector + 1]} : Range{vector, vector + 1};
  }
  /// The places in `sent` that go to a row shard.
  [[nodiscard]] std::span<const std::int32_t> sent_to(std::int32_t row_shard) const {
    return std::span(by_shard).subspan(shard_begin[row_shard],
                                       shard_begin[row_shard + 1] - shard_begin[row_shard]);
  }
};

/// Cuts, bounds, de-duplicates and routes a feature of a well-formed batch. Under managed
/// collision, the rows are left for the caller to fill in.
[[nodiscard]] RoutedFeature route_feature(const JaggedBatch& batch, const std::string& feature,
                                          const TableConfig& table, const TableGeometry& geometry,
                                          const Owners& owners);

}  // namespace shardsim::sim::oracle
