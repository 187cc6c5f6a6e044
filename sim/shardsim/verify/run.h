#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/backend/compute_device.h"
#include "shardsim/checks/judge/record.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/scenario/scenario.h"
#include "shardsim/verify/checkpoint_task.h"

namespace shardsim {
struct Parts;
}

namespace shardsim::sim {

namespace oracle {
class OwnFormula;
}
class MpiJob;
struct TimelineSpan;

struct RunOptions {
  std::uint64_t schedule_seed = 0;
  bool metadata_only = false;
  std::string inject;  ///< The id of a bug whose faulty part replaces the library's.
  std::function<void()> note_fault_run = [] {};  ///< Called, from any thread, as that part runs.
  std::vector<std::string> dropped_waits;
  Record* record = nullptr;
  /// Called as each step is dealt, with its number.
  std::function<void(std::int64_t)> on_step;
  std::function<void()> heartbeat;  ///< The simulator's, which also comes within a long step.
  CheckpointTask checkpoint;        ///< Ignored if only the metadata is asked for.
  /// Without the unfused reference, `fused-kernel-parity` is skipped.
  bool runs_unfused = true;
  std::vector<TimelineSpan>* timeline = nullptr;  ///< Filled in by the simulator, if given.
  /// If given, the ranks are its processes, all of which make this call. Only the first gets more
  /// of the result than `ok` and the digest.
  MpiJob* job = nullptr;
  ComputeDevice device = ComputeDevice::Cpu;
  /// Puts a user's parts into the model. The unfused reference keeps the library's.
  std::function<void(Parts&)> replace_parts;
  bool has_own_split_rule = false;  ///< Shards need only tile a table, however they are cut.
  const oracle::OwnFormula* own_formula = nullptr;
};

struct RunResult {
  std::int32_t world_size = 0;
  std::uint64_t seed = 0;
  std::uint64_t schedule_seed = 0;
  std::uint64_t schedule_fingerprint = 0;
  std::int64_t moved_bytes = 0;  ///< By simulated collectives, the unfused reference's too.
  std::string backend;
  std::string device;
  std::string simd;
  std::string injected;
  bool has_run_fault = false;  ///< Some rank ran the faulty part of the injected bug.
  Verdict verdict;
  std::optional<DataSummary> data;               ///< If the samples came from files.
  std::vector<std::string> weightless_features;  ///< To which those gave no weight but 0.

  /// No finding, and something beyond preflight and the layouts was compared (unless only the
  /// layouts were asked for). A pass also takes an empty `verdict.unchecked`.
  bool ok = false;
};

/// Runs the scenario on its world and judges it. Bad input throws InputError.
[[nodiscard]] RunResult run_scenario(const Scenario& scenario, const RunOptions& options = {});

}  // namespace shardsim::sim
