#pragma once

#include <optional>
#include <string>

#include "shardsim/checks/model_under_test.h"
#include "shardsim/core/observer.h"

namespace shardsim::sim::checks {

/// How a table's shards depart from what its sharding type and its keys promise, if they do. It
/// follows the tensor's name. Requires weights that tile the table within `replica`'s ranks.
[[nodiscard]] std::optional<std::string> broken_plan_rule(const ModelUnderTest& tested,
                                                          const TensorLayout& weight,
                                                          std::int32_t replica);

}  // namespace shardsim::sim::checks
