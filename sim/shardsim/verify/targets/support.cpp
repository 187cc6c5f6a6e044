#include "shardsim/verify/targets/support.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/lookup.h"
#include "shardsim/plan/planner.h"
#include "shardsim/verify/targets/needs.h"

namespace shardsim::sim::targets {
namespace {

bool has_stray_width(const Support& support, const PlannedTable& table) {
  return std::ranges::any_of(table.plan.shards, [&](const Shard& shard) {
    return shard.columns.size() % support.column_multiple != 0;
  });
}

template <typename Enum>
bool is_listed(const std::vector<Enum>& list, Enum value) {
  return std::ranges::count(list, value) > 0;
}

std::optional<std::string> unmet_table_need(const Support& support, const PlannedTable& table) {
  if (!is_listed(support.sharding_types, table.plan.sharding_type)) {
    return std::string(name_of(table.plan.sharding_type));
  }
  if (!is_listed(support.optimizers, table.config.optimizer.type)) {
    return std::string(name_of(table.config.optimizer.type));
  }
  if (table.config.num_embeddings > support.max_table_elements / table.config.embedding_dim) {
    return fmt::format("tables of more than {} elements", support.max_table_elements);
  }
  if (has_stray_width(support, table)) {
    return fmt::format("shards whose width is no multiple of {}", support.column_multiple);
  }
  for (const TableNeed& need : table_needs()) {
    if (need.holds(table) && !support.features.contains(need.feature)) {
      return std::string(need.feature);
    }
  }
  return std::nullopt;
}

template <typename Enum>
Enum draw_from(Choices& choices, const std::vector<Enum>& list) {
  return list[choices.between(0, count_of(list) - 1)];
}

void fit_table(const Support& support, Choices& choices, const PlannedTable& planned,
               TableConfig& table) {
  if (!is_listed(support.sharding_types, planned.plan.sharding_type)) {
    place_anew(table, draw_from(choices, support.sharding_types));
  }
  if (!is_listed(support.optimizers, table.optimizer.type)) {
    table.optimizer = {.type = draw_from(choices, support.optimizers),
                       .learning_rate = table.optimizer.learning_rate,
                       .eps = table.optimizer.eps};
  }
  for (const TableNeed& need : table_needs()) {
    if (need.drop != nullptr && need.holds(planned) && !support.features.contains(need.feature)) {
      need.drop(table);
    }
  }
  if (!has_stray_width(support, planned)) return;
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

PlannedCase::PlannedCase(const Scenario& given)
    : scenario(given), config(embeddings_of(given)), plan(make_plan(config, world_of(given))) {}

bool PlannedTable::has_empty_shard() const {
  return std::ranges::any_of(plan.shards, [](const Shard& each) { return each.rows.size() == 0; });
}

std::optional<std::int64_t> common_modulus(const EmbeddingsConfig& config,
                                           const std::string& feature) {
  std::optional<std::int64_t> modulus;
  for (const TableConfig& table : config.tables) {
    if (!reads_feature(table, feature)) continue;
    if (table.managed_collision || table.bounds_check != BoundsCheck::Modulo ||
        modulus.value_or(table.num_embeddings) != table.num_embeddings) {
      return std::nullopt;
    }
    modulus = table.num_embeddings;
  }
  return modulus;
}

std::vector<std::string_view> feature_names() {
  std::vector<std::string_view> names;
  for (const TableNeed& need : table_needs()) names.emplace_back(need.feature);
  for (const CaseNeed& need : case_needs()) names.emplace_back(need.feature);
  for (const StepNeed& need : step_needs()) names.emplace_back(need.feature);
  return names;
}

std::vector<std::string_view> needs_of(const PlannedCase& planned, const StepInputs* first_step) {
  std::set<std::string_view> needs;
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    for (const TableNeed& need : table_needs()) {
      if (need.holds({planned, index})) needs.insert(need.feature);
    }
  }
  for (const CaseNeed& need : case_needs()) {
    if (need.holds(planned.scenario)) needs.insert(need.feature);
  }
  const auto add_step = [&](const StepInputs& step) {
    for (const StepNeed& need : step_needs()) {
      if (has_need(step, need)) needs.insert(need.feature);
    }
  };
  if (first_step != nullptr) add_step(*first_step);
  if (!planned.scenario.batches.empty()) {
    const std::unique_ptr<BatchLoader> loader = make_batch_loader(planned.scenario);
    while (const std::optional<StepInputs> step = loader->next()) add_step(*step);
  }
  return {needs.begin(), needs.end()};
}

std::optional<std::string> unmet_need(const Support& support, const PlannedCase& planned) {
  for (const CaseNeed& need : needs_beyond_protocol()) {
    if (!need.holds(planned.scenario)) continue;
    return fmt::format("the target protocol does not carry {}{}", need.feature,
                       need.feature == "pipelines" ? "; try --set pipeline=none" : "");
  }
  if (planned.scenario.world_size > support.max_world_size) {
    return fmt::format("the target does not support more than {} ranks", support.max_world_size);
  }
  for (const CaseNeed& need : case_needs()) {
    if (need.holds(planned.scenario) && !support.features.contains(need.feature)) {
      return fmt::format("the target does not support {}", need.feature);
    }
  }
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    const PlannedTable table(planned, index);
    if (const auto what = unmet_table_need(support, table)) {
      return fmt::format("the target does not support {} (table {:?})", *what, table.config.name);
    }
  }
  return std::nullopt;
}

std::optional<std::string> unmet_need(const Support& support, const StepInputs& step) {
  for (const StepNeed& need : step_needs()) {
    if (support.features.contains(need.feature) || !has_need(step, need)) continue;
    return fmt::format("the target does not support {} (step {})", need.feature, step.info.step);
  }
  return std::nullopt;
}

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
