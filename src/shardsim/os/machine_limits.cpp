#include "shardsim/os/machine_limits.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"

namespace shardsim {
namespace {

constexpr std::int64_t kKibBytes = 1024;

/// The number after `key` on a line of the file, or without a key the file's first word.
std::optional<std::int64_t> number_in_file(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    if (!key.empty() && !(words >> word && word == key)) continue;
    std::int64_t number = 0;
    return words >> number ? std::optional(number) : std::nullopt;
  }
  return std::nullopt;
}

std::int64_t own_status_bytes(const std::string& root, const std::string& key) {
  return kKibBytes * number_in_file(root + "/proc/self/status", key).value_or(0);
}

void narrow_room(MemoryRoom& room, std::int64_t bytes, const char* bound) {
  if (bytes < room.bytes) room = {std::max<std::int64_t>(bytes, 0), bound};
}

/// The folders of the process's control group and of those around it, innermost first. `controller`
/// names a hierarchy of version 1, such as "memory", or is empty for that of version 2. A container
/// often sees its own group at the mount's top, under a path that names it from outside.
std::vector<std::string> control_group_folders(std::string_view controller,
                                               const std::string& root) {
  const std::string name(controller);
  const std::string mount = root + "/sys/fs/cgroup" + (name.empty() ? "" : "/" + name);
  std::vector<std::string> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "number:controller,controller:path".
  for (std::string line; std::getline(groups, line);) {
    const std::size_t start = std::min(line.find('/'), line.size());
    std::string controllers = line.substr(0, start);
    std::ranges::replace(controllers, ':', ',');
    if (controllers.find("," + name + ",") == std::string::npos) continue;
    for (std::string path = line.substr(start) + "/"; !path.empty();) {
      path.resize(path.rfind('/'));
      folders.push_back(mount + path);
    }
  }
  return folders;
}

struct ControlGroupFiles {
  const char* controller;
  const char* limit;
  const char* usage;
  std::array<const char*, 3> reclaimable;  ///< Keys of memory.stat.
};

constexpr std::array<ControlGroupFiles, 2> kControlGroupVersions = {
    {{"memory",
      "/memory.limit_in_bytes",
      "/memory.usage_in_bytes",
      {"total_active_file", "total_inactive_file", "total_slab_reclaimable"}},
     {"", "/memory.max", "/memory.current", {"active_file", "inactive_file", "slab_reclaimable"}}}};

void narrow_to_group(MemoryRoom& room, const std::string& folder, const ControlGroupFiles& files) {
  const std::optional<std::int64_t> limit = number_in_file(folder + files.limit);
  if (!limit) return;
  std::int64_t used = number_in_file(folder + files.usage).value_or(0);
  if (*limit - used >= room.bytes) return;
  for (const char* key : files.reclaimable) {
    used -= number_in_file(folder + "/memory.stat", key).value_or(0);
  }
  narrow_room(room, *limit - std::max<std::int64_t>(used, 0), "the limit of this container or job");
}

std::optional<std::int64_t> memory_named_by_user() {
  constexpr std::int64_t kMostMib = std::int64_t{1} << 40U;
  const char* const text = std::getenv("SHARDSIM_MEMORY_MIB");
  if (text == nullptr || *text == 0) return std::nullopt;
  const std::int64_t mib = parse_id(text).value_or(0);
  if (mib > 0 && mib <= kMostMib) return mib * kKibBytes * kKibBytes;
  throw InputError("SHARDSIM_MEMORY_MIB cannot be " + excerpt(text),
                   "Give a whole number of MiB, such as 4096, or unset it.");
}

}  // namespace

std::int32_t usable_core_count(const std::string& root) {
  std::int64_t cores = std::max(std::thread::hardware_concurrency(), 1U);
  if (cpu_set_t allowed; ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    cores = CPU_COUNT(&allowed);
  }
  // Without a quota, the files say "max" or -1.
  const auto narrow = [&](std::istream& quota_file, std::istream& period_file) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (!(quota_file >> quota) || !(period_file >> period) || quota <= 0 || period <= 0) return;
    cores = std::min(cores, (quota - 1) / period + 1);
  };
  for (const std::string& folder : control_group_folders("", root)) {
    std::ifstream both(folder + "/cpu.max");
    narrow(both, both);
  }
  for (const std::string& folder : control_group_folders("cpu", root)) {
    std::ifstream quota(folder + "/cpu.cfs_quota_us");
    std::ifstream period(folder + "/cpu.cfs_period_us");
    narrow(quota, period);
  }
  return static_cast<std::int32_t>(cores);
}

MemoryRoom memory_room(const std::string& root) {
  MemoryRoom room;
  if (const std::optional<std::int64_t> bytes = memory_named_by_user()) {
    narrow_room(room, *bytes - resident_bytes(root), "SHARDSIM_MEMORY_MIB");
    return room;
  }
  if (const auto kib = number_in_file(root + "/proc/meminfo", "MemAvailable:")) {
    narrow_room(room, *kib * kKibBytes, "the machine's free memory");
  }
  for (const ControlGroupFiles& files : kControlGroupVersions) {
    for (const std::string& folder : control_group_folders(files.controller, root)) {
      narrow_to_group(room, folder, files);
    }
  }
  return room;
}

MemoryRoom address_room() {
  MemoryRoom room;
  const auto narrow_to_limit = [&](auto resource, const char* usage, const char* bound) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) return;
    narrow_room(room, static_cast<std::int64_t>(limit.rlim_cur) - own_status_bytes("", usage),
                bound);
  };
  narrow_to_limit(RLIMIT_AS, "VmSize:", "ulimit -v");
  narrow_to_limit(RLIMIT_DATA, "VmData:", "ulimit -d");
  return room;
}

std::int64_t resident_bytes(const std::string& root) { return own_status_bytes(root, "RssAnon:"); }

}  // namespace shardsim
