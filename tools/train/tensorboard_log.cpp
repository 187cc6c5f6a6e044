#include "tools/train/tensorboard_log.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/report/remap_figures.h"

namespace shardsim::sim {
namespace {

// TensorBoard keeps this many points of a curve unless told otherwise.
constexpr std::int64_t kMostPointsPerEpoch = 1000;
// Steps in flight end in bursts, so a shorter stretch says little about throughput.
constexpr double kLeastTimedSeconds = 0.1;

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::int64_t usual_steps_per_point(const TrainingJob& job) {
  const std::int64_t steps = divide_rounding_up(job.training_samples, job.global_batch_size);
  return std::max<std::int64_t>(1, divide_rounding_up(steps, kMostPointsPerEpoch));
}

void add_remap_scalars(std::vector<Scalar>& scalars, const TrainingJob& job,
                       const std::vector<RemapCounts>& remaps, std::string_view prefix) {
  for (std::size_t table = 0; table < remaps.size(); ++table) {
    const TableConfig& config = job.embeddings.tables[table];
    if (!config.managed_collision) continue;
    const auto add = [&](const char* name, auto value) {
      scalars.push_back(
          {fmt::format("collision management/{}/{}{}", printable(config.name), prefix, name),
           static_cast<double>(value)});
    };
    for (const auto& [name, count] : named_counts(remaps[table])) add(name, count);
    if (remaps[table].ids > 0) {
      for (const auto& [name, rate] : named_rates(remaps[table])) add(name, rate);
    }
    if (prefix.empty()) add("empty_slots", remaps[table].empty_slots);
  }
}

}  // namespace

void TensorBoardLog::Stretch::add(const StepResult& step) {
  ++steps;
  samples += step.samples;
  loss_sum += step.loss_sum;
  seconds += step.seconds;
  add_later_counts(remaps, step.remaps);
}

TensorBoardLog::TensorBoardLog(const TrainingJob& job, FileSystem& files,
                               const std::string& directory, TrainingPosition start,
                               std::optional<std::int64_t> steps_per_point)
    : job_(job),
      file_(files, directory, unix_time()),
      steps_per_point_(steps_per_point.value_or(usual_steps_per_point(job))) {
  // Evaluating an old checkpoint must not hide the training that followed it.
  if (job.trains()) file_.start_session(start.step + 1, unix_time());
}

void TensorBoardLog::add(const StepResult& step) {
  steps_done_ = step.step + 1;
  for (Stretch* stretch : {&point_, &timed_, &epoch_}) stretch->add(step);
  const bool ends_epoch = epoch_.samples == job_.training_samples;
  if (point_.steps == steps_per_point_ || ends_epoch) write_point(ends_epoch);
}

void TensorBoardLog::write_point(bool ends_epoch) {
  std::vector<Scalar> scalars = {
      {"training/loss", point_.loss_sum / static_cast<double>(point_.samples)}};
  if (timed_.seconds >= kLeastTimedSeconds || (ends_epoch && timed_.steps == epoch_.steps)) {
    scalars.push_back({"efficiency/qps", static_cast<double>(timed_.samples) / timed_.seconds});
    timed_ = {};
  }
  add_remap_scalars(scalars, job_, point_.remaps, "");
  file_.add(scalars, steps_done_, unix_time());
  point_ = {};
}

void TensorBoardLog::add(const EpochResult& epoch) {
  std::vector<Scalar> scalars = {{"training/epoch", static_cast<double>(epoch.epoch)}};
  const auto add_defined = [&](const char* tag, std::optional<double> value) {
    if (value) scalars.push_back({tag, *value});
  };
  add_defined("training/epoch_loss", epoch.train_loss);
  add_defined("training/auc", epoch.training.auc);
  add_defined("training/ne", epoch.training.normalized_entropy);
  add_defined("evaluation/loss", epoch.evaluation.loss);
  add_defined("evaluation/auc", epoch.evaluation.auc);
  add_defined("evaluation/ne", epoch.evaluation.normalized_entropy);
  if (job_.trains()) {
    add_defined("efficiency/epoch_qps", static_cast<double>(epoch_.samples) / epoch_.seconds);
    add_remap_scalars(scalars, job_, epoch.remaps, "epoch_");
    for (std::size_t rank = 0; rank < epoch.unique_ids_per_rank.size(); ++rank) {
      scalars.push_back({fmt::format("unique ids/rank {}", rank),
                         static_cast<double>(epoch.unique_ids_per_rank[rank])});
    }
  }
  file_.add(scalars, epoch.end_step, unix_time());
  timed_ = epoch_ = {};
}

}  // namespace shardsim::sim
