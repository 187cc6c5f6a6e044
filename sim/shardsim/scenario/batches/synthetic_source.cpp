#include <algorithm>
#include <cmath>
#include <limits>

#include "shardsim/core/hash.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

/// A power law on [1, count + 1), rounded down, which needs no table of `count` entries.
std::int64_t draw_zipf(double unit, std::int64_t count, double exponent) {
  const double log_end = std::log1p(static_cast<double>(count));
  const double slope = 1 - exponent;
  const double log_x =
      slope == 0 ? unit * log_end : std::log1p(unit * std::expm1(slope * log_end)) / slope;
  const double id = std::expm1(log_x);
  return id < static_cast<double>(count) ? std::min(static_cast<std::int64_t>(id), count - 1)
                                         : count - 1;
}

/// One feature's bags, each a function of the seed, the feature's name and the bag's global number.
class SyntheticFeature {
 public:
  SyntheticFeature(const Scenario& scenario, const InputFeature& feature)
      : name_(feature.name),
        bags_(synthetic_bags_of(scenario, feature.tables.front())),
        lengths_(Random(scenario.seed).at(Purpose::BagLengths).at(hash_text(name_))),
        ids_(Random(scenario.seed).at(Purpose::Ids).at(hash_text(name_))),
        weights_(scenario, feature) {
    choose_ids(scenario.embeddings.tables[feature.tables.front()]);
    for (const std::size_t table : feature.tables) fit(scenario.embeddings.tables[table]);
  }

  void append_to(JaggedBatch& batch, std::int64_t first_sample) const {
    const std::int64_t share = bags_.samples_per_bag;
    const std::int64_t first_bag = first_sample / share;
    const std::int64_t bag_count =
        batch.stride == 0 ? 0 : (first_sample + batch.stride - 1) / share - first_bag + 1;
    for (std::int64_t bag = first_bag; bag < first_bag + bag_count; ++bag) append_bag(batch, bag);
    batch.keys.push_back(name_);
    batch.stride_per_key.push_back(bag_count);
    std::vector<std::int64_t>& inverse = batch.inverse_indices.emplace_back();
    for (std::int64_t i = 0; share > 1 && i < batch.stride; ++i) {
      inverse.push_back((first_sample + i) / share - first_bag);
    }
  }

 private:
  void choose_ids(const TableConfig& table) {
    const auto& collision = table.managed_collision;
    if (bags_.distribution == IdDistribution::Auto) {
      bags_.distribution = collision ? IdDistribution::HotSet : IdDistribution::Uniform;
    }
    if (bags_.id_range > 0) return;
    bags_.id_range = table.num_embeddings;
    if (!collision) return;
    bags_.id_range = 2 * std::min(bags_.id_range, std::numeric_limits<std::int64_t>::max() / 2);
    scatter_bound_ = collision->input_hash_size;
  }

  void fit(const TableConfig& table) {
    if (table.feature_processor && !table.feature_processor->truncate) {
      bags_.max_length = std::min(bags_.max_length, table.feature_processor->max_length);
      bags_.min_length = std::min(bags_.min_length, bags_.max_length);
    }
    if (!table.managed_collision && table.bounds_check == BoundsCheck::Error) {
      bags_.id_range = std::min(bags_.id_range, table.num_embeddings);
      scatter_bound_.reset();
    }
  }

  void append_bag(JaggedBatch& batch, std::int64_t bag) const {
    const std::int64_t length =
        bags_.min_length + lengths_.at(bag).below(bags_.max_length - bags_.min_length + 1);
    batch.lengths.push_back(static_cast<std::int32_t>(length));
    const Random of_bag = ids_.at(bag);
    for (std::int64_t i = 0; i < length; ++i) batch.values.push_back(scatter(draw(of_bag.at(i))));
    weights_.append(bag, length, batch.weights);
  }

  [[nodiscard]] std::int64_t draw(Random random) const {
    if (bags_.distribution == IdDistribution::Zipf) {
      return draw_zipf(random.unit(), bags_.id_range, bags_.zipf_exponent);
    }
    if (bags_.distribution == IdDistribution::HotSet && random.at(0).below(5) != 0) {
      // Few enough to be resident after a step or two, and too many for one rank to own most.
      return random.below(std::clamp<std::int64_t>(bags_.id_range / 8, 1, 32));
    }
    return random.below(bags_.id_range);
  }

  [[nodiscard]] std::int64_t scatter(std::int64_t id) const {
    if (!scatter_bound_) return id;
    // No bag has a negative number.
    const Random random = ids_.at(-1).at(id);
    return *scatter_bound_ > 0 ? random.below(*scatter_bound_)
                               : static_cast<std::int64_t>(random.bits());
  }

  std::string name_;
  SyntheticBags bags_;
  Random lengths_;
  Random ids_;
  IdWeightSource weights_;
  /// If set, drawn ids stand for others, spread below this; 0 spreads them over all 64 bits.
  std::optional<std::int64_t> scatter_bound_;
};

class SyntheticSource final : public BatchSource {
 public:
  explicit SyntheticSource(const Scenario& scenario) : scenario_(scenario) {
    for (const InputFeature& feature : input_features_of(scenario)) {
      features_.emplace_back(scenario, feature);
    }
  }

  JaggedBatch next_batch(std::int64_t /*step*/, Rank rank, std::int64_t first_sample) override {
    JaggedBatch batch{.stride = batch_size_of(scenario_, rank)};
    for (const SyntheticFeature& feature : features_) feature.append_to(batch, first_sample);
    return batch;
  }

 private:
  const Scenario& scenario_;
  std::vector<SyntheticFeature> features_;
};

}  // namespace

std::unique_ptr<BatchSource> make_synthetic_source(const Scenario& scenario) {
  return std::make_unique<SyntheticSource>(scenario);
}

}  // namespace shardsim::sim
