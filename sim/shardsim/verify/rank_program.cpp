#include "shardsim/verify/rank_program.h"

#include <variant>

#include "shardsim/bugs/rank_parts.h"
#include "shardsim/bugs/substitutes.h"
#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/embedding/sharded/pools.h"
#include "shardsim/scenario/batches/pool_traffic.h"
#include "shardsim/train/pipeline.h"
#include "shardsim/verify/pipeline_watch.h"

namespace shardsim::sim {
namespace {

// Stands where a real model would, and answers each output with the gradient from the inputs.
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
        main_(environment.context.device().create_stream(pipeline.stream_prefix + "main")),
        embeddings_(std::move(parts.config), *world_, *main_, std::move(parts.sharding)),
        model_(environment.feed, world_->rank()),
        watch_(environment.context.device(), pipeline),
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

// One rank's part in a scenario's pools.
class PoolRun {
 public:
  PoolRun(const Scenario& scenario, Communicator& world, Device& device, const PoolOptions& options)
      : scenario_(&scenario), rank_(world.rank()) {
    if (scenario.pools.empty()) return;
    stream_ = device.create_stream("pools");
    for (const PoolConfig& pool : scenario.pools) {
      if (pool.dim > 0) {
        pools_.emplace_back(TensorPool(pool, world, *stream_, options));
      } else {
        pools_.emplace_back(KeyedJaggedTensorPool(pool, world, *stream_, options));
      }
    }
  }

  /// Updates each pool, unless the step evaluates, and then looks it up.
  void step(const StepInfo& step) {
    for (std::size_t index = 0; index < pools_.size(); ++index) {
      const PoolTraffic traffic = draw_pool_traffic(*scenario_, index, step.step, rank_);
      if (auto* tensors = std::get_if<TensorPool>(&pools_[index])) {
        if (step.training)
          tensors->update(traffic.updated_ids, upload(*stream_, traffic.values, "pool update"));
        static_cast<void>(tensors->lookup(traffic.looked_up_ids));
      } else {
        auto& bags = std::get<KeyedJaggedTensorPool>(pools_[index]);
        if (step.training) bags.update(traffic.updated_ids, traffic.bags);
        static_cast<void>(bags.lookup(traffic.looked_up_ids));
      }
    }
  }

  void finish() {
    if (stream_) stream_->synchronize();
  }

 private:
  const Scenario* scenario_;
  Rank rank_;
  std::unique_ptr<Stream> stream_;
  std::vector<std::variant<TensorPool, KeyedJaggedTensorPool>> pools_;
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

std::shared_ptr<const StepInputs> StepFeed::take(std::int64_t index) {
  SHARDSIM_ASSERT(index >= first_kept_);
  while (index - first_kept_ >= count_of(kept_)) {
    std::optional<StepInputs> inputs = ended_ ? std::nullopt : loader_->next();
    ended_ = !inputs;
    if (!inputs) return nullptr;
    kept_.push_back({std::make_shared<const StepInputs>(std::move(*inputs)), reader_count_});
    on_loaded_(kept_.back().step);
  }
  Kept& kept = kept_[index - first_kept_];
  std::shared_ptr<const StepInputs> step = kept.step;
  --kept.readers_left;
  for (; !kept_.empty() && kept_.front().readers_left == 0; ++first_kept_) kept_.pop_front();
  return step;
}

void run_rank(const Scenario& scenario, const EmbeddingsConfig& config, const RunOptions& options,
              const RankEnvironment& environment) {
  RankContext& context = environment.context;
  Communicator& world = context.communicator();
  RankParts parts{.config = config,
                  .sharding = {.local_world_size = world_of(scenario).local_size,
                               .observer = &environment.observer},
                  .pipeline = scenario.pipeline,
                  .world = {std::shared_ptr<void>(), &world},  // The backend owns it.
                  .device = &context.device(),
                  .find_device = [&](DeviceId id) -> Device& { return context.device(id); }};
  parts.sharding.parts = parts_of(options.device);
  RankParts used = with_fault(options, parts);
  if (options.replace_parts) options.replace_parts(used.sharding.parts);
  PipelineOptions pipeline{.type = scenario.pipeline, .start_batch = scenario.start_batch};
  const CheckpointTask checkpoint = options.metadata_only ? CheckpointTask() : options.checkpoint;
  ModelRun model(environment, used, pipeline, checkpoint);
  PoolRun pools(scenario, *used.world, context.device(),
                {.local_world_size = used.sharding.local_world_size,
                 .find_device = used.find_device,
                 .split_rule = used.sharding.parts.split_rule,
                 .kernel = used.sharding.parts.pool_kernel,
                 .observer = &environment.observer});
  if (options.metadata_only) return;

  std::optional<ModelRun> unfused;
  if (options.runs_unfused) {
    parts.config = with_kernels_swapped(config);
    parts.sharding.observer = &environment.unfused_observer;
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
    context.announce_error(error);
    throw;
  }
}

}  // namespace shardsim::sim
