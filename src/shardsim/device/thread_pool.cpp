#include "shardsim/device/thread_pool.h"

#include <hwy/cache_control.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/os/machine_limits.h"

namespace shardsim {
namespace {

constexpr std::int32_t kMostThreads = 1024;
constexpr const char* kThreadRemedy = "give a whole number from 1 to 1024";

std::atomic<std::int32_t> chosen_thread_count = 0;

std::optional<std::int32_t> thread_count_in(std::string_view text) {
  std::int32_t count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end) return std::nullopt;
  if (count < 1 || count > kMostThreads) return std::nullopt;
  return count;
}

std::int32_t share_of_cores() {
  auto cores = static_cast<std::int32_t>(std::thread::hardware_concurrency());
  // What Open MPI, MPICH and torchrun tell each process of its neighbours.
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_WORLD_SIZE"}) {
    if (const char* neighbours = std::getenv(name)) {
      cores /= thread_count_in(neighbours).value_or(1);
      break;
    }
  }
  return std::clamp(std::min(cores, usable_core_count()), 1, kMostThreads);
}

std::int32_t default_thread_count() {
  const char* asked = std::getenv("SHARDSIM_THREADS");
  if (asked == nullptr || *asked == '\0') return share_of_cores();
  if (const auto count = thread_count_in(asked)) return *count;
  throw InputError("SHARDSIM_THREADS is \"" + std::string(asked) + '"', kThreadRemedy);
}

/// Waking a thread takes about as long as a small kernel, so it first waits awake for this long.
constexpr std::chrono::microseconds kSpinTime{200};

template <typename Condition>
bool spin_until(const Condition& condition) {
  const auto end = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    hwy::Pause();
  }
  return true;
}

/// Linux often wakes a thread on its waker's core, where the two then take turns for milliseconds.
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core) return;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) != 0) return;
  sched_setaffinity(0, sizeof(allowed), &allowed);
}

/// The caller takes tasks like any helper, and waits only for tasks that were begun. A helper that
/// is slow to wake, or never gets a core, therefore delays nothing.
class ThreadPool {
 public:
  /// False, with nothing run, if it is serving another caller.
  bool try_run(std::int64_t task_count, PoolTask task, const void* context,
               std::int32_t helper_count) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    task_ = task;
    context_ = context;
    task_count_ = task_count;
    unfinished_ = task_count;
    wanted_helpers_ = helper_count;
    callers_core_ = sched_getcpu();
    start_helpers(helper_count);
    unclaimed_ = task_count;
    wake(has_tasks_);

    take_tasks();
    await(finished_, [this] { return unfinished_ == 0; });
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  void start_helpers(std::int32_t count) {
    if (started_helpers_ >= count) return;
    // Helpers inherit the mask, so that the program's own threads get its signals.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; started_helpers_ < count; ++started_helpers_) {
        std::thread([this, index = started_helpers_] { help(index); }).detach();
      }
    } catch (const std::system_error&) {
      // Fewer threads give the same results.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void help(std::int32_t index) {
    while (true) {
      await(has_tasks_, [&] { return unclaimed_ > 0 && index < wanted_helpers_; });
      leave_core(callers_core_);
      take_tasks();
    }
  }

  // A job's fields are read only after a claim, and stay as they are until that task is finished.
  void take_tasks() {
    std::int64_t left = unclaimed_;
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      run_task(task_count_ - left);
      if (--unfinished_ == 0) wake(finished_);
      left = unclaimed_;
    }
  }

  void run_task(std::int64_t index) {
    try {
      task_(context_, index);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (error_ && error_index_ < index) return;
      error_ = std::current_exception();
      error_index_ = index;
    }
  }

  template <typename Condition>
  void await(std::condition_variable& signal, const Condition& condition) {
    if (spin_until(condition)) return;
    std::unique_lock lock(mutex_);
    signal.wait(lock, condition);
  }

  void wake(std::condition_variable& signal) {
    const std::lock_guard lock(mutex_);
    signal.notify_all();
  }

  std::atomic<bool> busy_ = false;
  std::int32_t started_helpers_ = 0;
  std::atomic<std::int32_t> wanted_helpers_ = 0;
  std::atomic<int> callers_core_ = -1;

  PoolTask task_ = nullptr;
  const void* context_ = nullptr;
  std::int64_t task_count_ = 0;
  std::atomic<std::int64_t> unclaimed_ = 0;
  std::atomic<std::int64_t> unfinished_ = 0;
  std::exception_ptr error_;
  std::int64_t error_index_ = 0;

  std::mutex mutex_;
  std::condition_variable has_tasks_;
  std::condition_variable finished_;
};

// Never destroyed, since its helpers outlive main. A forked child has none of them, and one may
// have held the mutex, so it starts afresh.
ThreadPool& shared_thread_pool() {
  static ThreadPool* pool = new ThreadPool;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { std::construct_at(pool); });
  return *pool;
}

}  // namespace

void run_on_pool(std::int64_t task_count, PoolTask task, const void* context) {
  const auto helper_count =
      static_cast<std::int32_t>(std::min<std::int64_t>(cpu_thread_count(), task_count) - 1);
  if (helper_count > 0 && shared_thread_pool().try_run(task_count, task, context, helper_count)) {
    return;
  }
  for (std::int64_t index = 0; index < task_count; ++index) task(context, index);
}

std::int32_t cpu_thread_count() {
  if (const std::int32_t chosen = chosen_thread_count; chosen != 0) return chosen;
  static const std::int32_t by_default = default_thread_count();
  return by_default;
}

void set_cpu_thread_count(std::int32_t count) {
  if (count < 1 || count > kMostThreads) {
    throw InputError("kernels cannot run on " + std::to_string(count) + " threads", kThreadRemedy);
  }
  chosen_thread_count = count;
}

}  // namespace shardsim
