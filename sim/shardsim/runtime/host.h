#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/runtime/happens_before.h"
#include "shardsim/runtime/scheduler.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim::sim::runtime {

class Group;
class StreamQueue;

/// What all parts of one simulation share.
struct RunState {
  explicit RunState(const SimulationOptions& run_options);

  [[nodiscard]] bool is_ending() const { return report.failure || report.stopped; }
  /// Ends the run, unless it is ending already.
  void fail(RuntimeFailure failure);

  const SimulationOptions& options;
  Scheduler scheduler;
  RuntimeReport report;
  const Actor* moving = nullptr;
  std::int64_t collective_count = 0;
};

/// The failure for an exception. `source` says who threw, such as "rank 3".
[[nodiscard]] RuntimeFailure failure_of(const std::exception_ptr& error, const std::string& source,
                                        Rank rank, std::int64_t step);

/// What runs one rank's program and gives its streams their work. Each `step` takes the program
/// some way further. A fiber can give way in the middle of any call. A host without a stack of its
/// own, such as one that speaks for another process, calls `sleep_until` in place of a call that
/// would block, and returns from its step.
class Host : public Actor {
 public:
  enum class Status : std::uint8_t { Running, Finished, Dead };
  struct IssuedCollective {
    CollectiveKind kind = CollectiveKind::Barrier;
    const char* label = "";
    std::int64_t step = -1;
    const std::string* group = nullptr;  ///< Null if there has been none.
  };

  Host(RunState& run, Rank rank) : Actor(rank, kHostLane), run_(run) {}

  /// Ends what is left of the program, once the run is ending, and lets go of its streams.
  void end();

  /// Starts an `enqueue` or a `synchronize`, where others may move first and the rank may die.
  /// Returns false if the operation must not happen, as the rank is dead or the run is ending.
  [[nodiscard]] bool begin_operation();
  /// Unwinds the program if the run is ending, where that is how the host stops it.
  virtual void leave_if_ending() const {}
  /// Blocks until the stream has passed `position` or the run is ending.
  void await(StreamQueue& queue, std::int64_t position);

  [[nodiscard]] std::shared_ptr<StreamQueue> add_stream(std::string name);
  [[nodiscard]] StreamQueue& stream(std::int32_t lane) const { return *streams_[lane - 1]; }
  /// Such as: "lookup" of step 3 on stream "compute".
  [[nodiscard]] std::string describe(const WorkStamp& work) const;

  [[nodiscard]] RunState& run() const { return run_; }
  [[nodiscard]] Status status() const { return status_; }
  [[nodiscard]] bool is_moving() const { return run_.moving == this; }
  /// What the host has waited for, and so what precedes all that it enqueues from now on.
  [[nodiscard]] VectorClock& clock() { return clock_; }
  [[nodiscard]] std::int64_t time_ns() const { return time_ns_; }
  [[nodiscard]] std::int64_t slowdown() const;

  /// The step of the latest work that had one, for findings about work that has none.
  std::int64_t latest_step = -1;
  IssuedCollective last_collective;

 protected:
  /// False if there is nothing to wait for. Otherwise the host's next step comes once the stream
  /// has passed `position`.
  [[nodiscard]] bool sleep_until(StreamQueue& queue, std::int64_t position);
  /// The program has returned. Awaits its streams.
  void finish();

 private:
  /// Lets others move before an operation, if the host can stop there.
  virtual void give_way() {}
  /// Returns in the host's next step. A host that cannot do that throws InvariantError.
  virtual void block();
  /// Stops the program of a run that is ending.
  virtual void cancel() {}

  RunState& run_;
  std::vector<std::shared_ptr<StreamQueue>> streams_;
  VectorClock clock_;
  std::int64_t time_ns_ = 0;
  Status status_ = Status::Running;
};

using HostFactory = std::function<std::unique_ptr<Host>(RunState&, Group& world, Rank)>;

/// As `simulate`, for hosts of any form. Hosts that meet outside the world's Group give
/// `on_standstill`, which is called when nobody is ready, and makes someone so or ends the run.
[[nodiscard]] RuntimeReport simulate_hosts(const SimulationOptions& options,
                                           const HostFactory& make_host,
                                           const std::function<void()>& on_standstill = {});

}  // namespace shardsim::sim::runtime
