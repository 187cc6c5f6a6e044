#pragma once

#include <rapidcheck.h>

#include <cstdint>
#include <exception>
#include <ostream>

#include "shardsim/testing.h"

// Public: testing.h for RapidCheck. Draw every value before the ranks start, since the order in
// which they would draw is the schedule's.
namespace shardsim::sim {

/// How RapidCheck shows a counterexample.
inline std::ostream& operator<<(std::ostream& stream, const TestRun& run) {
  return stream << "{.world_size = " << run.world_size << ", .schedule_seed = " << run.schedule_seed
                << "}";
}

/// Any world size and schedule, from the first case on. It shrinks toward one rank and seed 0.
[[nodiscard]] inline ::rc::Gen<TestRun> any_run(std::int32_t max_world_size = 8) {
  constexpr std::uint64_t kScheduleCount = 1000;
  return ::rc::gen::resize(
      ::rc::kNominalSize,
      ::rc::gen::construct<TestRun>(::rc::gen::inRange<std::int32_t>(1, max_world_size + 1),
                                    ::rc::gen::inRange<std::uint64_t>(0, kScheduleCount)));
}

/// Fails the property unless every check held. A rank's own RC_ASSERT or RC_PRE takes effect.
inline void require_pass(const Outcome& outcome) {
  if (outcome.ok()) return;
  try {
    if (outcome.error) std::rethrow_exception(outcome.error);
  } catch (const std::exception&) {
    // The message has its text, and the rank. RapidCheck's own results are of another type.
  }
  RC_FAIL(outcome.message);
}

}  // namespace shardsim::sim
