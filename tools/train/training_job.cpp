#include "tools/train/training_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/lookup.h"
#include "shardsim/core/random.h"
#include "shardsim/core/text.h"
#include "shardsim/readers/ordered_samples.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/train/dlrm.h"
#include "shardsim/train/dlrm_network.h"

namespace shardsim::sim {
namespace {

void require_file_to_train_on(const Scenario& scenario) {
  if (!scenario.batches.empty()) {
    throw InputError("literal batches have no labels to train on",
                     "Remove the [[batches]], and set data.path or pass --data.",
                     location_of(scenario, "batches"));
  }
  if (!reads_file(scenario)) {
    throw InputError("training needs a data file with labels", "Set data.path, or pass --data.",
                     location_of(scenario, "data"));
  }
  require_rereadable_data(scenario, "training");
}

DlrmConfig default_model_for(const std::vector<TableConfig>& tables) {
  const bool has_one_width = std::ranges::all_of(tables, [&](const TableConfig& table) {
    return table.embedding_dim == tables.front().embedding_dim;
  });
  return {.type = has_one_width ? DlrmType::Dlrm : DlrmType::DlrmV2};
}

EmbeddingsConfig trainable_embeddings_of(const Scenario& scenario) {
  EmbeddingsConfig config = embeddings_of(scenario);
  config.dyadic_weights = false;
  if (!scenario.locations.contains("flat_shard_limit_bytes")) {
    // All the ranks may share one machine, so the flat shards share one budget.
    constexpr std::int64_t kFlatWeightBytes = std::int64_t{2} << 30;
    config.flat_shard_limit_bytes =
        std::min(scenario.embeddings.flat_shard_limit_bytes,
                 kFlatWeightBytes / (count_of(config.tables) * scenario.world_size));
  }
  return config;
}

void require_weights(const Scenario& scenario, const SampleReader& reader) {
  const std::vector<std::string> lacking = features_lacking_weights(scenario, reader.summary());
  for (const InputFeature& feature : input_features_of(scenario)) {
    for (const std::size_t index : feature.tables) {
      const TableConfig& table = scenario.embeddings.tables[index];
      if (!table.weighted || std::ranges::count(lacking, feature.name) == 0) continue;
      throw InputError(
          fmt::format("table {} is weighted, but {} has no column {}", excerpt(table.name),
                      escape_controls(name_of_data(scenario.data.paths)),
                      excerpt(feature.name + "_weights")),
          "Name the column of weights with the table's weights key, or remove weighted.",
          location_of(scenario, fmt::format("tables[{}].weighted", index)));
    }
  }
}

void count_samples(TrainingJob& job, SampleReader& reader,
                   const std::function<void(const TrainingJob&)>& on_reading) {
  std::int64_t number = 0;
  for (SampleBlock block; reader.next(block);) {
    if (on_reading) on_reading(job);
    for (const std::int64_t end = number + block.size; number < end; ++number) {
      ++(job.holds_out(number) ? job.held_out_samples : job.training_samples);
    }
  }
  if (number == 0) refuse_data_without_samples(job.scenario.data.paths);
  if (job.trains() ? job.training_samples == 0 : job.held_out_samples == 0) {
    throw InputError(job.trains() ? "every sample is held out, so none is left to train on"
                                  : "the eval pipeline only evaluates, and no sample is held out",
                     "Change model.holdout, or give a longer file.",
                     location_of(job.scenario, "model.holdout"));
  }
}

void warn_of_unused_keys(TrainingJob& job) {
  for (const char* key : {"steps", "eval_steps"}) {
    if (!job.scenario.locations.contains(key)) continue;
    job.warnings.push_back(fmt::format("{} is not used: an epoch is the whole file", key));
  }
  for (const char* key : {"faults", "checkpoint", "pools", "collection", "tuning"}) {
    const auto given = job.scenario.locations.lower_bound(key);
    if (given == job.scenario.locations.end() || !given->first.starts_with(key)) continue;
    job.warnings.push_back(fmt::format("{} is not used: it is for `shardsim run`", key));
  }
  if (job.dense_count == 0 && !job.model.dense_arch_layer_sizes.empty()) {
    job.warnings.emplace_back(
        "model.dense_arch_layer_sizes is not used: the file has no dense features");
  }
  if (!job.trains()) job.warnings.emplace_back("the eval pipeline evaluates, and trains nothing");
}

}  // namespace

bool TrainingJob::holds_out(std::int64_t sample) const {
  // Epochs count from 1, so their shuffles leave counter 0 free.
  return Random(scenario.seed).at(Purpose::Samples).at(0).at(sample).unit() < model.holdout;
}

TrainingJob make_training_job(Scenario scenario,
                              const std::function<void(const TrainingJob&)>& on_reading) {
  require_file_to_train_on(scenario);
  preflight(scenario);
  TrainingJob job{.embeddings = trainable_embeddings_of(scenario),
                  .model = scenario.model.value_or(default_model_for(scenario.embeddings.tables))};
  for (Rank rank = 0; rank < scenario.world_size; ++rank) {
    job.global_batch_size += batch_size_of(scenario, rank);
  }
  if (job.global_batch_size == 0) {
    throw InputError("batch_size is 0 on every rank", "Give at least one rank some samples.",
                     location_of(scenario, "batch_size"));
  }
  const std::unique_ptr<SampleReader> reader = open_data_file(scenario);
  require_weights(scenario, *reader);
  job.dense_count = reader->require_labels();
  try {
    check_dlrm(job.model, job.embeddings.tables, job.dense_count);
  } catch (const ConfigError& error) {
    throw InputError(error.cause(), error.remedy(), location_of(scenario, error.key()));
  }
  job.scenario = std::move(scenario);
  count_samples(job, *reader, on_reading);
  job.data = reader->summary();
  job.warnings = reader->warnings();
  warn_of_unused_keys(job);
  return job;
}

MemoryNeed memory_to_train(const TrainingJob& job, bool holds_tables) {
  const auto float_bytes = [](std::int64_t count) {
    return static_cast<double>(count) * sizeof(float);
  };
  const auto samples = static_cast<double>(
      std::min(job.global_batch_size, std::max(job.training_samples, job.held_out_samples)));
  double step_bytes = 0;
  for (const TableConfig& table : job.embeddings.tables) {
    step_bytes += 2 * samples * float_bytes(count_of(features_of(table)) * table.embedding_dim);
  }
  for (const std::int64_t width : job.model.over_arch_layer_sizes) {
    step_bytes += samples * float_bytes(width);
  }
  MemoryNeed need =
      holds_tables ? memory_of_model(job.embeddings, world_of(job.scenario)) : MemoryNeed();
  const dense::DlrmNetwork network(job.model, job.embeddings.tables, job.dense_count);
  // Gradients are summed in double precision.
  const double floats_per_parameter =
      1 + (job.trains() ? 2 : 0) + (job.model.optimizer == DenseOptimizerType::Adagrad ? 1 : 0);
  need.parts.push_back(
      {step_bytes, "one step's vectors", "Use fewer ranks, or a smaller batch_size."});
  need.parts.push_back({float_bytes(network.parameters().value_count()) * floats_per_parameter *
                            job.scenario.world_size,
                        "every rank's copy of the dense layers",
                        "Use fewer ranks, or narrower layers in [model]."});
  return need;
}

// A sample without an allocation per bag, since the shuffle holds many.
struct PackedSample {
  std::vector<std::int64_t> bags;  // Each bag's length, then its ids.
  std::vector<float> weights;      // Of the weighted features' ids.
  std::vector<float> dense;
  float label = 0;
};

namespace {

PackedSample packed(const Sample& sample) {
  PackedSample result{.dense = sample.dense, .label = sample.label.value()};
  result.bags.reserve(2 * sample.bags.size());
  for (const std::vector<std::int64_t>& bag : sample.bags) {
    result.bags.push_back(count_of(bag));
    result.bags.insert(result.bags.end(), bag.begin(), bag.end());
  }
  for (const std::vector<float>& weights : sample.weights) {
    result.weights.insert(result.weights.end(), weights.begin(), weights.end());
  }
  return result;
}

Batch batch_of(const Scenario& scenario, const std::vector<PackedSample>& samples, bool training) {
  Batch batch{.features = {.stride = count_of(samples)}, .training = training};
  std::vector<const std::int64_t*> next_bags;
  std::vector<const float*> next_weights;
  for (const PackedSample& sample : samples) {
    batch.dense.insert(batch.dense.end(), sample.dense.begin(), sample.dense.end());
    batch.labels.push_back(sample.label);
    next_bags.push_back(sample.bags.data());
    next_weights.push_back(sample.weights.data());
  }
  JaggedBatch& features = batch.features;
  const bool carries_weights = has_weighted_table(scenario);
  for (const InputFeature& feature : input_features_of(scenario)) {
    features.keys.push_back(feature.name);
    features.stride_per_key.push_back(features.stride);
    features.inverse_indices.emplace_back();
    for (std::size_t i = 0; i < samples.size(); ++i) {
      const std::int64_t length = *next_bags[i]++;
      features.lengths.push_back(static_cast<std::int32_t>(length));
      features.values.insert(features.values.end(), next_bags[i], next_bags[i] + length);
      next_bags[i] += length;
      if (!feature.weighted) continue;
      features.weights.insert(features.weights.end(), next_weights[i], next_weights[i] + length);
      next_weights[i] += length;
    }
    if (carries_weights) features.weights.resize(features.values.size(), 1);
  }
  return batch;
}

}  // namespace

// Draws each sample at random from a buffer that the file refills. That is a uniform shuffle if the
// pass fits in the buffer.
class TrainingFeed::Samples {
 public:
  Samples(const TrainingJob& job, DataPass pass)
      : job_(&job),
        training_(pass.training),
        capacity_(pass.training ? job.model.shuffle_buffer : 1),
        random_(Random(job.scenario.seed).at(Purpose::Samples).at(pass.epoch)),
        reader_(std::make_unique<OrderedSamples>(open_data_file(job.scenario),
                                                 job.scenario.data.sort_by)) {
    reader_->file().require_labels();
    refill();
  }

  [[nodiscard]] bool has_ended() const { return buffer_.empty(); }

  [[nodiscard]] std::vector<PackedSample> take(std::int64_t most) {
    std::vector<PackedSample> taken;
    while (count_of(taken) < most && !has_ended()) {
      std::swap(buffer_[random_.at(taken_count_++).below(count_of(buffer_))], buffer_.back());
      taken.push_back(std::move(buffer_.back()));
      buffer_.pop_back();
      refill();
    }
    return taken;
  }

 private:
  void refill() {
    while (reader_ && count_of(buffer_) < capacity_) {
      if (!reader_->next(sample_)) return reader_.reset();
      if (job_->holds_out(read_count_++) != training_) buffer_.push_back(packed(sample_));
    }
  }

  const TrainingJob* job_;
  bool training_;
  std::int64_t capacity_;
  Random random_;
  std::unique_ptr<OrderedSamples> reader_;  // Null at the end of the file.
  Sample sample_;
  std::vector<PackedSample> buffer_;
  std::int64_t read_count_ = 0;
  std::int64_t taken_count_ = 0;
};

TrainingFeed::TrainingFeed(const TrainingJob& job, Range served)
    : job_(&job), served_(served), waiting_(served.size()) {}

TrainingFeed::~TrainingFeed() = default;

std::optional<Batch> TrainingFeed::next(Rank rank, DataPass pass) {
  SHARDSIM_ASSERT(served_.contains(rank));
  if (!samples_ || pass != pass_) {
    SHARDSIM_ASSERT(std::ranges::all_of(waiting_, [](const auto& left) { return left.empty(); }));
    samples_.reset();
    samples_ = std::make_unique<Samples>(*job_, pass);
    pass_ = pass;
  }
  std::deque<Batch>& waiting = waiting_[rank - served_.begin];
  if (waiting.empty()) {
    if (samples_->has_ended()) return std::nullopt;
    load_step();
  }
  Batch batch = std::move(waiting.front());
  waiting.pop_front();
  return batch;
}

void TrainingFeed::load_step() {
  const Scenario& scenario = job_->scenario;
  for (Rank rank = 0; rank < scenario.world_size; ++rank) {
    const std::vector<PackedSample> samples = samples_->take(batch_size_of(scenario, rank));
    if (!served_.contains(rank)) continue;
    waiting_[rank - served_.begin].push_back(batch_of(scenario, samples, pass_.training));
  }
}

}  // namespace shardsim::sim
