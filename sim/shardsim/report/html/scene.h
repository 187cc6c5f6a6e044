#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/runtime/timeline.h"
#include "shardsim/verify/run.h"

// What a page shows of a run beyond its verdict. A run keeps none of it, so it is repeated.
namespace shardsim::sim::html {

/// One tensor of a table, as one rank published it.
struct TensorView {
  Rank rank = 0;
  TensorLayout layout;
  std::array<std::int64_t, 2> configured_size{};
};

struct Scene {
  std::vector<TimelineSpan> timeline;
  std::string remark;  ///< Why there is no timeline, or what it lacks.
  /// For each finding: if it is about layouts, those of its table on its ranks.
  std::vector<std::vector<TensorView>> views;
};

/// `options` are those that gave `result`, but for the schedule. What keeps the run from being
/// repeated becomes the remark.
[[nodiscard]] Scene stage(const Scenario& scenario, RunOptions options, const RunResult& result);

/// Whether the check judges the layouts that ranks publish.
[[nodiscard]] bool is_about_layouts(const Finding& finding);

}  // namespace shardsim::sim::html
