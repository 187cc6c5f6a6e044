#include "shardsim/report/html/world_data.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/replication.h"
#include "shardsim/report/html/timeline_excerpt.h"
#include "shardsim/report/verdict_lines.h"
#include "tools/torchrec/cover_flaws.h"

namespace shardsim::sim::html {
namespace {

using Size = std::array<std::int64_t, 2>;

/// A script reads numbers as doubles, so a large one travels as text.
Data exact(std::int64_t value) {
  constexpr std::int64_t kMostExact = std::int64_t{1} << 53U;
  return -kMostExact < value && value < kMostExact ? Data(value) : Data(std::to_string(value));
}

Data exact(Size pair) { return Data::array({exact(pair[0]), exact(pair[1])}); }

/// 0 or 1 if `next` is like `shard` and follows it on that axis, 2 if it is a copy, and else -1.
int succession_of(const Tile& shard, const Tile& next) {
  if (next.sizes != shard.sizes) return -1;
  for (const int axis : {0, 1}) {
    Size after = shard.offsets;
    after[axis] = saturating_add(after[axis], shard.sizes[axis]);
    if (next.offsets == after) return axis;
  }
  return next.offsets == shard.offsets ? 2 : -1;
}

/// Each run is [count, succession, first rank, rank stride, offsets, sizes]. An evenly cut table
/// takes one or two on any number of ranks.
Data runs_of(std::span<const Tile> shards) {
  Data runs = Data::array();
  const auto link_to = [&](std::size_t at) {
    return std::pair(succession_of(shards[at - 1], shards[at]),
                     std::int64_t{shards[at].rank} - shards[at - 1].rank);
  };
  for (std::size_t first = 0, end = 0; first < shards.size(); first = end) {
    end = first + 1;
    const auto link = end < shards.size() ? link_to(end) : decltype(link_to(0))(-1, 0);
    while (link.first >= 0 && end < shards.size() && link_to(end) == link) ++end;
    const Tile& shard = shards[first];
    runs.push_back({end - first, link.first, shard.rank, link.second, exact(shard.offsets),
                    exact(shard.sizes)});
  }
  return runs;
}

Data flaws_data(std::span<const Tile> shards, ShardingType type, std::optional<Size> size) {
  constexpr std::array<const char*, 3> kKinds = {"gap", "overlap", "beyond"};
  if (type == ShardingType::DataParallel && !shards.empty()) shards = shards.first(1);
  Data flaws = Data::array();
  for (const targets::Flaw& flaw : targets::flaws_of(shards, size)) {
    flaws.push_back({{"kind", kKinds[static_cast<std::size_t>(flaw.kind)]},
                     {"rows", exact({flaw.rows.begin, flaw.rows.end})},
                     {"columns", exact({flaw.columns.begin, flaw.columns.end})},
                     {"shards", flaw.shards}});
  }
  return flaws;
}

Data table_data(const TableSummary& table) {
  Data data = {{"name", table.name},
               {"type", name_of(table.sharding_type)},
               {"size", exact(table.global_size)},
               {"runs", runs_of(table.shards)}};
  for (const std::int64_t slots : table.zch_sizes) data["zch"].push_back(exact(slots));
  const TableActivity& activity = table.activity;
  if (activity.ids > 0) {
    data["activity"] = {{"ids", activity.ids},
                        {"hits", activity.hits},
                        {"misses", activity.misses},
                        {"evictions", activity.evictions}};
  }
  return data;
}

Data view_data(const TensorView& view) {
  const TensorLayout& layout = view.layout;
  Data held = Data::array();
  for (const HeldTile& tile : layout.held) held.push_back({tile.shard, exact(tile.sizes)});
  return {{"rank", view.rank},
          {"name", layout.name},
          {"size", exact(view.configured_size)},
          {"published_size", exact(layout.global_size)},
          {"runs", runs_of(layout.shards)},
          {"held", std::move(held)},
          {"flaws", flaws_data(layout.shards, layout.sharding_type, view.configured_size)}};
}

Data findings_data(std::span<const Finding> findings, std::int64_t most) {
  Data list = Data::array();
  for (const Finding& finding : findings.first(std::min(most, count_of(findings)))) {
    Data data = {{"check", finding.check},
                 {"message", finding.message},
                 {"step", finding.step},
                 {"ranks", finding.ranks},
                 {"table", finding.table}};
    if (const std::optional<Element>& element = finding.element) {
      data["element"] = {{"tensor", element->tensor},
                         {"at", exact({element->row, element->column})}};
    }
    list.push_back(std::move(data));
  }
  return list;
}

template <typename Note>
Data warnings_data(const std::vector<Note>& warnings, std::int64_t most) {
  Data list = Data::array();
  for (const Note& warning : std::span(warnings).first(std::min(most, count_of(warnings)))) {
    list.push_back(
        {{"kind", warning.kind}, {"message", warning.message}, {"table", warning.table}});
  }
  return list;
}

void add_groups(const EmbeddingsConfig& config, World shape, Data& world) {
  world["local_size"] = shape.local_size;
  if (sharding_group_shape(config.replication, shape).size == shape.size) return;
  for (const Rank member : replica_group_of(config.replication, shape, 0)) {
    world["groups"].push_back(sharding_group_of(config.replication, shape, member));
  }
}

void add_estimates(const PlanReport& plan, Data& world) {
  Data& loads = world["loads"];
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
    Data& data = world["tables"][table];
    data["kernel"] = name_of(estimate.compute_kernel);
    data["bytes"] = saturating_add(estimate.load.device_bytes, estimate.load.host_bytes);
    if (!plan.config.tables[table].sharding_type) data["by_planner"] = true;
  }
}

void add_pool_tables(const PlanReport& plan, Data& world) {
  for (const PlannedPool& pool : plan.pools) {
    std::vector<Tile> shards;
    for (Rank rank = 0; rank < plan.world.size; ++rank) {
      const Range rows = pool.plan.shards[rank % pool.plan.shards.size()];
      shards.push_back({rank, {rows.begin, 0}, {rows.size(), 1}});
    }
    world["tables"].push_back({{"name", pool.config.name},
                               {"type", name_of(pool.config.sharding_type)},
                               {"size", exact({pool.plan.shards.back().end, 1})},
                               {"runs", runs_of(shards)},
                               {"pool_period", pool.plan.shards.size()}});
  }
}

/// Each span is [kind, rank, lane, stream, label, step, begin, end, state, is blamed, received
/// bytes, awaited lane], with the two names as positions in "names".
Data timeline_data(const TimelineExcerpt& excerpt) {
  std::vector<std::string> names;
  const auto number_of = [&](const std::string& name) {
    const auto number = std::ranges::find(names, name) - names.begin();
    if (number == count_of(names)) names.push_back(name);
    return number;
  };
  Data spans = Data::array();
  for (const TimelineSpan& span : excerpt.spans) {
    const int state = span.is_finished ? 0 : span.has_begun ? 1 : 2;
    spans.push_back({static_cast<int>(span.kind), span.rank, span.lane, number_of(span.stream),
                     number_of(span.label), span.step, span.begin_ns, span.end_ns, state,
                     span.is_blamed ? 1 : 0, span.received_bytes, span.awaited_lane});
  }
  Data stalls = Data::array();
  for (const Stall& stall : excerpt.stalls) {
    stalls.push_back({{"label", stall.label},
                      {"step", stall.step},
                      {"waiting", stall.waiting},
                      {"absent", stall.absent}});
  }
  return {{"names", names},
          {"spans", std::move(spans)},
          {"dropped", excerpt.dropped_count},
          {"stalls", std::move(stalls)},
          {"sent_bytes", excerpt.sent_bytes},
          {"received_bytes", excerpt.received_bytes},
          {"steps", excerpt.step_count}};
}

}  // namespace

Data verdict_data(const WorldReport& world, std::int64_t most_findings, std::string_view program) {
  const Verdict& verdict = world.result.verdict;
  Data checks = Data::array();
  for (const CheckResult& check : verdict.checks) {
    checks.push_back({check.name, static_cast<int>(check.status), check.compared, check.exact,
                      check.bounded, check.inconclusive, check.reason});
  }
  return {{"size", world.result.world_size},
          {"status", name_of_judgement(world.judgement())},
          {"digest", as_digest(verdict.digest)},
          {"steps", verdict.verified_steps},
          {"schedules", world.schedule_count},
          {"replay", shell_command(program, world.replay)},
          {"checks", std::move(checks)},
          {"findings", findings_data(verdict.findings, most_findings)},
          {"finding_count", verdict.findings.size()},
          {"warnings", warnings_data(verdict.warnings, most_findings)},
          {"unchecked", warnings_data(verdict.unchecked, most_findings)},
          {"unmet", world.unmet}};
}

void add_published_shards(const Verdict& verdict, const Scenario& scenario, Data& world) {
  Data& tables = world["tables"] = Data::array();
  for (const TableSummary& table : verdict.tables) {
    const auto has_it = [&](const Finding& finding) {
      return finding.table == table.name && is_about_layouts(finding);
    };
    const TableConfig& config = scenario.embeddings.tables[tables.size()];
    const Size size = {config.num_embeddings, config.embedding_dim};
    Data data = table_data(table);
    data["size"] = exact(size);
    if (std::ranges::any_of(verdict.findings, has_it)) {
      data["flaws"] = flaws_data(table.shards, table.sharding_type, size);
    }
    tables.push_back(std::move(data));
  }
  add_groups(scenario.embeddings, world_of(scenario), world);
  // A target makes its own plan, of which the planner's estimates say nothing.
  if (!verdict.target.empty()) return;
  const PlanReport plan = make_plan_report(scenario);
  if (plan.tables.size() == tables.size() && !tables.empty()) add_estimates(plan, world);
  add_pool_tables(plan, world);
}

void add_scene(const Scene& scene, const Verdict& verdict, Data& world) {
  world["remark"] = scene.remark;
  if (!scene.timeline.empty()) {
    world["timeline"] = timeline_data(excerpt_of(scene.timeline, verdict.findings));
  }
  Data& findings = world["findings"];
  for (std::size_t i = 0; i < std::min(scene.views.size(), findings.size()); ++i) {
    for (const TensorView& view : scene.views[i]) findings[i]["views"].push_back(view_data(view));
  }
}

Data plan_data(const PlanReport& report) {
  Data world = {{"size", report.world.size}, {"tables", Data::array()}};
  for (const TableSummary& table : report.tables) world["tables"].push_back(table_data(table));
  add_groups(report.config, report.world, world);
  if (!report.tables.empty()) add_estimates(report, world);
  add_pool_tables(report, world);
  return world;
}

Data printed_plan_data(const targets::PrintedPlan& plan, const std::string& replay) {
  Data tables = Data::array();
  std::vector<Finding> findings = plan.findings;
  for (const targets::PrintedTable& table : plan.tables) {
    std::vector<Tile> shards;
    shards.reserve(table.shards.size());
    for (const targets::PrintedShard& shard : table.shards) shards.push_back(shard.tile);
    const ShardingType type = table.sharding_type.value_or(ShardingType::RowWise);
    const std::string name = table.name.qualified();
    const bool is_whole = table.ranks && table.ranks->size() <= shards.size();
    Data data = {
        {"name", name},
        {"type", table.sharding_type ? name_of(type) : "unknown"},
        {"kernel", table.compute_kernel},
        {"runs", runs_of(shards)},
        {"is_checked", table.sharding_type && table.global_size && is_whole && !shards.empty()}};
    if (table.ranks) data["listed_ranks"] = *table.ranks;
    if (table.global_size) data["size"] = exact(*table.global_size);
    // Two modules may each have a table of one name, and only the message tells which is meant.
    for (Finding& finding : findings) {
      if (!finding.message.starts_with("table \"" + name + "\": ")) continue;
      finding.table = name;
      // What is missing from the end may just be missing from the text.
      data["flaws"] = flaws_data(shards, type, is_whole ? table.global_size : std::nullopt);
    }
    tables.push_back(std::move(data));
  }
  return {{"size", plan.world_size},
          {"local_size", plan.local_world_size.value_or(0)},
          {"tables", std::move(tables)},
          {"replay", replay},
          {"findings", findings_data(findings, count_of(findings))},
          {"warnings", warnings_data(plan.warnings, count_of(plan.warnings))}};
}

}  // namespace shardsim::sim::html
