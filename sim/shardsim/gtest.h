#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "shardsim/testing.h"

// Public: testing.h for GoogleTest. Each function goes inside EXPECT_TRUE or ASSERT_TRUE.
namespace shardsim::sim {

/// Holds if every check did.
[[nodiscard]] inline ::testing::AssertionResult passes(const Outcome& outcome) {
  if (outcome.ok()) return ::testing::AssertionSuccess() << outcome.message;
  ::testing::AssertionResult failure = ::testing::AssertionFailure() << '\n' << outcome.message;
  const auto* test = ::testing::UnitTest::GetInstance()->current_test_info();
  // The variable that replays the run ends the message, so the filter completes the line.
  if (test != nullptr && outcome.message.find("\nreplay: ") != std::string::npos) {
    failure << " GTEST_FILTER=" << test->test_suite_name() << '.' << test->name();
  }
  return failure << '\n';
}

/// Holds if this check caught a fault.
[[nodiscard]] inline ::testing::AssertionResult fails(const Outcome& outcome,
                                                      std::string_view check) {
  const bool caught = !outcome.ok() && outcome.check == check;
  return ::testing::AssertionResult(caught)
         << (caught ? "" : "expected " + std::string(check) + " to fail, but ") << outcome.message;
}

/// `passes(check_ranks(program, sweep))`, where a failed EXPECT or ASSERT in a rank also ends the
/// sweep, and is told with the run that it came in.
[[nodiscard]] inline ::testing::AssertionResult ranks_pass(const RankProgram& program,
                                                           const Sweep& sweep = {}) {
  const auto count_failures = [] {
    const auto* test = ::testing::UnitTest::GetInstance()->current_test_info();
    int count = 0;
    for (int i = 0; test != nullptr && i < test->result()->total_part_count(); ++i) {
      count += test->result()->GetTestPartResult(i).failed() ? 1 : 0;
    }
    return count;
  };
  const int earlier_failures = count_failures();
  return passes(check_ranks(program, sweep, [&](Outcome& outcome) {
    if (count_failures() == earlier_failures) return;
    // A failed ASSERT returns from its rank, so a deadlock may be no more than its effect.
    outcome.message = "see the failure above" + (outcome.ok() ? "" : "\nthen " + outcome.message);
    outcome.check = "an assertion";
  }));
}

}  // namespace shardsim::sim
