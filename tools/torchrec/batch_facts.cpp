#include "tools/torchrec/batch_facts.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim::targets {
namespace {

using FeatureReaders = std::map<std::string, std::vector<std::size_t>>;

void note_first(FirstStep& first, bool happens, std::int64_t step) {
  if (happens && !first) first = step;
}

bool has_shared_bags(const Scenario& scenario) {
  for (const LiteralBatch& batch : scenario.batches) {
    for (const auto& entry : batch.features) {
      if (!entry.second.inverse_indices.empty()) return true;
    }
  }
  return scenario.batches.empty() && !reads_file(scenario) &&
         std::ranges::any_of(scenario.data.tables,
                             [](const SyntheticBags& bags) { return bags.samples_per_bag > 1; });
}

void note_sizes(const std::vector<std::int64_t>& sizes, std::int64_t step, BatchFacts& facts) {
  const auto [least, most] = std::ranges::minmax(sizes);
  note_first(facts.empty_rank, least == 0, step);
  note_first(facts.empty_world, most == 0, step);
  note_first(facts.uneven, least != most, step);
}

void note_ids(const Scenario& scenario, const FeatureReaders& readers, const JaggedBatch& batch,
              std::int64_t step, BatchFacts& facts) {
  auto lengths = batch.lengths.begin();
  auto ids = batch.values.begin();
  for (std::size_t key = 0; key < batch.keys.size(); ++key) {
    const auto next_lengths = lengths + batch.stride_per_key[key];
    const auto next_ids = ids + std::accumulate(lengths, next_lengths, std::int64_t{0});
    const auto found = readers.find(batch.keys[key]);
    if (found != readers.end() && ids != next_ids) {
      const auto [least, most] = std::minmax_element(ids, next_ids);
      for (const std::size_t table : found->second) {
        const std::int64_t row_count = scenario.embeddings.tables[table].num_embeddings;
        note_first(facts.largest_id[table], *most == INT64_MAX, step);
        note_first(facts.id_beyond[table],
                   reads_file(scenario) && (*least < 0 || *most >= row_count), step);
      }
    }
    lengths = next_lengths;
    ids = next_ids;
  }
}

void note_step(const Scenario& scenario, const FeatureReaders& readers, const StepInputs& step,
               BatchFacts& facts) {
  std::vector<std::int64_t> sizes;
  bool has_run_out = false;
  for (Rank rank = 0; rank < count_of(step.ranks); ++rank) {
    const JaggedBatch& batch = step.ranks[rank].features;
    sizes.push_back(batch.stride);
    has_run_out = has_run_out ||
                  (reads_file(scenario) && batch.stride == 0 && batch_size_of(scenario, rank) > 0);
    note_ids(scenario, readers, batch, step.info.step, facts);
  }
  note_sizes(sizes, step.info.step, facts);
  if (!has_run_out) return;
  facts.uneven_end = step.info.step;
  facts.trains_at_uneven_end = step.info.training;
}

}  // namespace

BatchFacts batch_facts_of(const Scenario& scenario, LoaderPosition start, std::int64_t step_count,
                          bool may_draw) {
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  BatchFacts facts{.is_variable = has_shared_bags(scenario)};
  facts.largest_id.resize(tables.size());
  facts.id_beyond.resize(tables.size());
  if (step_count == 0) return facts;

  if (reads_file(scenario)) {
    facts.knows_sizes = facts.knows_ids = may_draw;
    if (!may_draw) return facts;
  } else if (scenario.batches.empty()) {
    std::vector<std::int64_t> sizes(scenario.world_size);
    for (Rank rank = 0; rank < scenario.world_size; ++rank) {
      sizes[rank] = batch_size_of(scenario, rank);
    }
    note_sizes(sizes, start.step, facts);
    // Only a collision table's synthetic ids are worth drawing: no rule asks about the others.
    const auto is_managed = [](const TableConfig& t) { return t.managed_collision.has_value(); };
    facts.knows_ids = may_draw && std::ranges::any_of(tables, is_managed);
    if (!facts.knows_ids) return facts;
  }

  FeatureReaders readers;
  for (InputFeature& feature : input_features_of(scenario)) {
    readers[feature.name] = std::move(feature.tables);
  }
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(scenario, start);
  for (std::int64_t done = 0; done < step_count; ++done) {
    const std::optional<StepInputs> step = loader->next();
    if (!step) break;
    note_step(scenario, readers, *step, facts);
  }
  return facts;
}

}  // namespace shardsim::sim::targets
