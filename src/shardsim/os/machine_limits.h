#pragma once

#include <cstdint>
#include <string>

// The cores and the memory that this process may use. `root` is where /proc and /sys are.
namespace shardsim {

/// The cores that the process may run on, or fewer if its container's quota of time amounts to
/// fewer.
[[nodiscard]] std::int32_t usable_core_count(const std::string& root = "");

/// How much more memory this process may take. Linux promises more than it has and kills whoever
/// then uses it, so waiting for an allocation to fail would be too late.
struct MemoryRoom {
  std::int64_t bytes = INT64_MAX;
  std::string bound;  ///< What sets it, in words for a message.
};

/// For this process and those that it starts, together: the least that the machine and each
/// enclosing control group have left, counting caches as free. $SHARDSIM_MEMORY_MIB replaces them,
/// and is an InputError unless it is a positive number.
[[nodiscard]] MemoryRoom memory_room(const std::string& root = "");

/// What `ulimit -v` and `ulimit -d` leave this process. Reserved memory counts, used or not.
[[nodiscard]] MemoryRoom address_room();

/// The memory that this process holds and cannot drop.
[[nodiscard]] std::int64_t resident_bytes(const std::string& root = "");

}  // namespace shardsim
