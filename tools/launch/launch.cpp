#include "tools/launch/launch.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <sstream>

#include "shardsim/core/text.h"

namespace shardsim::cli {
namespace {

/// The first line in which the standard outputs of two runs differ, if there is one.
std::string printed_difference(const sim::RunResult& a, const sim::RunResult& b) {
  for (std::size_t rank = 0; rank < std::min(a.outputs.size(), b.outputs.size()); ++rank) {
    if (a.outputs[rank].out == b.outputs[rank].out) continue;
    std::istringstream lines_of_a(a.outputs[rank].out);
    std::istringstream lines_of_b(b.outputs[rank].out);
    std::string one;
    std::string other;
    while (one == other && (lines_of_a || lines_of_b)) {
      one.clear();
      other.clear();
      std::getline(lines_of_a, one);
      std::getline(lines_of_b, other);
    }
    return fmt::format("rank {} prints {:?} under schedule seed {}, and {:?} under {}", rank, one,
                       a.schedule_seed, other, b.schedule_seed);
  }
  return {};
}

/// Tells a result that depends on the schedule from one that differs in any two runs.
class ScheduleComparison {
 public:
  ScheduleComparison(ScheduleRunner run, bool reads_a_clock)
      : run_(std::move(run)), compares_output_(!reads_a_clock) {}

  std::string operator()(const sim::RunResult& first, const sim::RunResult& next) {
    if (difference_of(first, next).empty()) return {};
    for (const sim::RunResult* result : {&first, &next}) {
      const sim::RunResult again = run_(result->schedule_seed);
      compares_digests_ &= again.verdict.digest == result->verdict.digest;
      compares_output_ &= printed_difference(again, *result).empty();
    }
    return difference_of(first, next);
  }

  void add_gaps(sim::Verdict& verdict) const {
    const std::string cause = ", as the script reads a clock or does not repeat itself";
    if (!compares_output_) {
      verdict.not_covered.push_back(
          {"--schedules", "what the schedules print was not compared" + cause});
    }
    if (!compares_digests_) {
      verdict.not_covered.push_back(
          {"--schedules", "what the schedules send was not compared" + cause});
    }
  }

 private:
  [[nodiscard]] std::string difference_of(const sim::RunResult& a, const sim::RunResult& b) const {
    std::string printed = compares_output_ ? printed_difference(a, b) : "";
    return printed.empty() && compares_digests_ ? digest_difference(a, b) : printed;
  }

  ScheduleRunner run_;
  bool compares_output_;
  bool compares_digests_ = true;
};

}  // namespace

sim::RunReport launch(const LaunchOptions& options, Console& console) {
  const auto start = std::chrono::steady_clock::now();
  const auto seconds = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const UserProgram& program = options.program;
  require_memory_for_processes(std::ranges::max(options.world_sizes));
  ForkServer server(program);
  std::vector<Records> records;
  Progress progress(console);
  sim::RunReport report{.scenario = program.script};
  for (const std::int32_t size : options.world_sizes) {
    records.emplace_back();
    const ScheduleRunner run = [&](std::uint64_t seed) {
      LaunchedRun launched = server.run(size, seed, options.records_timeline, [&] {
        progress.update([&] {
          return fmt::format("world {} of {}, schedule seed {}, {:.0f} s", report.worlds.size() + 1,
                             options.world_sizes.size(), seed, seconds());
        });
      });
      if (seed == options.demands.first_schedule_seed) records.back() = std::move(launched.records);
      return std::move(launched.result);
    };
    std::vector<std::string> replay = {"launch"};
    if (!program.spawns) replay.insert(replay.end(), {"--world", std::to_string(size)});
    replay.insert(replay.end(), options.replayed_flags.begin(), options.replayed_flags.end());
    ScheduleComparison comparison(run, server.reads_a_clock());
    sim::WorldReport& world = report.worlds.emplace_back(
        run_world(run, options.demands, std::move(replay), std::ref(comparison)));
    if (world.schedule_count > 1) comparison.add_gaps(world.result.verdict);
    if (program.is_module) world.replay.emplace_back("-m");
    world.replay.push_back(sim::path_argument(program.script));
    world.replay.insert(world.replay.end(), program.arguments.begin(), program.arguments.end());
    drop_unshown_captures(report);
  }
  if (options.checks_parity) check_world_parity(report.worlds, records);
  report.seconds = seconds();
  return report;
}

}  // namespace shardsim::cli
