#include "shardsim/plan/config_section.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

namespace shardsim::planning {

ConfigSection ConfigSection::within(std::string_view prefix) const {
  ConfigSection section = *this;
  section.prefix_ = prefix;
  return section;
}

ConfigError ConfigSection::error(std::string_view key, const std::string& cause,
                                 std::string remedy) const {
  if (table_ == nullptr) return {fmt::format("{}{}", prefix_, key), cause, std::move(remedy)};
  return {fmt::format("tables[{}].{}{}", index_, prefix_, key),
          fmt::format("table {:?}: {}", table_->name, cause), std::move(remedy)};
}

void ConfigSection::require_at_least(std::string_view key, std::int64_t value,
                                     std::int64_t least) const {
  if (value >= least) return;
  throw error(key, fmt::format("{}{} is {}, which is too small", prefix_, key, value),
              fmt::format("Use {} or more.", least));
}

void ConfigSection::require_between(std::string_view key, std::int64_t value, std::int64_t least,
                                    std::int64_t most) const {
  if (least <= value && value <= most) return;
  throw error(key, fmt::format("{}{} is {}, which is out of range", prefix_, key, value),
              fmt::format("Use a value from {} to {}.", least, most));
}

void ConfigSection::require_number(std::string_view key, double value, bool legal,
                                   std::string_view expected) const {
  if (legal && std::isfinite(value)) return;
  throw error(key, fmt::format("{}{} is {:g}", prefix_, key, value),
              fmt::format("Use {}.", expected));
}

void ConfigSection::require_positive(std::string_view key, double value) const {
  require_number(key, value, value > 0, "a finite number above 0");
}

void ConfigSection::require_not_negative(std::string_view key, double value) const {
  require_number(key, value, value >= 0, "a finite number that is 0 or more");
}

void ConfigSection::require_distinct_names(std::string_view key,
                                           const std::vector<std::string>& names) const {
  if (std::ranges::any_of(names, &std::string::empty)) {
    throw error(key, fmt::format("{} has an empty name", key), "Name every feature.");
  }
  const std::int64_t repeat = find_repeat(names, [](std::string_view name) { return name; });
  if (repeat < 0) return;
  throw error(key, fmt::format("{} lists {:?} twice", key, names[repeat]),
              "List each feature once.");
}

}  // namespace shardsim::planning
