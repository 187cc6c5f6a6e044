#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <limits>

#include "shardsim/backend/backend.h"
#include "shardsim/backend/mpi_job.h"
#include "shardsim/core/text.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/scenario/format/values.h"
#include "shardsim/verify/memory_need.h"
#include "tools/analyze/analysis_notes.h"
#include "tools/analyze/analysis_report.h"
#include "tools/analyze/analysis_run.h"
#include "tools/analyze/analysis_samples.h"
#include "tools/cli/backend.h"
#include "tools/cli/command.h"
#include "tools/cli/data_flags.h"
#include "tools/cli/memory_check.h"
#include "tools/cli/output_guard.h"
#include "tools/cli/reporting_files.h"
#include "tools/cli/scenario_flags.h"

namespace shardsim::cli {
namespace {

constexpr std::uint64_t kMostAnalysisRanks = 1024;
constexpr std::uint64_t kMostAnalysisWorkers = 1'000'000;

ExitStatus verify_analysis(const Arguments& arguments, Console& console) {
  if (arguments.all("FILE").size() > 1) {
    throw InputError("--verify takes one scenario", "Give one FILE.");
  }
  const sim::AnalysisScenario scenario =
      sim::load_analysis_scenario(arguments.all("FILE").front(), arguments.all("--set"));
  const auto seed =
      arguments.number("--schedule-seed", 0, std::numeric_limits<std::uint64_t>::max());
  const sim::AnalysisVerdict verdict = sim::judge_analysis(
      scenario,
      sim::observe_analysis(scenario, arguments.text("--inject").value_or(""), seed.value_or(0)));
  print_result(
      arguments, console, [&] { return sim::analysis_verdict_json(verdict); },
      [&](sim::Page& page) { sim::add_analysis_verdict(page, verdict); });
  return exit_status_of(verdict.judgement());
}

void require_companions(const Arguments& arguments) {
  const auto needs = [&](const char* flag, const std::vector<std::string>& others) {
    if (!arguments.has(flag)) return;
    for (const std::string& other : others) {
      if (arguments.has(other)) return;
    }
    throw InputError(fmt::format("{} needs {}", flag, shardsim::joined(others, " or ")),
                     "See `shardsim analyze --help`.");
  };
  needs("FILE", {"--metric"});
  needs("FILE", {"--out"});
  needs("--worker-id", {"--num-workers"});
  needs("--num-workers", {"--worker-id", "--merge"});
  needs("--set", {"--plan", "--verify"});
  needs("--inject", {"--verify"});
  needs("--schedule-seed", {"--verify"});
}

// What is asked for, without the samples.
analysis::Job analysis_job_from(const Arguments& arguments, sim::AnalysisReport& report) {
  report.directory = arguments.all("--out").front();
  if (report.directory.empty()) throw InputError("--out is empty", "Name a folder.");
  analysis::Job job{
      .num_embeddings = static_cast<std::int64_t>(
          arguments.number("--num-embeddings", 1, std::numeric_limits<std::int32_t>::max())
              .value_or(0)),
      .workspace = {.directory = report.directory, .owner = owner_of_temporary_files()}};
  for (const std::string& list : arguments.all("--metric")) {
    for (const std::string& name : comma_separated(list)) {
      require_choice("metric", name,
                     {analysis::kMetricNames.begin(), analysis::kMetricNames.end()});
      if (job.wants(analysis::metric_named(name))) continue;
      job.metrics.push_back(analysis::metric_named(name));
      report.metrics.push_back(name);
    }
  }
  return job;
}

void choose_division(const Arguments& arguments, const Console& console,
                     sim::AnalysisReport& report) {
  const auto worker_count = arguments.number("--num-workers", 1, kMostAnalysisWorkers).value_or(1);
  report.worker = {
      static_cast<std::int32_t>(arguments.number("--worker-id", 0, worker_count - 1).value_or(0)),
      static_cast<std::int32_t>(worker_count)};
  if (arguments.has("--worker-id") || arguments.has("--merge")) {
    report.mode = arguments.has("--merge") ? "merge" : "worker";
    return;
  }
  report.mode = arguments.has("--through-files") ? "through_files" : "sort";
  report.backend = arguments.text("--backend").value_or("sim");
  require_choice("backend", report.backend, {"sim", "mpi"});
  report.world_size =
      static_cast<std::int32_t>(arguments.number("--world", 1, kMostAnalysisRanks)
                                    .value_or(console.job != nullptr ? console.job->size() : 1));
  if (report.backend != "mpi") return;
  keep_standard_input(report.files, console);
  if (const std::string pipe = sim::first_pipe_among(report.files); !pipe.empty()) {
    throw InputError("every process reads the data, which a pipe or a device does not allow",
                     "Save it as a file, or give it as -.", {escape_controls(pipe)});
  }
}

std::optional<sim::Scenario> scenario_to_plan(const Arguments& arguments,
                                              const analysis::Job& job) {
  const std::optional<std::string> path = arguments.text("--plan");
  if (!path) return std::nullopt;
  if (!job.wants(analysis::Metric::IdFrequency)) {
    throw InputError("--plan needs the frequencies of the ids", "Add --metric id_frequency.");
  }
  sim::Scenario scenario = sim::load_scenario(*path, arguments.all("--set"));
  protect_data(arguments, scenario.data.paths);
  sim::preflight(scenario);
  return scenario;
}

sim::AnalysisInput analysis_input_from(const Arguments& arguments, const analysis::Job& job,
                                       const std::optional<sim::Scenario>& scenario) {
  sim::AnalysisInput input{
      .paths = arguments.all("FILE"),
      .columns = column_options_from(arguments),
      .features = arguments.all("--feature"),
      .group_by = arguments.has("--by-row") ? "" : arguments.text("--group-by"),
      .num_embeddings = job.num_embeddings};
  if (!scenario) return input;
  const sim::ColumnOptions& keys = scenario->data.columns;
  sim::ColumnOptions& columns = input.columns;
  if (!arguments.has("--label")) columns.label = keys.label;
  if (!arguments.has("--label-threshold")) columns.label_threshold = keys.label_threshold;
  if (!arguments.has("--dense")) columns.dense = keys.dense;
  if (!arguments.has("--bag-separator")) columns.bag_separator = keys.bag_separator;
  if (!arguments.has("--text-column")) columns.text_columns = keys.text_columns;
  for (const auto& weights : scenario->data.weights) input.weights.push_back(weights.second);
  return input;
}

sim::AnalysisSamples open_own_samples(const sim::AnalysisInput& input, const analysis::Job& job,
                                      const sim::AnalysisReport& report, sim::MpiJob* processes,
                                      Progress& progress) {
  sim::AnalysisSamples samples;
  const auto open = [&](analysis::Worker worker) {
    const bool is_divided = report.mode != "sort" || worker.count > 1;
    samples = sim::open_analysis_samples(
        input, is_divided ? std::optional(worker) : std::nullopt, job.workspace,
        [&](std::int64_t rows) {
          progress.update([&] { return "reading: " + shardsim::counted(rows, "row"); });
        });
    if (samples.source->size() == 0) sim::refuse_data_without_samples(input.paths);
  };
  if (processes == nullptr) {
    open(report.backend.empty() ? report.worker : analysis::Worker{0, report.world_size});
  } else {
    // Each process opens a file of its own, so its error has to reach the others.
    sim::throw_any_failure(processes->run({{.world = {report.world_size, report.world_size}}},
                                          [&](sim::RankContext& rank) {
                                            open({rank.communicator().rank(), report.world_size});
                                          }));
  }
  return samples;
}

void analyze_files(const Arguments& arguments, const sim::AnalysisInput& input, analysis::Job job,
                   Console& console, sim::AnalysisReport& report) {
  ReportingFiles files(console, false);
  job.workspace.files = &files;
  Progress progress(console);
  const sim::AnalysisSamples samples = open_own_samples(input, job, report, console.job, progress);
  report.group_by = samples.group_by;
  job.samples = samples.source.get();
  job.on_progress = [&](const char* phase, std::int64_t reached) {
    progress.update(
        [&] { return fmt::format("{}: {}", phase, shardsim::counted(reached, "sample")); });
  };
  if (report.mode == "worker") {
    report.is_share_of_files = job.samples->is_split_by_file();
    job.on_share_read = [&](std::int64_t sample_count, const std::string& note) {
      report.profile.sample_count = report.is_share_of_files ? sample_count : job.samples->size();
      report.profile.note = note;
    };
    report.share = analysis::write_part(job, report.worker);
  } else if (report.mode == "merge") {
    report.profile = analysis::merge_parts(
        job, arguments.has("--num-workers") ? std::optional(report.worker.count) : std::nullopt);
  } else {
    report.profile = sim::analyze_on_ranks(job, {.world_size = report.world_size,
                                                 .through_files = report.mode == "through_files",
                                                 .job = console.job});
  }
  if (const std::string text = samples.note.value_or(report.profile.note); !text.empty()) {
    const sim::ReadingNote note = sim::parse_reading_note(text);
    report.data = note.summary;
    report.warnings = note.warnings;
  }
}

void add_table_overrides(const TableConfig& given, const TableConfig& advised, std::size_t index,
                         std::vector<std::string>& overrides) {
  const bool has_plain_name = std::ranges::all_of(
      given.name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
  const std::string table = "tables." + (has_plain_name ? given.name : std::to_string(index));
  const auto set = [&](const char* key, const sim::Node& value) {
    overrides.push_back(table + "." + key + "=" + sim::write_toml_value(value));
  };
  set("pooling_factor", sim::encode(advised.pooling_factor));
  if (advised.sharding_types != given.sharding_types) {
    set("sharding_types", sim::encode(advised.sharding_types));
  }
  if (advised.row_sizes != given.row_sizes) set("row_sizes", sim::encode(advised.row_sizes));
}

/// `overrides` are those that the scenario was loaded with. What could not be measured or planned
/// goes among the report's warnings, because its files are written by then.
void add_plan_advice(sim::AnalysisReport& report, const sim::Scenario& scenario,
                     const std::vector<std::string>& overrides) {
  const EmbeddingsConfig config = sim::embeddings_of(scenario);
  sim::AdvisedPlan plan{.command = {"plan", scenario.path}};
  try {
    plan.advice = analysis::advise_plan(config, sim::world_of(scenario), report.profile);
  } catch (const ConfigError& error) {
    report.warnings.push_back("no plan fits the measured bag lengths: " + error.cause() + ". " +
                              error.remedy());
    return;
  }
  std::vector<std::string> unmeasured;
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    if (std::ranges::binary_search(plan.advice.measured_tables, index)) {
      add_table_overrides(config.tables[index], plan.advice.config.tables[index], index,
                          plan.overrides);
    } else {
      unmeasured.push_back(excerpt(config.tables[index].name));
    }
  }
  if (!unmeasured.empty()) {
    report.warnings.push_back(
        "these tables read features that were not measured, and are planned "
        "as before: " +
        shardsim::joined(unmeasured, ", "));
  }
  if (plan.overrides.empty()) return;
  for (const std::vector<std::string>& changes : {overrides, plan.overrides}) {
    for (const std::string& change : changes)
      plan.command.insert(plan.command.end(), {"--set", change});
  }
  report.plan = std::move(plan);
}

ExitStatus execute_analyze(const Arguments& arguments, Console& console) {
  if (arguments.has("--verify")) return verify_analysis(arguments, console);
  require_companions(arguments);
  sim::AnalysisReport report{.files = arguments.all("FILE")};
  const analysis::Job job = analysis_job_from(arguments, report);
  choose_division(arguments, console, report);
  const std::optional<sim::Scenario> scenario = scenario_to_plan(arguments, job);
  const sim::AnalysisInput input = analysis_input_from(arguments, job, scenario);
  if (uses_processes(arguments)) require_memory({}, {report.world_size, true}, console);
  if (const auto status = run_as_mpi_job(arguments, console, report.world_size)) return *status;

  analyze_files(arguments, input, job, console, report);
  if (console.job != nullptr && !console.job->is_first()) return ExitStatus::Held;
  if (scenario) add_plan_advice(report, *scenario, arguments.all("--set"));
  print_result(
      arguments, console, [&] { return sim::analysis_json(report); },
      [&](sim::Page& page) { sim::add_analysis_report(page, report, console.program); });
  return ExitStatus::Held;
}

Flag analysis_out_flag() {
  Flag flag = file_flag(FileRole::OutputFolder, {"--out", "DIR", "Gets a folder for each metric"});
  flag.replaces = {"parts/worker", ".draft-"};
  for (const std::string_view metric : analysis::kMetricNames) {
    flag.replaces.push_back(fmt::format("{0}/{0}_", metric));
  }
  return flag;
}

std::vector<Flag> analyze_flags() {
  using enum Occurs;
  std::vector<Flag> flags = {
      data_files_flag(),
      {"--metric", "NAME", "seqlen, id_rarity or id_frequency; repeatable, or with commas",
       Repeated},
      analysis_out_flag(),
      {"--feature", "NAME", "Measure this column, not all of them; repeatable", Repeated},
      {"--group-by", "NAME", "Rows with one id in this column are a sample; for MovieLens, user"},
      {"--by-row", "", "Each row is a sample, for MovieLens too", Optional, {"--group-by"}},
      {"--num-embeddings", "N", "Count ids modulo N, and list the frequency of every row"},
      {"--world", "N", "Ranks that share the work; 1 unless given"},
      {"--backend", "NAME", "What runs the ranks: sim (the default) or mpi"},
      timeout_flag(),
      {"--through-files", "", "The ranks exchange their results through --out, not by messages"},
      {"--num-workers",
       "N",
       "Independent workers that share the work",
       Optional,
       {"--world", "--backend", "--through-files"}},
      {"--worker-id", "I", "Write the part of this one, counted from 0"},
      {"--merge",
       "",
       "Make the results from the workers' parts",
       Optional,
       {"--world", "--backend", "--through-files", "--worker-id"}},
      file_flag(FileRole::Input, {"--plan",
                                  "SCENARIO",
                                  "Plan this scenario with the measured bag lengths and skew",
                                  Optional,
                                  {"--worker-id", "--num-embeddings"}})};
  const std::vector<Flag> columns = column_flags();
  flags.insert(flags.end(), columns.begin(), columns.end());
  Flag verify{"--verify", "", "FILE is an analysis scenario: simulate it, and check the analyzer"};
  for (std::size_t i = 1; i < flags.size(); ++i) verify.excludes.push_back(flags[i].name);
  flags.insert(
      flags.end(),
      {verify,
       {"--set", "KEY=VALUE", "Change a key of either kind of scenario; repeatable", Repeated},
       {"--inject", "BUG", "With --verify, substitute a known fault of the analyzer"},
       {"--schedule-seed", "N", "With --verify, the interleaving of the ranks"}});
  return flags;
}

}  // namespace

Command analyze_command() {
  return {
      .name = "analyze",
      .summary = "Measure the samples and ids of data files, into DeepSpeed's indexed datasets",
      .flags = analyze_flags(),
      .examples =
          {{"Measure the samples' lengths on four ranks",
            "analyze ratings.csv --metric seqlen --out analysis --world 4"},
           {"Plan a model with the measured bag lengths and skew",
            "analyze ratings.csv --metric id_frequency --by-row --out analysis --plan model.toml"},
           {"Share the work between machines: the first of two",
            "analyze ratings.csv --metric seqlen --out shared --num-workers 2 --worker-id 0"},
           {"The second",
            "analyze ratings.csv --metric seqlen --out shared --num-workers 2 --worker-id 1"},
           {"Join their parts", "analyze ratings.csv --metric seqlen --out shared --merge"}},
      .memory_remedy =
          "Memory follows the distinct ids and the ranks: choose fewer columns with --feature, "
          "fold the ids with --num-embeddings, or use a smaller --world.",
      .execute = execute_analyze};
}

}  // namespace shardsim::cli
