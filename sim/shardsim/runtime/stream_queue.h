#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/device/block_cache.h"
#include "shardsim/device/gpu.h"
#include "shardsim/runtime/host.h"

namespace shardsim::sim::runtime {

/// A member's side of a collective, as a stream sees it.
class JointWork {
 public:
  virtual ~JointWork() = default;

  /// The host is enqueueing it, after all that `clock` covers.
  virtual void enqueued(const WorkStamp& stamp, const VectorClock& clock) = 0;
  /// The stream has reached it, and stands still until `pass`.
  virtual void arrive(StreamQueue& queue) = 0;
};

/// Carries joint work in `Work::run`, so that it gets through streams that wrap a simulated one.
struct JointWorkTransport {
  std::shared_ptr<JointWork> work;

  [[noreturn]] void operator()() const;
};

/// One allocation's use of a block. Work holds it, so no bug in a program can touch freed memory.
struct Lease {
  std::shared_ptr<Block> block;
  std::size_t size_bytes = 0;
  std::size_t guard_bytes = 0;  ///< After those. No work may change them.
  const char* label = "";
  bool is_poisoned = false;
};

/// Work, joint work or a wait.
struct Task {
  const char* label = "";
  std::int64_t step = -1;
  std::function<void()> run;
  std::function<void(GpuQueue&)> launch;
  std::shared_ptr<JointWork> joint;
  StreamQueue* awaited = nullptr;
  std::int64_t awaited_position = 0;
  std::vector<std::shared_ptr<Lease>> leases;  ///< Those that it only reads come first.
  std::size_t read_count = 0;
  std::vector<std::shared_ptr<void>> kept;
  std::size_t size_bytes = 0;
  std::int64_t enqueued_ns = 0;
};

/// Throws KernelFault if this thread is running work that has not declared such a use of the block
/// at `data`. Races are found from what work declares, so an omission would hide them.
void require_declared(const std::byte* data, const char* label, bool writes);

/// The tasks of one simulated stream, run one at a step. A position counts tasks. On a GPU, a step
/// lasts until its commands are done, so the schedule seed still decides the whole order.
class StreamQueue final : public Actor {
 public:
  StreamQueue(Host& host, std::int32_t lane, std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Null once the simulation is over.
  [[nodiscard]] Host* host() const { return host_; }
  void detach();
  /// Null without a GPU.
  [[nodiscard]] GpuQueue* gpu() const { return gpu_.get(); }

  void push(Task task);
  /// Holds `object` until the tasks pushed so far have passed.
  void keep_until_passed(std::shared_ptr<void> object);
  [[nodiscard]] std::int64_t end_position() const { return passed_count_ + count_of(tasks_); }
  [[nodiscard]] bool has_passed(std::int64_t position) const { return position <= passed_count_; }
  void wake_at(std::int64_t position, Actor& actor) { sleepers_.emplace_back(position, &actor); }

  void step() override;
  /// Ends the first task, as `span` describes.
  void pass(const TimelineSpan& span);

  /// When the first task could start.
  [[nodiscard]] std::int64_t begin_ns() const;
  /// When the stream passed `position`. Requires that the timeline is recorded.
  [[nodiscard]] std::int64_t time_at(std::int64_t position) const { return times_ns_[position]; }
  /// Puts the first task on the timeline, if one is recorded.
  void record_span(TimelineSpan span) const;
  /// Those that have not passed.
  [[nodiscard]] const std::deque<Task>& tasks() const { return tasks_; }
  /// How long work takes on the timeline.
  [[nodiscard]] std::int64_t duration_ns(const Task& task) const;

 private:
  void pass_wait(const Task& task);
  void run_work(const Task& task);

  Host* host_;
  std::string name_;
  std::unique_ptr<GpuQueue> gpu_;
  std::deque<Task> tasks_;
  std::int64_t passed_count_ = 0;
  std::vector<std::pair<std::int64_t, Actor*>> sleepers_;
  std::vector<std::int64_t> times_ns_{0};
};

}  // namespace shardsim::sim::runtime
