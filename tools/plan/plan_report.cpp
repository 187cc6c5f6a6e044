#include "tools/plan/plan_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/replication.h"
#include "shardsim/report/document.h"
#include "shardsim/report/html/drawing.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/shard_map.h"

namespace shardsim::sim {
namespace {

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

Json with_load(Json json, const Load& load) {
  json.update({{"shards", load.shard_count},
               {"device_bytes", load.device_bytes},
               {"host_bytes", load.host_bytes},
               {"input_bytes", load.input_bytes},
               {"output_bytes", load.output_bytes},
               {"milliseconds", load.milliseconds}});
  return json;
}

Json pool_json(const PlannedPool& pool) {
  Json shards = Json::array();
  for (const Range rows : pool.plan.shards) {
    const std::optional<DeviceId>& device = pool.plan.devices[shards.size()];
    shards.push_back({{"offset", rows.begin},
                      {"size", rows.size()},
                      {"device", device ? Json(to_string(*device)) : Json()}});
  }
  return {{"name", pool.config.name},
          {"sharding_type", name_of(pool.config.sharding_type)},
          {"shards", std::move(shards)}};
}

Json estimate_json(const PlanReport& report) {
  Json ranks = Json::array();
  for (const Load& load : report.estimate.ranks) {
    ranks.push_back(with_load({{"rank", ranks.size()}}, load));
  }
  Json tables = Json::array();
  for (const TableEstimate& table : report.estimate.tables) {
    const TableConfig& config = report.config.tables[tables.size()];
    tables.push_back(with_load({{"name", config.name},
                                {"sharding_type", name_of(table.sharding_type)},
                                {"chosen_by_planner", !config.sharding_type},
                                {"compute_kernel", name_of(table.compute_kernel)}},
                               table.load));
  }
  return {{"step_milliseconds", report.estimate.step_milliseconds()},
          {"ranks", std::move(ranks)},
          {"tables", std::move(tables)}};
}

// What another library needs, beyond "tables", to take the plan over.
Json placements_json(const PlanReport& report) {
  Json placements = Json::array();
  for (const TableEstimate& estimate : report.estimate.tables) {
    const TableConfig& config = report.config.tables[placements.size()];
    const TableSummary& table = report.tables[placements.size()];
    const bool is_cached = estimate.compute_kernel == ComputeKernel::FusedUvmCaching;
    placements.push_back(
        {{"name", config.name},
         {"sharding_type", name_of(table.sharding_type)},
         {"compute_kernel", name_of(estimate.compute_kernel)},
         {"ranks", array_of(table.shards, [](const Tile& tile) { return tile.rank; })},
         {"cache_load_factor", is_cached ? Json(config.cache_load_factor) : Json()},
         {"pooling", name_of(config.pooling)},
         {"weighted", config.weighted},
         {"managed_collision",
          config.managed_collision ? Json(name_of(config.managed_collision->kind)) : Json()}});
  }
  return placements;
}

void add_groups(const EmbeddingsConfig& config, World shape, Json& drawing) {
  drawing["local_size"] = shape.local_size;
  if (sharding_group_shape(config.replication, shape).size == shape.size) return;
  for (const Rank member : replica_group_of(config.replication, shape, WorldRank{0})) {
    drawing["groups"].push_back(sharding_group_of(config.replication, shape, WorldRank{member}));
  }
}

void add_estimates(const PlanReport& plan, Json& drawing) {
  Json& loads = drawing["loads"];
  for (const Load& load : plan.estimate.ranks) {
    loads["device_bytes"].push_back(load.device_bytes);
    loads["host_bytes"].push_back(load.host_bytes);
    loads["input_bytes"].push_back(load.input_bytes);
    loads["output_bytes"].push_back(load.output_bytes);
    loads["milliseconds"].push_back(static_cast<float>(load.milliseconds));
  }
  const Topology& topology = plan.config.topology;
  if (topology.hbm_bytes) {
    loads["device_limit"] =
        static_cast<double>(*topology.hbm_bytes) * (1 - topology.reserved_fraction);
  }
  if (topology.ddr_bytes) loads["host_limit"] = *topology.ddr_bytes;
  for (std::size_t table = 0; table < plan.estimate.tables.size(); ++table) {
    const TableEstimate& estimate = plan.estimate.tables[table];
    Json& data = drawing["tables"][table];
    data["kernel"] = name_of(estimate.compute_kernel);
    data["bytes"] = saturating_add(estimate.load.device_bytes, estimate.load.host_bytes);
    if (!plan.config.tables[table].sharding_type) data["by_planner"] = true;
  }
}

void add_pool_tables(const PlanReport& plan, Json& drawing) {
  for (const PlannedPool& pool : plan.pools) {
    std::vector<Tile> shards;
    for (Rank rank = 0; rank < plan.world.size; ++rank) {
      const Range rows = pool.plan.shards[rank % pool.plan.shards.size()];
      shards.push_back({rank, {rows.begin, 0}, {rows.size(), 1}});
    }
    drawing["tables"].push_back({{"name", pool.config.name},
                                 {"type", name_of(pool.config.sharding_type)},
                                 {"size", html::exact({pool.plan.shards.back().end, 1})},
                                 {"runs", html::runs_of(shards)},
                                 {"pool_period", pool.plan.shards.size()}});
  }
}

// `tables` are the drawings of the planned or the published tables.
Json shards_drawing(const PlanReport& plan, Json tables) {
  const bool has_estimates = !tables.empty() && plan.tables.size() == tables.size();
  Json drawing = {{"tables", std::move(tables)}};
  add_groups(plan.config, plan.world, drawing);
  if (has_estimates) add_estimates(plan, drawing);
  add_pool_tables(plan, drawing);
  return drawing;
}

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

}  // namespace

void add_plan_report(Page& page, const PlanReport& report) {
  const std::vector<Load>& loads = report.estimate.ranks;
  page.heading(report.scenario, counted(report.world.size, "rank") + " on " +
                                    counted(report.world.host_count(), "host"));
  if (!report.pools.empty()) add_pools(page, report);
  if (report.tables.empty()) return;
  const std::int32_t group_size = report.config.replication.sharding_group_size;
  const std::int32_t replicas = group_size > 0 ? report.world.size / group_size : 1;
  page.heading("Shards", replicas == 1 ? ""
                                       : fmt::format("of the first of {} replicas, each on {}",
                                                     replicas, counted(group_size, "rank")));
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

Json plan_json(const PlanReport& report) {
  const std::int32_t group_size = report.config.replication.sharding_group_size;
  return json_document(true,
                       {{"scenario", report.scenario},
                        {"world_size", report.world.size},
                        {"local_world_size", report.world.local_size},
                        {"tables", array_of(report.tables, table_json)},
                        {"sharding_group_size", group_size > 0 ? group_size : report.world.size},
                        {"placements", placements_json(report)},
                        {"pools", array_of(report.pools, pool_json)},
                        {"estimate", estimate_json(report)}});
}

std::string plan_html(const PlanReport& report) {
  Page plain(Style{});
  add_plan_report(plain, report);
  // The drawing has all that the page shows, and is far smaller than the document.
  return html::page_of({{"world_size", report.world.size}, {"drawing", plan_drawing(report)}},
                       {{"command", "plan"}, {"subject", report.scenario}}, plain);
}

Json plan_drawing(const PlanReport& report) {
  return shards_drawing(report, array_of(report.tables, html::table_drawing));
}

Json published_drawing(const Verdict& verdict, const PlanReport& plan) {
  Json tables = Json::array();
  for (const TableSummary& table : verdict.tables) {
    const auto has_it = [&](const Finding& finding) {
      return finding.table == table.name && is_about_layouts(finding);
    };
    const TableConfig& config = plan.config.tables[tables.size()];
    const html::Size size = {config.num_embeddings, config.embedding_dim};
    Json drawn = html::table_drawing(table);
    drawn["size"] = html::exact(size);
    if (std::ranges::any_of(verdict.findings, has_it)) {
      drawn["flaws"] = html::flaws_drawing(table.shards, table.sharding_type, size);
    }
    tables.push_back(std::move(drawn));
  }
  Json drawing = shards_drawing(plan, std::move(tables));
  html::add_places(verdict.findings, drawing);
  return drawing;
}

PlanReport plan_scenario(const Scenario& scenario) {
  PlanReport report{scenario.path, world_of(scenario), embeddings_of(scenario)};
  const ShardingPlan plan = make_plan(report.config, report.world);
  const std::vector<Rank> group =
      sharding_group_of(report.config.replication, report.world, WorldRank{0});
  for (std::size_t i = 0; i < plan.tables.size(); ++i) {
    report.tables.push_back(summarize_plan(report.config.tables[i], plan.tables[i], group));
  }
  report.estimate = estimate_plan(report.config, plan);
  for (const PoolConfig& pool : scenario.pools) {
    report.pools.push_back({pool, plan_pool(pool, report.world)});
  }
  return report;
}

PlanReport plan_behind(const Verdict& verdict, const Scenario& scenario) {
  if (verdict.target.empty()) return plan_scenario(scenario);
  return {scenario.path, world_of(scenario), scenario.embeddings};
}

}  // namespace shardsim::sim
