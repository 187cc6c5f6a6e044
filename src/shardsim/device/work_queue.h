#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

namespace shardsim {

/// The tasks of one CPU stream, which one thread serves in order. A position counts tasks. Once a
/// task has thrown, later ones pass without running. Every member is thread-safe.
class WorkQueue {
 public:
  void push(std::function<void()> task);
  /// Runs `task` on the calling thread, for a queue that no thread serves. Throws what it or an
  /// earlier task threw.
  void run_now(const std::function<void()>& task);
  /// Holds `object` until the tasks pushed so far have passed.
  void keep_until_passed(std::shared_ptr<void> object);

  [[nodiscard]] std::int64_t end_position();
  /// Blocks until `position` tasks have passed, and throws what one of them threw.
  void await(std::int64_t position);

  /// Runs tasks until the queue is closed and empty.
  void serve();
  void close();

 private:
  void finish_task(std::exception_ptr error);

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::condition_variable passed_;
  std::deque<std::function<void()>> tasks_;
  std::int64_t pushed_count_ = 0;
  std::int64_t passed_count_ = 0;
  std::exception_ptr error_;
  std::int64_t error_position_ = 0;
  bool closed_ = false;
};

}  // namespace shardsim
