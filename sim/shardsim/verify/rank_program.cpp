#include "shardsim/verify/rank_program.h"

#include <deque>
#include <utility>

#include "shardsim/bugs/rank_parts.h"
#include "shardsim/bugs/substitutes.h"
#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/train/pipeline.h"
#include "shardsim/verify/pipeline_watch.h"
#include "shardsim/verify/pool_run.h"

namespace shardsim::sim {
namespace {

// Stands where a real model would, and answers each output with the gradient that was dealt.
class InputGradients final : public DenseModel {
 public:
  InputGradients(StepFeed& feed, Rank rank) : feed_(&feed), rank_(rank) {}

  std::optional<Batch> next_batch() {
    if (has_ended_) {
      throw InvariantError("the loader was asked again after its end, where a real one may block");
    }
    const std::shared_ptr<const StepInputs> step = feed_->take(taken_count_++);
    has_ended_ = !step;
    if (!step) return std::nullopt;
    next_sample_ = position_after(*step).sample;
    if (step->info.training) awaiting_backward_.push_back(step);
    return Batch{.features = step->ranks[rank_].features,
                 .training = step->info.training,
                 .clock = step->info.clock};
  }

  /// Nothing before the first batch.
  [[nodiscard]] std::optional<std::int64_t> next_sample() const { return next_sample_; }

  void forward(Stream& /*stream*/, const DeviceBatch& /*batch*/,
               const Embeddings& /*embeddings*/) override {}

  Tensor<float> backward(Stream& stream, const DeviceBatch& /*batch*/,
                         const Embeddings& embeddings) override {
    SHARDSIM_ASSERT(!awaiting_backward_.empty());
    const std::shared_ptr<const StepInputs> step = std::move(awaiting_backward_.front());
    awaiting_backward_.pop_front();
    return upload(stream, pack(step->ranks[rank_].gradients, embeddings.blocks),
                  "output gradients");
  }

 private:
  StepFeed* feed_;
  Rank rank_;
  std::int64_t taken_count_ = 0;
  bool has_ended_ = false;
  std::optional<std::int64_t> next_sample_;
  std::deque<std::shared_ptr<const StepInputs>> awaiting_backward_;
};

// One copy of the model on one rank, with its own streams and its own pass over the data.
class ModelRun {
 public:
  ModelRun(const RankEnvironment& environment, RankParts parts, PipelineOptions pipeline,
           const CheckpointTask& checkpoint)
      : world_(parts.world),
        main_(environment.device->create_stream(pipeline.stream_prefix + "main")),
        embeddings_(std::move(parts.config), *world_, *main_, std::move(parts.sharding)),
        model_(*environment.feed, world_->rank()),
        watch_(*environment.device, pipeline),
        batches_([this] { return watch_.note_load(model_.next_batch()); }) {
    if (checkpoint.load) load(checkpoint);
    pipeline.first_step = position_.step;
    pipeline_ = parts.make_pipeline(pipeline, watch_, *main_, *world_, embeddings_, model_);
  }

  [[nodiscard]] const ShardingPlan& plan() const { return embeddings_.plan(); }

  void start() { embeddings_.report_state(*main_, StateMoment::Initial, position_.step); }

  std::optional<StepInfo> step() {
    const std::optional<StepInfo> step = pipeline_->progress(batches_);
    if (!step) return step;
    position_.step = step->step + 1;
    watch_.note_step(step->step, embeddings_);
    return step;
  }

  void finish() {
    embeddings_.report_state(*main_, StateMoment::Final, position_.step);
    main_->synchronize();
    watch_.require_promises_kept();
  }

  void wait_for_all_ranks() {
    world_->enqueue(*main_, {.label = "last step done"});
    main_->synchronize();
  }

  void save(const CheckpointPlace& place) {
    position_.sample = model_.next_sample().value_or(position_.sample);
    save_checkpoint(*main_, *world_, *place.files, place.directory, embeddings_,
                    {position_, carried_tensors_});
  }

 private:
  void load(const CheckpointTask& task) {
    LoadedCheckpoint loaded =
        load_checkpoint(*main_, *world_, *task.load.files, task.load.directory, embeddings_);
    position_ = loaded.state.position;
    carried_tensors_ = std::move(loaded.state.tensors);
    if (task.on_loaded) task.on_loaded(position_, loaded.conversions);
  }

  std::shared_ptr<Communicator> world_;
  std::unique_ptr<Stream> main_;
  ShardedEmbeddings embeddings_;
  InputGradients model_;
  PipelineWatch watch_;
  BatchIterator batches_;
  std::unique_ptr<TrainPipeline> pipeline_;
  DataPosition position_;
  /// A loaded checkpoint's dense layers, which a run does not train and a save must not lose.
  std::map<std::string, SavedTensor> carried_tensors_;
};

EmbeddingsConfig with_kernels_swapped(EmbeddingsConfig config) {
  for (TableConfig& table : config.tables) {
    table.compute_kernel =
        table.compute_kernel == ComputeKernel::Dense ? ComputeKernel::Fused : ComputeKernel::Dense;
  }
  return config;
}

RankParts with_fault(const RunOptions& options, RankParts parts) {
  if (options.inject.empty()) return parts;
  parts.note_run = options.note_fault_run;
  inject(options.inject, parts);
  return parts;
}

}  // namespace

void run_rank(const Scenario& scenario, const EmbeddingsConfig& config, const RunOptions& options,
              const RankEnvironment& environment) {
  Communicator& world = *environment.world;
  RankParts parts{.config = config,
                  .sharding = {.local_world_size = world_of(scenario).local_size,
                               .observer = environment.observer},
                  .pipeline = scenario.pipeline,
                  .world = {std::shared_ptr<void>(), &world},  // The backend owns it.
                  .device = environment.device,
                  .find_device = environment.find_device};
  parts.sharding.parts = parts_of(options.device);
  RankParts used = with_fault(options, parts);
  if (options.replace_parts) options.replace_parts(used.sharding.parts);
  PipelineOptions pipeline{.type = scenario.pipeline, .start_batch = scenario.start_batch};
  const CheckpointTask checkpoint = options.metadata_only ? CheckpointTask() : options.checkpoint;
  ModelRun model(environment, used, pipeline, checkpoint);
  PoolRun pools(scenario, *used.world, *environment.device,
                {.local_world_size = used.sharding.local_world_size,
                 .find_device = used.find_device,
                 .split_rule = used.sharding.parts.split_rule,
                 .kernel = used.sharding.parts.pool_kernel,
                 .observer = environment.observer});
  if (options.metadata_only) return;

  std::optional<ModelRun> unfused;
  if (options.runs_unfused) {
    parts.config = with_kernels_swapped(config);
    parts.sharding.observer = environment.unfused_observer;
    parts.sharding.plan = model.plan();
    parts.world = duplicate(world, "twin");
    if (pipeline.type != PipelineType::SemiSync) pipeline.type = PipelineType::None;
    pipeline.stream_prefix = "twin ";
    unfused.emplace(environment, with_fault(options, std::move(parts)), pipeline, checkpoint);
  }

  try {
    model.start();
    if (unfused) unfused->start();
    environment.between_steps();
    while (const std::optional<StepInfo> step = model.step()) {
      if (unfused) unfused->step();
      pools.step(*step);
      environment.between_steps();
    }
    model.finish();
    if (unfused) unfused->finish();
    pools.finish();
    if (!checkpoint.save) return;
    // A state with a finding against it must not replace a good checkpoint.
    model.wait_for_all_ranks();
    environment.between_steps();
    model.save(checkpoint.save);
  } catch (const std::exception& error) {
    environment.on_error(error);
    throw;
  }
}

}  // namespace shardsim::sim
