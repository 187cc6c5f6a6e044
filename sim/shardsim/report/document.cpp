#include "shardsim/report/document.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/data_summary.h"

namespace shardsim::sim {
namespace {

constexpr std::string_view kProgramName = "shardsim";

Json with_members(Json json, Json&& members) {
  for (auto member = members.begin(); member != members.end(); ++member) {
    json[member.key()] = std::move(*member);
  }
  return json;
}

// Kept apart from "tables", which is the same in a plan and in a run.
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

Json place_json(const SourcePlace& place) {
  return {{"rank", place.rank < 0 ? Json() : Json(place.rank)},
          {"file", place.file},
          {"line", place.line},
          {"function", place.function}};
}

Json output_json(const RankOutput& output) {
  return {{"stdout", output.out}, {"stderr", output.err}};
}

/// Of the world that read the most rows, if the samples came from files.
Json data_read_by(const RunReport& report) {
  const auto rows_read = [](const WorldReport& world) {
    return world.result.data ? world.result.data->row_count : -1;
  };
  const auto& data = std::ranges::max_element(report.worlds, {}, rows_read)->result.data;
  return data ? data_summary_json(*data) : Json();
}

/// The grid shows a check that only some worlds skipped.
std::vector<std::string> checks_skipped_everywhere(const RunReport& report) {
  std::vector<std::string> names;
  const std::vector<CheckResult>& checks = report.worlds.front().result.verdict.checks;
  for (std::size_t index = 0; index < checks.size(); ++index) {
    const auto skips = [&](const WorldReport& world) {
      return world.result.verdict.checks[index].status == CheckStatus::Skipped;
    };
    if (std::ranges::all_of(report.worlds, skips)) names.push_back(checks[index].name);
  }
  return names;
}

/// What the verdict leaves open, a line each: skipped checks, features that no step reached, and
/// what the import of the model assumed.
std::vector<std::string> not_covered_by(const RunReport& report) {
  if (report.judgement() == Judgement::Fail) return report.import_notes;
  using Gap = std::pair<std::string, std::vector<std::int32_t>>;
  std::vector<Gap> gaps;
  for (const WorldReport& world : report.worlds) {
    for (const Unchecked& gap : world.result.verdict.not_covered) {
      auto known = std::ranges::find(gaps, gap.message, &Gap::first);
      if (known == gaps.end()) known = gaps.insert(known, {gap.message, {}});
      known->second.push_back(world.result.world_size);
    }
  }
  const std::vector<std::string> skipped = checks_skipped_everywhere(report);
  std::vector<std::string> lines;
  if (!skipped.empty()) lines.push_back("skipped checks: " + joined(skipped, ", "));
  for (const auto& [line, sizes] : gaps) {
    lines.push_back(sizes.size() == report.worlds.size() ? line : on_ranks(sizes) + ", " + line);
  }
  lines.insert(lines.end(), report.import_notes.begin(), report.import_notes.end());
  return lines;
}

/// "pass", "unchecked" or "fail".
std::string_view name_of_judgement(Judgement judgement) {
  constexpr std::array<std::string_view, 3> kNames = {"pass", "unchecked", "fail"};
  return kNames[static_cast<std::size_t>(judgement)];
}

}  // namespace

Json json_document(bool ok, Json members) {
  return with_members({{"format", kJsonFormat}, {"ok", ok}}, std::move(members));
}

Json json_document(Judgement judgement, Json members) {
  return json_document(
      judgement == Judgement::Pass,
      with_members({{"verdict", name_of_judgement(judgement)}}, std::move(members)));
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

Json findings_json(const std::vector<Finding>& findings, const std::vector<std::string>& replay) {
  const std::string command = shell_command(kProgramName, replay);
  return array_of(findings, [&](const Finding& finding) -> Json {
    return {{"check", finding.check},
            {"message", finding.message},
            {"step", finding.step < 0 ? Json() : Json(finding.step)},
            {"ranks", finding.ranks},
            {"table", text_or_null(finding.table)},
            {"feature", text_or_null(finding.feature)},
            {"kind", text_or_null(finding.kind)},
            {"where", array_of(finding.where, place_json)},
            {"replay", command}};
  });
}

Judgement WorldReport::judgement() const {
  if (!result.verdict.findings.empty() || !unmet.empty()) return Judgement::Fail;
  return result.ok && result.verdict.unchecked.empty() ? Judgement::Pass : Judgement::Unchecked;
}

Judgement RunReport::judgement() const {
  Judgement worst = Judgement::Pass;
  for (const WorldReport& world : worlds) worst = std::max(worst, world.judgement());
  return worst;
}

const WorldReport& RunReport::world_to_show() const {
  const Judgement overall = judgement();
  const WorldReport* chosen = &worlds.back();
  for (const WorldReport& world : worlds) {
    if (overall != Judgement::Pass && world.judgement() == overall) return world;
    if (world.result.world_size == usual_world_size) chosen = &world;
  }
  return *chosen;
}

Json run_json(const WorldReport& world, bool lists_tables) {
  const RunResult& result = world.result;
  const Verdict& verdict = result.verdict;
  Json json = {{"world_size", result.world_size},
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
               {"tables", lists_tables ? array_of(verdict.tables, table_json) : Json()},
               {"activity", lists_tables ? array_of(verdict.tables, activity_json) : Json()},
               {"checks", array_of(verdict.checks, check_json)},
               {"warnings", notes_json(verdict.warnings)},
               {"findings", findings_json(verdict.findings, world.replay)},
               {"unmet", world.unmet},
               {"unchecked", notes_json(verdict.unchecked)},
               {"not_covered", notes_json(verdict.not_covered)},
               {"replay", shell_command(kProgramName, world.replay)}};
  if (!result.outputs.empty()) {
    json["output"] = result.outputs.front().out;
    json["outputs"] = array_of(result.outputs, output_json);
    json["verified"] = result.verified;
  }
  return json;
}

RunDocument document_of(const RunReport& report, bool lists_tables) {
  const auto each_run = [&](const WorldReport& world) { return run_json(world, lists_tables); };
  const RunResult& shown = report.world_to_show().result;
  return {.json = json_document(report.judgement(), {{"scenario", report.scenario},
                                                     {"metadata_only", report.metadata_only},
                                                     {"data", data_read_by(report)},
                                                     {"not_covered", not_covered_by(report)},
                                                     {"runs", array_of(report.worlds, each_run)}}),
          .judgement = report.judgement(),
          .seconds = report.seconds,
          .import_notes = report.import_notes,
          .shown_world_size = shown.world_size,
          .shown_tables = shown.verdict.tables};
}

std::string path_argument(const std::string& path) {
  return (path.starts_with('-') ? "./" : "") + path;
}

std::string replay_command(const Json& run, std::string_view program) {
  return shell_command(program, {}) + text_or_empty(run.at("replay")).substr(kProgramName.size());
}

std::string describe_implementation(const Json& run) {
  const auto text = [&](const char* key) { return text_or_empty(run.at(key)); };
  if (run.contains("output")) return text("backend") + ", with ranks that compute on the CPU";
  if (!text("target").empty()) {
    return fmt::format("target {}, device {}", text("target"), text("device"));
  }
  return fmt::format("backend {}, device {}, SIMD {}{}", text("backend"), text("device"),
                     text("simd"),
                     text("injected").empty() ? "" : ", injected bug " + text("injected"));
}

std::string on_ranks(const std::vector<std::int32_t>& world_sizes) {
  const std::string sizes = as_ranges(world_sizes, ", ");
  return "on " + sizes + (sizes == "1" ? " rank" : " ranks");
}

std::string text_or_empty(const Json& text) {
  return text.is_null() ? "" : text.get<std::string>();
}

}  // namespace shardsim::sim
