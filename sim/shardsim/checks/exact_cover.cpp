// Proves that the shards of every tensor tile what the config asks for, with no gap, overlap or
// lost ZCH slot, on ranks of the right sharding group, and that optimizer and collision state is
// cut like the weights. An empty shard must stand where the next one starts: at a real shard's
// offset, it can displace that shard in a checkpoint. Shards are listed in order, so one pass does.
//
// plan_rules.cpp then holds the boundaries and the ranks against the config.
#include <fmt/core.h>

#include <set>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/plan_rules.h"
#include "shardsim/checks/tiles.h"

namespace shardsim::sim::checks {
namespace {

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
      if (tensor == nullptr || !covered.emplace(tensor, weight, replica).second) continue;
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
