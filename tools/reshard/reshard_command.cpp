#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/checkpoint/manifest.h"
#include "shardsim/checkpoint/reshard.h"
#include "shardsim/core/error.h"
#include "shardsim/os/atomic_file.h"
#include "shardsim/os/interruption.h"
#include "shardsim/os/json_values.h"
#include "shardsim/os/temporary_folder.h"
#include "shardsim/plan/planner.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/targets/process.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/reporting_files.h"
#include "tools/cli/scenario_flags.h"
#include "tools/cli/target_flags.h"
#include "tools/reshard/reshard_report.h"

namespace shardsim::cli {
namespace {

// `reshard` for what only torch can read or write. The Python package converts to and from our
// format in a scratch folder, and the library reshards in between.

namespace fs = std::filesystem;

constexpr std::string_view kTorchIndex = ".metadata";
constexpr std::string_view kScratchPrefix = ".shardsim-reshard-";

/// Signals wait until it is gone.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent) : folder_(parent, kScratchPrefix) {}
  [[nodiscard]] fs::path path() const { return folder_.path(); }

 private:
  SignalHold hold_;
  TemporaryFolder folder_;
};

/// Locks both folders. The destination must be new or empty, and a new one that stays empty goes.
class LockedFolders {
 public:
  LockedFolders(FileSystem& files, const DirectoryUse& use) {
    std::error_code absent;
    for (fs::path folder = use.written.value_or(""); !folder.empty() && !fs::exists(folder, absent);
         folder = folder.parent_path()) {
      made_.push_back(folder);
      if (!folder.has_relative_path()) break;
    }
    locks_ = lock_directories(files, use);
    hold_.emplace();
    if (!use.written) return;
    const std::vector<std::string> names = files.list(*use.written);
    if (!std::ranges::all_of(names, [](const auto& n) { return n.starts_with(kScratchPrefix); })) {
      throw InputError(fmt::format("will not write over {:?}", *use.written),
                       "A torch.distributed.checkpoint folder goes into a new or empty directory.");
    }
    // A running job would hold the lock, so these are a killed one's.
    for (const std::string& name : names) fs::remove_all(fs::path(*use.written) / name, absent);
  }
  LockedFolders(const LockedFolders&) = delete;
  LockedFolders& operator=(const LockedFolders&) = delete;
  ~LockedFolders() {
    std::error_code not_empty;
    for (const fs::path& folder : made_) {
      if (fs::is_directory(fs::symlink_status(folder, not_empty))) fs::remove(folder, not_empty);
    }
  }

 private:
  std::optional<SignalHold> hold_;
  DirectoryLocks locks_;
  std::vector<fs::path> made_;
};

/// python/shardsim/bridge/reshard_steps.py, which has the requests and the answers.
class PythonSteps {
 public:
  PythonSteps(const std::string& source, const fs::path& scratch, Console& console)
      : process_(python_command("shardsim.bridge.reshard_steps", {source, scratch}), ""),
        console_(console) {}

  /// Adds the step's warnings to the report.
  Json run(std::string_view step, std::string_view activity, sim::ReshardReport& report) {
    Progress progress(console_);
    Json answer = ask(step);
    for (; answer["type"] == "working"; answer = ask("wait")) {
      progress.update([&] { return std::string(activity) + answer.value("progress", ""); });
    }
    if (answer["type"] == "error") {
      const std::string cause = answer.at("cause");
      const std::string remedy = answer.at("remedy");
      if (answer["kind"] == "input") throw InputError(cause, remedy);
      throw EnvironmentError(cause + "\n  " + remedy);
    }
    for (const Json& warning : answer.at("warnings")) report.warnings.push_back(warning);
    return answer;
  }

 private:
  Json ask(std::string_view type) {
    constexpr std::size_t kMostAnswerBytes = std::size_t{1} << 28U;
    const auto [response, text] =
        process_.ask(json_line({{"type", type}}), kMostAnswerBytes, std::chrono::hours(24));
    const bool has_answered = response == sim::targets::Response::Line;
    Json answer = Json::parse(has_answered ? text : "", nullptr, false);
    if (answer.is_object() && answer.contains("type")) return answer;
    throw EnvironmentError(fmt::format(
        "the Python that converts checkpoints {}\n  Set SHARDSIM_PYTHON to one that has torch and "
        "numpy, such as the one that you train with.",
        has_answered ? "printed something else than its answer" : text));
  }

  sim::targets::LineProcess process_;
  Console& console_;
};

// Beside the output, since the temporary folder is seldom large enough for a checkpoint.
fs::path scratch_parent_for(const sim::ReshardReport& report) {
  const std::optional<std::string>& destination = report.options.destination;
  std::error_code absent;
  if (!destination || fs::is_other(*destination, absent)) return temporary_folder();
  if (report.output == sim::ReshardOutput::Torch) return *destination;
  return fs::weakly_canonical(fs::absolute(*destination), absent).parent_path();
}

// Returns the names of the shard files. Torch does not load a folder that lacks the index.
std::vector<std::string> move_checkpoint(FileSystem& files, const fs::path& from,
                                         const fs::path& to) {
  std::vector<std::string> shards = files.list(from);
  std::erase(shards, kTorchIndex);
  std::vector<FinishedFile> finished = {{from / kTorchIndex, to / kTorchIndex, true}};
  for (const std::string& name : shards) finished.push_back({from / name, to / name});
  publish_files(files, finished);
  return shards;
}

void copy_whole_file(FileSystem& files, const fs::path& from, AtomicFile& to) {
  constexpr std::int64_t kChunkBytes = 1 << 22;
  const std::unique_ptr<FileReader> reader = files.open(from);
  SHARDSIM_ASSERT(reader != nullptr);
  std::string chunk;
  for (std::int64_t offset = 0; offset < reader->size(); offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, reader->size() - offset));
    const bool is_whole = reader->read(offset, chunk);
    SHARDSIM_ASSERT(is_whole);
    to.write(chunk);
  }
  to.commit();
}

// Our reshard resets these rows, but the export gives them trained values again.
void note_restored_miss_rows(sim::ReshardReport& report) {
  for (std::size_t table = 0; table < report.result.tables.size(); ++table) {
    if (std::exchange(report.result.tables[table].conversion.reset_rows, 0) == 0) continue;
    report.warnings.push_back(
        fmt::format("table {:?}: ids without a slot now read the row that the first id of their "
                    "new shard used to read",
                    report.table_name(table)));
  }
}

/// Whether torch.distributed.checkpoint wrote the folder, even if its index is missing.
bool is_torch_checkpoint(const std::string& folder) {
  bool has_torch_file = false;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    // Torch's folder may have a manifest.json of the user's, so our shards tell.
    if (io::generation_of(name)) return false;
    has_torch_file = has_torch_file || name.ends_with(kTorchIndex) || name.ends_with(".distcp");
  }
  return has_torch_file;
}

/// Writes the report's `output` at its destination, whole or not at all, and fills in the result.
/// `source` is torch's checkpoint or, for a serving file, may be ours.
void reshard_through_torch(const std::string& source, sim::ReshardReport& report,
                           Console& console) {
  const std::optional<std::string>& destination = report.options.destination;
  const bool is_for_serving = report.output == sim::ReshardOutput::Serving;
  const bool is_imported = is_torch_checkpoint(source);
  std::optional<AtomicFile> serving_file;
  if (is_for_serving) serving_file.emplace(destination.value_or(""));
  ReportingFiles files(console);
  const LockedFolders folders(files, {source, is_for_serving ? std::nullopt : destination});
  const ScratchFolder scratch(scratch_parent_for(report));
  files.create(scratch.path() / "scenario.toml")->write(sim::to_toml(report.target));
  PythonSteps python(source, scratch.path(), console);

  const std::string ours = scratch.path() / "ours";
  ReshardOptions options{ours, report.options.whole_shard_limit_bytes};
  if (is_imported) {
    python.run("import", "reading torch's checkpoint", report);
    // Torch saved every row, so no table is sparse.
    options.whole_shard_limit_bytes = std::numeric_limits<std::int64_t>::max();
  }
  report.result = reshard_checkpoint(files, is_imported ? ours : source,
                                     sim::embeddings_of(report.target), report.plan, options);
  report.result.files.clear();
  if (is_imported) note_restored_miss_rows(report);

  // A dry run exports too, so that it is refused whenever the real one would be.
  const Json exported = python.run("export", "writing torch's checkpoint", report);
  report.carried_count = exported.at("carried");
  if (serving_file) {
    const Json served = python.run("serve", "writing the serving file", report);
    report.tensor_count = served.at("tensors");
    report.left_out = served.at("left_out").get<std::vector<std::string>>();
    copy_whole_file(files, scratch.path() / "serving", *serving_file);
  } else if (destination) {
    report.result.files = move_checkpoint(files, scratch.path() / "theirs", *destination);
  }
}

constexpr std::uint64_t kDefaultWholeGib = 8;

bool has_mch(const TableConfig& table) {
  return table.managed_collision && table.managed_collision->kind == CollisionKind::Mch;
}

// TorchRec loads an MCH table only if it was saved with one row shard for each rank.
void require_loadable_by_torchrec(const sim::ReshardReport& report) {
  const std::vector<TableConfig>& tables = report.target.embeddings.tables;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (!has_mch(tables[i]) || report.plan.tables[i].row_shard_count == report.plan.group.size) {
      continue;
    }
    throw InputError(
        fmt::format("TorchRec cannot load table {:?} unless its rows are split over all {} ranks",
                    tables[i].name, report.plan.group.size),
        R"(Set its sharding_type to "row_wise", and leave out its ranks.)",
        sim::location_of(report.target, fmt::format("tables[{}].sharding_type", i)));
  }
}

sim::Scenario reshard_target(const Arguments& arguments, sim::ReshardOutput output,
                             const Console& console) {
  Arguments renamed = arguments;
  renamed.add("SCENARIO", arguments.all("--to").front());
  sim::Scenario scenario = scenario_from(renamed, console);
  if (const auto worlds = arguments.text("--world")) {
    const std::vector<std::int32_t> sizes = parse_world_sizes(*worlds);
    if (sizes.size() > 1) throw InputError("reshard takes a single world size", "Choose one.");
    scenario = sim::with_world(scenario, sizes.front());
  }
  if (output == sim::ReshardOutput::Serving) scenario = sim::with_world(scenario, 1);
  for (const TableConfig& table : scenario.embeddings.tables) {
    if (output != sim::ReshardOutput::Torch || !table.managed_collision) continue;
    scenario.preferred_sharding_types[table.name] = {ShardingType::RowWise};
  }
  if (scenario.world_size == 1) scenario.embeddings = unsharded(scenario.embeddings);
  // No step is run, so neither a change of plan halfway nor a batch's rank matters.
  scenario.checkpoint.reset();
  for (std::size_t i = 0; i < scenario.batches.size(); ++i) {
    scenario.batches[i].rank = 0;
    scenario.batches[i].step = static_cast<std::int64_t>(i);
  }
  sim::preflight(scenario);
  return scenario;
}

ExitStatus execute_reshard(const Arguments& arguments, Console& console) {
  const bool is_for_serving = arguments.has("--serving");
  if (!arguments.has("--out") && !arguments.has("--dry-run") && !is_for_serving) {
    throw InputError("reshard needs --out or --dry-run, or --serving",
                     "Name the new checkpoint's directory, or only count what would change.");
  }
  const std::uint64_t whole_gib =
      arguments.number("--whole-gib", 0, 1U << 30U).value_or(kDefaultWholeGib);
  const std::string source = arguments.all("DIR").front();
  sim::ReshardReport report;
  if (is_torch_checkpoint(source)) report.output = sim::ReshardOutput::Torch;
  if (is_for_serving) report.output = sim::ReshardOutput::Serving;
  report.target = reshard_target(arguments, report.output, console);
  const EmbeddingsConfig config = sim::embeddings_of(report.target);
  report.plan = make_plan(config, sim::world_of(report.target));
  report.options = {
      arguments.text(is_for_serving ? "--serving" : "--out"),
      report.target.world_size == 1 ? static_cast<std::int64_t>(whole_gib << 30U) : 0};
  if (report.output == sim::ReshardOutput::Native) {
    ReportingFiles files(console);
    report.result = reshard_checkpoint(files, source, config, report.plan, report.options);
  } else {
    require_loadable_by_torchrec(report);
    reshard_through_torch(source, report, console);
  }
  print_result(
      arguments, console, [&] { return sim::reshard_json(report); },
      [&](sim::Page& page) { sim::add_reshard_report(page, report); });
  return ExitStatus::Held;
}

}  // namespace

Command reshard_command() {
  return {
      .name = "reshard",
      .summary = "Rewrite a checkpoint for another plan or world size",
      .flags =
          {file_flag(
               FileRole::LoadedCheckpoint,
               {"DIR", "", "A checkpoint's directory: ours, or torch.distributed.checkpoint's",
                Occurs::Required}),
           file_flag(FileRole::Input, {"--to", "SCENARIO", "The scenario that gives the new plan",
                                       Occurs::Required}),
           {"--world", "N", "The new world size; 1 leaves every table in one piece"},
           {"--seed", "N", "The seed that the checkpoint was saved with, if not the scenario's"},
           set_flag(),
           file_flag(FileRole::SavedCheckpoint,
                     {"--out", "DIR",
                      "Write the new checkpoint here, in the same format; ours may stay in DIR"}),
           {"--dry-run",
            "",
            "Only count what would be lost or converted",
            Occurs::Optional,
            {"--out"}},
           file_flag(FileRole::Output,
                     {"--serving",
                      "FILE",
                      "Write the unsharded TorchRec model's state dict, as safetensors",
                      Occurs::Optional,
                      {"--world", "--out", "--dry-run"}}),
           {"--whole-gib", "N", "On one rank, write tables of up to N GiB whole (8)"}},
      .examples = {{"Count what a move to six ranks would change",
                    "reshard saved --to model.toml --world 6 --dry-run"},
                   {"Write one unsharded file for serving",
                    "reshard saved --to model.toml --world 1 --out serving"}},
      .memory_remedy = "Memory follows the rows of one shard: use a larger --world.",
      .execute = execute_reshard};
}

}  // namespace shardsim::cli
