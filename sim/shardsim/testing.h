#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/own_parts.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/spmd.h"
#include "shardsim/testing/real.h"

// Public: a program's own code under the simulator's checks, for any test framework. gtest.h and
// rapidcheck.h join it to those two.
namespace shardsim::sim {

/// One run: a world size and a schedule.
struct TestRun {
  std::int32_t world_size = 1;
  std::uint64_t schedule_seed = 0;
  /// Its greatest common divisor with the world size is the ranks per host. 0: all on one host,
  /// or as a scenario says.
  std::int32_t local_world_size = 0;
};

/// Each world size under each schedule.
struct Sweep {
  /// Empty: 1 to 5 and 8, or a scenario's own.
  std::vector<std::int32_t> world_sizes;
  /// Seeds from 0. Any six in a row take in every kind of schedule.
  std::int64_t schedule_count = 6;
  std::int32_t local_world_size = 0;  ///< As a TestRun's.
};

/// The first failure, or none.
struct Outcome {
  /// The check that failed, such as "no-deadlock"; empty if all held. "nothing-checked" stands
  /// for the verdict UNCHECKED: nothing failed, but what was asked for never happened.
  std::string check;
  /// Reads on its own: what failed, on which run, and how to replay it; or how much passed.
  std::string message;
  TestRun run;                 ///< That failed.
  std::int64_t run_count = 0;  ///< The failed one included.
  std::exception_ptr error;    ///< What a rank of `check_ranks` threw, if one did.

  [[nodiscard]] bool ok() const { return check.empty(); }
};

/// Runs `program` on every rank, and checks for deadlocks, mismatched collectives, races and
/// operands on the wrong device. The message leaves the replay to whoever chose the run.
[[nodiscard]] Outcome check_ranks_once(const RankProgram& program, const TestRun& run);

/// The same over a sweep, up to the first failure. `after_run` may fail a run for a reason of its
/// own, by filling in the check and the message.
[[nodiscard]] Outcome check_ranks(const RankProgram& program, const Sweep& sweep = {},
                                  const std::function<void(Outcome&)>& after_run = {});

/// What to put through a scenario's checks.
struct UnderTest {
  OwnParts parts;
  /// What `parts.optimizer` should compute. Empty: the formula of the type that it replaces.
  std::function<void(const RowUpdate<Real>&)> formula;
  /// A kernel or optimizer must also give the bits of the library's, not just lie within the
  /// oracle's bounds.
  bool bit_exact = false;
};

/// Runs a scenario with these parts through every check. A bad scenario throws InputError.
[[nodiscard]] Outcome check_scenario_file(const std::string& path, const UnderTest& tested = {},
                                          const Sweep& sweep = {});
/// `text` is TOML.
[[nodiscard]] Outcome check_scenario_text(const std::string& text, const UnderTest& tested = {},
                                          const Sweep& sweep = {});

struct GeneratedScenarios {
  std::int64_t count = 100;
  std::uint64_t seed = 1;
  std::vector<std::int32_t> world_sizes;  ///< Empty: up to 16, mostly small.
};

/// The same on the fuzzer's scenarios, in which an own optimizer trains every table. A failure's
/// message has the text of the scenario that it shrinks to.
[[nodiscard]] Outcome check_generated(const UnderTest& tested,
                                      const GeneratedScenarios& scenarios = {});

}  // namespace shardsim::sim
