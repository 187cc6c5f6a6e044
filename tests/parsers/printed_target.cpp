// The input is a choice of --world, where 0 is none, and a log with a plan that TorchRec printed.
#include <algorithm>

#include "shardsim/core/text.h"
#include "tests/parsers/target.h"
#include "tools/torchrec/printed_plan_report.h"

namespace shardsim::test::parsers {
namespace {

using sim::targets::PrintedShard;
using sim::targets::PrintedTable;

bool overlap(const Tile& a, const Tile& b) {
  return std::ranges::all_of(std::array{0, 1}, [&](int axis) {
    return std::max(a.offsets[axis], b.offsets[axis]) <
           std::min(a.offsets[axis] + a.sizes[axis], b.offsets[axis] + b.sizes[axis]);
  });
}

/// A second opinion on a table that got no finding.
void require_tiled(const PrintedTable& table) {
  __int128 area = 0;
  for (const PrintedShard& shard : table.shards) {
    for (const PrintedShard* other = table.shards.data(); other != &shard; ++other) {
      require(!overlap(shard.tile, other->tile), "an overlap is a finding");
    }
    area += __int128{shard.tile.sizes[0]} * shard.tile.sizes[1];
  }
  if (table.sharding_type == ShardingType::DataParallel || !table.ranks || !table.global_size ||
      table.shards.empty() || table.shards.size() != table.ranks->size()) {
    return;
  }
  require(area == __int128{(*table.global_size)[0]} * (*table.global_size)[1],
          "a gap is a finding");
}

}  // namespace

bool run_printed(std::string_view input) {
  const auto given_world = static_cast<std::int32_t>(take_choice(input, 10));
  sim::targets::PrintedRows rows;
  std::int64_t number = 0;
  for (const std::string& line : split(input, "\n")) rows.add_line(line, ++number);
  sim::targets::PrintedPlan plan;
  if (rows.is_empty() || !accepts({"input.log"}, [&] {
        plan = make_printed_plan(rows, "input.log",
                                 {given_world > 0 ? std::optional(given_world) : std::nullopt});
      })) {
    return false;
  }

  for (const PrintedTable& table : plan.tables) {
    for (const PrintedShard& shard : table.shards) {
      require(Range{0, plan.world_size}.contains(shard.tile.rank), "each shard is in the world");
    }
    if (plan.findings.empty()) require_tiled(table);
  }
  sim::Page page({});
  sim::add_printed_plan_report(page, plan);
  for (const std::string& line : split(page.text(), "\n")) {
    require(escape_controls(line) == line, "the report has no control characters");
  }
  return true;
}

}  // namespace shardsim::test::parsers
