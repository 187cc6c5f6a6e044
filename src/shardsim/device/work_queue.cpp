#include "shardsim/device/work_queue.h"

#include <utility>

namespace shardsim {
namespace {

std::exception_ptr error_of(const std::function<void()>& task) {
  try {
    if (task) task();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

void WorkQueue::push(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  ++pushed_count_;
  pushed_.notify_one();
}

void WorkQueue::run_now(const std::function<void()>& task) {
  await(end_position());
  const std::exception_ptr error = error_of(task);
  if (!error) return;
  // Only a failure needs a position: every other task has passed before anyone can ask.
  const std::lock_guard lock(mutex_);
  error_ = error;
  error_position_ = passed_count_ = ++pushed_count_;
  std::rethrow_exception(error);
}

void WorkQueue::keep_until_passed(std::shared_ptr<void> object) {
  const std::lock_guard lock(mutex_);
  if (passed_count_ == pushed_count_) return;
  tasks_.emplace_back([kept = std::move(object)] {});
  ++pushed_count_;
  pushed_.notify_one();
}

std::int64_t WorkQueue::end_position() {
  const std::lock_guard lock(mutex_);
  return pushed_count_;
}

void WorkQueue::await(std::int64_t position) {
  std::unique_lock lock(mutex_);
  passed_.wait(lock, [&] { return passed_count_ >= position; });
  if (error_ && error_position_ <= position) std::rethrow_exception(error_);
}

void WorkQueue::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    pushed_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    const bool has_failed = error_ != nullptr;
    lock.unlock();

    std::exception_ptr error = has_failed ? nullptr : error_of(task);
    // What the task captured may free memory, which takes the lock.
    task = nullptr;
    finish_task(std::move(error));
  }
}

void WorkQueue::finish_task(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  ++passed_count_;
  if (error) {
    error_ = std::move(error);
    error_position_ = passed_count_;
  }
  passed_.notify_all();
}

void WorkQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  pushed_.notify_one();
}

}  // namespace shardsim
