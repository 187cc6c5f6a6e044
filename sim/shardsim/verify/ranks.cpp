#include "shardsim/verify/ranks.h"

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <variant>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/bugs/rank_parts.h"
#include "shardsim/bugs/substitutes.h"
#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/observer.h"
#include "shardsim/device/host_work.h"
#include "shardsim/embedding/sharded/pools.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/batches/pool_traffic.h"
#include "shardsim/train/pipeline.h"
#include "shardsim/verify/observation_codec.h"
#include "shardsim/verify/pipeline_watch.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {
namespace {

/// Shares one loader among readers that each take every step once, in order. A step is kept only
/// until the last of them has had it.
class StepFeed {
 public:
  using Listener = std::function<void(const std::shared_ptr<const StepInputs>&)>;

  /// `on_loaded` hears of each step before any reader does.
  StepFeed(BatchLoader& loader, std::int64_t reader_count, Listener on_loaded)
      : loader_(&loader), reader_count_(reader_count), on_loaded_(std::move(on_loaded)) {}

  /// The `index`-th step of this run, or null past the last.
  [[nodiscard]] std::shared_ptr<const StepInputs> take(std::int64_t index) {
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

 private:
  struct Kept {
    std::shared_ptr<const StepInputs> step;
    std::int64_t readers_left = 0;
  };

  BatchLoader* loader_;
  std::int64_t reader_count_;
  Listener on_loaded_;
  std::deque<Kept> kept_;
  std::int64_t first_kept_ = 0;
  bool ended_ = false;
};

/// The plans of a model and of its unfused reference, as the first rank made them.
struct SharedPlans {
  std::shared_ptr<const PlannedModel> model;
  std::shared_ptr<const PlannedModel> unfused;
};

/// Where one rank's inputs come from and its observations go.
struct RankEnvironment {
  RankContext& context;
  StepFeed& feed;  ///< The model is one reader, and its unfused reference another.
  Observer& observer;
  Observer& unfused_observer;
  SharedPlans& plans;
  /// Called on the rank's own thread before the first step, and after each has been enqueued.
  std::function<void()> between_steps;
};

// Stands where a real model would, and answers each output with the gradient from the inputs.
class InputGradients final : public DenseModel {
 public:
  InputGradients(StepFeed& feed, Rank rank, PipelineWatch& watch, const ShardedEmbeddings& tables)
      : feed_(&feed), rank_(rank), watch_(&watch), tables_(&tables) {}

  std::optional<Batch> next_batch() {
    if (has_ended_) {
      throw InvariantError("the loader was asked again after its end, where a real one may block");
    }
    const std::shared_ptr<const StepInputs> step = feed_->take(taken_count_++);
    has_ended_ = !step;
    if (!step) return std::nullopt;
    next_sample_ = position_after(*step).sample;
    if (step->info.training) awaiting_backward_.push_back(step);
    // The evaluating pipeline must not train, whatever its batches say.
    return Batch{.features = step->ranks[rank_].features,
                 .training = step->info.training || watch_->type() == PipelineType::Eval,
                 .clock = step->info.clock};
  }

  /// Nothing before the first batch.
  [[nodiscard]] std::optional<std::int64_t> next_sample() const { return next_sample_; }

  void forward(Stream& /*stream*/, const DeviceBatch& batch,
               const Embeddings& /*embeddings*/) override {
    watch_->note_forward(batch.step.step);
  }

  Tensor<float> backward(Stream& stream, const DeviceBatch& batch,
                         const Embeddings& embeddings) override {
    watch_->expect_overlap(batch.step.step, *tables_);
    SHARDSIM_ASSERT(!awaiting_backward_.empty());
    const std::shared_ptr<const StepInputs> step = std::move(awaiting_backward_.front());
    awaiting_backward_.pop_front();
    return upload(stream, pack(step->ranks[rank_].gradients, embeddings.blocks),
                  "output gradients");
  }

 private:
  StepFeed* feed_;
  Rank rank_;
  PipelineWatch* watch_;
  const ShardedEmbeddings* tables_;
  std::int64_t taken_count_ = 0;
  bool has_ended_ = false;
  std::optional<std::int64_t> next_sample_;
  std::deque<std::shared_ptr<const StepInputs>> awaiting_backward_;
};

std::shared_ptr<const PlannedModel> plan_once(RankParts& parts,
                                              std::shared_ptr<const PlannedModel>& planned) {
  if (!planned) planned = plan_model(std::move(parts.config), *parts.world, parts.sharding);
  return planned;
}

// One copy of the model on one rank, with its own streams and its own pass over the data.
class ModelRun {
 public:
  ModelRun(const RankEnvironment& environment, RankParts parts, PipelineOptions pipeline,
           const CheckpointTask& checkpoint, std::shared_ptr<const PlannedModel>& planned)
      : watch_(environment.context.device(), pipeline, parts.sharding.observer),
        world_(parts.world),
        main_(environment.context.device().create_stream(pipeline.stream_prefix + "main")),
        embeddings_(plan_once(parts, planned), *world_, *main_, watched(parts.sharding)),
        model_(environment.feed, world_->rank(), watch_, embeddings_),
        batches_([this] { return watch_.note_load(model_.next_batch()); }) {
    if (checkpoint.load) load(checkpoint);
    pipeline.first_step = position_.step;
    pipeline_ = parts.make_pipeline(pipeline, watch_, *main_, *world_, embeddings_, model_);
  }

  [[nodiscard]] const ShardingPlan& plan() const { return embeddings_.plan(); }

  void start() { embeddings_.report_state(*main_, StateMoment::Initial, position_.step); }

  std::optional<StepInfo> step() {
    const std::optional<StepInfo> step = pipeline_->progress(batches_);
    if (!step) {
      watch_.note_end(position_.step);
      return step;
    }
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
  [[nodiscard]] ShardingOptions watched(ShardingOptions options) {
    options.observer = &watch_;
    return options;
  }

  void load(const CheckpointTask& task) {
    LoadedCheckpoint loaded =
        load_checkpoint(*main_, *world_, *task.load.files, task.load.directory, embeddings_);
    position_ = loaded.state.position;
    carried_tensors_ = std::move(loaded.state.tensors);
    if (task.on_loaded) task.on_loaded(position_, loaded.conversions);
  }

  PipelineWatch watch_;  ///< It observes the streams' work, so it outlives them.
  std::shared_ptr<Communicator> world_;
  std::unique_ptr<Stream> main_;
  ShardedEmbeddings embeddings_;
  InputGradients model_;
  BatchIterator batches_;
  std::unique_ptr<TrainPipeline> pipeline_;
  DataPosition position_;
  /// A loaded checkpoint's dense layers, which a run does not train and a save must not lose.
  std::map<std::string, SavedTensor> carried_tensors_;
};

// One rank's part in a scenario's pools. It reports what it gave them, and what they returned.
class PoolRun {
 public:
  PoolRun(const Scenario& scenario, Communicator& world, Device& device, const PoolOptions& options)
      : scenario_(&scenario), rank_(world.rank()), observer_(options.observer) {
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
      const std::string& name = scenario_->pools[index].name;
      PoolCalled update{name, call_count_, true, traffic.updated_ids, {}, traffic.bags};
      PoolCalled lookup{name, call_count_ + (step.training ? 1 : 0), false, traffic.looked_up_ids};
      if (auto* tensors = std::get_if<TensorPool>(&pools_[index])) {
        if (step.training) {
          const Tensor<float> values = upload(*stream_, traffic.values, "pool update");
          tensors->update(update.ids, values);
          report(std::move(update), values);
        }
        report(std::move(lookup), tensors->lookup(traffic.looked_up_ids));
      } else {
        auto& bags = std::get<KeyedJaggedTensorPool>(pools_[index]);
        if (step.training) {
          bags.update(update.ids, update.bags);
          observer_->observe(std::move(update));
        }
        lookup.bags = bags.lookup(lookup.ids);
        observer_->observe(std::move(lookup));
      }
    }
    call_count_ += step.training ? 2 : 1;
  }

  void finish() {
    if (stream_) stream_->synchronize();
  }

 private:
  void report(PoolCalled call, const Tensor<float>& values) {
    enqueue_on_host(*stream_, {.label = "observe", .reads = {values.region()}},
                    [observer = observer_, call = std::move(call),
                     from = values.span()](HostAccess& host) mutable {
                      call.values = host.copy_of(from);
                      observer->observe(std::move(call));
                    });
  }

  const Scenario* scenario_;
  Rank rank_;
  Observer* observer_;
  std::int64_t call_count_ = 0;  ///< Of each pool.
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

/// What every rank of `shardsim run` does, on every backend: it takes the scenario's batches
/// through the library with gradients from the seed. The unfused reference does the same with the
/// fused and the dense kernel swapped, and without any pipeline that should make no difference.
void run_rank(const Scenario& scenario, const EmbeddingsConfig& config, const RunOptions& options,
              const RankEnvironment& environment) {
  RankContext& context = environment.context;
  Communicator& world = context.communicator();
  // A plan and its pieces grow with the world, so most ranks of a large one share them. The last
  // still plans for itself, and each makes its own shards and publishes its own layout.
  constexpr Rank kMostPlanningRanks = 16;
  const bool shares_plans = world.size() > kMostPlanningRanks && world.rank() < world.size() - 1 &&
                            options.inject.empty() && !options.replace_parts;
  SharedPlans own_plans;
  SharedPlans& plans = shares_plans ? environment.plans : own_plans;
  RankParts parts{.config = plans.model ? EmbeddingsConfig() : config,
                  .sharding = {.local_world_size = world_of(scenario).local_size,
                               .observer = &environment.observer},
                  .pipeline = scenario.pipeline,
                  .world = {std::shared_ptr<void>(), &world},  // The backend owns it.
                  .device = &context.device(),
                  .find_device = [&](DeviceId id) -> Device& { return context.device(id); }};
  parts.sharding.parts = parts_of(options.device);
  // The checks read every row that is held, so a large table stays sparse on any GPU.
  parts.sharding.gpu_use.decides_storage = false;
  RankParts used = with_fault(options, parts);
  if (options.replace_parts) options.replace_parts(used.sharding.parts);
  PipelineOptions pipeline{.type = scenario.pipeline, .start_batch = scenario.start_batch};
  const CheckpointTask checkpoint = options.metadata_only ? CheckpointTask() : options.checkpoint;
  ModelRun model(environment, used, pipeline, checkpoint, plans.model);
  PoolRun pools(scenario, *used.world, context.device(),
                {.local_world_size = used.sharding.local_world_size,
                 .find_device = used.find_device,
                 .split_rule = used.sharding.parts.split_rule,
                 .kernel = used.sharding.parts.pool_kernel,
                 .observer = &environment.observer});
  if (options.metadata_only) return;

  std::optional<ModelRun> unfused;
  if (options.runs_unfused) {
    if (!plans.unfused) {
      parts.config = with_kernels_swapped(config);
      parts.sharding.plan = model.plan();
    }
    parts.sharding.observer = &environment.unfused_observer;
    parts.world = duplicate(world, "twin");
    if (pipeline.type != PipelineType::SemiSync) pipeline.type = PipelineType::None;
    pipeline.stream_prefix = "twin ";
    unfused.emplace(environment, with_fault(options, std::move(parts)), pipeline, checkpoint,
                    plans.unfused);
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

class SinkObserver final : public Observer {
 public:
  enum class Model : std::uint8_t { Tested, Unfused };

  SinkObserver(ObservationSink& sink, Model model, Rank rank)
      : sink_(&sink), model_(model), rank_(rank) {}

  void observe(Observation observation) override {
    if (model_ == Model::Tested) return sink_->observe(rank_, std::move(observation));
    sink_->observe_unfused(rank_, std::move(observation));
  }
  /// The unfused reference is judged by its results alone.
  [[nodiscard]] bool wants(ObservationKind kind) const override {
    return model_ == Model::Tested || kind == ObservationKind::Output ||
           kind == ObservationKind::State;
  }

 private:
  ObservationSink* sink_;
  Model model_;
  Rank rank_;
};

// Holds one model's observations, which come from the threads of its streams, until they are sent.
class Outbox final : public Observer {
 public:
  void observe(Observation observation) override {
    const std::scoped_lock lock(mutex_);
    append_encoded(observation, bytes_);
  }

  [[nodiscard]] std::vector<std::byte> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(bytes_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<std::byte> bytes_;
};

// Takes observations to rank 0 on a stream and a communicator of its own, to order nothing else.
class ObservationSender {
 public:
  ObservationSender(std::unique_ptr<Communicator> ranks, ObservationSink& sink)
      : stream_(make_cpu_device()->create_stream("observations")),
        ranks_(std::move(ranks)),
        sink_(sink) {}

  Outbox model;
  Outbox unfused;

  /// Collective. Says whether the judge has seen enough.
  bool deliver() {
    deliver(model, SinkObserver::Model::Tested);
    deliver(unfused, SinkObserver::Model::Unfused);
    return gather(ranks_->rank() == 0 && sink_.has_findings() ? 1 : 0).front() == 1;
  }

 private:
  std::vector<std::int64_t> gather(std::int64_t value) {
    const auto own = upload(*stream_, std::vector{value}, "observation sizes");
    return download(*stream_, all_gather(*stream_, *ranks_, {"observation sizes"}, own));
  }

  void deliver(Outbox& outbox, SinkObserver::Model observed) {
    const std::vector<std::byte> own = outbox.take();
    const std::vector<std::int64_t> sizes = gather(count_of(own));
    Splits splits;
    add_segment(splits.send, 0, -1, count_of(own));
    for (Rank rank = 0; ranks_->rank() == 0 && rank < ranks_->size(); ++rank) {
      add_segment(splits.receive, rank, -1, sizes[rank]);
    }
    const std::vector<std::byte> all =
        download(*stream_, all_to_all(*stream_, *ranks_, {"observations"},
                                      upload(*stream_, own, "observations"), splits));
    Range place;
    for (const Segment& segment : splits.receive) {
      place = {place.end, place.end + segment.count};
      SinkObserver observer(sink_, observed, segment.peer);
      for (auto bytes = part_of(std::span(all), place); !bytes.empty();) {
        observer.observe(take_decoded(bytes));
      }
    }
  }

  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Communicator> ranks_;
  ObservationSink& sink_;
};

Launch launch_of(const Scenario& scenario, const RunOptions& options) {
  Launch launch{{.world = world_of(scenario),
                 .schedule_seed = options.schedule_seed,
                 .dropped_waits = options.dropped_waits,
                 .heartbeat = options.heartbeat},
                options.device,
                streams_for(scenario)};
  for (std::string& label : waits_dropped_by(options.inject)) {
    launch.ranks.dropped_waits.push_back(std::move(label));
  }
  const Faults& faults = scenario.faults;
  if (faults.slow_rank >= 0) launch.ranks.slow_rank = SlowRank{faults.slow_rank};
  if (faults.dead_rank >= 0)
    launch.ranks.death = RankDeath{faults.dead_rank, faults.dies_at_operation};
  for (const std::string key : {"faults.slow_rank", "faults.dead_rank"}) {
    if (options.job == nullptr || !scenario.locations.contains(key)) continue;
    throw InputError("faults are for the simulator", "Remove [faults], or use --backend sim.",
                     location_of(scenario, key));
  }
  return launch;
}

}  // namespace

RuntimeReport run_ranks(const Scenario& scenario, const RunOptions& options, BatchLoader& loader,
                        ObservationSink& sink, bool records_timeline) {
  Backend& backend = backend_of(options.job);
  Launch launch = launch_of(scenario, options);
  launch.ranks.record_timeline = records_timeline;
  EmbeddingsConfig config = embeddings_of(scenario);
  // No row will be read, so none need be filled.
  if (options.metadata_only) config.flat_shard_limit_bytes = 0;
  SharedPlans plans;
  const std::int64_t reader_count =
      (options.runs_unfused ? 2 : 1) * backend.local_ranks(scenario.world_size).size();
  StepFeed feed(loader, reader_count, [&](const auto& step) {
    if (backend.is_first()) sink.expect(step);
    if (options.on_step) options.on_step(step->info.step);
  });
  return backend.run(launch, [&](RankContext& context) {
    const auto run = [&](Observer& model, Observer& unfused, const auto& has_seen_enough) {
      run_rank(scenario, config, options, {context, feed, model, unfused, plans, [&] {
                                             if (has_seen_enough()) context.stop_simulation();
                                           }});
    };
    if (options.job == nullptr) {
      const Rank rank = context.communicator().rank();
      SinkObserver model(sink, SinkObserver::Model::Tested, rank);
      SinkObserver unfused(sink, SinkObserver::Model::Unfused, rank);
      run(model, unfused, [&] { return sink.has_findings(); });
    } else {
      ObservationSender sender(options.job->host_group(scenario.world_size, "observations"), sink);
      run(sender.model, sender.unfused, [&] { return sender.deliver(); });
      sender.deliver();
    }
  });
}

}  // namespace shardsim::sim
