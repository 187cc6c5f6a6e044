#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/explain/waits.h"
#include "tools/torchrec/printed_plan.h"

namespace shardsim::explain {

struct Explanation {
  std::string subject;
  Rank world_size = 0;
  std::vector<Rank> heard;  ///< The ranks that left evidence.
  std::int64_t dump_count = 0;
  std::int64_t log_count = 0;
  std::int64_t call_count = 0;
  std::vector<Cause> causes;  ///< The likeliest first.
  std::vector<Wait> waits;
  std::string chain;  ///< The waits in words, unless a cause has them.
  std::vector<sim::Unchecked> unchecked;
  std::vector<sim::Unchecked> not_covered;
  std::vector<sim::Warning> warnings;
  std::optional<sim::targets::PrintedPlan> plan;
  std::vector<std::string> reproduce;  ///< The arguments of shardsim, from "launch" on.

  [[nodiscard]] sim::Judgement judgement() const;
};

[[nodiscard]] Explanation explain(const Evidence& evidence,
                                  std::optional<sim::targets::PrintedPlan> plan);

}  // namespace shardsim::explain
