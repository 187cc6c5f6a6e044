#include "tools/plan/plan_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/replication.h"
#include "shardsim/report/shard_map.h"

namespace shardsim::sim {
namespace {

TableSummary summarize_plan(const TableConfig& config, const TablePlan& plan,
                            const std::vector<Rank>& first_group) {
  TableSummary table{.name = config.name,
                     .sharding_type = plan.sharding_type,
                     .global_size = {plan.row_count, plan.column_count}};
  const bool spans_world = plan.sharding_type == ShardingType::DataParallel;
  for (const Shard& shard : plan.shards) {
    table.shards.push_back({.rank = spans_world ? shard.rank : first_group[shard.rank],
                            .offsets = {shard.rows.begin, shard.columns.begin},
                            .sizes = {shard.rows.size(), shard.columns.size()}});
    if (config.managed_collision) table.zch_sizes.push_back(shard.zch_slots.size());
  }
  return table;
}

TextRow load_titles(std::vector<std::string> titles) {
  const std::int64_t left_count = count_of(titles);
  titles.insert(titles.end(), {"shards", "device", "host", "input", "output", "time"});
  return title_row(titles, left_count);
}

std::vector<std::string> load_figures(const Load& load) {
  return {std::to_string(load.shard_count), as_bytes(load.device_bytes),
          as_bytes(load.host_bytes),        as_bytes(load.input_bytes),
          as_bytes(load.output_bytes),      as_duration(load.milliseconds / 1e3)};
}

TextRow load_row(std::vector<Cell> labels, const Load& load) {
  for (std::string& text : load_figures(load)) labels.push_back(figure(std::move(text)));
  return {std::move(labels)};
}

void add_table_loads(Page& page, const PlanReport& report) {
  page.heading("Tables", "summed over the ranks; * marks the planner's choice");
  std::vector<TextRow> rows = {load_titles({"table", "sharding", "kernel"})};
  for (std::size_t i = 0; i < report.estimate.tables.size(); ++i) {
    const TableConfig& config = report.config.tables[i];
    const TableEstimate& table = report.estimate.tables[i];
    const char* mark = config.sharding_type ? "" : "*";
    rows.push_back(load_row({{config.name},
                             {std::string(name_of(table.sharding_type)) + mark},
                             {std::string(name_of(table.compute_kernel))}},
                            table.load));
  }
  page.table(rows);
}

void add_rank_loads(Page& page, const std::vector<Load>& loads) {
  page.heading("Ranks", "each of them, per step of the embeddings");
  std::vector<TextRow> rows = {load_titles({"rank"})};
  for (Rank first = 0; first < count_of(loads);) {
    const std::vector<std::string> figures = load_figures(loads[first]);
    std::vector<Rank> alike;
    for (Rank rank = first; rank < count_of(loads) && load_figures(loads[rank]) == figures;
         ++rank) {
      alike.push_back(rank);
    }
    rows.push_back(load_row({{as_ranges(alike)}}, loads[first]));
    first = alike.back() + 1;
  }
  page.table(rows);
}

void add_pools(Page& page, const PlanReport& report) {
  page.heading("Pools", "an entry takes memory once it is written");
  std::vector<TextRow> rows = {
      title_row({"pool", "sharding", "ranks", "device", "rows on each"}, 4)};
  for (const PlannedPool& pool : report.pools) {
    std::map<std::pair<std::string, std::int64_t>, std::vector<Rank>> alike;
    for (Rank rank = 0; rank < report.world.size; ++rank) {
      const std::size_t shard = rank % pool.plan.shards.size();
      const std::optional<DeviceId>& device = pool.plan.devices[shard];
      alike[{device ? to_string(*device) : "the rank's own", pool.plan.shards[shard].size()}]
          .push_back(rank);
    }
    for (const auto& [place, ranks] : alike) {
      rows.push_back({{{pool.config.name},
                       {std::string(name_of(pool.config.sharding_type))},
                       {as_ranges(ranks)},
                       {place.first},
                       figure(std::to_string(place.second))}});
    }
  }
  page.table(rows);
}

}  // namespace

PlanReport make_plan_report(const Scenario& scenario) {
  PlanReport report{scenario.path, world_of(scenario), embeddings_of(scenario)};
  const ShardingPlan plan = make_plan(report.config, report.world);
  const std::vector<Rank> group = sharding_group_of(report.config.replication, report.world, 0);
  for (std::size_t i = 0; i < plan.tables.size(); ++i) {
    report.tables.push_back(summarize_plan(report.config.tables[i], plan.tables[i], group));
  }
  report.estimate = estimate_plan(report.config, plan);
  for (const PoolConfig& pool : scenario.pools) {
    report.pools.push_back({pool, plan_pool(pool, report.world)});
  }
  return report;
}

void add_plan_report(Page& page, const PlanReport& report) {
  const std::vector<Load>& loads = report.estimate.ranks;
  page.heading(report.scenario, counted(report.world.size, "rank") + " on " +
                                    counted(report.world.host_count(), "host"));
  if (!report.pools.empty()) add_pools(page, report);
  if (report.tables.empty()) return;
  page.heading("Shards");
  add_shard_map(page, report.tables, report.world.size);
  add_table_loads(page, report);
  add_rank_loads(page, loads);

  const auto slowest = std::ranges::max_element(loads, {}, &Load::milliseconds);
  const auto fullest = std::ranges::max_element(loads, {}, &Load::device_bytes);
  page.blank_line();
  page.line({{"Estimated, not measured: ", Tone::Heading},
             {fmt::format("{} a step (rank {}), at most {} on a device (rank {})",
                          as_duration(slowest->milliseconds / 1e3), slowest - loads.begin(),
                          as_bytes(fullest->device_bytes), fullest - loads.begin())}});
  page.line({{"That is the embeddings alone, without the dense layers or the loading of data."}});
}

}  // namespace shardsim::sim
