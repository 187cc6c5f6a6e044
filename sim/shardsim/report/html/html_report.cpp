#include "shardsim/report/html/html_report.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "shardsim/core/text.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/html/page_template.h"
#include "shardsim/report/html/world_data.h"
#include "shardsim/report/json.h"
#include "shardsim/report/verdict_lines.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/scenario/format/format.h"
#include "tools/fuzz/fuzz_report.h"
#include "tools/torchrec/printed_plan_report.h"
#include "tools/tune_zch/advice.h"
#include "tools/tune_zch/tuning_report.h"

namespace shardsim::sim {
namespace html {
namespace {

// These keep a page to a few megabytes, and its making to a fraction of the run.
constexpr std::int64_t kMostWorldsDrawn = 32;
constexpr std::int64_t kMostTableRanksDrawn = 150'000;
constexpr std::size_t kMostWorldsStaged = 4;
constexpr std::int64_t kMostFindingsOfDrawnWorld = 500;
constexpr std::int64_t kMostFindingsOfOtherWorld = 4;

std::string text_of(const Data& data) {
  return data.dump(-1, ' ', /*ensure_ascii=*/true, Data::error_handler_t::replace);
}

// With no "<" in them, neither the data nor the text can close its element or open another.
std::string page_of(const Data& data, const Page& plain) {
  std::string content = R"(<pre id="plain">)";
  for (const char c : plain.text()) {
    content += c == '<' ? "&lt;" : c == '&' ? "&amp;" : std::string_view(&c, 1);
  }
  content += "</pre>\n<script type=\"application/json\" id=\"data\">";
  for (const char c : text_of(data)) content += c == '<' ? "\\u003c" : std::string_view(&c, 1);
  content += "</script>";
  constexpr std::string_view kPlace = "<!--content-->";
  std::string page(page_template());
  return page.replace(page.find(kPlace), kPlace.size(), content);
}

std::string summary_text(const std::optional<DataSummary>& summary) {
  Page page(Style{});
  if (summary) add_data_summary(page, *summary);
  return page.text();
}

/// The first world to fail in each way; or if none does, the one that the terminal maps.
std::vector<const WorldReport*> worlds_to_stage(const RunReport& report) {
  std::vector<const WorldReport*> worlds;
  std::set<std::string> checks;
  for (const WorldReport& world : report.worlds) {
    const std::size_t known_count = checks.size();
    for (const Finding& finding : world.result.verdict.findings) checks.insert(finding.check);
    if (checks.size() > known_count && worlds.size() < kMostWorldsStaged) worlds.push_back(&world);
  }
  if (worlds.empty()) worlds.push_back(&world_to_show(report));
  return worlds;
}

Data staged_world(const WorldReport& world, const Scenario& scenario, const RunOptions& options,
                  std::string_view program) {
  Data data = verdict_data(world, kMostFindingsOfDrawnWorld, program);
  add_published_shards(world.result.verdict, scenario, data);
  add_scene(stage(scenario, options, world.result), world.result.verdict, data);
  return data;
}

Data worlds_data(const RunReport& report, const Scenario& scenario, const RunOptions& options,
                 std::string_view program) {
  const std::vector<const WorldReport*> staged = worlds_to_stage(report);
  Data worlds = Data::array();
  std::int64_t drawn_count = 0;
  std::int64_t table_ranks = 0;
  for (const WorldReport& world : report.worlds) {
    const std::int32_t size = world.result.world_size;
    table_ranks += size * count_of(world.result.verdict.tables);
    if (std::ranges::count(staged, &world) > 0) {
      worlds.push_back(staged_world(world, with_world(scenario, size), options, program));
    } else if (++drawn_count < kMostWorldsDrawn && table_ranks <= kMostTableRanksDrawn) {
      worlds.push_back(verdict_data(world, kMostFindingsOfDrawnWorld / kMostWorldsDrawn, program));
      add_published_shards(world.result.verdict, with_world(scenario, size), worlds.back());
    } else {
      worlds.push_back(verdict_data(world, kMostFindingsOfOtherWorld, program));
    }
  }
  return worlds;
}

Data world_of_failure(const fuzz::Failure& failure, const SavedFailure& saved,
                      const fuzz::CampaignOptions& campaign, std::string_view program) {
  const fuzz::Case& given = failure.smallest;
  if (failure.check == fuzz::kCrash || failure.check == fuzz::kHang) {
    return plan_data(make_plan_report(given.scenario));
  }
  const RunOptions options{
      .schedule_seed = given.schedule_seed, .inject = campaign.inject, .device = given.device};
  return staged_world({.result = campaign.run(given.scenario, options), .replay = saved.replay},
                      given.scenario, options, program);
}

/// A case that failed may also crash or hang, so it never runs in this process. Null if it did.
Data drawn_in_worker(const std::function<Data()>& draw, const fuzz::CampaignOptions& campaign) {
  const auto proceeds = [&] { return campaign.proceed([] { return "drawing the failures"; }); };
  if (!proceeds()) return {};
  const auto worker = std::make_unique<fuzz::Worker>(
      [&](const fuzz::Message& /*request*/) -> fuzz::Message {
        try {
          return {text_of(draw())};
        } catch (const std::exception&) {
          return {"null"};
        }
      },
      fuzz::limits_of(campaign, 1));
  worker->send({"draw"});
  while (fuzz::Worker::wait_for_any({&worker, 1}).empty()) {
    if (!proceeds()) return {};
  }
  const fuzz::Reply reply = worker->receive();
  return reply.ending == fuzz::Ending::Answered ? Data::parse(reply.message.front()) : Data();
}

/// Four places tell rates apart, and take a third of the room of seventeen.
void shorten_rates(Data& data) {
  if (data.is_number_float()) data = std::round(data.get<double>() * 1e4) / 1e4;
  if (!data.is_structured()) return;
  for (Data& member : data) shorten_rates(member);
}

Data feature_data(Data feature, const tuning::FeatureTuning& tuned) {
  Data trials = Data::array();
  for (const Data& candidate : feature["candidates"]) {
    const tuning::Trial& trial = tuned.trials[trials.size()];
    Data data = {{"settings", tuning::settings_of(trial)}};
    for (const char* key : {"kind", "num_embeddings", "hit_rate", "earlier_hit_rate",
                            "later_hit_rate", "collision_rate", "memory_bytes"}) {
      data[key] = candidate.at(key);
    }
    if (trial.slots == tuned.recommended().slots)
      data["over_time"] = candidate.at("hit_rate_over_time");
    trials.push_back(std::move(data));
  }
  feature["candidates"] = std::move(trials);
  feature["recommended"] = tuned.chosen;
  feature["torchrec"] = Data{{"python", feature["torchrec"]["python"]},
                             {"hit_rate", feature["torchrec"]["recommended"]["hit_rate"]}};
  shorten_rates(feature);
  return feature;
}

}  // namespace
}  // namespace html

using html::Data;

std::string run_html(const RunReport& report, const Scenario& scenario, const RunOptions& options,
                     std::string_view program) {
  Page plain(Style{});
  add_run_report(plain, report, program);
  const RunResult& first = report.worlds.front().result;
  return html::page_of({{"command", "run"},
                        {"subject", report.scenario},
                        {"seed", std::to_string(first.seed)},
                        {"implementation", describe_implementation(first)},
                        {"metadata_only", report.metadata_only},
                        {"seconds", report.seconds},
                        {"verdict", name_of_judgement(report.judgement())},
                        {"not_covered", not_covered_by(report)},
                        {"data", html::summary_text(report.data())},
                        {"worlds", html::worlds_data(report, scenario, options, program)}},
                       plain);
}

std::string plan_html(const PlanReport& report) {
  Page plain(Style{});
  add_plan_report(plain, report);
  return html::page_of(
      {{"command", "plan"}, {"subject", report.scenario}, {"world", html::plan_data(report)}},
      plain);
}

std::string printed_plan_html(const targets::PrintedPlan& plan, std::string_view program) {
  Page plain(Style{});
  add_printed_plan_report(plain, plan);
  const std::vector<std::string> replay = {"plan",
                                           (plan.path.starts_with('-') ? "./" : "") + plan.path,
                                           "--world", std::to_string(plan.world_size)};
  const Data document = Data::parse(printed_plan_json(plan));
  return html::page_of({{"command", "plan"},
                        {"subject", plan.path},
                        {"assumed", document["assumed"]},
                        {"dropped", document["dropped"]},
                        {"world", html::printed_plan_data(plan, shell_command(program, replay))}},
                       plain);
}

std::string fuzz_html(const FuzzReport& report, const fuzz::CampaignOptions& options,
                      std::string_view program) {
  Page plain(Style{});
  add_fuzz_report(plain, report, program);
  Data data = Data::parse(fuzz_json(report));
  data.update({{"command", "fuzz"},
               {"subject", report.around},
               {"data", html::summary_text(report.data)},
               {"seed", std::to_string(report.seed)},
               {"implementation", describe_implementation(report)}});
  for (std::size_t i = 0; i < report.saved.size(); ++i) {
    const fuzz::Failure& failure = report.result.failures[i];
    const SavedFailure& saved = report.saved[i];
    const fuzz::CaseSize& size = failure.original_size;
    const auto draw = [&] { return html::world_of_failure(failure, saved, options, program); };
    data["failures"][i].update({{"replay", shell_command(program, saved.replay)},
                                {"original", {size.ranks, size.tables, size.steps, size.ids}},
                                {"toml", to_toml(failure.smallest.scenario)},
                                {"world", html::drawn_in_worker(draw, options)}});
  }
  return html::page_of(data, plain);
}

std::string tuning_html(const tuning::Tuning& tuning) {
  Page plain(Style{});
  add_tuning_report(plain, tuning);
  Data data = Data::parse(tuning_json(tuning));
  for (const char* repeated : {"feature", "recommended", "candidates"}) data.erase(repeated);
  data.update({{"command", "tune-zch"},
               {"subject", name_of_data(tuning.options.paths)},
               {"data", html::summary_text(tuning.data.summary)}});
  for (std::size_t i = 0; i < tuning.features.size(); ++i) {
    data["features"][i] = html::feature_data(std::move(data["features"][i]), tuning.features[i]);
  }
  return html::page_of(data, plain);
}

}  // namespace shardsim::sim
