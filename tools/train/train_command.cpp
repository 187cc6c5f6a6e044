#include <ostream>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/core/text.h"
#include "shardsim/verify/memory_need.h"
#include "tools/cli/backend.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/memory_check.h"
#include "tools/cli/reporting_files.h"
#include "tools/cli/scenario_flags.h"
#include "tools/train/tensorboard_log.h"
#include "tools/train/training.h"
#include "tools/train/training_report.h"

namespace shardsim::cli {
namespace {

constexpr std::uint64_t kMostEpochs = 1'000'000;

sim::TrainingJob job_from(const Arguments& arguments, Console& console) {
  const std::optional<std::string> worlds = arguments.text("--world");
  if (worlds && parse_world_sizes(*worlds).size() > 1) {
    throw InputError("train takes a single world size", "Choose one.");
  }
  const sim::Scenario scenario = scenario_from(arguments, console);
  const std::int32_t world_size = preflight_worlds(arguments, scenario).front();
  make_data_rereadable(scenario, "training", console);
  const auto require_to_fit = [&](const sim::TrainingJob& job) {
    const bool host_holds_tables = device_from(arguments) != sim::ComputeDevice::Cuda;
    require_memory(sim::memory_to_train(job, host_holds_tables),
                   {world_size, uses_processes(arguments)}, console);
  };
  Progress progress(console);
  sim::TrainingJob job = sim::make_training_job(
      sim::with_world(scenario, world_size), [&](const sim::TrainingJob& so_far) {
        const std::int64_t samples = so_far.training_samples + so_far.held_out_samples;
        if (samples == 0) require_to_fit(so_far);
        progress.update(
            [&] { return "checking the data: " + shardsim::counted(samples, "sample"); });
      });
  require_to_fit(job);
  return job;
}

// What a load has to say goes among the job's warnings.
sim::TrainingOptions options_from(const Arguments& arguments, const Console& console,
                                  FileSystem& files, sim::TrainingJob& job) {
  sim::TrainingOptions options{
      .epochs = static_cast<std::int64_t>(arguments.number("--epochs", 1, kMostEpochs).value_or(1)),
      .device = device_from(arguments)};
  if (const auto directory = arguments.text("--load")) {
    options.before_training = [&job, &files,
                               directory = *directory](const sim::ModelAtRest& model) {
      const auto warnings = sim::load_training(job, model, files, directory);
      if (model.world.rank() != 0) return;
      job.warnings.insert(job.warnings.end(), warnings.begin(), warnings.end());
    };
  }
  if (const auto directory = arguments.text("--save")) {
    if (console.job == nullptr || console.job->is_first()) {
      prepare_checkpoint_directory(files, *directory, job.embeddings);
    }
    options.after_epoch = [&job, &files, directory = *directory](const sim::ModelAtRest& model,
                                                                 const auto&) {
      sim::save_training(job, model, files, directory);
    };
  }
  return options;
}

// Rank 0 opens the log once any checkpoint has said where training goes on. An epoch is logged
// before it is saved, so that a resumed run finds no gap.
void add_tensorboard_log(const Arguments& arguments, const sim::TrainingJob& job,
                         sim::TrainingOptions& options) {
  const std::optional<std::int64_t> steps_per_point = arguments.number("--log-every", 1, INT32_MAX);
  const std::optional<std::string> directory = arguments.text("--logdir");
  if (!directory && steps_per_point)
    throw InputError("--log-every needs --logdir", "Give a folder for the log.");
  if (!directory) return;
  if (directory->empty()) throw InputError("--logdir is empty", "Give a folder for the log.");
  const auto log = std::make_shared<std::optional<sim::TensorBoardLog>>();
  options.before_training = [=, &job,
                             load = options.before_training](const sim::ModelAtRest& model) {
    if (load) load(model);
    if (model.world.rank() != 0) return;
    log->emplace(job, local_file_system(), *directory, model.next, steps_per_point);
  };
  options.on_step = [log](const sim::StepResult& step) { log->value().add(step); };
  options.after_epoch = [log, save = options.after_epoch](const sim::ModelAtRest& model,
                                                          const sim::EpochResult& epoch) {
    if (model.world.rank() == 0) log->value().add(epoch);
    if (save) save(model, epoch);
  };
}

sim::TrainingResult train_with_progress(const sim::TrainingJob& job, sim::TrainingOptions options,
                                        Console& console) {
  Progress bar(console);
  options.on_progress = [&](const sim::TrainingProgress& progress) {
    bar.update([&] { return sim::training_progress_line(job, progress); });
  };
  return sim::run_training(job, options, 0, sim::backend_of(console.job));
}

ExitStatus execute_train(const Arguments& arguments, Console& console) {
  sim::TrainingJob job = job_from(arguments, console);
  require_implementation(arguments);
  ReportingFiles files(console);
  sim::TrainingOptions options = options_from(arguments, console, files, job);
  add_tensorboard_log(arguments, job, options);
  if (const auto status = run_as_mpi_job(arguments, console, job.scenario.world_size)) {
    return *status;
  }
  const sim::TrainingResult result = train_with_progress(job, options, console);
  const sim::TrainingSite site{sim::backend_of(console.job).name(),
                               sim::name_of_device(options.device)};
  print_result(
      arguments, console, [&] { return sim::training_json(job, site, result); },
      [&](sim::Page& page) { sim::add_training_report(page, job, site, result); });
  if (arguments.has("--json") && result.divergence) {
    console.err << sim::divergence_message(*result.divergence) << "\n";
  }
  return exit_status_of(sim::judgement_of(job, result));
}

}  // namespace

Command train_command() {
  return {.name = "train",
          .summary = "Train a DLRM on a data file, and evaluate it on held-out samples",
          .flags = {scenario_flag(),
                    data_flag(),
                    {"--epochs", "N", "Passes over the file; 1 unless given"},
                    {"--world", "N", "The world size"},
                    {"--seed", "N", "Decides the weights, the held-out samples and the shuffle"},
                    file_flag(FileRole::OutputFolder,
                              {"--logdir", "DIR", "Write TensorBoard events there while training"}),
                    {"--log-every", "N",
                     "Steps to a logged point; unless given, as few as make 1,000 points an epoch"},
                    file_flag(FileRole::SavedCheckpoint,
                              {"--save", "DIR",
                               "Write a checkpoint after each epoch, in place of the one before"}),
                    file_flag(FileRole::LoadedCheckpoint,
                              {"--load", "DIR",
                               "Go on from a checkpoint of any plan and world, for --epochs more"}),
                    set_flag(),
                    backend_flag(),
                    timeout_flag(),
                    device_flag()},
          .examples = {{"Train for three epochs", "train model.toml --data ratings.csv --epochs 3"},
                       {"Log for TensorBoard, and save after each epoch",
                        "train model.toml --data ratings.csv --logdir runs/first --save saved"},
                       {"Go on from there, on four ranks",
                        "train model.toml --data ratings.csv --load saved --world 4"}},
          .memory_remedy =
              "Use fewer ranks, a smaller batch_size or model.shuffle_buffer, or smaller tables.",
          .execute = execute_train};
}

}  // namespace shardsim::cli
