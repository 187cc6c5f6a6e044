#include <fmt/core.h>

#include <algorithm>

#include "shardsim/scenario/format/keys.h"
#include "shardsim/scenario/suggest.h"

namespace shardsim {

SHARDSIM_DEFINE_NAMES(sim::WriteFault, "none", "failed_write", "short_write", "crash")

}  // namespace shardsim

namespace shardsim::sim {
namespace {

void resumed_table_keys(Section& keys, ResumedTable& table) {
  keys.required("name", table.name);
  keys.field("sharding_type", table.sharding_type, std::nullopt);
  keys.field("ranks", table.ranks, {});
  keys.field("min_partition", table.min_partition, 0);
  keys.field("row_sizes", table.row_sizes, {});
  keys.field("row_capacities", table.row_capacities, {});
  keys.field("column_sizes", table.column_sizes, {});
  keys.field("compute_kernel", table.compute_kernel, std::nullopt);
  keys.field("storage", table.storage, std::nullopt);
}

/// Errors in the new plan then point at [checkpoint] and not at the keys that it replaced.
void relocate_plan_keys(Scenario& scenario, const std::string& from, const std::string& to,
                        std::initializer_list<const char*> keys) {
  for (const char* key : keys) scenario.locations[to + key] = location_of(scenario, from + key);
}

void place_anew(Scenario& scenario, const ResumedTable& resumed, std::size_t index) {
  std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const std::string path = fmt::format("checkpoint.tables[{}].", index);
  const auto table = std::ranges::find(tables, resumed.name, &TableConfig::name);
  if (table == tables.end()) {
    std::vector<std::string> names(tables.size());
    std::ranges::transform(tables, names.begin(), &TableConfig::name);
    throw InputError(fmt::format("there is no table {:?}", resumed.name),
                     suggest_name(resumed.name, names), location_of(scenario, path + "name"));
  }
  table->sharding_type = resumed.sharding_type;
  table->sharding_types.clear();
  table->ranks = resumed.ranks;
  table->min_partition = resumed.min_partition;
  table->row_sizes = resumed.row_sizes;
  table->row_capacities = resumed.row_capacities;
  table->column_sizes = resumed.column_sizes;
  table->compute_kernel = resumed.compute_kernel.value_or(table->compute_kernel);
  table->storage = resumed.storage.value_or(table->storage);
  relocate_plan_keys(
      scenario, path, fmt::format("tables[{}].", table - tables.begin()),
      {"sharding_type", "ranks", "min_partition", "row_sizes", "row_capacities", "column_sizes"});
}

std::vector<std::int64_t> same_global_batch(const Scenario& scenario, std::int32_t world_size) {
  std::int64_t total = 0;
  for (Rank rank = 0; rank < scenario.world_size; ++rank) total += batch_size_of(scenario, rank);
  std::vector<std::int64_t> sizes(world_size, total / world_size);
  for (Rank rank = 0; rank < total % world_size; ++rank) ++sizes[rank];
  return sizes;
}

}  // namespace

void checkpoint_keys(Section& top, Scenario& scenario) {
  top.optional_child(
      "checkpoint", scenario.checkpoint, [](Section& keys, CheckpointConfig& config) {
        keys.field("after_step", config.after_step, 0, {.max = 1e12});
        keys.field("world_size", config.world_size, 0, {0, kMaxWorldSize});
        keys.field("local_world_size", config.local_world_size, std::nullopt);
        keys.field("sharding_group_size", config.sharding_group_size, std::nullopt);
        keys.field("write_fault", config.write_fault, WriteFault::None);
        keys.only_when(config.write_fault != WriteFault::None, "there is a write_fault",
                       [&] { keys.field("fault_operation", config.fault_operation, 0); });
        keys.field("reshard", config.reshard, false);
        keys.list("tables", config.tables,
                  [&](Section& own, std::size_t i) { resumed_table_keys(own, config.tables[i]); });
      });
}

Scenario resumed_scenario(const Scenario& scenario) {
  const CheckpointConfig& config = scenario.checkpoint.value();
  const std::int64_t done = config.after_step + 1;
  if (done < 1 || done > step_count_of(scenario)) {
    throw InputError(fmt::format("checkpoint.after_step is {}, but the run has {} steps",
                                 config.after_step, step_count_of(scenario)),
                     "Name one of the steps, counting from 0.",
                     location_of(scenario, "checkpoint.after_step"));
  }
  Scenario resumed =
      with_world(scenario, config.world_size > 0 ? config.world_size : scenario.world_size);
  resumed.checkpoint.reset();
  for (Rank* rank : {&resumed.faults.slow_rank, &resumed.faults.dead_rank}) {
    if (*rank >= resumed.world_size) *rank = -1;
  }
  resumed.local_world_size = config.local_world_size.value_or(resumed.local_world_size);
  std::int32_t& group_size = resumed.embeddings.replication.sharding_group_size;
  group_size = config.sharding_group_size.value_or(group_size);
  relocate_plan_keys(resumed, "checkpoint.", "", {"world_size", "local_world_size"});
  relocate_plan_keys(resumed, "checkpoint.", "replication.", {"sharding_group_size"});
  for (std::size_t i = 0; i < config.tables.size(); ++i) place_anew(resumed, config.tables[i], i);

  resumed.steps = step_count_of(scenario) - done;
  if (!scenario.batches.empty()) {
    // The second plan is made for this size if no literal batch is left.
    resumed.batch_sizes = {embeddings_of(scenario).topology.batch_size};
  } else if (resumed.world_size != scenario.world_size) {
    resumed.batch_sizes = same_global_batch(scenario, resumed.world_size);
  }
  std::erase_if(resumed.batches, [&](const LiteralBatch& batch) { return batch.step < done; });
  for (LiteralBatch& batch : resumed.batches) batch.step -= done;
  if (resumed.steps == 0) resumed.data = {.tables = scenario.data.tables};
  return resumed;
}

}  // namespace shardsim::sim
