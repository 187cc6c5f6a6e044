#include "shardsim/report/html/drawing.h"

#include <algorithm>

#include "shardsim/core/names.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/report/cover_flaws.h"

namespace shardsim::sim::html {
namespace {

Json exact_number(std::int64_t value) {
  constexpr std::int64_t kMostExact = std::int64_t{1} << 53U;
  return -kMostExact < value && value < kMostExact ? Json(value) : Json(std::to_string(value));
}

/// 0 or 1 if `next` is like `shard` and follows it on that axis, 2 if it is a copy, and else -1.
int succession_of(const Tile& shard, const Tile& next) {
  if (next.sizes != shard.sizes) return -1;
  for (const int axis : {0, 1}) {
    Size after = shard.offsets;
    after[axis] = saturating_add(after[axis], shard.sizes[axis]);
    if (next.offsets == after) return axis;
  }
  return next.offsets == shard.offsets ? 2 : -1;
}

Json view_drawing(const TensorView& view) {
  const TensorLayout& layout = view.layout;
  Json held = Json::array();
  for (const HeldTile& tile : layout.held) held.push_back({tile.shard, exact(tile.sizes)});
  return {{"rank", view.rank},
          {"name", layout.name},
          {"size", exact(view.configured_size)},
          {"published_size", exact(layout.global_size)},
          {"runs", runs_of(layout.shards)},
          {"held", std::move(held)},
          {"flaws", flaws_drawing(layout.shards, layout.sharding_type, view.configured_size)}};
}

}  // namespace

Json exact(Size pair) { return Json::array({exact_number(pair[0]), exact_number(pair[1])}); }

Json runs_of(std::span<const Tile> shards) {
  Json runs = Json::array();
  const auto link_to = [&](std::size_t at) {
    return std::pair(succession_of(shards[at - 1], shards[at]),
                     std::int64_t{shards[at].rank} - shards[at - 1].rank);
  };
  for (std::size_t first = 0, end = 0; first < shards.size(); first = end) {
    end = first + 1;
    const auto link = end < shards.size() ? link_to(end) : decltype(link_to(0))(-1, 0);
    while (link.first >= 0 && end < shards.size() && link_to(end) == link) ++end;
    const Tile& shard = shards[first];
    runs.push_back({end - first, link.first, shard.rank, link.second, exact(shard.offsets),
                    exact(shard.sizes)});
  }
  return runs;
}

Json flaws_drawing(std::span<const Tile> shards, ShardingType type, std::optional<Size> size) {
  constexpr std::array<const char*, 3> kKinds = {"gap", "overlap", "beyond"};
  if (type == ShardingType::DataParallel && !shards.empty()) shards = shards.first(1);
  Json flaws = Json::array();
  for (const Flaw& flaw : flaws_of(shards, size)) {
    flaws.push_back({{"kind", kKinds[static_cast<std::size_t>(flaw.kind)]},
                     {"rows", exact({flaw.rows.begin, flaw.rows.end})},
                     {"columns", exact({flaw.columns.begin, flaw.columns.end})},
                     {"shards", flaw.shards}});
  }
  return flaws;
}

Json table_drawing(const TableSummary& table) {
  Json data = {{"name", table.name},
               {"type", name_of(table.sharding_type)},
               {"size", exact(table.global_size)},
               {"runs", runs_of(table.shards)}};
  for (const std::int64_t slots : table.zch_sizes) data["zch"].push_back(exact_number(slots));
  const TableActivity& activity = table.activity;
  if (activity.ids > 0) {
    data["activity"] = {{"ids", activity.ids},
                        {"hits", activity.hits},
                        {"misses", activity.misses},
                        {"evictions", activity.evictions}};
  }
  return data;
}

void add_places(std::span<const Finding> findings, Json& drawing) {
  for (std::size_t i = 0; i < findings.size(); ++i) {
    if (const std::optional<Element>& element = findings[i].element) {
      drawing["places"][i]["element"] = {{"tensor", element->tensor},
                                         {"at", exact({element->row, element->column})}};
    }
  }
}

void add_capture(const RunResult& result, Json& drawing) {
  const RunCapture& captured = result.captured;
  drawing["remark"] = captured.remark;
  if (!captured.timeline.empty()) {
    drawing["timeline"] = timeline_drawing(captured.timeline, result.verdict.findings);
  }
  for (std::size_t i = 0; i < captured.views.size(); ++i) {
    if (captured.views[i].empty()) continue;
    drawing["places"][i]["views"] = array_of(captured.views[i], view_drawing);
  }
}

}  // namespace shardsim::sim::html
