#pragma once

#include <cstdint>

namespace shardsim {

/// How many threads a large CPU kernel runs on, its caller included. No result depends on it. Until
/// it is set, it is $SHARDSIM_THREADS, or else this process's share of the machine's cores.
[[nodiscard]] std::int32_t cpu_thread_count();

/// Throws InputError unless `count` is from 1 to 1,024.
void set_cpu_thread_count(std::int32_t count);

}  // namespace shardsim
