#include "shardsim/report/html/drawing.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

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

constexpr std::size_t kMostRanksDrawn = 8;
constexpr std::size_t kMostSpansDrawn = 4000;
constexpr std::size_t kMostStallsDrawn = 8;
constexpr std::int64_t kStepsBeforeFinding = 2;

/// A collective that the run ended in.
struct Stall {
  std::string label;
  std::int64_t step = -1;
  std::vector<Rank> waiting;
  std::vector<Rank> absent;
};

/// Those that someone is absent from come first.
std::vector<Stall> stalls_in(std::span<const TimelineSpan> timeline) {
  std::map<std::int64_t, Stall> by_collective;
  for (const TimelineSpan& span : timeline) {
    if (span.is_finished || !span.has_begun) continue;
    Stall& stall =
        by_collective.try_emplace(span.collective, Stall{span.label, span.step}).first->second;
    stall.waiting.push_back(span.rank);
    stall.absent.insert(stall.absent.end(), span.absent.begin(), span.absent.end());
  }
  std::vector<Stall> stalls;
  for (const bool is_complete : {false, true}) {
    for (const auto& [collective, stall] : by_collective) {
      if (stall.absent.empty() == is_complete && stalls.size() < kMostStallsDrawn) {
        stalls.push_back(stall);
      }
    }
  }
  return stalls;
}

// A hang names every member, so one from each side of each stall comes before the rest.
std::set<Rank> ranks_to_draw(std::span<const Finding> findings, std::span<const Stall> stalls,
                             Rank world_size) {
  std::set<Rank> ranks;
  const auto take = [&](std::span<const Rank> wanted, std::size_t most) {
    for (const Rank rank : wanted.first(std::min(most, wanted.size()))) {
      if (ranks.size() < kMostRanksDrawn) ranks.insert(rank);
    }
  };
  if (!findings.empty()) take(findings.front().ranks, 2);
  for (const Stall& stall : stalls) {
    take(stall.absent, 1);
    take(stall.waiting, 1);
  }
  for (const Finding& finding : findings) take(finding.ranks, 2);
  for (Rank rank = 0; rank < world_size; ++rank) take({&rank, 1}, 1);
  return ranks;
}

bool must_be_drawn(const TimelineSpan& span) { return span.is_blamed || !span.is_finished; }

/// When `step` first shows; or the end, for a step that never does.
std::int64_t start_ns_of(std::span<const TimelineSpan> spans, std::int64_t step) {
  std::int64_t start_ns = std::ranges::max(spans, {}, &TimelineSpan::begin_ns).begin_ns;
  for (const TimelineSpan& span : spans) {
    if (span.step == step) start_ns = std::min(start_ns, span.begin_ns);
  }
  return start_ns;
}

void keep_near(std::int64_t anchor_ns, std::vector<TimelineSpan>& spans) {
  if (spans.size() <= kMostSpansDrawn) return;
  const auto distance = [&](const TimelineSpan& span) -> std::int64_t {
    return must_be_drawn(span) ? -1 : std::abs(span.begin_ns - anchor_ns);
  };
  std::vector<std::int64_t> distances(spans.size());
  std::ranges::transform(spans, distances.begin(), distance);
  std::ranges::nth_element(distances, distances.begin() + kMostSpansDrawn);
  const std::int64_t too_far = std::max<std::int64_t>(distances[kMostSpansDrawn], 0);
  std::erase_if(spans, [&](const TimelineSpan& span) { return distance(span) >= too_far; });
}

void keep_around(const Finding& finding, std::vector<TimelineSpan>& spans) {
  if (finding.step > kStepsBeforeFinding) {
    const std::int64_t from_ns = start_ns_of(spans, finding.step - kStepsBeforeFinding);
    std::erase_if(spans, [&](const TimelineSpan& span) {
      return span.end_ns < from_ns && !must_be_drawn(span);
    });
  }
  const auto marked = std::ranges::find_if(spans, must_be_drawn);
  keep_near(marked != spans.end() ? marked->begin_ns : start_ns_of(spans, finding.step), spans);
}

/// Each span is [kind, rank, lane, stream, label, step, begin, end, state, is blamed, received
/// bytes, awaited lane], with the two names as positions in "names".
Json spans_drawing(std::span<const TimelineSpan> spans) {
  std::vector<std::string> names;
  const auto number_of = [&](const std::string& name) {
    const auto number = std::ranges::find(names, name) - names.begin();
    if (number == count_of(names)) names.push_back(name);
    return number;
  };
  const Json rows = array_of(spans, [&](const TimelineSpan& span) -> Json {
    const int state = span.is_finished ? 0 : span.has_begun ? 1 : 2;
    return {static_cast<int>(span.kind),
            span.rank,
            span.lane,
            number_of(span.stream),
            number_of(span.label),
            span.step,
            span.begin_ns,
            span.end_ns,
            state,
            span.is_blamed ? 1 : 0,
            span.received_bytes,
            span.awaited_lane};
  });
  return {{"names", names}, {"spans", rows}};
}

Json stall_drawing(const Stall& stall) {
  return {{"label", stall.label},
          {"step", stall.step},
          {"waiting", stall.waiting},
          {"absent", stall.absent}};
}

/// As much of a timeline as a page can hold: a few ranks, around the first finding if there is one.
/// Requires some spans.
Json timeline_drawing(std::span<const TimelineSpan> timeline, std::span<const Finding> findings) {
  const Rank world_size = std::ranges::max(timeline, {}, &TimelineSpan::rank).rank + 1;
  const std::vector<Stall> stalls = stalls_in(timeline);
  const std::set<Rank> ranks = ranks_to_draw(findings, stalls, world_size);
  std::vector<TimelineSpan> spans;
  std::vector<std::int64_t> sent_bytes(world_size);
  std::vector<std::int64_t> received_bytes(world_size);
  for (const TimelineSpan& span : timeline) {
    if (ranks.contains(span.rank)) spans.push_back(span);
    if (span.kind != SpanKind::Collective || span.step < 0) continue;
    sent_bytes[span.rank] += span.sent_bytes;
    received_bytes[span.rank] += span.received_bytes;
  }
  const std::int64_t span_count = count_of(spans);
  if (findings.empty() || spans.empty()) {
    keep_near(0, spans);
  } else {
    keep_around(findings.front(), spans);
  }
  Json drawing = spans_drawing(spans);
  // The last spans, in which the final state is observed, carry the number after the last step's.
  drawing.update({{"steps", std::ranges::max(timeline, {}, &TimelineSpan::step).step},
                  {"dropped", span_count - count_of(spans)},
                  {"stalls", array_of(stalls, stall_drawing)},
                  {"sent_bytes", sent_bytes},
                  {"received_bytes", received_bytes}});
  return drawing;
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
