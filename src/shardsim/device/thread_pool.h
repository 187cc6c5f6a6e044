#pragma once

#include <cstdint>

// The threads that the CPU's kernels share.
namespace shardsim {

/// How many threads a large CPU kernel runs on, its caller included. No result depends on it. Until
/// it is set, it is $SHARDSIM_THREADS, or else this process's share of the machine's cores.
[[nodiscard]] std::int32_t cpu_thread_count();

/// Throws InputError unless `count` is from 1 to 1,024.
void set_cpu_thread_count(std::int32_t count);

using PoolTask = void (*)(const void* context, std::int64_t index);
void run_on_pool(std::int64_t task_count, PoolTask task, const void* context);

/// Calls `task(i)` for each i below `task_count`, in any order and on any threads, and waits for
/// them. If some throw, the first by i is rethrown, and later ones may not have run. While the pool
/// serves another caller, this one works alone.
template <typename Task>
void parallel_for(std::int64_t task_count, const Task& task) {
  const PoolTask call = [](const void* context, std::int64_t index) {
    (*static_cast<const Task*>(context))(index);
  };
  run_on_pool(task_count, call, &task);
}

}  // namespace shardsim
