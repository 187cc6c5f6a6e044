#include "tools/train/training_feed.h"

#include <algorithm>
#include <utility>

#include "shardsim/core/random.h"
#include "shardsim/readers/ordered_samples.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/batches/data_file.h"

namespace shardsim::sim {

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
