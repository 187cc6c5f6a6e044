#include "shardsim/report/json.h"

#include <algorithm>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/verdict_lines.h"
#include "tools/fuzz/fuzz_report.h"
#include "tools/torchrec/printed_plan.h"

namespace shardsim::sim {
namespace {

std::string joined_document(Json json, Json&& members) {
  for (auto member = members.begin(); member != members.end(); ++member) {
    json[member.key()] = std::move(*member);
  }
  return json_line(json) + "\n";
}

std::string document(bool ok, Json&& members) {
  return joined_document({{"format", kJsonFormat}, {"ok", ok}}, std::move(members));
}

std::string document(Judgement judgement, Json&& members) {
  return joined_document({{"format", kJsonFormat},
                          {"ok", judgement == Judgement::Pass},
                          {"verdict", name_of_judgement(judgement)}},
                         std::move(members));
}

Json table_json(const TableSummary& table) {
  Json shards = Json::array();
  for (std::size_t i = 0; i < table.shards.size(); ++i) {
    const Tile& tile = table.shards[i];
    Json shard = {{"rank", tile.rank}, {"offsets", tile.offsets}, {"sizes", tile.sizes}};
    if (i < table.zch_sizes.size()) {
      shard["zch_size"] = table.zch_sizes[i];
      shard["mch_size"] = tile.sizes[0] - table.zch_sizes[i];
    }
    shards.push_back(std::move(shard));
  }
  return {{"name", table.name},
          {"sharding_type", name_of(table.sharding_type)},
          {"global_size", table.global_size},
          {"shards", std::move(shards)}};
}

// Kept apart from "tables", which a plan and a run share to the letter.
Json activity_json(const TableSummary& table) {
  const TableActivity& activity = table.activity;
  return {{"table", table.name},
          {"published_zch_sizes", table.published_zch_sizes},
          {"ids", activity.ids},
          {"replaced_ids", activity.replaced_ids},
          {"hits", activity.hits},
          {"misses", activity.misses},
          {"evictions", activity.evictions},
          {"trained_evictions", activity.trained_evictions},
          {"changed_weights", activity.changed_weights}};
}

Json check_json(const CheckResult& check) {
  constexpr std::array<const char*, 3> kStatusNames = {"pass", "fail", "skipped"};
  Json json = {{"name", check.name},
               {"status", kStatusNames[static_cast<std::size_t>(check.status)]},
               {"compared", check.compared},
               {"exact", check.exact},
               {"bounded", check.bounded},
               {"inconclusive", check.inconclusive}};
  if (check.status == CheckStatus::Skipped) json["reason"] = check.reason;
  return json;
}

Json findings_json(const std::vector<Finding>& findings, const std::vector<std::string>& replay) {
  const std::string command = shell_command("shardsim", replay);
  return array_of(findings, [&](const Finding& finding) -> Json {
    return {{"check", finding.check},
            {"message", finding.message},
            {"step", finding.step < 0 ? Json() : Json(finding.step)},
            {"ranks", finding.ranks},
            {"table", text_or_null(finding.table)},
            {"feature", text_or_null(finding.feature)},
            {"kind", text_or_null(finding.kind)},
            {"replay", command}};
  });
}

Json world_json(const WorldReport& world) {
  const RunResult& result = world.result;
  const Verdict& verdict = result.verdict;
  return {{"world_size", result.world_size},
          {"seed", result.seed},
          {"backend", result.backend},
          {"device", result.device},
          {"simd", text_or_null(result.simd)},
          {"target", text_or_null(verdict.target)},
          {"skipped", text_or_null(verdict.unsupported)},
          {"injected", text_or_null(result.injected)},
          {"ok", world.judgement() == Judgement::Pass},
          {"verdict", name_of_judgement(world.judgement())},
          {"digest", as_digest(verdict.digest)},
          {"verified_steps", verdict.verified_steps},
          {"schedule_seed", result.schedule_seed},
          {"schedules", world.schedule_count},
          {"distinct_schedules", world.interleaving_count},
          {"tables", array_of(verdict.tables, table_json)},
          {"activity", array_of(verdict.tables, activity_json)},
          {"checks", array_of(verdict.checks, check_json)},
          {"warnings", notes_json(verdict.warnings)},
          {"findings", findings_json(verdict.findings, world.replay)},
          {"unmet", world.unmet},
          {"unchecked", notes_json(verdict.unchecked)},
          {"not_covered", notes_json(verdict.not_covered)},
          {"replay", shell_command("shardsim", world.replay)}};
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

Json printed_table_json(const targets::PrintedTable& table) {
  const auto shard_json = [](const targets::PrintedShard& shard) -> Json {
    return {{"rank", shard.tile.rank},
            {"offsets", shard.tile.offsets},
            {"sizes", shard.tile.sizes},
            {"device", text_or_null(shard.device)}};
  };
  return {{"name", table.name.table},
          {"module", table.name.module},
          {"sharding_type", table.sharding_type ? Json(name_of(*table.sharding_type)) : Json()},
          {"compute_kernel", text_or_null(table.compute_kernel)},
          {"ranks", value_or_null(table.ranks)},
          {"global_size", value_or_null(table.global_size)},
          {"shards", array_of(table.shards, shard_json)}};
}

Json bug_json(const KnownBug& bug) {
  return {{"id", bug.id},
          {"source", bug.source},
          {"injectable", bug.form == BugForm::Substitute},
          {"kind", name_of_kind(bug.kind)},
          {"form", name_of_form(bug)},
          {"title", bug.title}};
}

Json reproduction_json(const Reproduction& reproduction) {
  Json json = bug_json(reproduction.bug);
  json["ok"] = reproduction.ok();
  json["caught_by"] = reproduction.caught_by();
  json["clean_without_fault"] = reproduction.clean.ok;
  json["near_miss_passes"] = reproduction.near_miss ? Json(reproduction.near_miss->ok) : Json();
  json["findings"] = findings_json(reproduction.faulty.findings, reproduction.faulty.replay);
  return json;
}

Json tallies_json(const std::vector<fuzz::Tally>& tallies) {
  Json json = Json::object();
  for (const fuzz::Tally& tally : tallies) json[tally.name] = tally.cases;
  return json;
}

Json coverage_json(const fuzz::CoverageSummary& coverage) {
  return {{"features", tallies_json(coverage.features)},
          {"pairs",
           {{"possible", coverage.possible_pair_count()},
            {"reached", coverage.reached_pair_count},
            {"missed", array_of(coverage.missed_pairs,
                                [](const auto& pair) {
                                  return Json::array({pair[0], pair[1]});
                                })}}},
          {"edges", tallies_json(coverage.edges)},
          {"checks", tallies_json(coverage.checks)}};
}

Json failure_json(const fuzz::Failure& failure, const SavedFailure& saved) {
  return {{"check", failure.check},
          {"kind", text_or_null(failure.kind)},
          {"scenario", saved.path},
          {"script", text_or_null(saved.script_path)},
          {"message", failure.message},
          {"replay", shell_command("shardsim", saved.replay)},
          {"case", failure.case_number},
          {"failed_cases", failure.case_count},
          {"ranks", failure.size.ranks},
          {"tables", failure.size.tables},
          {"steps", failure.size.steps},
          {"ids", failure.size.ids},
          {"shrink_runs", failure.shrink_runs},
          {"remark", text_or_null(failure.remark)}};
}

}  // namespace

std::string json_string(std::string_view text) { return json_line(text); }

std::string run_json(const RunReport& report) {
  const std::optional<DataSummary> data = report.data();
  return document(report.judgement(), {{"scenario", report.scenario},
                                       {"metadata_only", report.metadata_only},
                                       {"data", data ? data_summary_json(*data) : Json()},
                                       {"not_covered", not_covered_by(report)},
                                       {"runs", array_of(report.worlds, world_json)}});
}

std::string plan_json(const PlanReport& report) {
  const std::int32_t group_size = report.config.replication.sharding_group_size;
  return document(true, {{"scenario", report.scenario},
                         {"world_size", report.world.size},
                         {"local_world_size", report.world.local_size},
                         {"tables", array_of(report.tables, table_json)},
                         {"sharding_group_size", group_size > 0 ? group_size : report.world.size},
                         {"placements", placements_json(report)},
                         {"pools", array_of(report.pools, pool_json)},
                         {"estimate", estimate_json(report)}});
}

std::string printed_plan_json(const targets::PrintedPlan& plan) {
  const auto note_json = [](const targets::ImportNote& note) -> Json {
    return {{"field", note.field}, {"message", note.message}};
  };
  return document(
      plan.findings.empty(),
      {{"printed_plan", plan.path},
       {"world_size", plan.world_size},
       {"local_world_size", value_or_null(plan.local_world_size)},
       {"tables", array_of(plan.tables, printed_table_json)},
       {"assumed", array_of(plan.assumed, note_json)},
       {"dropped", array_of(plan.dropped, note_json)},
       {"warnings", notes_json(plan.warnings)},
       {"findings", findings_json(plan.findings, {"plan", (plan.path.starts_with('-') ? "./" : "") +
                                                              plan.path})}});
}

std::string fuzz_json(const FuzzReport& report) {
  const fuzz::CampaignResult& result = report.result;
  Json failures = Json::array();
  for (std::size_t i = 0; i < result.failures.size(); ++i) {
    failures.push_back(failure_json(result.failures[i], report.saved[i]));
  }
  return document(report.judgement(),
                  {{"seed", report.seed},
                   {"injected", text_or_null(report.injected)},
                   {"target", text_or_null(report.target)},
                   {"cases", result.case_count - result.skipped_count()},
                   {"skipped_cases", result.skipped_count()},
                   {"skipped", result.skipped},
                   {"repeated_cases", result.rerun_count},
                   {"emulated_cases", result.emulated_count},
                   {"seconds", result.seconds},
                   {"interrupted", result.was_interrupted},
                   {"unchecked", notes_json(report.unchecked())},
                   {"not_covered", report.import_notes},
                   {"data", report.data ? data_summary_json(*report.data) : Json()},
                   {"coverage", coverage_json(result.coverage)},
                   {"failures", std::move(failures)}});
}

std::string repro_json(std::span<const Reproduction> reproductions) {
  return document(
      std::ranges::all_of(reproductions, &Reproduction::ok) ? Judgement::Pass : Judgement::Fail,
      {{"bugs", array_of(reproductions, reproduction_json)}});
}

std::string bug_list_json(std::span<const KnownBug> bugs) {
  return document(true, {{"bugs", array_of(bugs, bug_json)}});
}

std::string error_json(const ErrorReport& error) {
  const SourceLocation& location = error.location;
  return document(false, {{"error",
                           {{"kind", error.kind},
                            {"message", error.message()},
                            {"file", text_or_null(location.file)},
                            {"line", location.line > 0 ? Json(location.line) : Json()},
                            {"cause", error.cause},
                            {"remedy", text_or_null(error.remedy)}}}});
}

std::string text_json(const std::string& key, const std::string& text) {
  Json members;
  members[key] = text;
  return document(true, std::move(members));
}

}  // namespace shardsim::sim
