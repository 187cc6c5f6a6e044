#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>

#include "shardsim/runtime/simulation.h"
#include "tests/comm/collective_examples.h"

namespace shardsim::sim {

/// Enough for every strategy, and for each stream to be starved in turn.
inline constexpr std::uint64_t kScheduleCount = 48;

/// A rank's program, which is given a stream named "main".
using StreamProgram = std::function<void(RankContext&, Stream&)>;

inline SimulationOptions ranks(std::int32_t size) { return {.world = {size, size}}; }

inline RuntimeReport run_once(const SimulationOptions& options, const StreamProgram& program) {
  return simulate(options, [&](RankContext& rank) {
    const auto stream = rank.device().create_stream("main");
    program(rank, *stream);
  });
}

inline void expect_passes(SimulationOptions options, const StreamProgram& program) {
  for (options.schedule_seed = 0; options.schedule_seed < kScheduleCount; ++options.schedule_seed) {
    const RuntimeReport report = run_once(options, program);
    ASSERT_FALSE(report.failure) << report.failure->message << "\nseed " << options.schedule_seed;
    ASSERT_EQ(report.finished_ranks, options.world.size);
  }
}

/// The failure, which must be of this kind and read the same under every schedule.
inline RuntimeFailure expect_fails(FailureKind kind, SimulationOptions options,
                                   const StreamProgram& program) {
  RuntimeFailure first;
  for (options.schedule_seed = 0; options.schedule_seed < kScheduleCount; ++options.schedule_seed) {
    const RuntimeReport report = run_once(options, program);
    if (options.schedule_seed == 0 && report.failure) first = *report.failure;
    if (!report.failure || report.failure->kind != kind ||
        report.failure->message != first.message) {
      ADD_FAILURE() << "seed " << options.schedule_seed << ": "
                    << (report.failure ? report.failure->message : "no failure");
      break;
    }
  }
  return first;
}

}  // namespace shardsim::sim
