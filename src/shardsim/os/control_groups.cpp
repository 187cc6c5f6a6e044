#include "shardsim/os/control_groups.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace shardsim {

// A container often sees its own group at the mount's top, under a path that names it from outside.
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

}  // namespace shardsim
