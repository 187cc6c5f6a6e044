#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <limits>

#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/error.h"
#include "shardsim/report/html/drawing.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/junit.h"
#include "shardsim/report/terminal.h"
#include "shardsim/report/trace.h"
#include "tools/cli/output_file.h"
#include "tools/cli/scenario_flags.h"
#include "tools/launch/launch.h"

namespace shardsim::cli {
namespace {

constexpr std::int32_t kMostProcessRanks = 1024;
constexpr std::uint64_t kMostTimeoutSeconds = 1'000'000;

UserProgram program_from(const Arguments& arguments) {
  UserProgram program{
      .script = arguments.text("SCRIPT").value_or(""),
      .is_module = arguments.has("-m"),
      .arguments = arguments.all("ARGS"),
      .spawns = arguments.has("--spawns"),
      .plan_for = arguments.text("--plan-for").value_or(""),
      .seed = arguments.number("--seed", 0, std::numeric_limits<std::uint64_t>::max()).value_or(0)};
  program.timeout_seconds =
      arguments.number("--timeout", 1, kMostTimeoutSeconds).value_or(program.timeout_seconds);
  if (const auto count = arguments.number("--ranks-per-host", 1, kMostProcessRanks)) {
    program.ranks_per_host = static_cast<std::int32_t>(*count);
  }
  if (arguments.has("--plan-for")) require_choice("device", program.plan_for, {"cpu", "cuda"});
  std::error_code absent;
  if (!program.is_module && !std::filesystem::is_regular_file(program.script, absent)) {
    throw InputError("there is no such script",
                     "Name a Python file, or a module after -m. Flags for launch come before it.",
                     {program.script});
  }
  return program;
}

std::vector<std::int32_t> launched_worlds(const Arguments& arguments, const UserProgram& program) {
  if (program.spawns) return {1};
  std::vector<std::int32_t> worlds = {1, 2, 3, 4};
  for (const char* flag : {"--world", "--nproc-per-node", "--nproc_per_node"}) {
    const std::optional<std::string> sizes = arguments.text(flag);
    if (!sizes) continue;
    try {
      worlds = parse_world_sizes(*sizes);
    } catch (const InputError&) {
      worlds.clear();
    }
    if (!worlds.empty() && std::ranges::max(worlds) <= kMostProcessRanks) continue;
    throw InputError(
        fmt::format("{} cannot be {:?}", flag, *sizes),
        fmt::format("Give sizes from 1 to {}, as in 4, 1..8 or 2,3,16.", kMostProcessRanks));
  }
  for (const std::int32_t size : worlds) {
    const std::int32_t per_host = program.ranks_per_host.value_or(size);
    if (size > per_host && size % per_host != 0) {
      throw InputError(
          fmt::format("{} ranks do not fill hosts of {}", size, per_host),
          fmt::format("Give --world multiples of it, such as {},{}.", per_host, 2 * per_host));
    }
  }
  return worlds;
}

// Each rank has a socket, and the usual soft limit is 1,024.
void allow_many_descriptors() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur =
      std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, rlim_t{4} * kMostProcessRanks));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

std::vector<Json> timelines_of(const sim::RunReport& report) {
  const std::vector<const sim::WorldReport*> captured = worlds_with_captures(report);
  std::vector<Json> drawings;
  for (const sim::WorldReport& world : report.worlds) {
    Json& drawing = drawings.emplace_back();
    if (std::ranges::count(captured, &world) > 0) sim::html::add_capture(world.result, drawing);
  }
  return drawings;
}

ExitStatus execute_launch(const Arguments& arguments, Console& console) {
  LaunchOptions options{.program = program_from(arguments),
                        .demands = demands_from(arguments, sim::checks::names_of_job_checks()),
                        .checks_parity = arguments.has("--parity"),
                        .records_timeline = arguments.has("--html") || arguments.has("--trace")};
  // With --parity, having nothing to compare is UNCHECKED already.
  if (options.checks_parity) std::erase(options.demands.required_checks, sim::checks::kWorldParity);
  options.world_sizes = launched_worlds(arguments, options.program);
  require_one_world(arguments, "--trace", options.world_sizes.size());
  options.replayed_flags = repeated_flags(
      arguments, {"--ranks-per-host", "--plan-for", "--seed", "--timeout", "--require"},
      {"--spawns", "--warnings-as-errors"});
  OutputFile trace(arguments, "--trace");
  OutputFile junit(arguments, "--junit");
  OutputFile html(arguments, "--html");
  allow_many_descriptors();

  const sim::RunReport report = launch(options, console);
  if (trace) sim::write_trace(report.worlds[0].result.captured.timeline, *trace);
  sim::RunDocument document = sim::document_of(report, /*lists_tables=*/true);
  if (junit) junit.write(sim::run_junit(document, console.program));
  if (html) html.write(sim::html::run_page(document, timelines_of(report), console.program));
  print_result(
      arguments, console, [&] { return std::move(document.json); },
      [&](sim::Page& page) { sim::add_run_report(page, document, console.program); });
  return exit_status_of(report.judgement());
}

}  // namespace

Command launch_command() {
  const std::vector<std::string> sizes = {"--world", "--nproc-per-node", "--nproc_per_node"};
  return {
      .name = "launch",
      .summary = "Run your own PyTorch script on simulated ranks, in place of torchrun",
      .flags =
          {
              file_flag(FileRole::Input, {"SCRIPT", "", "A Python file, followed by its arguments",
                                          Occurs::Required}),
              {"-m", "", "SCRIPT is a module's name"},
              {"--world", "SIZES", "World sizes: 4, 1..8, 2,3,16 or a mix; 1..4 if left out"},
              {"--nproc-per-node",
               "N",
               "torchrun's name for --world",
               Occurs::Optional,
               {sizes[0]}},
              {"--nproc_per_node", "N", "The same", Occurs::Optional, {sizes[0], sizes[1]}},
              {"--spawns", "", "The script starts its own ranks, as by mp.spawn", Occurs::Optional,
               sizes},
              {"--ranks-per-host", "N", "Split each world into hosts of N ranks and N GPUs"},
              {"--plan-for", "DEVICE",
               "Have TorchRec plan for cpu or cuda, whatever the script asks"},
              {"--parity",
               "",
               "Require the same results on every world size",
               Occurs::Optional,
               {"--spawns"}},
              {"--seed", "N", "The seed of whatever the script leaves unseeded"},
              {"--schedules", "N", "Run N interleavings of each world; all must give one result"},
              {"--schedule-seed", "N", "Run this interleaving", Occurs::Optional, {"--schedules"}},
              {"--timeout", "SECONDS", "Report a rank that is stuck outside any collective"},
              {"--require", "CHECK,...", "Fail unless these checks could have failed",
               Occurs::Repeated},
              {"--warnings-as-errors", "", "Fail on a warning"},
              junit_flag(),
              html_flag(),
              file_flag(
                  FileRole::Output,
                  {"--trace", "FILE", "Write a Chrome trace of the collectives, for Perfetto"}),
          },
      .examples = {{"Look for hangs and mismatches on every world size from 1 to 8",
                    "launch --world 1..8 train.py --steps 3"},
                   {"Run as two hosts, under ten interleavings",
                    "launch --world 4 --ranks-per-host 2 --schedules 10 -m train"}},
      .memory_remedy = "Use fewer ranks or smaller sizes.",
      .runs_a_program = true,
      .execute = execute_launch};
}

}  // namespace shardsim::cli
