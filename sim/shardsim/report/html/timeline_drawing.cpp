#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "shardsim/report/html/drawing.h"

namespace shardsim::sim::html {
namespace {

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

}  // namespace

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

}  // namespace shardsim::sim::html
