#include "shardsim/verify/run.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <filesystem>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/checkpoint/manifest.h"
#include "shardsim/core/text.h"
#include "shardsim/report/html/drawing.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/junit.h"
#include "shardsim/report/record_file.h"
#include "shardsim/report/terminal.h"
#include "shardsim/report/trace.h"
#include "shardsim/verify/collection_parity.h"
#include "tools/cli/backend.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/output_file.h"
#include "tools/cli/reporting_files.h"
#include "tools/cli/scenario_flags.h"
#include "tools/cli/target_flags.h"
#include "tools/cli/world_run.h"
#include "tools/plan/plan_report.h"
#include "tools/repro/known_bugs.h"
#include "tools/torchrec/peer_rules.h"

namespace shardsim::cli {
namespace {

// These keep a page to a few megabytes, and its making to a fraction of the run.
constexpr std::int64_t kMostWorldsDrawn = 32;
constexpr std::int64_t kMostTableRanksDrawn = 150'000;

Demands scenario_demands(const Arguments& arguments) {
  std::vector<std::string> checks(sim::kCheckNames.begin(), sim::kCheckNames.end());
  checks.emplace_back(sim::kCollectionParity);
  const std::string& peer_check = checks.emplace_back(sim::targets::kPeerCheck);
  Demands demands = demands_from(arguments, checks);
  if (std::ranges::count(demands.required_checks, peer_check) > 0 && !arguments.has("--as")) {
    throw InputError(peer_check + " is required, but only --as runs it", "Add --as torchrec.");
  }
  return demands;
}

sim::RunOptions run_options_from(const Arguments& arguments, FileSystem& files) {
  const std::optional<std::string> bug = arguments.text("--inject");
  if (bug) require_injectable(*bug);
  const auto place_of = [&](const char* flag) {
    const std::optional<std::string> directory = arguments.text(flag);
    return directory ? sim::CheckpointPlace{&files, *directory} : sim::CheckpointPlace{};
  };
  return {.metadata_only = arguments.has("--metadata-only"),
          .inject = bug.value_or(""),
          .checkpoint = {place_of("--load"), place_of("--save")},
          .device = device_from(arguments)};
}

// Everything that decides the outcome on one world, but for the schedule.
std::vector<std::string> replay_of(const Arguments& arguments, const sim::Scenario& scenario) {
  std::vector<std::string> words = {"run",     sim::path_argument(scenario.path),
                                    "--world", std::to_string(scenario.world_size),
                                    "--seed",  std::to_string(scenario.seed)};
  std::ranges::copy(repeated_flags(arguments,
                                   {"--set", "--steps", "--data", "--load", "--backend", "--device",
                                    "--inject", "--as", "--require"},
                                   {"--metadata-only", "--warnings-as-errors"}),
                    std::back_inserter(words));
  std::ranges::copy(target_words(arguments), std::back_inserter(words));
  return words;
}

void require_saveable(const Arguments& arguments, const std::string& directory,
                      std::size_t world_count) {
  require_one_world(arguments, "--save", world_count);
  std::error_code absent;
  if (scenario_demands(arguments).schedule_count > 1 &&
      std::filesystem::equivalent(directory, arguments.text("--load").value_or(""), absent)) {
    throw InputError("each schedule would load what the one before it saved",
                     "Give --save another directory than --load.");
  }
  if (arguments.has("--inject") &&
      std::filesystem::exists(std::filesystem::path(directory) / io::kManifestName, absent)) {
    throw InputError("an injected bug could replace this checkpoint with a wrong one",
                     "Give --save a new directory.");
  }
}

bool may_fail_after_passing(const Arguments& arguments) {
  return arguments.has("--as") || arguments.has("--require") ||
         arguments.has("--warnings-as-errors");
}

// Runs each world in turn, and keeps the record of the schedule that the report is about.
class Sweep {
 public:
  Sweep(const Arguments& arguments, Console& console)
      : arguments_(arguments),
        console_(console),
        demands_(scenario_demands(arguments)),
        files_(console),
        options_(run_options_from(arguments, files_)) {
    options_.job = console.job;
    if (arguments.has("--html")) options_.capture = sim::Capture::Excerpt;
    if (arguments.has("--trace")) options_.capture = sim::Capture::Whole;
    if (const auto peer = arguments.text("--as")) {
      require_choice("library", *peer, sim::targets::peer_names());
    }
    if (auto target = target_from(arguments)) {
      target->keeps_requests = arguments.has("--script");
      target_.emplace(std::move(*target));
    }
  }

  sim::RunReport run(const sim::Scenario& scenario, const std::vector<std::int32_t>& world_sizes) {
    files_.keep_locked({arguments_.text("--load"), arguments_.text("--save")});
    const auto start = std::chrono::steady_clock::now();
    Progress progress(console_);
    sim::RunReport report{scenario.path, options_.metadata_only, scenario.world_size};
    report.import_notes = import_notes_of(scenario);
    for (const std::int32_t size : world_sizes) {
      const sim::Scenario resized = sim::with_world(scenario, size);
      const std::string place = fmt::format("world {} of {}: {}", report.worlds.size() + 1,
                                            world_sizes.size(), shardsim::counted(size, "rank"));
      may_show_a_pass_ = may_fail_after_passing(arguments_) || size == scenario.world_size ||
                         size == world_sizes.back();
      report.worlds.push_back(run_world(
          [&](std::uint64_t seed) { return run_schedule(resized, seed, place, progress); },
          demands_, replay_of(arguments_, resized)));
      if (arguments_.has("--html")) drop_unshown_captures(report);
      if (options_.job != nullptr && options_.job->has_failed()) break;
    }
    report.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return report;
  }

  /// Of the last schedule, which either failed or has the digest of the first.
  [[nodiscard]] const sim::Record& record() const { return record_; }

  /// Of the last run, which must have had a finding.
  void write_script(AtomicFile& file) {
    try {
      file.write(target_->script().text);
    } catch (const InputError& error) {
      // The verdict matters more than its script.
      console_.err << "warning: " << shardsim::printable(error.cause()) << "\n";
      return;
    }
    file.commit();
  }

 private:
  sim::RunResult run_schedule(const sim::Scenario& scenario, std::uint64_t seed,
                              const std::string& place, Progress& progress) {
    sim::RunOptions options = options_;
    options.schedule_seed = seed;
    // Of the schedules that pass, a page shows the first. A trace may be of one whose digest
    // differs.
    options.captures_a_pass =
        arguments_.has("--trace") || (may_show_a_pass_ && seed == demands_.first_schedule_seed);
    record_ = {};
    if (arguments_.has("--record")) options.record = &record_;
    // After --load, steps are not numbered from 0.
    std::int64_t loaded_count = 0;
    const auto start = std::chrono::steady_clock::now();
    const auto describe = [&] {
      const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
      return fmt::format("{}, schedule {} of {}, step {} of {}, {:.0f} s", place,
                         seed - demands_.first_schedule_seed + 1, demands_.schedule_count,
                         std::max<std::int64_t>(loaded_count, 1), scenario.steps, spent.count());
    };
    options.heartbeat = [&] { progress.update(describe); };
    options.on_step = [&](std::int64_t /*step*/) {
      ++loaded_count;
      progress.update(describe);
    };
    progress.update(describe);  // A run of metadata only takes no step.
    if (target_) return target_->run(scenario, options);
    sim::RunResult result = sim::run_scenario(scenario, options);
    if (const auto peer = arguments_.text("--as")) {
      add_peer_verdict(sim::targets::peer_named(*peer), scenario, options, result);
    }
    return result;
  }

  const Arguments& arguments_;
  Console& console_;
  Demands demands_;
  ReportingFiles files_;
  sim::RunOptions options_;
  bool may_show_a_pass_ =
      true;  ///< The page may show the timeline of the current world if it passes.
  sim::Record record_;
  std::optional<sim::targets::Target> target_;
};

bool reads_data_once(const Arguments& arguments, const sim::Scenario& scenario,
                     std::size_t world_count) {
  return world_count == 1 && !scenario.checkpoint && !arguments.has("--schedules") &&
         !arguments.has("--trace") && !arguments.has("--as") && !uses_processes(arguments);
}

std::vector<Json> drawings_of(const sim::RunReport& report, const sim::Scenario& scenario) {
  const std::vector<const sim::WorldReport*> captured = worlds_with_captures(report);
  std::vector<Json> drawings;
  std::int64_t drawn_count = 0;
  std::int64_t table_ranks = 0;
  for (const sim::WorldReport& world : report.worlds) {
    const sim::RunResult& result = world.result;
    Json& drawing = drawings.emplace_back();
    table_ranks += result.world_size * count_of(result.verdict.tables);
    const bool has_capture = std::ranges::count(captured, &world) > 0;
    if (has_capture || (++drawn_count < kMostWorldsDrawn && table_ranks <= kMostTableRanksDrawn)) {
      const sim::Scenario resized = sim::with_world(scenario, result.world_size);
      drawing = sim::published_drawing(result.verdict, sim::plan_behind(result.verdict, resized));
    }
    if (has_capture) sim::html::add_capture(result, drawing);
  }
  return drawings;
}

ExitStatus execute_run(const Arguments& arguments, Console& console) {
  Sweep sweep(arguments, console);
  const sim::Scenario scenario = scenario_from(arguments, console);
  const std::vector<std::int32_t> world_sizes = worlds_to_run(arguments, scenario, console);
  require_implementation(arguments);
  if (!reads_data_once(arguments, scenario, world_sizes.size())) {
    make_data_rereadable(scenario, "this run", console);
  } else if (arguments.has("--html")) {
    // From another pipe, the page only lacks its timeline.
    keep_standard_input(scenario.data.paths, console);
  }
  if (const auto directory = arguments.text("--save")) {
    require_saveable(arguments, *directory, world_sizes.size());
  }
  if (scenario.checkpoint && arguments.has("--record")) {
    throw InputError("a record holds one world, but [checkpoint] has two",
                     "Record each part on its own, with --save and --load.",
                     sim::location_of(scenario, "checkpoint"));
  }
  if (arguments.has("--trace") && uses_processes(arguments)) {
    throw InputError("--trace draws the simulator's timeline", "Use it with --backend sim.");
  }
  if (const auto status = run_as_mpi_job(arguments, console, std::ranges::max(world_sizes))) {
    return *status;
  }
  for (const char* flag : {"--record", "--trace", "--script"}) {
    require_one_world(arguments, flag, world_sizes.size());
  }
  const bool speaks = console.job == nullptr || console.job->is_first();
  const auto open = [&](const char* flag) {
    return OutputFile(speaks ? arguments : Arguments(), flag);
  };
  OutputFile record_file = open("--record");
  OutputFile trace_file = open("--trace");
  OutputFile script_file = open("--script");
  OutputFile junit = open("--junit");
  OutputFile html = open("--html");

  const sim::RunReport report = sweep.run(scenario, world_sizes);
  if (record_file) sim::write_record(sweep.record(), *record_file);
  if (trace_file) sim::write_trace(report.worlds[0].result.captured.timeline, *trace_file);
  if (script_file && !report.worlds[0].result.verdict.findings.empty())
    sweep.write_script(*script_file);
  sim::RunDocument document = sim::document_of(report, /*lists_tables=*/arguments.has("--json"));
  if (junit) junit.write(sim::run_junit(document, console.program));
  if (html)
    html.write(sim::html::run_page(document, drawings_of(report, scenario), console.program));
  print_result(
      arguments, console, [&] { return std::move(document.json); },
      [&](sim::Page& page) { sim::add_run_report(page, document, console.program); });
  return exit_status_of(report.judgement());
}

}  // namespace

Command run_command() {
  return {
      .name = "run",
      .summary = "Run a scenario on one or more world sizes and verify it",
      .flags =
          {
              scenario_flag(),
              {"--world", "SIZES", "World sizes: 4, 1..8, 2,3,16 or a mix"},
              {"--seed", "N", "The seed of the weights and the data"},
              {"--steps", "N", "How many steps to run"},
              data_flag(),
              set_flag(),
              backend_flag(),
              timeout_flag(),
              device_flag(),
              {"--metadata-only", "", "Check the layouts that the ranks publish, and run no step"},
              {"--schedules", "N", "Run N interleavings of each world; all must give one digest"},
              {"--schedule-seed", "N", "Run this interleaving", Occurs::Optional, {"--schedules"}},
              {"--inject", "BUG", "Substitute a known fault; `repro --list` names them"},
              target_flag(),
              factory_flag(),
              target_log_flag(),
              file_flag(FileRole::Output,
                        {"--script", "FILE",
                         "After a failure, have the target write a program that shows it"}),
              {"--as",
               "LIBRARY",
               "Also judge by what is known of torchrec, or of torchrec-gpu",
               Occurs::Optional,
               {"--target", "--inject"}},
              {"--require", "CHECK,...", "Fail unless these checks could have failed",
               Occurs::Repeated},
              {"--warnings-as-errors", "", "Fail on a warning"},
              file_flag(FileRole::SavedCheckpoint, {"--save",
                                                    "DIR",
                                                    "Save a checkpoint after the last step",
                                                    Occurs::Optional,
                                                    {"--metadata-only"}}),
              file_flag(FileRole::LoadedCheckpoint, {"--load",
                                                     "DIR",
                                                     "Resume from a checkpoint of any plan",
                                                     Occurs::Optional,
                                                     {"--metadata-only"}}),
              file_flag(FileRole::Output,
                        {"--record", "FILE", "Write the ids, outputs, gradients and rows as JSON"}),
              junit_flag(),
              html_flag(),
              file_flag(FileRole::Output,
                        {"--trace", "FILE",
                         "Write a Chrome trace of ranks, streams and collectives, for Perfetto"}),
          },
      .examples = {{"Verify a model on every world size from 1 to 8",
                    "run model.toml --world 1..8"},
                   {"Look for races in a pipeline",
                    "run model.toml --set pipeline=prefetch --schedules 20"},
                   {"Use your own samples, and get a page to look at",
                    "run model.toml --data ratings.csv --html run.html"},
                   {"Check only the layout of a world too large to run",
                    "run model.toml --world 512 --metadata-only"},
                   {"Run on real processes", "run model.toml --backend mpi --world 2"},
                   {"Learn whether TorchRec is known to get this model wrong",
                    "run model.toml --as torchrec"},
                   {"Judge real TorchRec", "run model.toml --target torchrec"}},
      .memory_remedy = "Use fewer ranks, fewer steps or a smaller batch_size, or --metadata-only.",
      .execute = execute_run};
}

}  // namespace shardsim::cli
