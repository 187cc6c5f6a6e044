#include "shardsim/runtime/host.h"

#include <fmt/core.h>

#include <utility>

#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {

RunState::RunState(const SimulationOptions& run_options)
    : options(run_options),
      scheduler(options.schedule_seed, options.world.size,
                options.slow_rank ? options.slow_rank->rank : -1) {
  report.operation_counts.resize(options.world.size);
}

void RunState::fail(RuntimeFailure failure) {
  if (!is_ending()) report.failure = std::move(failure);
}

RuntimeFailure failure_of(const std::exception_ptr& error, const std::string& source, Rank rank,
                          std::int64_t step) {
  RuntimeFailure failure{.ranks = {rank}, .step = step, .error = error};
  try {
    std::rethrow_exception(error);
  } catch (const CollectiveMismatchError& mismatch) {
    return {.kind = FailureKind::CollectiveMismatch,
            .message = mismatch.what(),
            .ranks = mismatch.ranks(),
            .step = mismatch.step(),
            .table = mismatch.table()};
  } catch (const std::exception& known) {
    failure.message = source + ": " + known.what();
  } catch (...) {
    failure.message = source + ": an exception that is not a std::exception";
  }
  return failure;
}

void Host::end() {
  run_.moving = this;
  cancel();
  run_.moving = nullptr;
  for (const auto& stream : streams_) stream->detach();
}

void Host::finish() {
  for (const auto& stream : streams_) await(*stream, stream->end_position());
  if (run_.is_ending()) return;
  status_ = Status::Finished;
  ++run_.report.finished_ranks;
}

bool Host::begin_operation() {
  constexpr std::int64_t kOperationNs = 1000;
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
    }
    give_way();
  }
  leave_if_ending();
  return !run_.is_ending() && status_ == Status::Running;
}

bool Host::sleep_until(StreamQueue& queue, std::int64_t position) {
  if (run_.is_ending() || queue.has_passed(position)) return false;
  queue.wake_at(position, *this);
  return true;
}

void Host::block() {
  throw InvariantError("a host that cannot block has waited for a stream that was still busy");
}

void Host::await(StreamQueue& queue, std::int64_t position) {
  if (sleep_until(queue, position)) block();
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
