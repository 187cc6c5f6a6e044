#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/error.h"
#include "shardsim/core/index.h"

namespace shardsim::planning {

/// A part of a config, such as one table's optimizer, that words its own errors. It builds no text
/// until one is needed, because every rank validates.
class ConfigSection {
 public:
  /// `prefix` is empty or ends in a dot.
  explicit ConfigSection(std::string_view prefix) : prefix_(prefix) {}
  ConfigSection(const TableConfig& table, std::int64_t index) : table_(&table), index_(index) {}

  /// The section at `prefix` within the same table.
  [[nodiscard]] ConfigSection within(std::string_view prefix) const;

  [[nodiscard]] ConfigError error(std::string_view key, const std::string& cause,
                                  std::string remedy) const;

  void require_at_least(std::string_view key, std::int64_t value, std::int64_t least) const;
  void require_between(std::string_view key, std::int64_t value, std::int64_t least,
                       std::int64_t most) const;
  /// Throws unless `legal` holds and the value is finite. `expected` completes "Use ...".
  void require_number(std::string_view key, double value, bool legal,
                      std::string_view expected) const;
  void require_positive(std::string_view key, double value) const;
  void require_not_negative(std::string_view key, double value) const;
  /// For a list of features.
  void require_distinct_names(std::string_view key, const std::vector<std::string>& names) const;

 private:
  const TableConfig* table_ = nullptr;
  std::int64_t index_ = 0;
  std::string_view prefix_;
};

/// The position of a name that repeats an earlier one, or -1.
template <typename Items, typename GetName>
[[nodiscard]] std::int64_t find_repeat(const Items& items, GetName get_name) {
  if (items.size() < 2) return -1;
  std::vector<std::pair<std::string_view, std::int64_t>> names;
  names.reserve(items.size());
  for (const auto& item : items) names.emplace_back(get_name(item), count_of(names));
  std::ranges::sort(names);
  const auto first = std::ranges::adjacent_find(
      names, [](const auto& a, const auto& b) { return a.first == b.first; });
  return first == names.end() ? -1 : first[1].second;
}

/// Throws ConfigError unless the table's ranks and explicit sizes make sense under some type.
void validate_sharding_keys(const ConfigSection& section, const TableConfig& table, World world,
                            World group);

/// The types that the table names, or else all, less those that its other keys rule out. Throws
/// ConfigError if that leaves none. Requires keys that validate_sharding_keys accepts.
[[nodiscard]] std::vector<ShardingType> allowed_types(const ConfigSection& section,
                                                      const TableConfig& table, World group);

}  // namespace shardsim::planning
