// The part of exact-cover that holds a plan against the config. A table that is cut or placed in
// another way than was asked still trains correctly, so no comparison of values would show it.
//
// It leaves out what the planner is free to choose, and where MPZCH's buckets are cut.
#include "shardsim/checks/plan_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "shardsim/checks/layouts.h"
#include "shardsim/core/names.h"

namespace shardsim::sim::checks {
namespace {

using BrokenRule = std::optional<std::string>;
using Extents = std::vector<std::int64_t>;

BrokenRule unlike(std::string_view units, const Extents& found, const Extents& promised) {
  if (found.size() != promised.size()) {
    return fmt::format("has its {} in {} parts instead of {}", units, found.size(),
                       promised.size());
  }
  const auto differing = std::ranges::mismatch(found, promised);
  if (differing.in1 == found.end()) return std::nullopt;
  return fmt::format("has {} {} in part {} instead of {}", *differing.in1, units,
                     differing.in1 - found.begin(), *differing.in2);
}

Extents rows_in_blocks(std::int64_t row_count, std::int64_t shard_count) {
  const std::int64_t block = row_count / shard_count + (row_count % shard_count > 0 ? 1 : 0);
  Extents sizes(shard_count);
  for (std::int64_t& size : sizes) {
    size = std::min(block, row_count);
    row_count -= size;
  }
  return sizes;
}

Extents rows_in_proportion(std::int64_t row_count, const Extents& capacities) {
  __extension__ using Product = __int128;
  const Product total = std::accumulate(capacities.begin(), capacities.end(), Product{0});
  Extents sizes;
  std::int64_t left = row_count;
  std::size_t last_with_room = 0;
  for (const std::int64_t capacity : capacities) {
    if (capacity > 0) last_with_room = sizes.size();
    sizes.push_back(static_cast<std::int64_t>(Product{row_count} * capacity / total));
    left -= sizes.back();
  }
  sizes[last_with_room] += left;
  return sizes;
}

Extents columns_in_blocks(std::int64_t column_count, std::int64_t least_width) {
  for (std::int64_t width = 4; width < column_count; width += 4) {
    if (width < least_width || column_count % width != 0) continue;
    Extents sizes(column_count / width, width);
    return sizes;
  }
  return {column_count};
}

enum class Across : std::uint8_t { Nothing, Group, OneHost, Hosts };

struct PromisedCut {
  Across rows = Across::Nothing;
  Across columns = Across::Nothing;
};

/// The planner reads the library's table of traits, so this check must not.
PromisedCut promised_cut(ShardingType type) {
  switch (type) {
    case ShardingType::DataParallel:
    case ShardingType::TableWise:
      break;
    case ShardingType::RowWise:
      return {.rows = Across::Group};
    case ShardingType::ColumnWise:
      return {.columns = Across::Group};
    case ShardingType::TableRowWise:
      return {.rows = Across::OneHost};
    case ShardingType::TableColumnWise:
      return {.columns = Across::OneHost};
    case ShardingType::GridShard:
      return {.rows = Across::OneHost, .columns = Across::Hosts};
  }
  return {};
}

class PlanRules {
 public:
  PlanRules(const ModelUnderTest& tested, const TensorLayout& weight, std::int32_t replica)
      : tested_(tested),
        table_(tested.config.tables[weight.table]),
        type_(weight.sharding_type),
        cut_(promised_cut(type_)),
        tiles_(weight.shards),
        group_(tested.replication.group_of(replica)),
        height_(row_shards_in(weight)) {}

  [[nodiscard]] BrokenRule first_broken() const {
    if (!is_allowed_type()) return fmt::format("is {}, which its table rules out", name_of(type_));
    if (type_ == ShardingType::DataParallel) return std::nullopt;
    if (auto broken = check_rows()) return broken;
    if (auto broken = check_columns()) return broken;
    for (std::int64_t shard = 0; shard < count_of(tiles_); ++shard) {
      if (auto broken = check_place(shard)) return broken;
    }
    return check_spread();
  }

 private:
  [[nodiscard]] bool is_allowed_type() const {
    if (table_.sharding_type) return type_ == *table_.sharding_type;
    return table_.sharding_types.empty() || std::ranges::count(table_.sharding_types, type_) > 0;
  }

  [[nodiscard]] bool has_blocks_on_hosts() const { return cut_.rows == Across::OneHost; }

  [[nodiscard]] Extents promised_rows() const {
    const std::int64_t rows = table_.num_embeddings;
    if (!table_.row_sizes.empty()) return table_.row_sizes;
    if (!table_.row_capacities.empty()) return rows_in_proportion(rows, table_.row_capacities);
    if (cut_.rows == Across::Group) {
      return rows_in_blocks(rows, table_.ranks.empty() ? count_of(group_) : count_of(table_.ranks));
    }
    if (!has_blocks_on_hosts()) return {rows};
    const bool fills_machine = table_.ranks.empty() && tested_.replication.replica_count() == 1;
    return rows_in_blocks(rows, fills_machine ? tested_.local_world_size : height_);
  }

  [[nodiscard]] BrokenRule check_rows() const {
    Extents found;
    for (std::int64_t shard = 0; shard < height_; ++shard) found.push_back(tiles_[shard].sizes[0]);
    const Extents promised = promised_rows();
    const bool has_buckets =
        table_.managed_collision && table_.managed_collision->kind == CollisionKind::Mpzch;
    if (has_buckets && found.size() == promised.size()) return std::nullopt;
    return unlike("rows", found, promised);
  }

  [[nodiscard]] BrokenRule check_columns() const {
    constexpr std::int64_t kUsualLeastWidth = 128;
    const std::int64_t width = table_.embedding_dim;
    Extents found;
    for (std::int64_t shard = 0; shard < count_of(tiles_); shard += height_) {
      found.push_back(tiles_[shard].sizes[1]);
    }
    if (!table_.column_sizes.empty()) return unlike("columns", found, table_.column_sizes);
    if (cut_.columns == Across::Nothing) return unlike("columns", found, {width});
    if (table_.min_partition == 0 && !table_.ranks.empty()) {
      const std::int64_t count =
          cut_.rows != Across::Nothing ? count_of(found) : count_of(table_.ranks);
      return unlike("columns", found, Extents(count, width / count));
    }
    std::int64_t least = table_.min_partition > 0 ? table_.min_partition : kUsualLeastWidth;
    // A planner that chooses the type may also widen the blocks.
    if (!table_.sharding_type) least = std::max(least, found.front());
    return unlike("columns", found, columns_in_blocks(width, least));
  }

  [[nodiscard]] bool is_on_listed_rank(std::int64_t shard) const {
    const std::vector<Rank>& listed = table_.ranks;
    const std::int64_t member = std::ranges::find(group_, tiles_[shard].rank) - group_.begin();
    if (listed.empty()) return cut_.rows != Across::Group || member == shard;
    if (member == listed[shard % count_of(listed)]) return true;
    // A host may be listed by its first rank.
    return has_blocks_on_hosts() &&
           member == listed[shard / height_ % count_of(listed)] + shard % height_;
  }

  [[nodiscard]] BrokenRule check_place(std::int64_t shard) const {
    const Rank rank = tiles_[shard].rank;
    if (!is_on_listed_rank(shard)) {
      return fmt::format("has shard {} on rank {}, where its table does not put it", shard, rank);
    }
    const std::int64_t top = shard - shard % height_;
    for (std::int64_t other = top; has_blocks_on_hosts() && other < shard; ++other) {
      if (tiles_[other].rank != rank) continue;
      return fmt::format("has shards {} and {} of one block both on rank {}", other, shard, rank);
    }
    if (!has_blocks_on_hosts() && cut_.columns != Across::OneHost) return std::nullopt;
    const Rank neighbour = tiles_[has_blocks_on_hosts() ? top : 0].rank;
    if (rank / tested_.local_world_size == neighbour / tested_.local_world_size) {
      return std::nullopt;
    }
    return fmt::format("is {}, but has shard {} on rank {}, off the host of rank {}",
                       name_of(type_), shard, rank, neighbour);
  }

  /// Blocks that the planner places share a rank or a host only once all have one.
  [[nodiscard]] BrokenRule check_spread() const {
    const bool needs_hosts = cut_.columns != Across::Group;
    if (!table_.ranks.empty() || (needs_hosts && tested_.replication.replica_count() > 1)) {
      return std::nullopt;
    }
    std::int64_t place_count = count_of(group_);
    if (cut_.columns == Across::OneHost) place_count = tested_.local_world_size;
    if (cut_.columns == Across::Hosts) place_count /= tested_.local_world_size;
    std::set<Rank> places;
    for (std::int64_t top = 0; top < count_of(tiles_); top += height_)
      places.insert(tiles_[top].rank);
    const std::int64_t block_count = count_of(tiles_) / height_;
    if (count_of(places) >= std::min(block_count, place_count)) return std::nullopt;
    return fmt::format("crowds {} column blocks into {} of {} places", block_count, places.size(),
                       place_count);
  }

  const ModelUnderTest& tested_;
  const TableConfig& table_;
  ShardingType type_;
  PromisedCut cut_;
  const std::vector<Tile>& tiles_;
  std::vector<Rank> group_;
  std::int64_t height_;  ///< Row shards in each column block.
};

}  // namespace

std::optional<std::string> broken_plan_rule(const ModelUnderTest& tested,
                                            const TensorLayout& weight, std::int32_t replica) {
  if (tested.has_own_plan) return std::nullopt;
  return PlanRules(tested, weight, replica).first_broken();
}

}  // namespace shardsim::sim::checks
