#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/runtime/fiber.h"
#include "shardsim/runtime/happens_before.h"
#include "shardsim/runtime/run_state.h"

namespace shardsim::sim::runtime {

class StreamQueue;

/// The thread of one rank: it runs the program, and blocks on the rank's streams.
class Host final : public Actor {
 public:
  enum class Status : std::uint8_t { Running, Finished, Dead };
  struct IssuedCollective {
    CollectiveKind kind = CollectiveKind::Barrier;
    const char* label = "";
    std::int64_t step = -1;
    const std::string* group = nullptr;  ///< Null if there has been none.
  };

  Host(RunState& run, Rank rank, std::function<void()> program);
  ~Host() override;

  void step() override;
  /// Runs what is left of the rank, once the run is ending, and lets go of its streams.
  void end();

  /// Starts an `enqueue` or a `synchronize`, where others may move first and the rank may die.
  /// Returns false if the run is ending and the rank is unwinding already.
  [[nodiscard]] bool begin_operation();
  /// Unwinds the rank if the run is ending, unless it is unwinding already.
  void leave_if_ending() const;
  /// Blocks until the stream has passed `position` or the run is ending.
  void await(StreamQueue& queue, std::int64_t position);

  [[nodiscard]] std::shared_ptr<StreamQueue> add_stream(std::string name);
  [[nodiscard]] const StreamQueue& stream(std::int32_t lane) const { return *streams_[lane - 1]; }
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

 private:
  void run_program();
  void suspend();

  RunState& run_;
  std::function<void()> program_;
  std::optional<Fiber> fiber_;
  std::vector<std::shared_ptr<StreamQueue>> streams_;
  VectorClock clock_;
  std::int64_t time_ns_ = 0;
  Status status_ = Status::Running;
  bool was_unwinding_ = false;  ///< When it last gave way.
};

}  // namespace shardsim::sim::runtime
