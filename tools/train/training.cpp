#include "tools/train/training.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/collision/collision_index.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/observer.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/plan/planner.h"
#include "shardsim/report/remap_figures.h"
#include "shardsim/train/dlrm.h"
#include "shardsim/train/pipeline.h"
#include "shardsim/verify/ranks.h"
#include "tools/train/training_job.h"

namespace shardsim::sim {
namespace {

/// Counts the ids that come to one rank, and what its remappers do with them. Lookups are observed
/// on the main stream, so the host may start and stop it while that is idle.
class TrainingMonitor final : public Observer {
 public:
  /// It copies what it needs, since a rank that throws drops its embeddings before its stream.
  void start(const ShardedEmbeddings& embeddings) {
    lookups_ = embeddings.lookups();
    for (std::size_t table = 0; table < embeddings.config().tables.size(); ++table) {
      const bool has_raw_ids = embeddings.config().tables[table].managed_collision.has_value();
      const TablePlan& plan = embeddings.plan().tables[table];
      TableIds& ids = tables_.emplace_back();
      ids.row_shard_count = plan.row_shard_count;
      for (const Shard& shard : plan.shards) {
        ids.shard_offsets.push_back(has_raw_ids ? 0 : shard.rows.begin);
      }
    }
  }

  /// Returns the distinct (table, id) pairs since the start.
  [[nodiscard]] std::int64_t stop() {
    std::int64_t count = 0;
    for (const TableIds& table : tables_) count += table.seen.size();
    tables_.clear();
    counts_by_step_.clear();
    return count;
  }

  /// By table, for a step whose lookup has run. The column blocks of a table remap alike, so only
  /// the first is counted.
  [[nodiscard]] std::vector<RemapCounts> take_remap_counts(std::int64_t step) {
    const std::scoped_lock lock(counts_mutex_);
    auto entry = counts_by_step_.extract(step);
    SHARDSIM_ASSERT(!entry.empty());
    return std::move(entry.mapped());
  }

  [[nodiscard]] bool wants(ObservationKind kind) const override {
    return kind == ObservationKind::Lookup;
  }

  void observe(Observation observation) override {
    if (tables_.empty()) return;
    const LookupDone& done = std::get<LookupDone>(observation);
    for (const Arrivals& arrivals : done.exchanges) {
      for (const ArrivedRun& run : arrivals.runs) {
        TableIds& table = tables_[lookups_[run.lookup].table];
        for (const std::int64_t id : part_of(std::span(arrivals.ids), run.ids)) {
          table.seen.insert(table.shard_offsets[run.shard] + id, 0);
        }
      }
    }
    std::vector<RemapCounts> counts(tables_.size());
    for (const Eviction& shard : done.evictions) {
      if (shard.shard < tables_[shard.table].row_shard_count) counts[shard.table] += shard.counts;
    }
    const std::scoped_lock lock(counts_mutex_);
    counts_by_step_[done.step] = std::move(counts);
  }

 private:
  struct TableIds {
    std::vector<std::int64_t> shard_offsets;  ///< From an id as it arrives to the table's own.
    std::int32_t row_shard_count = 0;
    collision::PositionIndex seen;
  };

  std::vector<Lookup> lookups_;
  std::vector<TableIds> tables_;
  std::mutex counts_mutex_;
  std::map<std::int64_t, std::vector<RemapCounts>> counts_by_step_;
};

// Summing the ranks' remap counts drains the main stream, so it is done for several steps at once.
constexpr std::int64_t kStepsPerReport = 16;
constexpr std::array kRemapCountFields = {&RemapCounts::ids,     &RemapCounts::hits,
                                          &RemapCounts::inserts, &RemapCounts::evictions,
                                          &RemapCounts::misses,  &RemapCounts::empty_slots};

void sum_remap_counts(Stream& stream, Communicator& world, std::vector<StepResult>& steps) {
  const auto for_each_count = [&](const auto& visit) {
    for (StepResult& step : steps) {
      for (RemapCounts& counts : step.remaps) {
        for (const auto field : kRemapCountFields) visit(counts.*field);
      }
    }
  };
  std::vector<std::int64_t> values;
  for_each_count([&](std::int64_t count) { values.push_back(count); });
  const Tensor<std::int64_t> sums = upload(stream, values, "remap counts");
  all_reduce(stream, world, {"remap counts"}, sums);
  values = download(stream, sums);
  auto next = values.begin();
  for_each_count([&](std::int64_t& count) { count = *next++; });
}

// A step's predictions on their way to the host.
struct PendingStep {
  StepInfo info;
  Download<double> totals;
  Download<float> logits;
  Download<float> labels;
};

struct EpochTally {
  EpochResult result;
  double loss_sum = 0;
  std::int64_t samples_seen = 0;
  MetricsAccumulator trained = MetricsAccumulator();
  MetricsAccumulator held_out = MetricsAccumulator();
  std::vector<StepResult> unreported;  // With this rank's remap counts alone.
  std::chrono::steady_clock::time_point last_step_end = std::chrono::steady_clock::now();
};

class RankTrainer {
 public:
  RankTrainer(const TrainingJob& job, const TrainingOptions& options, Communicator& world,
              Device& device, TrainingFeed& feed)
      : job_(job),
        options_(options),
        world_(world),
        feed_(feed),
        main_(device.create_stream("main")),
        embeddings_(job.embeddings, world, *main_,
                    {.local_world_size = world_of(job.scenario).local_size,
                     .parts = parts_of(options.device),
                     .observer = &monitor_,
                     .gpu_use = options.gpu_use}),
        model_(job.model, job.embeddings, job.dense_count, world, *main_, embeddings_.parts()) {
    if (options.before_training) options.before_training(at_rest(next_));
    pipeline_ = make_pipeline({.type = job.scenario.pipeline,
                               .first_step = next_.step,
                               .start_batch = job.scenario.start_batch},
                              device, *main_, world, embeddings_, model_);
  }

  TrainingResult run() {
    TrainingResult result;
    const TrainingPosition start = next_;
    while (count_of(result.epochs) < options_.epochs) {
      EpochResult epoch = run_epoch();
      if (divergence_) break;
      ++next_.epoch;
      TrainingPosition trained = job_.trains() ? next_ : start;
      if (options_.after_epoch) options_.after_epoch(at_rest(trained), epoch);
      result.epochs.push_back(std::move(epoch));
    }
    main_->synchronize();
    result.divergence = divergence_;
    return result;
  }

 private:
  ModelAtRest at_rest(TrainingPosition& next) {
    return {world_, *main_, embeddings_, model_, next};
  }

  EpochResult run_epoch() {
    EpochTally tally{.result = {.epoch = next_.epoch}};
    main_->synchronize();
    monitor_.start(embeddings_);
    if (job_.trains()) run_pass({next_.epoch, true}, tally);
    const Tensor<std::int64_t> own_ids = upload(*main_, std::vector{monitor_.stop()}, "unique ids");
    tally.result.unique_ids_per_rank =
        download(*main_, all_gather(*main_, world_, {"unique ids"}, own_ids));
    if (!divergence_ && !has_finite_parameters()) divergence_ = {next_.epoch, next_.step - 1};
    if (!divergence_ && job_.held_out_samples > 0) run_pass({next_.epoch, false}, tally);
    tally.result.end_step = next_.step;
    tally.result.training = tally.trained.over_all_ranks(*main_, world_);
    tally.result.evaluation = tally.held_out.over_all_ranks(*main_, world_);
    return std::move(tally.result);
  }

  // Ends with the pipeline empty and the main stream idle. All ranks see the same losses, so after
  // a divergence they stop feeding it at the same step.
  void run_pass(DataPass pass, EpochTally& tally) {
    BatchIterator batches([&]() -> std::optional<Batch> {
      return divergence_ ? std::nullopt : feed_.next(world_.rank(), pass);
    });
    // Waiting for the newest step would leave the streams nothing to overlap.
    constexpr std::size_t kStepsInFlight = 2;
    std::deque<PendingStep> pending;
    while (const std::optional<StepInfo> step = pipeline_->progress(batches)) {
      next_.step = step->step + 1;
      pending.push_back(start_download(*step));
      if (pending.size() <= kStepsInFlight) continue;
      count(pending.front(), tally);
      pending.pop_front();
    }
    for (PendingStep& step : pending) count(step, tally);
    report_steps(tally);
    main_->synchronize();
  }

  PendingStep start_download(const StepInfo& step) {
    const Predictions& predictions = model_.predictions();
    return {step,
            {*main_, predictions.totals},
            {*main_, predictions.logits},
            {*main_, predictions.labels}};
  }

  void count(PendingStep& step, EpochTally& tally) {
    if (divergence_) return;
    const std::vector<double> totals = step.totals.take();
    const double loss_sum = totals[0];
    const auto samples = static_cast<std::int64_t>(totals[1]);
    if (!std::isfinite(loss_sum)) {
      divergence_ = {next_.epoch, step.info.step};
      return;
    }
    EpochResult& result = tally.result;
    tally.samples_seen += samples;
    if (step.info.training) {
      tally.loss_sum += loss_sum;
      result.last_training_step = step.info.step;
      result.samples += samples;
      result.train_loss = tally.loss_sum / static_cast<double>(result.samples);
      result.step_losses.push_back(loss_sum / static_cast<double>(samples));
      const auto start = std::exchange(tally.last_step_end, std::chrono::steady_clock::now());
      tally.unreported.push_back(
          {step.info.step, samples, loss_sum,
           std::chrono::duration<double>(tally.last_step_end - start).count(),
           monitor_.take_remap_counts(step.info.step)});
      if (count_of(tally.unreported) == kStepsPerReport) report_steps(tally);
    }
    (step.info.training ? tally.trained : tally.held_out)
        .add(step.logits.take(), step.labels.take());
    if (options_.on_progress && world_.rank() == 0) {
      options_.on_progress({result.epoch, tally.samples_seen, result.train_loss});
    }
  }

  void report_steps(EpochTally& tally) {
    const bool remaps = std::ranges::any_of(job_.embeddings.tables, [](const TableConfig& table) {
      return table.managed_collision.has_value();
    });
    if (remaps && !tally.unreported.empty()) sum_remap_counts(*main_, world_, tally.unreported);
    for (const StepResult& step : tally.unreported) {
      add_later_counts(tally.result.remaps, step.remaps);
      if (options_.on_step && world_.rank() == 0) options_.on_step(step);
    }
    tally.unreported.clear();
  }

  // No loss follows the last update unless samples are held out.
  bool has_finite_parameters() {
    return std::ranges::all_of(model_.parameters(), [&](const ModelTensor& parameter) {
      return std::ranges::all_of(download(*main_, parameter.values),
                                 [](float value) { return std::isfinite(value); });
    });
  }

  const TrainingJob& job_;
  const TrainingOptions& options_;
  Communicator& world_;
  TrainingFeed& feed_;
  TrainingMonitor monitor_;
  std::unique_ptr<Stream> main_;
  ShardedEmbeddings embeddings_;
  Dlrm model_;
  std::unique_ptr<TrainPipeline> pipeline_;
  TrainingPosition next_;
  std::optional<TrainingPosition> divergence_;
};

constexpr const char* kHoldoutKey = "shardsim.holdout";

// The fraction, then the seed in pieces that floats hold exactly.
SavedTensor holdout_of(const TrainingJob& job) {
  std::vector<float> values = {static_cast<float>(job.model.holdout)};
  for (unsigned shift = 0; shift < 64; shift += 16) {
    values.push_back(static_cast<float>((job.scenario.seed >> shift) & 0xFFFFU));
  }
  return {{count_of(values)}, values};
}

std::vector<ModelTensor> dense_tensors_of(const Dlrm& dense) {
  std::vector<ModelTensor> tensors = dense.parameters();
  for (ModelTensor& state : dense.optimizer_state()) tensors.push_back(std::move(state));
  return tensors;
}

void restore_dense(const ModelAtRest& model, std::map<std::string, SavedTensor> saved,
                   const std::string& directory) {
  const auto refuse = [&](const std::string& cause) {
    throw CheckpointError(cause,
                          "Give the scenario the [model], layers and optimizer alike, that the "
                          "checkpoint was trained with.",
                          {directory});
  };
  for (const ModelTensor& tensor : dense_tensors_of(model.dense)) {
    auto entry = saved.extract(tensor.name);
    if (!entry) refuse(fmt::format("the checkpoint has no {:?}", tensor.name));
    if (entry.mapped().shape != tensor.shape) {
      refuse(fmt::format("{:?} is [{}] in the checkpoint, but [{}] in the model", tensor.name,
                         fmt::join(entry.mapped().shape, ", "), fmt::join(tensor.shape, ", ")));
    }
    enqueue_on_host(model.stream, {.label = "load dense layer", .writes = {tensor.values.region()}},
                    [from = std::move(entry.mapped().values), to = tensor.values.span()](
                        HostAccess& host) { std::ranges::copy(from, host.modify(to).begin()); });
  }
  if (!saved.empty()) refuse(fmt::format("the model has no {:?}", saved.begin()->first));
}

}  // namespace

void add_later_counts(std::vector<RemapCounts>& sums, const std::vector<RemapCounts>& later) {
  sums.resize(later.size());
  for (std::size_t table = 0; table < later.size(); ++table)
    add_later_step(sums[table], later[table]);
}

TrainingResult train_rank(const TrainingJob& job, const TrainingOptions& options,
                          Communicator& world, Device& device, TrainingFeed& feed) {
  require_size("ranks of the training job", world.size(), job.scenario.world_size);
  RankTrainer trainer(job, options, world, device, feed);
  try {
    return trainer.run();
  } catch (const std::exception& error) {
    if (options.on_error) options.on_error(error);
    throw;
  }
}

TrainingResult run_training(TrainingJob job, TrainingOptions options, std::uint64_t schedule_seed,
                            Backend& backend) {
  const World world = world_of(job.scenario);
  options.gpu_use = {.decides_storage = !job.scenario.locations.contains("flat_shard_limit_bytes"),
                     .process_count = backend.processes_per_gpu(options.device, world)};
  // Simulated ranks share one GPU, so its room is divided once for them all.
  if (const Range ranks = backend.local_ranks(world.size);
      ranks.size() > 1 && options.device != ComputeDevice::Cpu) {
    job.embeddings.flat_shard_limit_bytes =
        flat_limit_on_gpu(job.embeddings, make_plan(job.embeddings, world), ranks,
                          *open_gpu(options.device, 0), options.gpu_use);
    options.gpu_use.decides_storage = false;
  }
  const Launch launch{
      {.world = world, .schedule_seed = schedule_seed}, options.device, streams_for(job.scenario)};
  std::optional<TrainingFeed> feed;
  TrainingResult result;
  throw_any_failure(backend.run(launch, [&](RankContext& rank) {
    // A rank makes it, so that an error in opening the file reaches the other processes.
    if (!feed) feed.emplace(job, backend.local_ranks(job.scenario.world_size));
    TrainingOptions own = options;
    own.on_error = [&](const std::exception& error) { rank.announce_error(error); };
    result = train_rank(job, own, rank.communicator(), rank.device(), *feed);
  }));
  return result;
}

void save_training(const TrainingJob& job, const ModelAtRest& model, FileSystem& files,
                   const std::string& directory) {
  TrainingState state{.position = {.step = model.next.step, .epoch = model.next.epoch - 1}};
  for (const ModelTensor& tensor : dense_tensors_of(model.dense)) {
    state.tensors[tensor.name] = {tensor.shape, download(model.stream, tensor.values)};
  }
  state.tensors[kHoldoutKey] = holdout_of(job);
  save_checkpoint(model.stream, model.world, files, directory, model.embeddings, state);
}

std::vector<std::string> load_training(const TrainingJob& job, const ModelAtRest& model,
                                       FileSystem& files, const std::string& directory) {
  LoadedCheckpoint loaded =
      load_checkpoint(model.stream, model.world, files, directory, model.embeddings);
  model.next = {.epoch = loaded.state.position.epoch + 1, .step = loaded.state.position.step};

  std::vector<std::string> warnings;
  for (std::size_t table = 0; table < loaded.conversions.size(); ++table) {
    const std::string& name = model.embeddings.config().tables[table].name;
    for (std::string& warning : warnings_of(name, loaded.conversions[table])) {
      warnings.push_back(std::move(warning));
    }
  }
  const auto holdout = loaded.state.tensors.extract(kHoldoutKey);
  if (holdout && holdout.mapped() != holdout_of(job)) {
    warnings.emplace_back(
        "the checkpoint was trained with another seed or model.holdout. If the data is the same, "
        "the samples held out now include some that it was trained on, and the evaluation is too "
        "good");
  }
  if (loaded.state.tensors.empty()) {
    warnings.emplace_back("the checkpoint has only embeddings, so the dense layers start afresh");
  } else {
    restore_dense(model, std::move(loaded.state.tensors), directory);
  }
  return warnings;
}

}  // namespace shardsim::sim
