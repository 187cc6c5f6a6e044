#include "shardsim/runtime/stream_queue.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "shardsim/runtime/simt/emulated_gpu.h"

namespace shardsim::sim::runtime {
namespace {

// A NaN as fp16, bf16, fp32 and fp64, and far out of range as a length or a row.
constexpr std::uint64_t kPoison = 0xfffa'fffa'fffa'fffa;

constexpr std::int64_t kWorkNs = 2000;
constexpr std::int64_t kMemoryBytesPerNs = 100;

// It happens as the first work starts, because until then the block's last owner may be using it.
void poison_once(Lease& lease, GpuQueue* gpu) {
  if (std::exchange(lease.is_poisoned, true)) return;
  const Block& block = *lease.block;
  block.fence_off_after(block.capacity());
  if (gpu != nullptr) {
    gpu->fill(block.data(), kUnsetByte, lease.size_bytes);
    gpu->drain();
  } else {
    std::fill_n(reinterpret_cast<std::uint64_t*>(block.data()),
                (lease.size_bytes + lease.guard_bytes + sizeof(kPoison) - 1) / sizeof(kPoison),
                kPoison);
  }
  block.fence_off_after(lease.size_bytes);
}

// A CPU kernel that wrote a little past a tensor's end would otherwise hit only spare room.
[[gnu::no_sanitize_address]] void require_guard_intact(const Lease& lease) {
  const std::byte* const data = lease.block->data();
  for (std::size_t at = lease.size_bytes; at < lease.size_bytes + lease.guard_bytes; ++at) {
    if (data[at] == static_cast<std::byte>(kPoison >> (at % sizeof(kPoison) * 8))) continue;
    throw ShapeError(fmt::format(R"(it writes byte {} of "{}", which has {})", at, lease.label,
                                 lease.size_bytes));
  }
}

constinit thread_local const Task* running_task = nullptr;

}  // namespace

void require_declared(const std::byte* data, const char* label, bool writes) {
  if (running_task == nullptr) return;
  const auto leases =
      std::span(running_task->leases).subspan(writes ? running_task->read_count : 0);
  if (std::ranges::any_of(leases, [&](const auto& lease) { return lease->block->data() == data; }))
    return;
  throw KernelFault(fmt::format(R"(it {} "{}", which is not among the work's {})",
                                writes ? "writes" : "reads", label, writes ? "writes" : "operands"),
                    KernelFault::Kind::Order);
}

void JointWorkTransport::operator()() const {
  throw InvariantError("a simulated communicator needs a stream of a simulated device");
}

StreamQueue::StreamQueue(Host& host, std::int32_t lane, std::string name)
    : Actor(host.rank(), lane), host_(&host), name_(std::move(name)) {
  if (const auto& gpu = host.run().options.gpu) gpu_ = gpu->create_queue();
}

void StreamQueue::detach() {
  host_ = nullptr;
  // What a task captured may come back to this queue as it is destroyed.
  const std::deque<Task> abandoned = std::exchange(tasks_, {});
}

void StreamQueue::push(Task task) {
  task.enqueued_ns = host_->time_ns();
  tasks_.push_back(std::move(task));
  if (tasks_.size() == 1) host_->run().scheduler.make_ready(*this);
}

void StreamQueue::keep_until_passed(std::shared_ptr<void> object) {
  if (!tasks_.empty()) tasks_.back().kept.push_back(std::move(object));
}

std::int64_t StreamQueue::begin_ns() const {
  return std::max(times_ns_.back(), tasks_.front().enqueued_ns);
}

void StreamQueue::step() {
  const Task& task = tasks_.front();
  for (const auto& lease : task.leases) poison_once(*lease, gpu());
  if (task.awaited != nullptr) {
    pass_wait(task);
  } else if (task.joint) {
    task.joint->arrive(*this);
  } else {
    run_work(task);
  }
}

void StreamQueue::pass_wait(const Task& task) {
  if (!task.awaited->has_passed(task.awaited_position)) {
    task.awaited->wake_at(task.awaited_position, *this);
    return;
  }
  const std::int64_t awaited_ns =
      host_->run().options.record_timeline ? task.awaited->time_at(task.awaited_position) : 0;
  pass({.kind = SpanKind::Wait,
        .end_ns = std::max(begin_ns(), awaited_ns),
        .awaited_lane = task.awaited->lane(),
        .awaited_ns = awaited_ns});
}

void StreamQueue::run_work(const Task& task) {
  try {
    running_task = &task;
    if (task.launch) {
      run_launch(*gpu_, task.launch);
      gpu_->drain();
      gpu_->throw_any_fault();
    } else if (task.run) {
      task.run();
      for (const auto& lease : std::span(task.leases).subspan(task.read_count))
        require_guard_intact(*lease);
    }
    running_task = nullptr;
  } catch (...) {
    running_task = nullptr;
    const std::string work =
        host_->describe({.lane = lane(), .label = task.label, .step = task.step});
    RuntimeFailure failure = failure_of(
        std::current_exception(), fmt::format("rank {}, in {}", rank(), work), rank(), task.step);
    if (failure.kind == FailureKind::RankError) failure.blamed = {{lane(), passed_count_ + 1}};
    host_->run().fail(std::move(failure));
    return;
  }
  pass({.end_ns = begin_ns() + duration_ns(task)});
}

std::int64_t StreamQueue::duration_ns(const Task& task) const {
  const auto memory_ns = static_cast<std::int64_t>(task.size_bytes) / kMemoryBytesPerNs;
  return (kWorkNs + memory_ns) * host_->slowdown();
}

void StreamQueue::record_span(TimelineSpan span) const {
  if (!host_->run().options.record_timeline) return;
  span.rank = rank();
  span.lane = lane();
  span.stream = name_;
  span.label = tasks_.front().label;
  span.step = tasks_.front().step;
  span.begin_ns = begin_ns();
  host_->run().report.timeline.push_back(std::move(span));
}

void StreamQueue::pass(const TimelineSpan& span) {
  RunState& run = host_->run();
  if (run.options.record_timeline) {
    record_span(span);
    times_ns_.push_back(span.end_ns);
  }
  const Task passed = std::move(tasks_.front());
  tasks_.pop_front();
  ++passed_count_;
  if (!tasks_.empty()) run.scheduler.make_ready(*this);
  std::erase_if(sleepers_, [&](const auto& sleeper) {
    if (!has_passed(sleeper.first)) return false;
    run.scheduler.make_ready(*sleeper.second);
    return true;
  });
}

}  // namespace shardsim::sim::runtime
