#include "shardsim/fuzz/generate/target_fit.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace shardsim::sim::targets {
namespace {

void fit_table(const Support& support, Choices& choices, const PlannedTable& planned,
               TableConfig& table) {
  if (std::ranges::count(support.sharding_types, planned.plan.sharding_type) == 0) {
    place_anew(table, choices.one_of(support.sharding_types));
  }
  if (std::ranges::count(support.optimizers, table.optimizer.type) == 0) {
    table.optimizer = {.type = choices.one_of(support.optimizers),
                       .learning_rate = table.optimizer.learning_rate,
                       .eps = table.optimizer.eps};
  }
  for (const TableNeed& need : table_needs()) {
    if (need.drop != nullptr && need.holds(planned) && !support.features.contains(need.feature)) {
      need.drop(table);
    }
  }
  if (!planned.has_stray_width(support.column_multiple)) return;
  const auto round_up = [&](std::int64_t& width) {
    width += (support.column_multiple - width % support.column_multiple) % support.column_multiple;
  };
  round_up(table.embedding_dim);
  if (!table.column_sizes.empty()) table.embedding_dim = 0;
  for (std::int64_t& width : table.column_sizes) {
    round_up(width);
    table.embedding_dim += width;
  }
}

}  // namespace

Features usable_features(const Support& support, Features features) {
  static constexpr std::pair<Feature, std::string_view> kNeeded[] = {
      {Feature::Hosts, "hosts"},
      {Feature::SharedFeatures, "shared_features"},
      {Feature::Weights, "weighted"},
      {Feature::Sequences, "sequence"},
      {Feature::VariableBatch, "variable_batch"},
      {Feature::UnevenBatches, "uneven_batches"},
      {Feature::BadIds, "bad_ids"},
      {Feature::Fp16Tables, "fp16_tables"},
      {Feature::QuantizedComms, "quantized_comms"},
      {Feature::PositionWeights, "position_weights"},
      {Feature::Mch, "mch"},
      {Feature::Mpzch, "mpzch"},
      {Feature::Evaluation, "evaluation"},
      {Feature::ShuffledKeys, "shuffled_keys"}};
  for (const auto& [feature, name] : kNeeded) {
    if (!support.features.contains(name)) features.erase(feature);
  }
  for (const Feature feature : {Feature::Replicas, Feature::SlowRank, Feature::Pools,
                                Feature::Pipelines, Feature::Checkpoints}) {
    features.erase(feature);
  }
  constexpr std::int64_t kHugeTableElements = std::int64_t{1} << 32U;
  if (support.max_table_elements < kHugeTableElements) features.erase(Feature::HugeTables);
  return features;
}

void fit_to_support(const Support& support, Choices& choices, Scenario& scenario) {
  if (!support.features.contains("float_arithmetic")) scenario.arithmetic = Arithmetic::Exact;
  if (!support.features.contains("empty_batches")) {
    std::ranges::replace(scenario.batch_sizes, 0, 1);
  }
  const PlannedCase planned(scenario);
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    fit_table(support, choices, {planned, index}, scenario.embeddings.tables[index]);
  }
}

}  // namespace shardsim::sim::targets
