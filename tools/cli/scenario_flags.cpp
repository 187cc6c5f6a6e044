#include "tools/cli/scenario_flags.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <set>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/core/text.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/memory_need.h"
#include "tools/cli/backend.h"
#include "tools/cli/console.h"
#include "tools/cli/memory_check.h"
#include "tools/cli/output_guard.h"

namespace shardsim::cli {
namespace {

constexpr std::size_t kMostWorldSizes = 4096;

void use_data_files(sim::Scenario& scenario, const std::vector<std::string>& paths) {
  if (std::ranges::count(paths, "") > 0) throw InputError("--data is empty", "Name a data file.");
  scenario.data.paths = paths;
  // An error about this file is not the fault of the line that named another.
  scenario.locations.erase("data.path");
  if (scenario.data.format == sim::DataFormat::Synthetic) {
    scenario.data.format = sim::DataFormat::Guess;
  }
}

std::vector<std::int32_t> preflight_each(
    const Arguments& arguments, const sim::Scenario& scenario,
    const std::function<void(const sim::Scenario&)>& on_legal) {
  const std::optional<std::string> worlds = arguments.text("--world");
  if (!worlds) {
    sim::preflight(scenario);
    on_legal(scenario);
    return {scenario.world_size};
  }
  std::vector<std::int32_t> sizes = parse_world_sizes(*worlds);
  for (const std::int32_t size : sizes) {
    const sim::Scenario world = sim::with_world(scenario, size);
    try {
      sim::preflight(world);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} (with --world {})", error.cause(), size), error.remedy(),
                       error.location());
    }
    on_legal(world);
  }
  return sizes;
}

}  // namespace

Flag scenario_flag() {
  return file_flag(FileRole::Input,
                   {"SCENARIO", "", "A scenario, in TOML or JSON", Occurs::Required});
}

Flag set_flag() {
  return {"--set", "KEY=VALUE", "Change a key, such as tables.item.pooling=mean; repeatable",
          Occurs::Repeated};
}

Flag data_flag() {
  return file_flag(FileRole::Data,
                   {"--data", "FILE", "Read these files, folders or globs; - is standard input",
                    Occurs::Repeated});
}

Flag device_flag() {
  return {"--device", "NAME", "What runs the kernels: cpu (the default), cuda or cuda-emu"};
}

sim::ComputeDevice device_from(const Arguments& arguments) {
  const std::string name =
      arguments.text("--device").value_or(arguments.text("--backend") == "nccl" ? "cuda" : "cpu");
  // The nearest spelling would be "cpu".
  if (name == "gpu") throw InputError(R"(unknown device "gpu")", R"(Did you mean "cuda"?)");
  require_choice("device", name, {"cpu", "cuda", "cuda-emu"});
  return sim::compute_device_named(name);
}

sim::Scenario scenario_from(const Arguments& arguments, const Console& console) {
  std::vector<std::string> overrides = arguments.all("--set");
  if (const auto steps = arguments.number("--steps", 0, std::numeric_limits<std::int64_t>::max())) {
    overrides.push_back(fmt::format("steps={}", *steps));
  }
  const auto seed = arguments.number("--seed", 0, std::numeric_limits<std::uint64_t>::max());
  sim::Scenario scenario = sim::load_scenario(arguments.all("SCENARIO").front(), overrides);
  protect_data(arguments, scenario.data.paths);
  for (const char* flag : {"--data", "--steps"}) {
    if (scenario.batches.empty() || !arguments.has(flag)) continue;
    throw InputError(fmt::format("{} cannot change the scenario's literal batches", flag),
                     fmt::format("Remove its [[batches]], or leave out {}.", flag),
                     {scenario.path});
  }
  scenario.seed = seed.value_or(scenario.seed);
  if (arguments.has("--data")) use_data_files(scenario, arguments.all("--data"));
  if (console.job == nullptr || arguments.has("--world")) return scenario;
  return sim::with_world(scenario, console.job->size());
}

std::vector<std::string> import_notes_of(const sim::Scenario& scenario) {
  std::vector<std::string> notes;
  notes.reserve(scenario.assumed.size() + scenario.dropped.size());
  for (const auto& [key, reason] : scenario.assumed) {
    notes.push_back(fmt::format("assumed {}: {}", key, reason));
  }
  for (const auto& [key, reason] : scenario.dropped) {
    notes.push_back(fmt::format("dropped {}: {}", key, reason));
  }
  return notes;
}

void make_data_rereadable(const sim::Scenario& scenario, const std::string& reader,
                          const Console& console) {
  keep_standard_input(scenario.data.paths, console);
  sim::require_rereadable_data(scenario, reader);
}

std::vector<std::int32_t> parse_world_sizes(std::string_view text) {
  const auto parse_size = [](std::string_view digits) {
    if (digits.find_first_of("-: ", 1) != std::string_view::npos) {
      throw InputError(fmt::format("a size in --world cannot be \"{}\"", digits),
                       "Write a range with two dots and a list with commas, as in 1..8,16.");
    }
    return static_cast<std::int32_t>(
        parse_number("a size in --world", digits, 1, sim::kMaxWorldSize));
  };
  std::vector<std::int32_t> sizes;
  std::set<std::int32_t> seen;
  for (const std::string& part : comma_separated(text)) {
    const std::size_t dots = part.find("..");
    const std::int32_t first = parse_size(part.substr(0, dots));
    const std::int32_t last = dots == std::string::npos ? first : parse_size(part.substr(dots + 2));
    if (last < first) {
      throw InputError(fmt::format("the range {} in --world runs backwards", part),
                       fmt::format("Write {}..{}.", last, first));
    }
    for (std::int32_t size = first; size <= last; ++size) {
      if (seen.insert(size).second) sizes.push_back(size);
    }
    if (sizes.size() > kMostWorldSizes) {
      throw InputError(fmt::format("--world has more than {} sizes", kMostWorldSizes),
                       "List those that matter, as in 1..16,127,128,1024.");
    }
  }
  return sizes;
}

std::vector<std::int32_t> preflight_worlds(const Arguments& arguments,
                                           const sim::Scenario& scenario) {
  return preflight_each(arguments, scenario, [](const sim::Scenario& /*world*/) {});
}

std::vector<std::int32_t> worlds_to_run(const Arguments& arguments, const sim::Scenario& scenario,
                                        Console& console) {
  const sim::RunManner manner{arguments.has("--metadata-only"), arguments.has("--record")};
  Progress progress(console);
  return preflight_each(arguments, scenario, [&](const sim::Scenario& world) {
    // Only the target knows what it needs.
    if (!arguments.has("--target")) {
      require_memory(sim::memory_to_run(world, manner),
                     {world.world_size, uses_processes(arguments)}, console);
    }
    progress.update([&] { return "planning for " + shardsim::counted(world.world_size, "rank"); });
  });
}

void require_implementation(const Arguments& arguments) {
  require_implementation_of(arguments, device_from(arguments));
}

}  // namespace shardsim::cli
