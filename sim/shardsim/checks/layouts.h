#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shardsim/checks/model_under_test.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/core/observer.h"

namespace shardsim::sim::checks {

/// The tile's rows, on axis 0, or its columns.
[[nodiscard]] inline Range extent_of(const Tile& tile, int axis) {
  return {tile.offsets[axis], tile.offsets[axis] + tile.sizes[axis]};
}

[[nodiscard]] inline std::string describe_tile(const Tile& tile) {
  return fmt::format("{} x {} at ({}, {}) on rank {}", tile.sizes[0], tile.sizes[1],
                     tile.offsets[0], tile.offsets[1], tile.rank);
}

inline constexpr std::string_view kWeightTensor = "weight";
inline constexpr std::string_view kSlotTensor = "zch_slots";
inline constexpr std::string_view kBucketTensor = "buckets";

struct PublishedTensor {
  std::int32_t table = 0;
  /// Without its held tiles. Equal layouts are one object, so they compare by address.
  const TensorLayout* layout = nullptr;
  std::vector<HeldTile> held;
};

struct RankLayout {
  const std::vector<Rank>* sharding_group = nullptr;
  std::vector<PublishedTensor> tensors;  ///< By table.

  /// Null if the rank published no such tensor.
  [[nodiscard]] const TensorLayout* find(std::int32_t table, std::string_view name) const;
};

/// What the ranks published. Every rank lists every shard, which is quadratic in the world, so each
/// distinct layout is kept once.
class Layouts {
 public:
  explicit Layouts(std::int32_t world_size) : ranks_(world_size) {}

  /// False if the rank has published already.
  [[nodiscard]] bool add(Rank rank, LayoutPublished published);
  [[nodiscard]] bool is_complete() const { return published_count_ == count_of(ranks_); }
  /// Null if the rank has not published.
  [[nodiscard]] const RankLayout* of(Rank rank) const { return ranks_[rank].get(); }

 private:
  [[nodiscard]] const TensorLayout* intern(TensorLayout layout);

  std::vector<std::unique_ptr<RankLayout>> ranks_;
  std::int64_t published_count_ = 0;
  std::set<std::vector<Rank>> groups_;
  std::unordered_map<std::int32_t, std::vector<std::unique_ptr<TensorLayout>>> distinct_;
};

enum class TensorKind : std::uint8_t { PerElement, PerRow, Slots, Buckets };

struct ExpectedTensor {
  std::string_view name;
  TensorKind kind;
};

/// The tensors that a table's config calls for, the weights first.
[[nodiscard]] std::vector<ExpectedTensor> tensors_of(const TableConfig& table);

/// The number of shards in the first column block, whatever the layout holds. At least 1.
[[nodiscard]] std::int64_t row_shards_in(const TensorLayout& weight);

/// A tensor's global size by the config, given how the weights are cut.
[[nodiscard]] std::array<std::int64_t, 2> configured_size(const TableConfig& table, TensorKind kind,
                                                          const TensorLayout& weight);

/// Builds the models and holdings of `tested`. Requires layouts that have passed their checks.
void adopt_layouts(const Layouts& layouts, ModelUnderTest& tested);

/// One for each table, whatever the layouts hold, and without its activity.
[[nodiscard]] std::vector<TableSummary> summarize_tables(const Layouts& layouts,
                                                         const ModelUnderTest& tested);

}  // namespace shardsim::sim::checks
