#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardsim::sim {

/// The candidate that `name` is most likely a slip for, if any is close. Case does not count.
[[nodiscard]] std::optional<std::string> nearest_name(std::string_view name,
                                                      std::span<const std::string_view> candidates);
[[nodiscard]] std::optional<std::string> nearest_name(std::string_view name,
                                                      std::span<const std::string> candidates);

/// A remedy for an unknown name: `Did you mean "x"?`, or else `Choose from: a, b, c.`
[[nodiscard]] std::string suggest_name(std::string_view name,
                                       std::span<const std::string_view> candidates);
[[nodiscard]] std::string suggest_name(std::string_view name,
                                       std::span<const std::string> candidates);

}  // namespace shardsim::sim
