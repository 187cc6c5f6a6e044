#include "shardsim/fuzz/generate/large_paths.h"

#include <algorithm>

#include "shardsim/scenario/batches/batch_loader.h"

namespace shardsim::sim {
namespace {

/// Sizes run from about 2^least_bits to 2^most_bits.
struct Reach {
  Dimension dimension;
  int least_bits;
  int most_bits;
};

// Slots come twice, since only a small shard fills within a run and then evicts a few at a time.
constexpr std::array<Reach, 10> kReaches = {{{Dimension::Ranks, 4, 8},
                                             {Dimension::Tables, 4, 9},
                                             {Dimension::Steps, 5, 12},
                                             {Dimension::Batch, 7, 16},
                                             {Dimension::Bag, 7, 16},
                                             {Dimension::Width, 7, 13},
                                             {Dimension::Slots, 5, 12},
                                             {Dimension::Slots, 5, 7},
                                             {Dimension::Rows, 7, 26},
                                             {Dimension::IdShift, 8, 60}}};

/// Gives each id one of two values in its low bits, and one of eight from `shift` up.
void keep_only_high_bits(std::int64_t shift, Scenario& scenario) {
  write_out_batches(scenario);
  for (const InputFeature& feature : input_features_of(scenario)) {
    std::int64_t limit = INT64_MAX;
    for (const std::size_t index : feature.tables) {
      const TableConfig& table = scenario.embeddings.tables[index];
      if (!table.managed_collision) limit = std::min(limit, table.num_embeddings);
    }
    const std::int64_t own =
        std::min<std::int64_t>(shift, std::bit_width(static_cast<std::uint64_t>(limit)) - 4);
    for (LiteralBatch& batch : scenario.batches) {
      for (std::vector<std::int64_t>& bag : batch.features[feature.name].bags) {
        for (std::int64_t& id : own > 0 ? std::span(bag) : std::span<std::int64_t>()) {
          id = Random(id).below(2) + (Random(id).at(1).below(8) << own);
        }
      }
    }
  }
}

}  // namespace

Stretch choose_stretch(Choices& choices) {
  const Reach& reach = kReaches[choices.between(0, count_of(kReaches) - 1)];
  std::int64_t bits = choices.between(reach.least_bits, reach.most_bits);
  if (reach.dimension == Dimension::IdShift) return {reach.dimension, bits};
  // The lesser of two draws, so that the cases which take long are rare.
  if (Stretch{reach.dimension}.is_costly())
    bits = std::min(bits, choices.between(reach.least_bits, reach.most_bits));
  const std::int64_t power = std::int64_t{1} << bits;
  return {reach.dimension, choices.one_in(2) ? power + choices.between(-1, 1)
                                             : choices.between(power / 2, power + power / 4)};
}

Scenario generate_stretched(Choices& choices, std::int32_t world_size, const Stretch& stretch) {
  Features features = choose_features(choices);
  features.erase(Feature::LargeSizes);
  const bool spreads_ids = stretch.dimension == Dimension::IdShift;
  if (spreads_ids)
    features.insert(choices.one_of({Feature::HugeTables, Feature::Mch, Feature::Mpzch}));
  if (stretch.dimension == Dimension::Slots) {
    for (const Feature other :
         {Feature::Replicas, Feature::PlainHash, Feature::Mpzch, Feature::Mch})
      features.erase(other);
    features.insert(choices.one_in(4) ? Feature::Mpzch : Feature::Mch);
  }
  if (stretch.dimension != Dimension::Rows && stretch.dimension != Dimension::Width)
    features.erase(Feature::LiteralBatches);
  // Rows and position weights feed each other, and overflow in a long run or a long sum.
  if (stretch.dimension == Dimension::Steps) features.erase(Feature::PositionWeights);
  if (stretch.dimension == Dimension::Ranks) world_size = static_cast<std::int32_t>(stretch.size);
  // These multiply the work of a case that has much already.
  const bool is_heavy =
      stretch.is_large() || (world_size > 40 && stretch.dimension == Dimension::Ranks);
  for (const Feature feature :
       {Feature::UnevenBatches, Feature::HugeTables, Feature::Checkpoints, Feature::AlikeTables}) {
    if (is_heavy && (stretch.size > 10'000 || !choices.one_in(4))) features.erase(feature);
  }
  Scenario scenario = generate_scenario(choices, world_size, features, stretch);
  if (spreads_ids) keep_only_high_bits(stretch.size, scenario);
  return scenario;
}

void shorten_mch_lists(Choices& choices, Tuning& tuning) {
  tuning.mch_sample_size = choices.one_of({2, 4, 4, 8, 16});
  if (!choices.one_in(4)) tuning.mch_watched_residents = 0;
  if (!choices.one_in(4)) tuning.mch_longest_watch = choices.one_of({1, 2, 4, 8});
  if (!choices.one_in(4)) tuning.mch_cutoff_margin = 0;
}

Tuning choose_tuning(Choices& choices) {
  Tuning tuning;
  const auto lower = [&]<typename Size>(Size& size, std::initializer_list<int> values) {
    if (choices.one_in(2)) size = choices.one_of(values);
  };
  if (choices.one_in(3)) {
    tuning.threads = choices.one_of({2, 3, 7});
    tuning.least_cost_per_thread = choices.one_of({1, 4, 16});
  }
  lower(tuning.insertion_sort_ids, {0, 3});
  lower(tuning.radix_digit_bits, {1, 2});
  lower(tuning.near_table_bytes, {0});
  lower(tuning.cached_output_bytes, {0});
  lower(tuning.dense_exchange_ranks, {1});
  lower(tuning.repeated_rows, {0, 3});
  if (!choices.one_in(3)) shorten_mch_lists(choices, tuning);
  lower(tuning.mch_cached_ages, {0, 2});
  lower(tuning.mch_insertion_sort_ids, {1, 3});
  lower(tuning.mch_matched_ids, {1, 3});
  lower(tuning.gpu_chunk_bits, {0, 1, 2});
  lower(tuning.gpu_part_floats, {1, 40});
  lower(tuning.gpu_pinned_bytes, {0});
  lower(tuning.gpu_sorted_rows, {0, 100});
  return tuning;
}

}  // namespace shardsim::sim
