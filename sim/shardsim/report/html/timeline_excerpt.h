#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/runtime/timeline.h"

namespace shardsim::sim::html {

/// A collective that the run ended in.
struct Stall {
  std::string label;
  std::int64_t step = -1;
  std::vector<Rank> waiting;
  std::vector<Rank> absent;
};

/// As much of a timeline as a page can hold: a few ranks, around the first finding if there is one.
struct TimelineExcerpt {
  std::vector<TimelineSpan> spans;
  std::int64_t dropped_count = 0;  ///< Spans of those ranks that are left out.
  std::vector<Stall> stalls;       ///< Those that someone is absent from come first.
  /// By rank, over the whole timeline's collectives that belong to a step.
  std::vector<std::int64_t> sent_bytes;
  std::vector<std::int64_t> received_bytes;
  std::int64_t step_count = 0;  ///< If the run came to its end.
};

[[nodiscard]] TimelineExcerpt excerpt_of(std::span<const TimelineSpan> timeline,
                                         std::span<const Finding> findings);

}  // namespace shardsim::sim::html
