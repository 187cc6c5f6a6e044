#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/backend/backend.h"
#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/checks/judge/record.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/os/file_system.h"
#include "shardsim/runtime/timeline.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim {
struct Parts;
class SplitRule;
}  // namespace shardsim

namespace shardsim::sim {

namespace oracle {
class OwnFormula;
}
class MpiJob;

struct CheckpointPlace {
  FileSystem* files = nullptr;  ///< Null: there is no such checkpoint.
  std::string directory;

  explicit operator bool() const { return files != nullptr; }
};

/// What every rank of a run does with checkpoints.
struct CheckpointTask {
  CheckpointPlace load;  ///< Before the first step.
  CheckpointPlace save;  ///< After the last, unless there has been a finding.
  /// Called on every rank after the load, before it reports its initial state.
  std::function<void(const DataPosition&, const std::vector<Conversion>&)> on_loaded;
};

/// How much of the timeline and the layouts a result carries.
enum class Capture : std::uint8_t {
  Nothing,
  /// The first steps of a run that passes, or those up to its first finding. Memory is bounded.
  Excerpt,
  Whole,  ///< Every step, without the unfused reference's work.
};

struct RunOptions {
  std::uint64_t schedule_seed = 0;
  bool metadata_only = false;
  std::string inject;  ///< The id of a bug whose faulty part replaces the library's.
  std::function<void()> note_fault_run = [] {};  ///< Called, from any thread, as that part runs.
  std::vector<std::string> dropped_waits;
  Record* record = nullptr;
  /// Called as each step is loaded, with its number.
  std::function<void(std::int64_t)> on_step;
  std::function<void()> heartbeat;  ///< The simulator's, which also comes within a long step.
  CheckpointTask checkpoint;        ///< Ignored if only the metadata is asked for.
  /// Without the unfused reference, `fused-kernel-parity` is skipped.
  bool runs_unfused = true;
  Capture capture = Capture::Nothing;
  bool captures_a_pass = true;  ///< False for a run that is shown only if it does not pass.
  /// If given, the ranks are its processes, all of which make this call. Only the first gets more
  /// of the result than `ok` and the digest.
  MpiJob* job = nullptr;
  ComputeDevice device = ComputeDevice::Cpu;
  /// Puts a user's parts into the model. The unfused reference keeps the library's.
  std::function<void(Parts&)> replace_parts;
  /// The one that `replace_parts` puts in, if any. Shards then need only tile a table.
  const SplitRule* own_split_rule = nullptr;
  const oracle::OwnFormula* own_formula = nullptr;
};

/// One tensor of a table, as one rank published it.
struct TensorView {
  Rank rank = 0;
  TensorLayout layout;
  std::array<std::int64_t, 2> configured_size{};
};

/// What reports show of a run beyond its verdict.
struct RunCapture {
  std::vector<TimelineSpan> timeline;
  std::string remark;  ///< Why there is no timeline, or what it lacks.
  /// For each of the first findings: if it is about layouts, those of its table on its ranks.
  std::vector<std::vector<TensorView>> views;
};

inline constexpr const char* kOnlySimulatorHasTimeline =
    "Only the simulator keeps a timeline, and this run was on other processes.";

/// Whether the finding's check judges the layouts that ranks publish.
[[nodiscard]] bool is_about_layouts(const Finding& finding);

/// What one rank of a user's script printed.
struct RankOutput {
  std::string out;
  std::string err;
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
  RunCapture captured;
  std::vector<RankOutput> outputs;    ///< By rank. Empty for a scenario.
  std::vector<std::string> verified;  ///< A script's modules, with what was compared of each.

  /// No finding, and something beyond preflight and the layouts was compared (unless only the
  /// layouts were asked for). A pass also takes an empty `verdict.unchecked`.
  bool ok = false;
};

/// Runs the scenario on its world and judges it. Bad input throws InputError.
[[nodiscard]] RunResult run_scenario(const Scenario& scenario, const RunOptions& options = {});

}  // namespace shardsim::sim
