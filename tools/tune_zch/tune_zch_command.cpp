#include "shardsim/scenario/scenario.h"
#include "tools/cli/backend.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/data_flags.h"
#include "tools/cli/output_file.h"
#include "tools/tune_zch/advice.h"
#include "tools/tune_zch/tuning_report.h"

namespace shardsim::cli {
namespace {

// The limits keep a table's bytes within 64 bits.
sim::tuning::Options tuning_options_from(const Arguments& arguments) {
  sim::tuning::Options options{
      .paths = arguments.all("FILE"),
      .columns = column_options_from(arguments),
      .features = arguments.all("--feature"),
      .sort_by = arguments.has("--file-order") ? "" : arguments.text("--sort-by"),
      .slots = arguments.number("--slots", 1, std::uint64_t{1} << 40U)};
  const auto read = [&]<typename Number>(const char* flag, Number& value, std::uint64_t most) {
    value = static_cast<Number>(arguments.number(flag, 1, most).value_or(value));
  };
  read("--batch-size", options.batch_size, 1U << 20U);
  read("--world", options.world_size, sim::kMaxWorldSize);
  read("--embedding-dim", options.embedding_dim, 1U << 16U);
  return options;
}

ExitStatus execute_tune_zch(const Arguments& arguments, Console& console) {
  sim::tuning::Options options = tuning_options_from(arguments);
  OutputFile scenario(arguments, "--out");
  OutputFile html(arguments, "--html");
  // It is read again if its timestamps turn out not to be times.
  if (!options.sort_by) keep_standard_input(options.paths, console);
  const sim::tuning::Tuning tuning = [&] {
    Progress bar(console);
    options.on_progress = [&](const auto& describe) { bar.update(describe); };
    return sim::tuning::tune(options);
  }();
  scenario.write(sim::tuning::scenario_toml(tuning));
  if (html) html.write(sim::tuning_html(tuning));
  print_result(
      arguments, console, [&] { return sim::tuning_json(tuning); },
      [&](sim::Page& page) { sim::add_tuning_report(page, tuning); });
  return ExitStatus::Held;
}

}  // namespace

Command tune_zch_command() {
  Command command{
      .name = "tune-zch",
      .summary = "Replay a file's ids through each remapper, and recommend settings",
      .flags = {data_files_flag(),
                {"--feature", "NAME", "Tune this feature; all unless given", Occurs::Repeated},
                {"--slots", "N", "Rows of each table; unless given, sizes are tried too"},
                {"--batch-size", "N", "Samples per rank and step; 128 unless given"},
                {"--world", "N", "Ranks that the rows are sharded over; 1 unless given"},
                {"--embedding-dim", "N", "For the memory and the scenario; 64 unless given"},
                {"--sort-by", "COLUMN",
                 "Replay in the order of its times; unless given, any timestamp column's"},
                {"--file-order", "", "Replay in the file's order", Occurs::Optional, {"--sort-by"}},
                file_flag(FileRole::Output,
                          {"--out", "FILE", "Write the recommended scenario there too"}),
                html_flag()},
      .examples =
          {{"Choose a size and an eviction policy for each column of ids",
            "tune-zch ratings.csv --html tuning.html"},
           {"Choose for a given size and world, and write the scenario",
            "tune-zch ratings.csv --feature movie --slots 1024 --world 8 --out tuned.toml"}},
      .memory_remedy =
          "Memory follows the distinct ids: give a part of the file, or fewer --slots.",
      .execute = execute_tune_zch};
  for (Flag& flag : column_flags()) command.flags.push_back(std::move(flag));
  return command;
}

}  // namespace shardsim::cli
