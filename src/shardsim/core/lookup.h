#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/core/config.h"

namespace shardsim {

/// One feature read from one table. Everything that holds a value per lookup (outputs, gradients,
/// observations) keeps the order of `lookups_of`, whatever the plan.
struct Lookup {
  std::int32_t table = 0;
  std::int32_t feature_index = 0;  ///< Among the table's features.
  std::string feature;
  std::string output_name;  ///< The feature, or "feature@table" if several tables read it.
};

/// The table's feature names, or its own name if it lists none.
[[nodiscard]] std::vector<std::string> features_of(const TableConfig& table);

/// Table by table in the config's order, and within a table feature by feature.
[[nodiscard]] std::vector<Lookup> lookups_of(const std::vector<TableConfig>& tables);

}  // namespace shardsim
