#include "shardsim/core/lookup.h"

#include <map>

namespace shardsim {

std::vector<std::string> features_of(const TableConfig& table) {
  return table.feature_names.empty() ? std::vector{table.name} : table.feature_names;
}

std::vector<Lookup> lookups_of(const std::vector<TableConfig>& tables) {
  std::vector<Lookup> lookups;
  std::map<std::string, int> reader_counts;
  for (std::int32_t table = 0; table < count_of(tables); ++table) {
    std::int32_t feature_index = 0;
    for (const std::string& feature : features_of(tables[table])) {
      lookups.push_back({table, feature_index++, feature, feature});
      ++reader_counts[feature];
    }
  }
  for (Lookup& lookup : lookups) {
    if (reader_counts[lookup.feature] > 1) lookup.output_name += "@" + tables[lookup.table].name;
  }
  return lookups;
}

}  // namespace shardsim
