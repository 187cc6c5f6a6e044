#include "shardsim/report/shard_map.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

constexpr std::int32_t kBarColumns = 16;
constexpr std::size_t kMostShardSizesListed = 6;
constexpr std::size_t kLongestRankList = 16;

// A bar is a row of cells, each for one rank or, in a large world, for a few neighbours.
struct BarScale {
  std::int32_t ranks_per_cell = 1;
  std::int32_t cell_count = 1;
  std::int32_t cell_width = 1;  ///< Above 1, the last column parts the cell from the next.

  explicit BarScale(std::int32_t world_size)
      : ranks_per_cell((world_size - 1) / kBarColumns + 1),
        cell_count((world_size - 1) / ranks_per_cell + 1),
        cell_width(kBarColumns / cell_count) {}
};

std::string bar_ruler(std::int32_t world_size) {
  const BarScale scale(world_size);
  if (scale.cell_width == 1) {
    return fmt::format("0{:>{}}", world_size - 1, scale.cell_count - 1);
  }
  std::string ruler;
  for (Rank rank = 0; rank < world_size; ++rank) {
    ruler += fmt::format("{:<{}}", rank, scale.cell_width);
  }
  return ruler;
}

// Published shards may be wrong in any way, so nothing here relies on their being legal.
std::string bar_of(const TableSummary& table, std::int32_t world_size) {
  constexpr std::array<const char*, 9> kHeights = {"·", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const BarScale scale(world_size);
  std::vector<double> held(world_size);
  for (const Tile& shard : table.shards) {
    if (shard.rank < 0 || shard.rank >= world_size) continue;
    held[shard.rank] +=
        std::max(0.0, static_cast<double>(shard.sizes[0]) * static_cast<double>(shard.sizes[1]));
  }
  const double most = std::max(1.0, *std::ranges::max_element(held));
  std::string bar;
  for (Rank first = 0; first < world_size; first += scale.ranks_per_cell) {
    const Rank end = std::min(first + scale.ranks_per_cell, world_size);
    const double share = *std::max_element(held.begin() + first, held.begin() + end) / most;
    const char* glyph = kHeights[static_cast<std::size_t>(std::ceil(share * 8))];
    for (int i = 0; i < std::max(scale.cell_width - 1, 1); ++i) bar += glyph;
    if (scale.cell_width > 1) bar += " ";
  }
  return bar;
}

std::string name_ranks(std::vector<Rank> ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  const std::string list = as_ranges(ranks);
  if (list.size() > kLongestRankList) return counted(count_of(ranks), "rank");
  return (ranks.size() == 1 ? "rank " : "ranks ") + list;
}

// Rows, columns and ZCH slots.
using ShardSize = std::array<std::int64_t, 3>;

std::string describe_size(const TableSummary& table, const ShardSize& size) {
  const auto [rows, columns, slots] = size;
  if (rows == 0) return "no rows";
  std::string text = columns == table.global_size[1] ? counted(rows, "row")
                                                     : fmt::format("{} × {}", rows, columns);
  if (table.zch_sizes.empty()) return text;
  if (slots == rows || slots < 0) return text + (slots < 0 ? "" : ", all ZCH");
  // The sum says that these are rows, and the line is short of room.
  if (columns == table.global_size[1]) text = std::to_string(rows);
  return fmt::format("{} = {} ZCH + {} fallback", text, slots, rows < slots ? 0 : rows - slots);
}

std::vector<Cell> describe_shards(const TableSummary& table) {
  std::map<ShardSize, std::vector<Rank>, std::greater<>> holders;
  for (std::size_t i = 0; i < table.shards.size(); ++i) {
    const Tile& shard = table.shards[i];
    const std::int64_t slots = i < table.zch_sizes.size() ? table.zch_sizes[i] : 0;
    holders[{shard.sizes[0], shard.sizes[1], slots}].push_back(shard.rank);
  }
  if (holders.size() > kMostShardSizesListed) {
    return {{fmt::format("{} shards, from {} to {}", table.shards.size(),
                         describe_size(table, holders.rbegin()->first),
                         describe_size(table, holders.begin()->first))}};
  }
  std::vector<Cell> notes;
  notes.reserve(holders.size());
  for (const auto& [size, ranks] : holders) {
    std::vector<Rank> distinct = ranks;
    std::sort(distinct.begin(), distinct.end());
    const bool has_repeats = std::adjacent_find(distinct.begin(), distinct.end()) != distinct.end();
    const std::string blocks = has_repeats ? fmt::format("{} blocks of ", ranks.size()) : "";
    notes.push_back({name_ranks(ranks) + ": " + blocks + describe_size(table, size)});
  }
  return notes;
}

void add_published_slots(const TableSummary& table, std::vector<Cell>& notes) {
  std::map<std::int64_t, std::vector<Rank>, std::greater<>> publishers;
  for (Rank rank = 0; rank < count_of(table.published_zch_sizes); ++rank) {
    publishers[table.published_zch_sizes[rank]].push_back(rank);
  }
  const Tone tone = publishers.size() == 1 ? Tone::Good : Tone::Bad;
  for (const auto& [slots, ranks] : publishers) {
    const bool alone = publishers.size() == 1;
    notes.push_back({fmt::format("{} {} {} ZCH slots", alone ? "every rank" : name_ranks(ranks),
                                 alone || ranks.size() == 1 ? "publishes" : "publish", slots),
                     tone});
  }
}

}  // namespace

void add_shard_map(Page& page, std::span<const TableSummary> tables, std::int32_t world_size) {
  std::vector<TextRow> rows = {title_row({"table", "sharding", "shape", bar_ruler(world_size)}, 4)};
  rows.front().notes = {{"rows of each shard", Tone::Quiet}};
  for (const TableSummary& table : tables) {
    TextRow row{
        .cells = {{table.name},
                  {std::string(name_of(table.sharding_type))},
                  figure(fmt::format("{} × {}", table.global_size[0], table.global_size[1])),
                  {bar_of(table, world_size), Tone::Accent}},
        .notes = describe_shards(table)};
    add_published_slots(table, row.notes);
    rows.push_back(std::move(row));
  }
  page.table(rows);
}

}  // namespace shardsim::sim
