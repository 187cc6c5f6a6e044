#include "shardsim/plan/planner.h"

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <utility>

#include "shardsim/core/names.h"
#include "shardsim/plan/constraints.h"
#include "shardsim/plan/replication.h"
#include "shardsim/plan/search.h"
#include "shardsim/plan/validation.h"

namespace shardsim {
namespace planning {
namespace {

/// The plainer type that would give the same shards at the same places, or else the cut's own.
ShardingType plainest_type(const TableCut& cut, World group) {
  const bool one_host = group.host_count() == 1;
  const bool one_block = cut.columns.size() == 1;
  if (one_block && (cut.rows.size() == 1 || group.size == 1)) {
    return cut.type == ShardingType::DataParallel || cut.type == ShardingType::RowWise
               ? cut.type
               : ShardingType::TableWise;
  }
  if (cut.type == ShardingType::GridShard && one_block) return ShardingType::TableRowWise;
  if (cut.type == ShardingType::TableColumnWise && one_host) return ShardingType::ColumnWise;
  return cut.type;
}

/// Every allowed type and, unless the table fixes its type, blocks of doubling widths.
std::vector<Option> enumerate_options(const EmbeddingsConfig& config, std::int64_t index,
                                      const ShardingPlan& plan, const SplitRule& rule) {
  const TableConfig& table = config.tables[index];
  const CostModel model(config, table, plan.world, plan.group);
  const std::vector<ShardingType> types =
      allowed_types(ConfigSection(table, index), table, plan.group);
  const bool fixed_blocks =
      table.sharding_type || !table.column_sizes.empty() || !table.ranks.empty();
  std::vector<Option> options;
  for (const ShardingType type : types) {
    for (std::int64_t width = min_partition_of(table);;) {
      TableCut cut = cut_table(table, type, width, plan.group, rule);
      const bool widest = fixed_blocks || cut.columns.size() == 1 || width >= table.embedding_dim;
      if (!widest) width = 2 * std::max(width, cut.columns.front().size());
      const ShardingType plainest = plainest_type(cut, plan.group);
      if (plainest == type || std::ranges::find(types, plainest) == types.end()) {
        options.push_back(make_option(std::move(cut), model, plan.group));
      }
      if (widest) break;
    }
  }
  return options;
}

std::string describe_bytes(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 0x1p30) return fmt::format("{} bytes ({:.2f} GiB)", bytes, size * 0x1p-30);
  if (size >= 0x1p20) return fmt::format("{} bytes ({:.2f} MiB)", bytes, size * 0x1p-20);
  return fmt::format("{} bytes", bytes);
}

/// The fullest rank in the memory that overflows, and the table that takes most of it.
struct Shortfall {
  bool on_device = true;
  Rank rank = 0;
  std::int64_t needed = 0;
  std::int64_t limit = 0;
  std::size_t table = 0;
  std::int64_t table_bytes = 0;
};

Shortfall find_shortfall(const Proposal& proposal, const MemoryLimits& limits) {
  const std::vector<Usage>& usage = proposal.partition.usage;
  const bool on_device =
      std::ranges::max(usage, {}, &Usage::device_bytes).device_bytes > limits.device_bytes;
  const auto bytes = on_device ? &Usage::device_bytes : &Usage::host_bytes;
  const auto fullest = std::ranges::max_element(usage, {}, bytes);
  Shortfall shortfall{on_device, static_cast<Rank>(fullest - usage.begin()), (*fullest).*bytes,
                      on_device ? limits.device_bytes : limits.host_bytes};
  for (std::size_t table = 0; table < proposal.chosen.size(); ++table) {
    const Option& option = *proposal.chosen[table];
    const auto ranks = ranks_of_lanes(option, proposal.partition.lane_ranks[table]);
    Usage here;
    for (std::size_t lane = 0; lane < option.lanes.size(); ++lane) {
      if (ranks[lane] == shortfall.rank) here = here + option.lanes[lane];
    }
    if (here.*bytes <= shortfall.table_bytes) continue;
    shortfall.table = table;
    shortfall.table_bytes = here.*bytes;
  }
  return shortfall;
}

std::string remedy_for(const Shortfall& shortfall, const TableConfig& table, ShardingType type,
                       const Topology& topology) {
  const double usable = shortfall.on_device ? 1 - topology.reserved_fraction : 1;
  const double gib = static_cast<double>(shortfall.needed) / usable * 0x1p-30;
  // Rounding to three digits loses at most half a percent.
  std::string remedy = fmt::format("Raise topology.{} to {:.3g}",
                                   shortfall.on_device ? "hbm_gib" : "ddr_gib", gib * 1.006);
  const bool constrained = table.sharding_type || !table.sharding_types.empty();
  if (!table.ranks.empty()) {
    remedy += ", or remove the table's ranks";
  } else if (constrained && type != ShardingType::RowWise) {
    remedy += ", or let the table be row_wise";
  } else {
    remedy += ", or shard over more ranks";
  }
  if (table.data_type == Precision::Fp32) remedy += ", or set its data_type to fp16";
  const bool in_host_memory = table.compute_kernel == ComputeKernel::FusedUvm ||
                              table.compute_kernel == ComputeKernel::FusedUvmCaching;
  if (!in_host_memory)
    remedy += ", or keep it in host memory with compute_kernel fused_uvm_caching";
  return remedy + ".";
}

ConfigError shortfall_error(const EmbeddingsConfig& config, const Proposal& proposal,
                            const MemoryLimits& limits) {
  const Shortfall shortfall = find_shortfall(proposal, limits);
  const TableConfig& table = config.tables[shortfall.table];
  const ShardingType type = proposal.chosen[shortfall.table]->cut.type;
  return {shortfall.on_device ? "topology.hbm_gib" : "topology.ddr_gib",
          fmt::format("table {:?} does not fit in the {} memory of rank {}, by {}: as {} it needs "
                      "{} there and other tables need {}, but tables may use {}",
                      table.name, shortfall.on_device ? "device" : "host", shortfall.rank,
                      describe_bytes(shortfall.needed - shortfall.limit), name_of(type),
                      describe_bytes(shortfall.table_bytes),
                      describe_bytes(shortfall.needed - shortfall.table_bytes),
                      describe_bytes(shortfall.limit)),
          remedy_for(shortfall, table, type, config.topology)};
}

}  // namespace
}  // namespace planning

ShardingPlan make_plan(const EmbeddingsConfig& config, World world, const SplitRule& rule) {
  validate(config, world);
  ShardingPlan plan{.world = world, .group = sharding_group_shape(config.replication, world)};

  std::vector<std::vector<planning::Option>> options;
  options.reserve(config.tables.size());
  for (std::int64_t index = 0; index < count_of(config.tables); ++index) {
    options.push_back(planning::enumerate_options(config, index, plan, rule));
  }
  const auto limits = planning::MemoryLimits::of(config.topology);
  const planning::Proposal best = planning::search(options, plan.group, limits);
  if (best.partition.rating.excess_bytes > 0) throw planning::shortfall_error(config, best, limits);

  plan.tables.reserve(config.tables.size());
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    const planning::Option& option = *best.chosen[index];
    const auto ranks = planning::ranks_of_lanes(option, best.partition.lane_ranks[index]);
    plan.tables.push_back(
        planning::place_cut(config.tables[index], option.cut, ranks, world, rule));
  }
  return plan;
}

}  // namespace shardsim
