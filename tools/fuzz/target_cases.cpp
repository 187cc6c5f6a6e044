#include "tools/fuzz/target_cases.h"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/verify/targets/support.h"

namespace shardsim::sim::fuzz {
namespace {

void fit_table(const targets::Support& support, Choices& choices,
               const targets::PlannedTable& planned, TableConfig& table) {
  if (std::ranges::count(support.sharding_types, planned.plan.sharding_type) == 0) {
    targets::place_anew(table, choices.one_of(support.sharding_types));
  }
  if (std::ranges::count(support.optimizers, table.optimizer.type) == 0) {
    table.optimizer = {.type = choices.one_of(support.optimizers),
                       .learning_rate = table.optimizer.learning_rate,
                       .eps = table.optimizer.eps};
  }
  for (const targets::TableNeed& need : targets::table_needs()) {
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

/// Those of the generator's features that are of use with this support.
Features usable_features(const targets::Support& support, Features features) {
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

/// Takes out of a generated scenario most of what the target lacks, and leaves the rest as it is.
/// The result may still have a need, or fail preflight. Throws InputError if it has no plan.
void fit_to_support(const targets::Support& support, Choices& choices, Scenario& scenario) {
  if (!support.features.contains("float_arithmetic")) scenario.arithmetic = Arithmetic::Exact;
  if (!support.features.contains("empty_batches")) {
    std::ranges::replace(scenario.batch_sizes, 0, 1);
  }
  const targets::PlannedCase planned(scenario);
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    fit_table(support, choices, {planned, index}, scenario.embeddings.tables[index]);
  }
}

constexpr int kMostDraws = 400;
/// Each rank of a target may be a process.
constexpr std::int32_t kUsualLargestWorld = 6;

std::optional<std::string> known_fault(const TargetSpace& space, const Scenario& scenario) {
  if (space.avoided == nullptr) return std::nullopt;
  const std::optional<std::string> fault = targets::fault_on_target(*space.avoided, scenario);
  if (!fault) return std::nullopt;
  return "it meets the known fault " + *fault;
}

/// Throws InputError for an illegal scenario.
std::optional<std::string> obstacle_to(const TargetSpace& space, const Scenario& scenario) {
  preflight(scenario);
  if (auto need = targets::unmet_need(space.support, targets::PlannedCase(scenario))) return need;
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(scenario);
  while (const std::optional<StepInputs> step = loader->next()) {
    if (auto need = targets::unmet_need(space.support, *step)) return need;
  }
  return known_fault(space, scenario);
}

Scenario generate_supported(const TargetSpace& target, const CaseSpace& space, Random random,
                            int draw) {
  // The world and the features outlast a few draws, or those that often meet an obstacle would
  // become rare.
  SeededChoices world_choices(random.at(0).at(draw / (kMostDraws / 4)));
  SeededChoices feature_choices(random.at(1).at(draw / 8));
  SeededChoices choices(random.at(2).at(draw));
  const std::int32_t world_size = world_choices.one_of(space.world_sizes);
  Features features = usable_features(target.support, choose_features(feature_choices));
  features.erase(Feature::LargeSizes);
  const bool is_literal = features.erase(Feature::LiteralBatches) > 0;
  Scenario scenario = generate_scenario(choices, world_size, features);
  fit_to_support(target.support, choices, scenario);
  preflight(scenario);
  if (is_literal) generate_literal_batches(choices, scenario);
  return scenario;
}

/// No target runs a pipeline, or takes tuning values.
Scenario vary_supported(const CaseSpace& space, Random random, std::int64_t number) {
  CaseSpace varied = space;
  varied.seed = random.at(3).bits();
  Scenario scenario = case_at(varied, number).scenario;
  scenario.tuning = {};
  scenario.pipeline = PipelineType::None;
  scenario.start_batch = 0;
  return scenario;
}

/// `obstacle` is set to the last that was met, if no draw is free of them.
Scenario draw_case(const TargetSpace& target, const CaseSpace& space, std::int64_t number,
                   std::string& obstacle) {
  const Random random = Random(space.seed).at(number);
  Scenario scenario;
  for (int draw = 0; draw < kMostDraws; ++draw) {
    try {
      Scenario drawn = space.around ? vary_supported(space, random, number * kMostDraws + draw)
                                    : generate_supported(target, space, random, draw);
      obstacle = obstacle_to(target, drawn).value_or("");
      scenario = std::move(drawn);
      if (obstacle.empty()) break;
    } catch (const InputError&) {
      // Fitting a table to the target can leave keys that contradict each other.
    }
  }
  return scenario;
}

}  // namespace

void aim_at_target(const targets::TargetOptions& target, const TargetSpace& space,
                   CampaignOptions& options) {
  CaseSpace plain = options.space;
  for (std::int32_t size = 1; options.space.world_sizes.empty() && size <= kUsualLargestWorld;
       ++size) {
    if (size <= space.support.max_world_size) plain.world_sizes.push_back(size);
  }
  if (const std::int32_t largest = std::ranges::max(plain.world_sizes);
      largest > space.support.max_world_size) {
    throw InputError(fmt::format("the target does not support {} ranks", largest),
                     fmt::format("Keep --world within 1..{}.", space.support.max_world_size));
  }
  std::string obstacle;
  static_cast<void>(draw_case(space, plain, plain.around ? 1 : 0, obstacle));
  if (!obstacle.empty()) {
    throw InputError("no case can be made for this target: " + obstacle,
                     "Change the scenario of --around, or what the target declares.");
  }
  options.space.draw = [space, plain, given = options.space](std::int64_t number) {
    // The model itself is not fitted to the target, so that what the target lacks is reported.
    if (is_unchanged_model(given, number)) return case_at(given, number).scenario;
    std::string last_obstacle;
    return draw_case(space, plain, number, last_obstacle);
  };
  options.has_target = true;
  options.case_time_limit = std::max(options.case_time_limit, target.patience);
  // Not started here, so each worker's copy starts its own.
  const auto program = std::make_shared<targets::Target>(target);
  options.run = [program, space](const Scenario& scenario, const RunOptions& run_options) {
    if (const auto fault = known_fault(space, scenario)) {
      return targets::skipped_result(scenario, *fault);
    }
    return program->run(scenario, run_options);
  };
}

void ask_for_scripts(targets::TargetOptions target, CampaignResult& result) {
  target.keeps_requests = true;
  targets::Target program(std::move(target));
  for (Failure& failure : result.failures) {
    if (std::ranges::count(kCheckNames, failure.check) == 0 ||
        failure.check == checks::name_of_check(checks::Check::Preflight))
      continue;
    const auto remark = [&](const std::string& text) {
      failure.remark += (failure.remark.empty() ? "" : " ") + text;
    };
    try {
      if (program.run(failure.smallest.scenario).verdict.findings.empty()) {
        remark("It passed when it was run for its script, so it has none.");
        continue;
      }
      const targets::Script script = program.script();
      failure.script_suffix = script.suffix;
      failure.script = script.text;
    } catch (const InputError& error) {
      remark("It has no script, as " + error.cause() + ".");
    } catch (const EnvironmentError& error) {
      remark(std::string("It has no script, as ") + error.what());
    }
  }
}

}  // namespace shardsim::sim::fuzz
