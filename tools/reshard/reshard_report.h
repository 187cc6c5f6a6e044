#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/checkpoint/reshard.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

enum class ReshardOutput : std::uint8_t {
  Native,
  Torch,    ///< A folder of torch.distributed.checkpoint.
  Serving,  ///< One file with the state dict of the unsharded TorchRec model.
};

struct ReshardReport {
  ReshardOutput output = ReshardOutput::Native;
  Scenario target;
  ShardingPlan plan;
  ReshardOptions options;
  ReshardResult result;
  // The rest is not for native output.
  std::vector<std::string> warnings;  ///< Those of the conversions.
  std::int64_t carried_count = 0;     ///< Entries of a torch folder that belong to no table.
  std::int64_t tensor_count = 0;      ///< In a serving file.
  std::vector<std::string> left_out;  ///< What was saved beside the model that it holds.

  [[nodiscard]] const std::string& table_name(std::size_t table) const {
    return target.embeddings.tables[table].name;
  }
};

void add_reshard_report(Page& page, const ReshardReport& report);
[[nodiscard]] Json reshard_json(const ReshardReport& report);

}  // namespace shardsim::sim
