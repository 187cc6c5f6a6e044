#include "shardsim/train/pipeline.h"

#include <utility>

#include "shardsim/train/staged_pipeline.h"

namespace shardsim {
namespace {

// The parts of a step, each of which enqueues its work on the stream that it is given.
struct StepParts {
  ShardedEmbeddings* embeddings = nullptr;
  DenseModel* model = nullptr;

  static void copy(Stream& stream, InFlightBatch& step) { step.batch = step.batch.to(stream); }
  void start_splits(Stream& stream, InFlightBatch& step) const {
    step.context = embeddings->start_splits(stream, step.batch.features, step.batch.step);
  }
  void distribute_ids(Stream& stream, InFlightBatch& step) const {
    embeddings->distribute_ids(stream, *step.context);
  }
  void look_up(Stream& stream, InFlightBatch& step) const {
    embeddings->lookup(stream, *step.context);
    step.embeddings = embeddings->distribute_output(stream, *step.context);
  }
  void forward(Stream& stream, InFlightBatch& step) const {
    model->forward(stream, step.batch, step.embeddings);
  }
  void finish(Stream& stream, InFlightBatch& step) const {
    if (step.batch.step.training) {
      embeddings->backward(stream, *step.context,
                           model->backward(stream, step.batch, step.embeddings));
    } else {
      embeddings->finish_evaluation(stream, *step.context);
    }
  }

  [[nodiscard]] StageFunction bind(void (StepParts::*part)(Stream&, InFlightBatch&) const) const {
    return
        [parts = *this, part](Stream& stream, InFlightBatch& step) { (parts.*part)(stream, step); };
  }
};

// How many of its stages a batch has been through.
enum Progress : std::uint8_t {
  kFetched,
  kCopied,
  kSplitsStarted,
  kDistributed,
  kPrefetched,
  kLookedUp,
  kForwarded,
  kFinished,
};

// "Bring the batch that is this far behind the current one up to this point."
struct Advance {
  std::size_t position = 0;
  Progress progress = kFetched;
};

// The host's order of work within one call. Waiting for splits blocks the host, so that comes after
// the main stream has been given something to do.
std::vector<Advance> schedule_of(PipelineType type, bool overlaps_update) {
  switch (type) {
    case PipelineType::Base:
      return {{0, kCopied}, {1, kCopied}, {0, kFinished}};
    case PipelineType::SparseDist:
    case PipelineType::Eval:
      return {{0, kDistributed}, {1, kSplitsStarted}, {2, kCopied},
              {0, kForwarded},   {1, kDistributed},   {0, kFinished}};
    case PipelineType::Prefetch:
      return {{0, kForwarded}, {1, kDistributed},
              {2, kCopied},    {1, overlaps_update ? kPrefetched : kDistributed},
              {0, kFinished},  {2, kSplitsStarted}};
    case PipelineType::SemiSync:
      return {{0, kLookedUp},    {1, kDistributed}, {2, kSplitsStarted},
              {0, kForwarded},   {3, kCopied},      {1, overlaps_update ? kLookedUp : kDistributed},
              {2, kDistributed}, {0, kFinished}};
    default:
      return {{0, kFinished}};
  }
}

class ScheduledPipeline final : public TrainPipeline {
 public:
  ScheduledPipeline(PipelineOptions options, Device& device, Stream& main, Communicator& world,
                    StepParts parts)
      : options_(std::move(options)),
        parts_(parts),
        step_(options_.first_step),
        queue_(device, world, options_.stream_prefix, make_stages(device, main), step_) {}

  std::optional<StepInfo> progress(BatchIterator& batches) override {
    if (!queue_.advance(&batches, 0, kFetched)) return std::nullopt;
    for (const Advance advance : schedule_of(options_.type, overlaps_update())) {
      queue_.advance(&batches, advance.position, advance.progress);
    }
    ++step_;
    return queue_.pop().batch.step;
  }

 private:
  // Whether the next batch's rows may be read before this one's update is enqueued. Averaging 2D
  // replicas writes rows that are not cached, which a prefetch could already have loaded.
  [[nodiscard]] bool overlaps_update() const {
    if (options_.type == PipelineType::SemiSync) return step_ >= options_.start_batch;
    const ShardingPlan& plan = parts_.embeddings->plan();
    return plan.group.size == plan.world.size;
  }

  std::vector<BatchQueue::Stage> make_stages(Device& device, Stream& main) {
    const auto own_stream = [&](const char* name) {
      return streams_.emplace_back(device.create_stream(options_.stream_prefix + name)).get();
    };
    const PipelineType type = options_.type;
    Stream* copy = type == PipelineType::None ? &main : own_stream("copy");
    Stream* dist = copy == &main || type == PipelineType::Base ? &main : own_stream("dist");

    BatchQueue::Stage prefetch{dist, "", [](Stream&, InFlightBatch&) {}};
    const char* lookup_wait = "lookup waits for input dist";
    if (type == PipelineType::Prefetch) {
      parts_.embeddings->enable_row_caches(main);
      prefetch = {own_stream("prefetch"), "prefetch waits for input dist",
                  [embeddings = parts_.embeddings, &main](Stream& stream, InFlightBatch& step) {
                    // The lookup before this one wrote evicted rows back to the tables.
                    stream.wait_for(main, "prefetch waits for lookup");
                    embeddings->prefetch(stream, *step.context);
                  }};
      lookup_wait = "lookup waits for prefetch";
    }
    const bool may_train = type != PipelineType::Eval;
    return {{copy, "",
             [may_train](Stream& stream, InFlightBatch& step) {
               step.batch.step.training &= may_train;
               StepParts::copy(stream, step);
             }},
            {dist, "input dist waits for copy", parts_.bind(&StepParts::start_splits)},
            {dist, "", parts_.bind(&StepParts::distribute_ids)},
            std::move(prefetch),
            {&main, lookup_wait, parts_.bind(&StepParts::look_up)},
            {&main, "", parts_.bind(&StepParts::forward)},
            {&main, "", parts_.bind(&StepParts::finish)}};
  }

  PipelineOptions options_;
  StepParts parts_;
  std::int64_t step_;
  std::vector<std::unique_ptr<Stream>> streams_;
  BatchQueue queue_;
};

class StagedTrainPipeline final : public TrainPipeline {
 public:
  StagedTrainPipeline(const PipelineOptions& options, Device& device, Stream& main,
                      Communicator& world, StepParts parts)
      : main_(&main),
        parts_(parts),
        staged_(device, main, world,
                {{options.stream_prefix + "copy", StepParts::copy},
                 {options.stream_prefix + "dist",
                  [parts](Stream& stream, InFlightBatch& step) {
                    parts.start_splits(stream, step);
                    parts.distribute_ids(stream, step);
                  }}},
                options.first_step) {}

  std::optional<StepInfo> progress(BatchIterator& batches) override {
    std::optional<InFlightBatch> step = staged_.progress(batches);
    if (!step) return std::nullopt;
    parts_.look_up(*main_, *step);
    parts_.forward(*main_, *step);
    parts_.finish(*main_, *step);
    return step->batch.step;
  }

 private:
  Stream* main_;
  StepParts parts_;
  StagedPipeline staged_;
};

}  // namespace

std::unique_ptr<TrainPipeline> make_pipeline(const PipelineOptions& options, Device& device,
                                             Stream& main, Communicator& world,
                                             ShardedEmbeddings& embeddings, DenseModel& model) {
  const StepParts parts{&embeddings, &model};
  if (options.type == PipelineType::Staged) {
    return std::make_unique<StagedTrainPipeline>(options, device, main, world, parts);
  }
  return std::make_unique<ScheduledPipeline>(options, device, main, world, parts);
}

}  // namespace shardsim
