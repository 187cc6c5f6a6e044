// Proves that the shards of every tensor tile what the config asks for, with no gap, overlap or
// lost ZCH slot, on ranks of the right sharding group, and that optimizer and collision state is
// cut like the weights. An empty shard must stand where the next one starts: at a real shard's
// offset, it can displace that shard in a checkpoint. Shards are listed in order, so one pass does.
//
// It then holds the boundaries and the ranks against the config. A table that is cut or placed in
// another way than was asked still trains correctly, so no comparison of values would show it. It
// leaves out what the planner is free to choose, and where MPZCH's buckets are cut.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <string>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/layouts.h"
#include "shardsim/checks/model_under_test.h"
#include "shardsim/core/names.h"
#include "shardsim/core/observer.h"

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

/// How a table's shards depart from what its sharding type and its keys promise, if they do. It
/// follows the tensor's name. Requires weights that tile the table within `replica`'s ranks.
std::optional<std::string> broken_plan_rule(const ModelUnderTest& tested,
                                            const TensorLayout& weight, std::int32_t replica) {
  if (tested.has_own_plan) return std::nullopt;
  return PlanRules(tested, weight, replica).first_broken();
}

using CoverProblem = std::optional<std::string>;

/// Follows consecutive shards along one axis.
class Tiling {
 public:
  Tiling(std::string_view units, std::int64_t begin, std::int64_t end)
      : units_(units), next_(begin), end_(end) {}

  [[nodiscard]] CoverProblem add(std::int64_t shard, std::int64_t offset, std::int64_t size) {
    if (offset != next_) {
      const std::string_view harm = size == 0        ? "an empty shard out of place"
                                    : offset < next_ ? "an overlap"
                                                     : "a gap";
      return fmt::format("has {}: shard {} starts at {}, but the {} before it end at {}", harm,
                         shard, offset, units_, next_);
    }
    if (size < 0 || size > end_ - next_) {
      return fmt::format("does not fit: shard {} has {} {} from {}, but they end at {}", shard,
                         size, units_, offset, end_);
    }
    next_ += size;
    return std::nullopt;
  }

  [[nodiscard]] CoverProblem finish() const {
    if (next_ == end_) return std::nullopt;
    return fmt::format("loses {}: its shards end at {} of {}", units_, next_, end_);
  }

 private:
  std::string_view units_;
  std::int64_t next_;
  std::int64_t end_;
};

CoverProblem tile_problem(std::int64_t shard, const Tile& tile, const Tile& expected) {
  if (tile == expected) return std::nullopt;
  return fmt::format("has shard {} as {}, where {} belongs", shard, describe_tile(tile),
                     describe_tile(expected));
}

CoverProblem copies_problem(const TensorLayout& weight, const TableConfig& table,
                            std::int32_t world_size) {
  if (count_of(weight.shards) != world_size) {
    return fmt::format("has {} copies for {} ranks", weight.shards.size(), world_size);
  }
  if (table.managed_collision) return "is data-parallel, which leaves an id no single owner";
  for (Rank rank = 0; rank < world_size; ++rank) {
    const Tile whole{rank, {0, 0}, {table.num_embeddings, table.embedding_dim}};
    if (auto problem = tile_problem(rank, weight.shards[rank], whole)) return problem;
  }
  return std::nullopt;
}

CoverProblem grid_problem(const TensorLayout& weight, const TableConfig& table) {
  const std::vector<Tile>& tiles = weight.shards;
  if (tiles.empty()) return "has no shards";
  const std::int64_t height = row_shards_in(weight);
  Tiling rows("rows", 0, table.num_embeddings);
  Tiling columns("columns", 0, table.embedding_dim);
  for (std::int64_t shard = 0; shard < height; ++shard) {
    if (auto problem = rows.add(shard, tiles[shard].offsets[0], tiles[shard].sizes[0])) {
      return problem;
    }
  }
  if (auto problem = rows.finish()) return problem;
  for (std::int64_t shard = 0; shard < count_of(tiles); ++shard) {
    const Tile& tile = tiles[shard];
    const Tile& left = tiles[shard % height];
    const Tile& top = tiles[shard - shard % height];
    if (&top == &tile) {
      if (tile.sizes[1] == 0) return fmt::format("has no columns in shard {}", shard);
      if (auto problem = columns.add(shard, tile.offsets[1], tile.sizes[1])) return problem;
    }
    const Tile cell{tile.rank, {left.offsets[0], top.offsets[1]}, {left.sizes[0], top.sizes[1]}};
    if (auto problem = tile_problem(shard, tile, cell)) return problem;
  }
  if (count_of(tiles) % height != 0) return "lacks row shards in its last column block";
  return columns.finish();
}

CoverProblem placement_problem(const TensorLayout& weight, const TableConfig& table,
                               const ModelUnderTest& tested, std::int32_t replica) {
  const oracle::Replication& replication = tested.replication;
  for (std::int64_t shard = 0; shard < count_of(weight.shards); ++shard) {
    const Rank rank = weight.shards[shard].rank;
    if (rank < 0 || rank >= replication.world_size() || replication.replica_of(rank) != replica) {
      return fmt::format("has shard {} on rank {}, outside the sharding group", shard, rank);
    }
  }
  const bool spans_group = !tested.has_own_plan && weight.sharding_type == ShardingType::RowWise &&
                           table.ranks.empty() && table.row_sizes.empty() &&
                           table.row_capacities.empty();
  if (spans_group && count_of(weight.shards) != replication.group_size()) {
    return fmt::format("is row-wise with {} shards for {} ranks; even an empty one must be listed",
                       weight.shards.size(), replication.group_size());
  }
  return std::nullopt;
}

/// For a tensor of one value per row, slot or bucket, whose column blocks are stacked.
CoverProblem stack_problem(const TensorLayout& tensor, TensorKind kind, const TensorLayout& weight,
                           const TableConfig& table) {
  const std::int64_t height = row_shards_in(weight);
  const std::int64_t block_count = count_of(weight.shards) / height;
  const std::int64_t block_size = configured_size(table, kind, weight)[0] / block_count;
  const bool is_mch = table.managed_collision->kind == CollisionKind::Mch;
  Tiling units(kind == TensorKind::Slots ? "slots" : "buckets", 0, block_size);
  for (std::int64_t shard = 0; shard < height; ++shard) {
    const Tile& tile = tensor.shards[shard];
    if (auto problem = units.add(shard, tile.offsets[0], tile.sizes[0])) return problem;
    std::int64_t rows = tile.sizes[0];
    if (kind == TensorKind::Buckets) {
      rows = oracle::bucket_start(tile.offsets[0] + rows, table.num_embeddings, block_size) -
             oracle::bucket_start(tile.offsets[0], table.num_embeddings, block_size);
    }
    const std::int64_t held_rows = weight.shards[shard].sizes[0];
    if (is_mch ? rows <= held_rows : rows == held_rows) continue;
    return fmt::format("needs {} rows in shard {}, which has {}", rows, shard, held_rows);
  }
  if (auto problem = units.finish()) return problem;
  for (std::int64_t shard = 0; shard < count_of(tensor.shards); ++shard) {
    const Tile& first = tensor.shards[shard % height];
    const Tile stacked{weight.shards[shard].rank,
                       {shard / height * block_size + first.offsets[0], 0},
                       {first.sizes[0], 1}};
    if (auto problem = tile_problem(shard, tensor.shards[shard], stacked)) return problem;
  }
  return std::nullopt;
}

/// Requires weights that have passed.
CoverProblem state_problem(const TensorLayout& tensor, TensorKind kind, const TensorLayout& weight,
                           const TableConfig& table) {
  if (tensor.shards.size() != weight.shards.size()) {
    return fmt::format("has {} shards, but the weights have {}", tensor.shards.size(),
                       weight.shards.size());
  }
  if (kind == TensorKind::Slots || kind == TensorKind::Buckets) {
    return stack_problem(tensor, kind, weight, table);
  }
  const bool copies = weight.sharding_type == ShardingType::DataParallel;
  const std::int64_t height = row_shards_in(weight);
  for (std::int64_t shard = 0; shard < count_of(tensor.shards); ++shard) {
    Tile expected = weight.shards[shard];
    if (kind == TensorKind::PerRow) {
      const std::int64_t block = copies ? 0 : shard / height;
      expected.offsets = {block * table.num_embeddings + expected.offsets[0], 0};
      expected.sizes[1] = 1;
    }
    if (auto problem = tile_problem(shard, tensor.shards[shard], expected)) return problem;
  }
  return std::nullopt;
}

CoverProblem weight_problem(const ModelUnderTest& tested, const TensorLayout& weight, Rank rank) {
  const TableConfig& table = tested.config.tables[weight.table];
  if (weight.sharding_type == ShardingType::DataParallel) {
    if (auto problem = copies_problem(weight, table, tested.world_size())) return problem;
    return broken_plan_rule(tested, weight, 0);
  }
  if (auto problem = grid_problem(weight, table)) return problem;
  const std::int32_t replica = tested.replication.replica_of(rank);
  if (auto problem = placement_problem(weight, table, tested, replica)) return problem;
  return broken_plan_rule(tested, weight, replica);
}

void cover_table(const ModelUnderTest& tested, const Layouts& layouts, std::int32_t table,
                 CheckResults& results) {
  const TableConfig& config = tested.config.tables[table];
  const std::vector<ExpectedTensor> tensors = tensors_of(config);
  std::set<std::tuple<const TensorLayout*, const TensorLayout*, std::int32_t>> covered;
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    const RankLayout* published = layouts.of(rank);
    const TensorLayout* weight = published ? published->find(table, kWeightTensor) : nullptr;
    if (weight == nullptr) continue;
    const bool copies = weight->sharding_type == ShardingType::DataParallel;
    const std::int32_t replica = copies ? 0 : tested.replication.replica_of(rank);
    for (const ExpectedTensor& expected : tensors) {
      const TensorLayout* tensor = published->find(table, expected.name);
      if (tensor == nullptr || !covered.insert({tensor, weight, replica}).second) continue;
      results.count(Check::ExactCover, count_of(tensor->shards));
      const CoverProblem problem = tensor == weight
                                       ? weight_problem(tested, *weight, rank)
                                       : state_problem(*tensor, expected.kind, *weight, config);
      if (!problem) continue;
      return results.fail(Check::ExactCover, {.rank = rank, .table = table},
                          fmt::format("on rank {}, \"{}\" {}", rank, tensor->name, *problem));
    }
  }
}

}  // namespace

void check_exact_cover(const ModelUnderTest& tested, const Layouts& layouts,
                       CheckResults& results) {
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    cover_table(tested, layouts, table, results);
  }
}

}  // namespace shardsim::sim::checks
