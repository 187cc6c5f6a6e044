#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "shardsim/runtime/process/channel.h"
#include "shardsim/runtime/simulation.h"

// Ranks that are processes, under the scheduler that fibers use. A rank's turn lasts from an answer
// to its next request, and requests are read only in that turn, so a seed is a run. On spare cores,
// ranks that are ready compute ahead of their turns, up to a request or their first use of a file.
// A rank gives way early only if it blocks on something that the simulator does not see, such as a
// pipe, a lock or another of its threads.
namespace shardsim::sim::runtime {

struct JobOptions {
  /// The ranks, or else one script that starts its own, perhaps several worlds in turn.
  std::vector<pid_t> pids;
  bool spawns = false;
  std::uint64_t schedule_seed = 0;
  bool record_timeline = false;
  double timeout_seconds = 0;  ///< For which no rank may make progress.
  /// Asks the processes' parent about one of them; see python/shardsim/torch/server.py.
  std::function<Json(const Json&)> ask_parent;
  /// Called a few times a second with the processes so far. What it throws ends the job.
  std::function<void(const std::vector<pid_t>&)> heartbeat;
};

struct JobNote {
  std::string kind;
  std::string message;
};

/// One about values, which did not end the run.
struct JobFinding {
  std::string check;
  std::string message;
  std::vector<SourcePlace> where;
};

/// What a rank gave to `shardsim.record`.
struct RecordedValue {
  std::string name;
  std::vector<std::string> numbers;  ///< As text, which holds integers of any size.
  double tolerance = 0;
  SourcePlace place;
};

/// One step of a fused optimizer on a shard; see python/shardsim/torch/values/updates.py.
struct ReportedUpdate {
  Json description;
  SourcePlace place;
};

struct JobReport {
  RuntimeReport runtime;  ///< The timeline is that of the last world.
  std::int32_t world_size = 0;
  std::vector<std::vector<pid_t>> pids;  ///< By rank, over all worlds.
  std::int64_t group_count = 0;          ///< Calls of init_process_group.
  std::optional<JobNote> unanswered;     ///< Why a rank could not go on, if that is no failure.
  std::vector<JobFinding> findings;
  std::vector<JobNote> warnings;
  std::vector<RecordedValue> records;
  std::vector<ReportedUpdate> updates;
  std::map<std::string, std::set<std::string>> verified;  ///< By module: what was compared.
  std::map<std::string, std::string> idle;  ///< By module: why some rank compared nothing.
  std::set<std::string> not_covered;
  std::map<std::string, std::int64_t> counts;  ///< By check: what it compared.
  std::uint64_t digest = 0;                    ///< Of the tensors that each rank sent.
};

/// Runs the processes, which connect to `listener`, until all have ended or none can move. It
/// leaves them to the caller to end.
[[nodiscard]] JobReport run_job(Listener& listener, const JobOptions& options);

}  // namespace shardsim::sim::runtime
