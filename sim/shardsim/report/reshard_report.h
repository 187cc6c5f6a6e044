#pragma once

#include <cstddef>
#include <string>

#include "shardsim/io/reshard.h"
#include "shardsim/report/page.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

struct ReshardReport {
  Scenario target;
  ShardingPlan plan;
  ReshardOptions options;
  ReshardResult result;

  [[nodiscard]] const std::string& table_name(std::size_t table) const {
    return target.embeddings.tables[table].name;
  }
};

void add_reshard_report(Page& page, const ReshardReport& report);
[[nodiscard]] std::string reshard_json(const ReshardReport& report);

}  // namespace shardsim::sim
