#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string_view>

#include "shardsim/verify/run.h"

namespace shardsim::sim {

[[nodiscard]] inline testing::AssertionResult passes(const RunResult& result) {
  if (result.ok) return testing::AssertionSuccess();
  testing::AssertionResult failure = testing::AssertionFailure();
  failure << "on " << result.world_size << " ranks, schedule " << result.schedule_seed;
  for (const Finding& finding : result.verdict.findings) {
    failure << "\n" << finding.check << ": " << finding.message;
  }
  return failure;
}

[[nodiscard]] inline const CheckResult& check_named(const RunResult& result,
                                                    std::string_view name) {
  return *std::ranges::find(result.verdict.checks, name, &CheckResult::name);
}

[[nodiscard]] inline bool all_values_are_exact(const RunResult& result) {
  return std::ranges::all_of(result.verdict.checks, [](const CheckResult& check) {
    return check.bounded == 0 && check.inconclusive == 0;
  });
}

}  // namespace shardsim::sim
