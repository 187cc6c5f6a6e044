#include "shardsim/device/threads.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "shardsim/core/error.h"
#include "shardsim/os/control_groups.h"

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

}  // namespace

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
