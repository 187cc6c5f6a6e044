#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <limits>
#include <ostream>

#include "shardsim/fuzz/shrink/reductions.h"
#include "shardsim/os/machine_limits.h"
#include "shardsim/report/html/drawing.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/unchecked.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/memory_check.h"
#include "tools/cli/output_file.h"
#include "tools/cli/output_guard.h"
#include "tools/cli/scenario_flags.h"
#include "tools/cli/target_flags.h"
#include "tools/fuzz/fuzz_report.h"
#include "tools/fuzz/target_cases.h"
#include "tools/plan/plan_report.h"
#include "tools/repro/known_bugs.h"

namespace shardsim::cli {
namespace {

constexpr const char* kUsualFolder = "fuzz-failures";
constexpr std::uint64_t kUsualCaseCount = 1000;
constexpr std::uint64_t kMostCases = 1'000'000'000'000;
constexpr std::uint64_t kMostSeconds = 100'000'000;
constexpr std::uint64_t kMostJobs = 1024;

volatile std::sig_atomic_t pending_signal = 0;

// Holds back Ctrl-C, SIGTERM and SIGHUP until what was found so far has been reported.
class DeferredSignals {
 public:
  DeferredSignals()
      : interrupt_(defer(SIGINT)), terminate_(defer(SIGTERM)), hang_up_(defer(SIGHUP)) {}
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    std::signal(SIGINT, interrupt_);
    std::signal(SIGTERM, terminate_);
    std::signal(SIGHUP, hang_up_);
    const int signal = pending_signal;
    pending_signal = 0;
    if (signal != 0) std::raise(signal);
  }

 private:
  using Action = void (*)(int);

  static Action defer(int signal) {
    const Action before = std::signal(signal, [](int caught) { pending_signal = caught; });
    if (before == SIG_IGN) std::signal(signal, SIG_IGN);
    return before;
  }

  Action interrupt_;
  Action terminate_;
  Action hang_up_;
};

sim::fuzz::CaseSpace case_space_from(const Arguments& arguments) {
  const auto seed = arguments.number("--seed", 0, std::numeric_limits<std::uint64_t>::max());
  sim::fuzz::CaseSpace space{.seed = seed.value_or(1)};
  if (const auto sizes = arguments.text("--world")) space.world_sizes = parse_world_sizes(*sizes);
  // The workers find out whether there is a GPU: CUDA does not survive a fork. A known bug is not
  // the kernels' doing, so the hunt for one stays on the CPU unless told otherwise.
  if (arguments.has("--device") || arguments.has("--inject")) space.device = device_from(arguments);
  if (const auto path = arguments.text("--around")) {
    space.around = sim::load_scenario(*path);
    Arguments guarded = arguments;
    if (!arguments.has("--out"))
      guarded.files.push_back({"--out", kUsualFolder, FileRole::OutputFolder});
    protect_data(guarded, space.around->data.paths);
    static_cast<void>(preflight_worlds(arguments, *space.around));
  }
  return space;
}

// Of the worlds that the user asked for.
std::int32_t largest_world_of(const sim::fuzz::CaseSpace& space) {
  if (!space.world_sizes.empty()) return std::ranges::max(space.world_sizes);
  return space.around ? space.around->world_size : 1;
}

std::int32_t usual_worker_count(const Arguments& arguments) {
  // Processes take turns on a GPU, and each of a case's many waits would lose a turn.
  const bool is_on_gpu = device_from(arguments) == sim::ComputeDevice::Cuda;
  return is_on_gpu || arguments.has("--target") ? 1 : usable_core_count();
}

sim::fuzz::CampaignOptions campaign_from(const Arguments& arguments) {
  sim::fuzz::CampaignOptions options{.space = case_space_from(arguments),
                                     .inject = arguments.text("--inject").value_or(""),
                                     .stops_at_failure = arguments.has("--fail-fast"),
                                     .shrinks = !arguments.has("--no-shrink")};
  if (arguments.has("--inject")) {
    require_injectable(options.inject);
  }
  if (const auto seconds = arguments.number("--seconds", 1, kMostSeconds)) {
    options.duration = std::chrono::seconds(*seconds);
  } else {
    options.case_count = static_cast<std::int64_t>(
        arguments.number("--cases", 1, kMostCases).value_or(kUsualCaseCount));
  }
  if (const auto seconds = arguments.number("--timeout", 1, kMostSeconds)) {
    options.case_time_limit = std::chrono::seconds(*seconds);
  } else {
    constexpr std::int32_t kRanksPerUsualLimit = 16;
    options.case_time_limit *= std::max(1, largest_world_of(options.space) / kRanksPerUsualLimit);
    // The first case is the model at its full size, and a few others have much of it.
    constexpr double kIdsPerUsualLimit = 1e6;
    const double ids = options.space.around ? sim::fuzz::workload_of(*options.space.around).ids : 0;
    options.case_time_limit *=
        static_cast<std::int64_t>(std::min(1 + ids / kIdsPerUsualLimit, 1e4));
  }
  options.worker_count = static_cast<std::int32_t>(
      arguments.number("--jobs", 1, kMostJobs).value_or(usual_worker_count(arguments)));
  return options;
}

// The folder is made only for a failure, but a night's run must not end on a bad path.
void require_usable_folder(const std::string& folder) {
  namespace fs = std::filesystem;
  if (folder.empty()) throw InputError("--out is empty", "Name a folder.");
  std::error_code error;
  fs::path nearest = fs::absolute(folder, error);
  while (nearest.has_relative_path() && !fs::exists(fs::symlink_status(nearest, error))) {
    nearest = nearest.parent_path();
  }
  if (fs::is_directory(nearest, error) && ::access(nearest.c_str(), W_OK | X_OK) == 0) return;
  throw InputError("failures cannot be written to this folder", "Name another with --out.",
                   {folder});
}

template <typename Work>
auto with_progress(sim::fuzz::CampaignOptions options, Console& console, Work work) {
  Progress progress(console);
  options.proceed = [&](const std::function<std::string()>& describe) {
    progress.update(describe);
    return pending_signal == 0;
  };
  return work(options);
}

Json draw_failure(const sim::fuzz::Failure& failure, const sim::SavedFailure& saved,
                  const sim::fuzz::CampaignOptions& campaign, std::string_view program) {
  const sim::fuzz::Case& given = failure.smallest;
  if (failure.check == sim::fuzz::kCrash || failure.check == sim::fuzz::kHang) {
    return {{"world_size", given.scenario.world_size},
            {"drawing", sim::plan_drawing(sim::plan_scenario(given.scenario))}};
  }
  sim::RunOptions options{
      .schedule_seed = given.schedule_seed, .inject = campaign.inject, .device = given.device};
  options.capture = sim::Capture::Excerpt;
  const sim::WorldReport world{.result = campaign.run(given.scenario, options),
                               .replay = saved.replay};
  const sim::Verdict& verdict = world.result.verdict;
  Json drawing = sim::published_drawing(verdict, sim::plan_behind(verdict, given.scenario));
  sim::html::add_capture(world.result, drawing);
  return sim::html::drawn_run(sim::run_json(world, /*lists_tables=*/false), std::move(drawing),
                              program);
}

/// A case that failed may also crash or hang, so it never runs in this process. Null if it did.
Json drawn_in_worker(const std::function<Json()>& draw,
                     const sim::fuzz::CampaignOptions& campaign) {
  const auto proceeds = [&] { return campaign.proceed([] { return "drawing the failures"; }); };
  if (!proceeds()) return {};
  const auto worker = std::make_unique<sim::fuzz::Worker>(
      [&](const sim::fuzz::Message& /*request*/) -> sim::fuzz::Message {
        try {
          return {json_line(draw())};
        } catch (const std::exception&) {
          return {"null"};
        }
      },
      sim::fuzz::limits_of(campaign, 1));
  worker->send({"draw"});
  while (sim::fuzz::Worker::wait_for_any({&worker, 1}).empty()) {
    if (!proceeds()) return {};
  }
  const sim::fuzz::Reply reply = worker->receive();
  return reply.ending == sim::fuzz::Ending::Answered ? Json::parse(reply.message.front()) : Json();
}

std::vector<Json> draw_failures(const sim::FuzzReport& report,
                                const sim::fuzz::CampaignOptions& campaign,
                                std::string_view program) {
  std::vector<Json> runs;
  for (std::size_t i = 0; i < report.saved.size(); ++i) {
    const auto draw = [&] {
      return draw_failure(report.result.failures[i], report.saved[i], campaign, program);
    };
    runs.push_back(drawn_in_worker(draw, campaign));
  }
  return runs;
}

ExitStatus execute_fuzz(const Arguments& arguments, Console& console) {
  const std::optional<sim::targets::TargetOptions> target = target_from(arguments);
  sim::fuzz::CampaignOptions options = campaign_from(arguments);
  const std::string folder = arguments.text("--out").value_or(kUsualFolder);
  require_usable_folder(folder);
  if (!target) {
    require_memory_to_fuzz(options.space.around ? &*options.space.around : nullptr,
                           largest_world_of(options.space), options.worker_count);
  }
  const sim::Scenario around = options.space.around.value_or(sim::Scenario());
  OutputFile junit(arguments, "--junit");
  OutputFile html(arguments, "--html");

  sim::FuzzReport report{options.space.seed, around.path, options.inject, options.worker_count};
  report.device = device_from(arguments);
  if (const auto& model = options.space.around) {
    report.not_covered = import_notes_of(*model);
    if (sim::fuzz::unchanged_worlds(options.space).front() != model->world_size) {
      report.not_covered.push_back(fmt::format(
          "the scenario's world size of {}, which --world leaves out", model->world_size));
    }
    make_data_rereadable(*model, "fuzzing", console);
    report.data = sim::fuzz::read_data_of(options.space);
    if (const auto drawn =
            report.data ? sim::drawn_weights_of(*model, *report.data) : std::nullopt) {
      report.not_covered.push_back(drawn->message);
    }
  }
  bool wants_scripts = false;
  if (target) {
    const sim::targets::Declaration declared = sim::targets::Target(*target).declaration();
    const bool avoids = arguments.has("--avoid-known");
    sim::fuzz::aim_at_target(
        *target, {declared.support, avoids ? &sim::targets::torchrec() : nullptr}, options);
    report.target = declared.title();
    report.target_device = declared.device;
    report.target_words = target_words(arguments);
    wants_scripts = declared.writes_scripts && options.shrinks;
  }

  const DeferredSignals signals;
  report.result = with_progress(options, console, sim::fuzz::run_campaign);
  const std::vector<std::int32_t> worlds = sim::fuzz::unchanged_worlds(options.space);
  if (const std::int64_t left = count_of(worlds) - (report.result.case_count + 1) / 2; left > 0) {
    report.not_covered.push_back(
        fmt::format("the unchanged scenario on {} of the world sizes, which takes {} cases", left,
                    2 * worlds.size() - 1));
  }
  if (wants_scripts && !report.result.was_interrupted)
    sim::fuzz::ask_for_scripts(*target, report.result);
  sim::save_failures(report, folder, console.program);
  junit.write(sim::fuzz_junit(report, console.program));
  if (html) {
    html.write(with_progress(options, console, [&](const sim::fuzz::CampaignOptions& watched) {
      return sim::fuzz_html(report, draw_failures(report, watched, console.program),
                            console.program);
    }));
  }
  print_result(
      arguments, console, [&] { return sim::fuzz_json(report); },
      [&](sim::Page& page) { sim::add_fuzz_report(page, report, console.program); });
  console.out.flush();
  return exit_status_of(report.judgement());
}

}  // namespace

Command fuzz_command() {
  return {
      .name = "fuzz",
      .summary = "Run generated scenarios, and shrink any that fails to a small file",
      .flags =
          {
              {"--cases", "N", "How many cases to run (default 1000)"},
              {"--seconds", "N", "Start cases for this long", Occurs::Optional, {"--cases"}},
              {"--seed", "N", "Decides every case (default 1)"},
              {"--world", "SIZES", "World sizes to draw from: 4, 1..8, 2,3,16 or a mix"},
              file_flag(FileRole::Input,
                        {"--around", "SCENARIO", "Keep this scenario's model, and vary the rest"}),
              {"--inject", "BUG", "Substitute a known fault; `repro --list` names them"},
              target_flag(),
              factory_flag(),
              target_log_flag(),
              {"--avoid-known", "", "Keep clear of the faults that `run --as torchrec` knows"},
              {"--device",
               "NAME",
               "Run every case on cpu, cuda or cuda-emu (default: a few on cuda-emu)",
               Occurs::Optional,
               {"--target"}},
              file_flag(FileRole::OutputFolder,
                        {"--out", "DIR", "Where failing scenarios go (default fuzz-failures)"}),
              {"--jobs", "N",
               "Worker processes (default: one for each core, or one on cuda or with a target)"},
              {"--timeout", "SECONDS",
               "Processor time after which a case has hung (60 per 16 ranks); for a target, "
               "time for each answer (300)"},
              {"--fail-fast", "", "Stop at the first case that fails"},
              {"--no-shrink", "", "Write failing cases as they were generated"},
              junit_flag(),
              html_flag(),
          },
      .examples = {{"Search for a minute", "fuzz --seconds 60"},
                   {"Keep your model, and vary its world, plan and data",
                    "fuzz --around model.toml --world 1..8 --cases 20"},
                   {"Watch a known bug being found and shrunk",
                    "fuzz --inject mch-global-size-from-local --fail-fast --html fuzz.html"},
                   {"Search TorchRec for faults that are not yet known",
                    "fuzz --target torchrec --world 1..4 --avoid-known"}},
      .memory_remedy = "Use fewer --jobs, or a smaller --world.",
      .execute = execute_fuzz};
}

}  // namespace shardsim::cli
