#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// What Linux's control groups, of either version, allow this process. `root` is where /proc and
// /sys are.
namespace shardsim {

/// The folders of the process's group and of those around it, innermost first. `controller` names a
/// hierarchy of version 1, such as "memory", or is empty for that of version 2.
[[nodiscard]] std::vector<std::string> control_group_folders(std::string_view controller,
                                                             const std::string& root = "");

/// The cores that the process may run on, or fewer if its container's quota of time amounts to
/// fewer.
[[nodiscard]] std::int32_t usable_core_count(const std::string& root = "");

}  // namespace shardsim
