// Faulty pipelines, and training loops as users have written them.
#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "shardsim/bugs/faults.h"
#include "shardsim/core/lookup.h"

namespace shardsim::sim::faults {
namespace {

using Loader = std::function<std::optional<Batch>()>;
using ProgressFunction = std::function<std::optional<StepInfo>(TrainPipeline&, BatchIterator&)>;

struct WrappedPipeline final : TrainPipeline {
  std::unique_ptr<TrainPipeline> inner;
  ProgressFunction hook;

  std::optional<StepInfo> progress(BatchIterator& batches) override {
    return hook(*inner, batches);
  }
};

/// Each pipeline that is made gets a copy of `progress`, with whatever state that has.
void wrap_pipeline(RankParts& parts, ProgressFunction progress) {
  parts.make_pipeline = [progress = std::move(progress), make = parts.make_pipeline](
                            const PipelineOptions& options, Device& device, Stream& main,
                            Communicator& world, ShardedEmbeddings& embeddings, DenseModel& model) {
    auto wrapper = std::make_unique<WrappedPipeline>();
    wrapper->inner = make(options, device, main, world, embeddings, model);
    wrapper->hook = progress;
    return wrapper;
  };
}

/// Puts a stage between the pipeline and the one iterator that a run has.
void wrap_loader(RankParts& parts, std::function<Loader(BatchIterator&)> wrap) {
  wrap_pipeline(parts, [wrap = std::move(wrap), wrapped = std::optional<BatchIterator>()](
                           TrainPipeline& pipeline, BatchIterator& batches) mutable {
    if (!wrapped) wrapped.emplace(wrap(batches));
    return pipeline.progress(*wrapped);
  });
}

// It is the iterator that remembers its end, so a fresh copy for each step forgets it.
void forget_that_loader_ended(RankParts& parts) {
  wrap_pipeline(parts,
                [note_run = parts.note_run](TrainPipeline& pipeline, const BatchIterator& batches) {
                  note_run();
                  BatchIterator forgetful = batches;
                  return pipeline.progress(forgetful);
                });
}

// A rank that gets no more samples has a loader that has ended.
Loader ending_after_last_sample(BatchIterator& batches) {
  return [&batches, ahead = std::deque<Batch>()]() mutable -> std::optional<Batch> {
    while (ahead.empty() || ahead.back().features.stride == 0) {
      std::optional<Batch> batch = batches.next();
      if (!batch) return std::nullopt;
      ahead.push_back(std::move(*batch));
    }
    Batch batch = std::move(ahead.front());
    ahead.pop_front();
    return batch;
  };
}

// The pipeline's own communicator serves only to agree on the end of the data.
void decide_end_of_data_alone(RankParts& parts) {
  parts.make_pipeline = [make = parts.make_pipeline](
                            const PipelineOptions& options, Device& device, Stream& main,
                            Communicator&, ShardedEmbeddings& embeddings, DenseModel& model) {
    return make(options, device, main, *make_single_rank_communicator(), embeddings, model);
  };
  wrap_loader(parts, [note_run = parts.note_run](BatchIterator& batches) {
    note_run();
    return ending_after_last_sample(batches);
  });
}

JaggedBatch without_variable_batch(JaggedBatch batch) {
  batch.stride = count_of(batch.lengths) / count_of(batch.keys);
  require_size("lengths of the remapped batch", count_of(batch.lengths),
               batch.stride * count_of(batch.keys));
  std::ranges::fill(batch.stride_per_key, batch.stride);
  batch.inverse_indices.clear();
  return batch;
}

// The stage that remaps builds its result from keys, lengths, values and weights alone.
void rebuild_remapped_batch_without_sizes(RankParts& parts) {
  std::vector<std::string> remapped;
  for (const Lookup& lookup : lookups_of(parts.config.tables)) {
    if (parts.config.tables[lookup.table].managed_collision) remapped.push_back(lookup.feature);
  }
  const auto loses_sizes = [remapped, note_run = parts.note_run](const JaggedBatch& batch) {
    if (!remapped.empty()) note_run();
    for (std::size_t key = 0; key < batch.inverse_indices.size(); ++key) {
      if (batch.inverse_indices[key].empty()) continue;
      if (std::ranges::count(remapped, batch.keys[key]) > 0) return true;
    }
    return false;
  };
  wrap_loader(parts, [loses_sizes](BatchIterator& batches) -> Loader {
    return [loses_sizes, &batches] {
      std::optional<Batch> batch = batches.next();
      if (batch && loses_sizes(batch->features)) {
        batch->features = without_variable_batch(std::move(batch->features));
      }
      return batch;
    };
  });
}

/// A loop over the library's phases on one stream, with two batches in flight.
class OwnLoop final : public TrainPipeline {
 public:
  /// Readies the batch for its step, knowing the one behind it if any. False drops it.
  using Admit = std::function<bool(Stream& main, DeviceBatch& batch, const DeviceBatch* next)>;

  OwnLoop(Admit admit, std::int64_t first_step, Stream& main, ShardedEmbeddings& embeddings,
          DenseModel& model)
      : admit_(std::move(admit)),
        step_(first_step),
        main_(main),
        embeddings_(embeddings),
        model_(model) {}

  std::optional<StepInfo> progress(BatchIterator& batches) override {
    for (fill(batches); !queue_.empty(); fill(batches)) {
      DeviceBatch batch = std::move(queue_.front());
      queue_.pop_front();
      if (!admit_(main_, batch, queue_.empty() ? nullptr : &queue_.front())) continue;
      run(batch);
      return batch.step;
    }
    return std::nullopt;
  }

 private:
  void fill(BatchIterator& batches) {
    while (queue_.size() < 2) {
      const std::optional<Batch> batch = batches.next();
      if (!batch) return;
      queue_.push_back({.step = {step_, batch->training, batch->clock.value_or(step_)},
                        .features = KeyedJaggedTensor::on_host(batch->features)});
      ++step_;
    }
  }

  void run(const DeviceBatch& batch) {
    const auto context = embeddings_.start_splits(main_, batch.features, batch.step);
    embeddings_.distribute_ids(main_, *context);
    embeddings_.lookup(main_, *context);
    const Embeddings outputs = embeddings_.distribute_output(main_, *context);
    model_.forward(main_, batch, outputs);
    if (batch.step.training) {
      embeddings_.backward(main_, *context, model_.backward(main_, batch, outputs));
    } else {
      embeddings_.finish_evaluation(main_, *context);
    }
  }

  Admit admit_;
  std::int64_t step_;
  Stream& main_;
  ShardedEmbeddings& embeddings_;
  DenseModel& model_;
  std::deque<DeviceBatch> queue_;
};

void use_own_loop(RankParts& parts, const OwnLoop::Admit& admit) {
  parts.make_pipeline = [admit](const PipelineOptions& options, Device&, Stream& main,
                                Communicator&, ShardedEmbeddings& embeddings, DenseModel& model) {
    return std::make_unique<OwnLoop>(admit, options.first_step, main, embeddings, model);
  };
}

void skip_copy_in_plain_loop(RankParts& parts) {
  if (parts.pipeline != PipelineType::None) return;
  use_own_loop(parts, [note_run = parts.note_run](Stream&, DeviceBatch&, const DeviceBatch*) {
    note_run();
    return true;
  });
}

/// Whether the pipeline queues batches, both trains and evaluates, and gives a plain loop's
/// results.
bool queues_both_modes(PipelineType type) {
  return type != PipelineType::None && type != PipelineType::Eval && type != PipelineType::SemiSync;
}

// The mode is the caller's and not the batch's, and the caller has gone back to training.
void train_on_queued_evaluation(RankParts& parts) {
  if (!queues_both_modes(parts.pipeline)) return;
  use_own_loop(parts, [note_run = parts.note_run](Stream& main, DeviceBatch& batch,
                                                  const DeviceBatch* next) {
    if (!batch.step.training) note_run();
    batch.step.training |= next != nullptr && next->step.training;
    batch = batch.to(main);
    return true;
  });
}

// Evaluation is declared over as soon as its loader is empty.
void drop_queued_evaluation(RankParts& parts) {
  if (!queues_both_modes(parts.pipeline)) return;
  use_own_loop(parts, [note_run = parts.note_run](Stream& main, DeviceBatch& batch,
                                                  const DeviceBatch* next) {
    if (!batch.step.training) note_run();
    batch = batch.to(main);
    return batch.step.training || (next != nullptr && !next->step.training);
  });
}

}  // namespace

std::vector<Fault> pipeline_faults() {
  return {{"pipeline-polls-exhausted-loader", forget_that_loader_ended},
          {"pipeline-ranks-run-out-at-different-steps", decide_end_of_data_alone},
          {"vbe-remap-drops-batch-sizes", rebuild_remapped_batch_without_sizes},
          {"pipeline-batch-left-on-host", skip_copy_in_plain_loop},
          {"pipeline-eval-batches-leak-into-training", train_on_queued_evaluation},
          {"pipeline-hybrid-loses-queued-eval-batches", drop_queued_evaluation}};
}

}  // namespace shardsim::sim::faults
