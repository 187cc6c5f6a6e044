#include "shardsim/runtime/host.h"

#include <fmt/core.h>

#include <utility>

#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {
namespace {

/// Unwinds a rank when the run ends. A program's handlers for errors must not catch it.
struct RankCancelled {};

constexpr std::int64_t kOperationNs = 1000;

}  // namespace

Host::Host(RunState& run, Rank rank, std::function<void()> program)
    : Actor(rank, kHostLane), run_(run), program_(std::move(program)) {}

Host::~Host() = default;

// The stack is taken late and returned early, so ranks that never wait for each other share a few.
void Host::step() {
  if (!fiber_) fiber_.emplace([this] { run_program(); });
  fiber_->resume();
  if (fiber_->has_ended()) fiber_.reset();
}

void Host::end() {
  run_.moving = this;
  if (fiber_) step();
  run_.moving = nullptr;
  for (const auto& stream : streams_) stream->detach();
}

void Host::run_program() {
  try {
    program_();
    for (const auto& stream : streams_) await(*stream, stream->end_position());
    leave_if_ending();
    status_ = Status::Finished;
    ++run_.report.finished_ranks;
  } catch (const RankCancelled&) {
    return;
  } catch (...) {
    // A rank that throws may block in a destructor on a collective that its peers never reach. The
    // hang is then the error's consequence.
    std::optional<RuntimeFailure>& failure = run_.report.failure;
    if (was_unwinding_ && failure && failure->kind == FailureKind::Deadlock) failure.reset();
    run_.fail(
        failure_of(std::current_exception(), fmt::format("rank {}", rank()), rank(), latest_step));
  }
}

void Host::suspend() {
  was_unwinding_ = std::uncaught_exceptions() > 0;
  fiber_->suspend();
}

bool Host::begin_operation() {
  if (!is_moving()) {
    throw InvariantError(
        fmt::format("a stream of rank {} was used by another rank, or from inside work", rank()));
  }
  if (!run_.is_ending()) {
    const std::optional<RankDeath>& death = run_.options.death;
    std::int64_t& operation_count = run_.report.operation_counts[rank()];
    if (death && death->rank == rank() && death->operation == operation_count) {
      status_ = Status::Dead;
    } else {
      ++operation_count;
      time_ns_ += kOperationNs * slowdown();
      run_.scheduler.make_ready(*this);
    }
    suspend();
  }
  leave_if_ending();
  return !run_.is_ending();
}

void Host::leave_if_ending() const {
  if (run_.is_ending() && std::uncaught_exceptions() == 0) throw RankCancelled{};
}

void Host::await(StreamQueue& queue, std::int64_t position) {
  if (!run_.is_ending() && !queue.has_passed(position)) {
    queue.wake_at(position, *this);
    suspend();
  }
  if (run_.is_ending() || !run_.options.record_timeline) return;
  const std::int64_t passed_ns = queue.time_at(position);
  if (passed_ns <= time_ns_) return;
  run_.report.timeline.push_back({.kind = SpanKind::Wait,
                                  .rank = rank(),
                                  .stream = "host",
                                  .label = "synchronize",
                                  .step = latest_step,
                                  .begin_ns = time_ns_,
                                  .end_ns = passed_ns,
                                  .awaited_lane = queue.lane(),
                                  .awaited_ns = passed_ns});
  time_ns_ = passed_ns;
}

std::shared_ptr<StreamQueue> Host::add_stream(std::string name) {
  const auto lane = static_cast<std::int32_t>(streams_.size() + 1);
  return streams_.emplace_back(std::make_shared<StreamQueue>(*this, lane, std::move(name)));
}

std::string Host::describe(const WorkStamp& work) const {
  return fmt::format(R"("{}"{} on stream "{}")", work.label,
                     work.step < 0 ? "" : fmt::format(" of step {}", work.step),
                     stream(work.lane).name());
}

std::int64_t Host::slowdown() const {
  const std::optional<SlowRank>& slow = run_.options.slow_rank;
  return slow && slow->rank == rank() ? slow->slowdown : 1;
}

}  // namespace shardsim::sim::runtime
