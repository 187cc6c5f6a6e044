#include "shardsim/runner/training.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/modules/collision_index.h"
#include "shardsim/runner/mpi_ranks.h"
#include "shardsim/runner/training_feed.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/train/dlrm.h"
#include "shardsim/train/pipeline.h"

namespace shardsim::sim {
namespace {

// Lookups are observed on the main stream, so the host may start and stop it while that is idle.
class UniqueIdCounter final : public Observer {
 public:
  // It copies what it needs, since a rank that throws drops its embeddings before its stream.
  void start(const ShardedEmbeddings& embeddings) {
    lookups_ = embeddings.lookups();
    for (std::size_t table = 0; table < embeddings.config().tables.size(); ++table) {
      const bool has_raw_ids = embeddings.config().tables[table].managed_collision.has_value();
      std::vector<std::int64_t>& offsets = tables_.emplace_back().shard_offsets;
      for (const Shard& shard : embeddings.plan().tables[table].shards) {
        offsets.push_back(has_raw_ids ? 0 : shard.rows.begin);
      }
    }
  }

  [[nodiscard]] std::int64_t stop() {
    tables_.clear();
    return std::exchange(count_, 0);
  }

  [[nodiscard]] bool wants(ObservationKind kind) const override {
    return kind == ObservationKind::Lookup;
  }

  void observe(Observation observation) override {
    if (tables_.empty()) return;
    for (const Arrivals& arrivals : std::get<LookupDone>(observation).exchanges) {
      for (const ArrivedRun& run : arrivals.runs)
        add(run, part_of(std::span(arrivals.ids), run.ids));
    }
  }

 private:
  struct TableIds {
    std::vector<std::int64_t> shard_offsets;  // From an id as it arrives to the table's own.
    collision::PositionIndex seen;
  };

  void add(const ArrivedRun& run, std::span<const std::int64_t> ids) {
    TableIds& table = tables_[lookups_[run.lookup].table];
    for (const std::int64_t id : ids) {
      if (table.seen.insert(table.shard_offsets[run.shard] + id, count_) == count_) ++count_;
    }
  }

  std::vector<Lookup> lookups_;
  std::vector<TableIds> tables_;
  std::int64_t count_ = 0;
};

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
  MetricsAccumulator held_out = MetricsAccumulator();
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
                    {.local_world_size = world_of(job.scenario).local_size, .observer = &ids_}),
        model_(job.model, job.embeddings, job.dense_count, world, *main_, embeddings_.parts()) {
    if (options.before_training) options.before_training(at_rest());
    pipeline_ = make_pipeline({.type = job.scenario.pipeline,
                               .first_step = next_.step,
                               .start_batch = job.scenario.start_batch},
                              device, *main_, world, embeddings_, model_);
  }

  TrainingResult run() {
    TrainingResult result;
    while (count_of(result.epochs) < options_.epochs) {
      EpochResult epoch = run_epoch();
      if (divergence_) break;
      ++next_.epoch;
      if (options_.after_epoch) options_.after_epoch(at_rest(), epoch);
      result.epochs.push_back(std::move(epoch));
    }
    main_->synchronize();
    result.divergence = divergence_;
    return result;
  }

 private:
  ModelAtRest at_rest() { return {world_, *main_, embeddings_, model_, next_}; }

  EpochResult run_epoch() {
    EpochTally tally{.result = {.epoch = next_.epoch}};
    main_->synchronize();
    ids_.start(embeddings_);
    if (job_.trains()) run_pass({next_.epoch, true}, tally);
    const Tensor<std::int64_t> own_ids = upload(*main_, std::vector{ids_.stop()}, "unique ids");
    tally.result.unique_ids_per_rank =
        download(*main_, all_gather(*main_, world_, {"unique ids"}, own_ids));
    if (!divergence_ && !has_finite_parameters()) divergence_ = {next_.epoch, next_.step - 1};
    if (!divergence_ && job_.held_out_samples > 0) run_pass({next_.epoch, false}, tally);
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
    main_->synchronize();
  }

  PendingStep start_download(const StepInfo& step) {
    const Predictions& predictions = model_.predictions();
    PendingStep pending{step, {*main_, predictions.totals}};
    if (!step.training) {
      pending.logits = {*main_, predictions.logits};
      pending.labels = {*main_, predictions.labels};
    }
    return pending;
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
      result.samples += samples;
      result.train_loss = tally.loss_sum / static_cast<double>(result.samples);
      result.step_losses.push_back(loss_sum / static_cast<double>(samples));
    } else {
      tally.held_out.add(step.logits.take(), step.labels.take());
    }
    if (options_.on_progress && world_.rank() == 0) {
      options_.on_progress({result.epoch, tally.samples_seen, result.train_loss});
    }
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
  UniqueIdCounter ids_;
  std::unique_ptr<Stream> main_;
  ShardedEmbeddings embeddings_;
  Dlrm model_;
  std::unique_ptr<TrainPipeline> pipeline_;
  TrainingPosition next_;
  std::optional<TrainingPosition> divergence_;
};

void throw_any_failure(const RuntimeReport& report) {
  if (!report.failure) return;
  if (report.failure->error) std::rethrow_exception(report.failure->error);
  throw InvariantError(report.failure->message);
}

}  // namespace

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

TrainingResult train_simulated(const TrainingJob& job, const TrainingOptions& options,
                               std::uint64_t schedule_seed) {
  TrainingFeed feed(job, {0, job.scenario.world_size});
  TrainingResult result;
  const RuntimeReport report = simulate(
      {.world = world_of(job.scenario), .schedule_seed = schedule_seed}, [&](RankContext& rank) {
        result = train_rank(job, options, rank.communicator(), rank.device(), feed);
      });
  throw_any_failure(report);
  return result;
}

TrainingResult train_on_processes(MpiJob& processes, const TrainingJob& job,
                                  const TrainingOptions& options) {
  TrainingOptions own = options;
  own.on_error = [&](const std::exception& error) { processes.fail(error); };
  TrainingResult result;
  throw_any_failure(processes.run(job.scenario.world_size, [&](Communicator& world) {
    TrainingFeed feed(job, {world.rank(), world.rank() + 1});
    const auto device =
        make_process_device(job.scenario, world.rank() % world_of(job.scenario).local_size);
    result = train_rank(job, own, world, *device, feed);
  }));
  return result;
}

}  // namespace shardsim::sim
