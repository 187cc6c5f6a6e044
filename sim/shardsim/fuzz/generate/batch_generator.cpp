#include <algorithm>
#include <limits>

#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

// Both sides of wherever `count` things might be cut, whichever way a split rounds.
void add_cuts(std::int64_t count, std::int64_t part_count, std::vector<std::int64_t>& ids) {
  const std::int64_t block = count / part_count;
  for (std::int64_t part = 1; part < part_count; ++part) {
    for (const std::int64_t cut :
         {part * block, part * (block + 1), part * block + std::min(part, count % part_count)}) {
      ids.insert(ids.end(), {cut - 1, cut});
    }
  }
}

std::vector<std::int64_t> boundary_ids(const Scenario& scenario, const InputFeature& feature) {
  using Limits = std::numeric_limits<std::int64_t>;
  std::vector<std::int64_t> ids = {0, -1, Limits::min(), Limits::max(), Limits::max() - 1};
  for (const int bits : {24, 31, 32, 53}) {
    ids.insert(ids.end(), {(1LL << bits) - 1, 1LL << bits, (1LL << bits) + 1});
  }
  std::int64_t limit = 0;
  for (const std::size_t index : feature.tables) {
    const TableConfig& table = scenario.embeddings.tables[index];
    const auto& collision = table.managed_collision;
    const std::int64_t count = collision && collision->input_hash_size > 0
                                   ? std::min(collision->input_hash_size, Limits::max() / 2)
                                   : table.num_embeddings;
    ids.insert(ids.end(), {count - 1, count});
    add_cuts(count, scenario.world_size, ids);
    add_cuts(count, world_of(scenario).local_size, ids);
    add_cuts(count, std::max<std::int64_t>(1, count_of(table.ranks)), ids);
    std::int64_t cut = 0;
    for (const std::int64_t size : table.row_sizes) {
      cut += size;
      ids.insert(ids.end(), {cut - 1, cut});
    }
    if (collision || table.bounds_check != BoundsCheck::Error) continue;
    limit = limit == 0 ? count : std::min(limit, count);
  }
  if (limit > 0) std::erase_if(ids, [=](std::int64_t id) { return id < 0 || id >= limit; });
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

void keep_first_samples(LiteralFeature& feature, std::int64_t count) {
  if (count > 0 && !feature.inverse_indices.empty()) return feature.inverse_indices.resize(count);
  feature.inverse_indices.clear();
  feature.bags.resize(count);
  if (!feature.weights.empty()) feature.weights.resize(count);
}

void roughen_feature(Choices& choices, const std::vector<std::int64_t>& boundaries,
                     LiteralFeature& feature) {
  const std::int64_t odds = choices.one_of({1, 2, 2, 8});
  for (std::vector<std::int64_t>& bag : feature.bags) {
    for (std::int64_t& id : bag) {
      if (choices.one_in(odds)) id = boundaries[choices.between(0, count_of(boundaries) - 1)];
    }
  }
  for (std::vector<float>& weights : feature.weights) {
    if (!weights.empty() && choices.one_in(8)) weights.front() = 0;
  }
  for (std::int64_t& bag : feature.inverse_indices) {
    bag = choices.between(0, count_of(feature.bags) - 1);
  }
}

}  // namespace

void generate_literal_batches(Choices& choices, Scenario& scenario) {
  // One choice stands for thousands, which a property library would be slow to shrink.
  SeededChoices details(Random(choices.between(0, 1'000'000)));
  write_out_batches(scenario);
  for (LiteralBatch& batch : scenario.batches) {
    if (!details.one_in(3)) continue;
    const std::int64_t count = details.between(0, sample_count_of(batch));
    for (auto& entry : batch.features) keep_first_samples(entry.second, count);
  }
  for (const InputFeature& feature : input_features_of(scenario)) {
    const std::vector<std::int64_t> boundaries = boundary_ids(scenario, feature);
    for (LiteralBatch& batch : scenario.batches) {
      roughen_feature(details, boundaries, batch.features[feature.name]);
      if (details.one_in(10)) batch.features.erase(feature.name);
    }
  }
  if (!details.one_in(4)) return;
  const std::int64_t idle_step = details.between(0, scenario.steps - 1);
  for (LiteralBatch& batch : scenario.batches) {
    if (batch.step == idle_step) batch.features.clear();
  }
}

}  // namespace shardsim::sim
