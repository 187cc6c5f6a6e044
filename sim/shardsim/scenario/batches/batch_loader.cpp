#include "shardsim/scenario/batches/batch_loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "shardsim/core/random.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/scenario/batches/output_gradients.h"

namespace shardsim::sim {
namespace {

template <typename T>
void append_range(std::vector<T>& to, const std::vector<T>& from, Range range) {
  to.insert(to.end(), from.begin() + range.begin, from.begin() + range.end);
}

/// The same features in an order drawn from `random`, and among them a copy of the first under a
/// name that no other has.
JaggedBatch with_shuffled_keys(const JaggedBatch& batch, Random random) {
  const std::int64_t count = count_of(batch.keys);
  if (count == 0) return batch;
  std::vector<std::int64_t> first_bags = {0};
  std::vector<std::int64_t> first_ids = {0};
  for (const std::int64_t stride : batch.stride_per_key) {
    const auto lengths = batch.lengths.begin() + first_bags.back();
    first_ids.push_back(std::accumulate(lengths, lengths + stride, first_ids.back()));
    first_bags.push_back(first_bags.back() + stride);
  }
  std::string unread = "unread";
  while (std::ranges::count(batch.keys, unread) > 0) unread += '_';

  std::vector<std::int64_t> order(count + 1);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t key) { return random.at(key).bits(); });
  JaggedBatch shuffled{.stride = batch.stride};
  for (const std::int64_t place : order) {
    const std::int64_t key = place % count;
    const Range ids{first_ids[key], first_ids[key + 1]};
    shuffled.keys.push_back(place == count ? unread : batch.keys[key]);
    shuffled.stride_per_key.push_back(batch.stride_per_key[key]);
    shuffled.inverse_indices.push_back(batch.inverse_indices[key]);
    append_range(shuffled.lengths, batch.lengths, {first_bags[key], first_bags[key + 1]});
    append_range(shuffled.values, batch.values, ids);
    if (!batch.weights.empty()) append_range(shuffled.weights, batch.weights, ids);
  }
  return shuffled;
}

/// A step is held whole, so one that cannot be is refused before it exhausts the machine.
void require_step_to_fit(const Scenario& scenario) {
  constexpr double kMaxStepGib = 8;
  double samples = 0;
  for (Rank rank = 0; rank < scenario.world_size; ++rank) {
    samples += static_cast<double>(batch_size_of(scenario, rank));
  }
  double sample_bytes = 0;
  for (const InputFeature& feature : input_features_of(scenario)) {
    const SyntheticBags bags = synthetic_bags_of(scenario, feature.tables.front());
    const double ids =
        reads_file(scenario) ? 1 : static_cast<double>(bags.min_length + bags.max_length) / 2;
    sample_bytes += sizeof(std::int32_t) + ids * sizeof(std::int64_t);
    for (const std::size_t index : feature.tables) {
      const TableConfig& table = scenario.embeddings.tables[index];
      const double vectors = table.pooling == Pooling::None ? ids : 1;
      sample_bytes += vectors * static_cast<double>(table.embedding_dim) * sizeof(float);
    }
  }
  const double gib = samples * sample_bytes / 0x1p30;
  if (gib <= kMaxStepGib) return;
  throw InputError(
      fmt::format("one step's ids and gradients would take {:.1f} GiB; the limit is {} GiB", gib,
                  kMaxStepGib),
      "Lower batch_size, bag_length or the world size, or check only the layout with "
      "--metadata-only.",
      location_of(scenario, "batch_size"));
}

std::unique_ptr<BatchSource> source_of(const Scenario& scenario, LoaderPosition start) {
  require_file_for_its_keys(scenario);
  if (!scenario.batches.empty()) return make_literal_source(scenario);
  if (scenario.steps > 0) require_step_to_fit(scenario);
  if (reads_file(scenario)) return make_file_source(scenario, start.sample);
  const DataFormat format = scenario.data.format;
  if (format != DataFormat::Guess && format != DataFormat::Synthetic) {
    throw InputError(fmt::format("data.format is \"{}\", but there is no file", name_of(format)),
                     "Set data.path, or pass --data.", location_of(scenario, "data.format"));
  }
  return make_synthetic_source(scenario);
}

class SourceLoader final : public BatchLoader {
 public:
  SourceLoader(Scenario scenario, LoaderPosition start)
      : scenario_(std::move(scenario)),
        source_(source_of(scenario_, start)),
        gradients_(scenario_),
        eval_steps_(scenario_.eval_steps.begin(), scenario_.eval_steps.end()),
        step_count_(step_count_of(scenario_)),
        position_(start) {}

  std::optional<StepInputs> next() override {
    if (loaded_steps_ >= step_count_ || source_->exhausted()) return std::nullopt;
    const std::int64_t number = position_.step++;
    const bool training = scenario_.pipeline != PipelineType::Eval && !eval_steps_.contains(number);
    StepInputs step{.info = {.step = number, .training = training, .clock = number}};
    for (Rank rank = 0; rank < scenario_.world_size; ++rank) {
      RankInputs& batch = step.ranks.emplace_back();
      batch.first_sample = position_.sample;
      batch.features = source_->next_batch(loaded_steps_, rank, position_.sample);
      if (training) batch.gradients = gradients_.draw(batch.features, position_.sample);
      if (scenario_.data.shuffle_keys) {
        const Random order = Random(scenario_.seed).at(Purpose::Samples).at(-1).at(number).at(rank);
        batch.features = with_shuffled_keys(batch.features, order);
      }
      position_.sample += batch.features.stride;
    }
    ++loaded_steps_;
    return step;
  }

  [[nodiscard]] std::vector<std::string> warnings() const override { return source_->warnings(); }
  [[nodiscard]] std::optional<DataSummary> summary() const override { return source_->summary(); }
  [[nodiscard]] std::vector<std::string> weightless_features() const override {
    return source_->weightless_features();
  }

 private:
  Scenario scenario_;
  std::unique_ptr<BatchSource> source_;
  OutputGradients gradients_;
  std::set<std::int64_t> eval_steps_;
  std::int64_t step_count_;
  std::int64_t loaded_steps_ = 0;
  LoaderPosition position_;
};

}  // namespace

std::unique_ptr<BatchLoader> make_batch_loader(const Scenario& scenario, LoaderPosition start) {
  return std::make_unique<SourceLoader>(scenario, start);
}

}  // namespace shardsim::sim
