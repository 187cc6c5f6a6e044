#include "shardsim/fuzz/generate/cases.h"

#include <algorithm>
#include <utility>

#include "shardsim/core/traits.h"
#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/fuzz/generate/large_paths.h"
#include "shardsim/plan/estimate.h"
#include "shardsim/plan/planner.h"
#include "shardsim/scenario/batches/batch_loader.h"

namespace shardsim::sim::fuzz {
namespace {

constexpr std::int64_t kCasesPerRerun = 16;
/// Few enough that `run --schedules` can reach any of them.
constexpr std::int64_t kScheduleSeedCount = 1000;
constexpr std::int64_t kCasesPerDeath = 20;
constexpr std::int64_t kSmallCasesPerEmulation = 8;
constexpr std::int64_t kCasesPerStretch = 20;
constexpr std::int64_t kCasesPerCollection = 16;
/// Of the variations of a model, one in this many has its batch size, and one its steps.
constexpr std::int64_t kVariationsPerOwnSize = 8;
constexpr int kMostVariationsTried = 32;
constexpr std::int32_t kLargestDrawnWorld = 16;
constexpr std::int64_t kLargestVariedBatch = 9;

std::int32_t choose_world(Choices& choices, const CaseSpace& space) {
  const std::vector<std::int32_t>& sizes = space.world_sizes;
  if (!sizes.empty()) return choices.one_of(sizes);
  // A case costs the square of its ranks, and most mistakes show on a few.
  if (choices.one_in(20)) return static_cast<std::int32_t>(choices.between(7, kLargestDrawnWorld));
  return choices.one_of({1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5, 6, 6, 8});
}

bool passes_preflight(const Scenario& scenario) {
  try {
    preflight(scenario);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

/// It can afford the emulator, or wider tables.
bool is_light(const Scenario& scenario) {
  const std::int32_t resumed_size = scenario.checkpoint ? scenario.checkpoint->world_size : 0;
  return scenario.world_size <= 4 && resumed_size <= 6 && scenario.steps <= 40 &&
         (!scenario.batches.empty() || work_of(scenario) <= 1 << 15);
}

void vary_open_plan(Choices& choices, TableConfig& table) {
  if (table.sharding_type || !table.ranks.empty() || choices.one_in(4)) return;
  const std::vector<ShardingType>& allowed = table.sharding_types;
  table.sharding_type = allowed.empty() ? choices.any<ShardingType>() : choices.one_of(allowed);
  table.sharding_types.clear();
}

std::int64_t most_varied_steps(const Scenario& scenario) {
  return std::clamp<std::int64_t>(scenario.steps, 6, 32);
}

void vary_batches(Choices& choices, Scenario& scenario) {
  if (!scenario.batches.empty() && choices.one_in(4)) return;
  scenario.batches.clear();
  const std::int64_t kept = choices.between(1, kVariationsPerOwnSize);
  if (kept != 1) scenario.steps = choices.between(1, most_varied_steps(scenario));
  if (kept != 2) {
    scenario.batch_sizes = {choices.between(1, 8)};
    for (auto more = choices.between(0, 2); more > 0; --more) {
      scenario.batch_sizes.push_back(choices.one_of<std::int64_t>({0, 1, 3, kLargestVariedBatch}));
    }
  }
  for (SyntheticBags& bags : scenario.data.tables) {
    if (choices.one_in(2)) bags.distribution = choices.up_to(IdDistribution::HotSet);
  }
  scenario.data.shuffle_keys = choices.one_in(4);
  if (kept > 2 && !reads_file(scenario) && choices.one_in(4) && passes_preflight(scenario)) {
    generate_literal_batches(choices, scenario);
  }
}

// The user's ranks and memory limits rule some variations out, so a refusal is no failure here.
Scenario vary(Choices& choices, const CaseSpace& space) {
  for (int tried = 0; tried < kMostVariationsTried; ++tried) {
    Scenario scenario = with_world(*space.around, choose_world(choices, space));
    scenario.seed = choices.between(1, 1'000'000);
    const std::int32_t host_size = choose_divisor(choices, scenario.world_size);
    scenario.local_world_size = host_size == scenario.world_size ? 0 : host_size;
    scenario.pipeline = choices.any<PipelineType>();
    scenario.start_batch = scenario.pipeline == PipelineType::SemiSync ? choices.between(0, 2) : 0;
    // With many tables, some choice is likely to be refused each time, so later tries make fewer.
    for (TableConfig& table : scenario.embeddings.tables) {
      if (choices.one_in(1 + tried)) vary_open_plan(choices, table);
    }
    if (!passes_preflight(scenario)) continue;
    vary_batches(choices, scenario);
    if (passes_preflight(scenario)) return scenario;
  }
  Scenario scenario = *space.around;
  scenario.seed = choices.between(1, 1'000'000);
  if (space.world_sizes.empty()) return scenario;
  return with_world(std::move(scenario), choose_world(choices, space));
}

Scenario generate(Choices& choices, const CaseSpace& space) {
  const std::int32_t world_size = choose_world(choices, space);
  Features features = choose_features(choices);
  // Lowered thresholds and stretched cases reach most of what these do, for less.
  if (!choices.one_in(3)) features.erase(Feature::LargeSizes);
  Scenario scenario = generate_scenario(choices, world_size, features);
  // This is no feature of the generator's, all of whose scenarios pass.
  if (choices.one_in(kCasesPerDeath)) {
    scenario.faults.dead_rank = static_cast<Rank>(choices.between(0, world_size - 1));
    scenario.faults.dies_at_operation = choices.between(0, choices.one_of({30, 100, 200, 600}));
  }
  return scenario;
}

Scenario stretch(Choices& choices, const CaseSpace& space) {
  Stretch stretch = choose_stretch(choices);
  while (stretch.dimension == Dimension::Ranks && !space.world_sizes.empty())
    stretch = choose_stretch(choices);
  const std::int32_t world_size =
      space.world_sizes.empty() ? choices.one_of({1, 2, 2, 3}) : choose_world(choices, space);
  return generate_stretched(choices, world_size, stretch);
}

void add_collection(Choices& choices, Scenario& scenario) {
  if (!why_no_collection(scenario).empty()) return;
  scenario.collection.emplace();
  for (const TableConfig& table : scenario.embeddings.tables) {
    if (choices.one_in(3)) scenario.collection->frozen_tables.push_back(table.name);
  }
}

/// Gives the planner a little less memory than it took, or a little more, if some plan still fits.
void limit_memory(Choices& choices, Scenario& scenario) {
  const EmbeddingsConfig config = embeddings_of(scenario);
  const auto is_open = [](const TableConfig& table) { return !table.sharding_type; };
  if (std::ranges::none_of(config.tables, is_open) || !choices.one_in(3)) return;
  std::int64_t peak = 0;
  try {
    for (const Load& rank : estimate_plan(config, make_plan(config, world_of(scenario))).ranks) {
      peak = std::max(peak, rank.device_bytes);
    }
    scenario.embeddings.topology.hbm_bytes = peak / 8 * choices.one_of({6, 8, 9, 12}) + 1;
    preflight(scenario);
  } catch (const std::exception&) {
    // If it is the planner's fault, the case's own run shows that.
    scenario.embeddings.topology.hbm_bytes.reset();
  }
}

/// What a generated case has beyond the features that a target could be asked for.
void add_extras(Choices& choices, bool is_stretched, Scenario& scenario) {
  for (TableConfig& table : scenario.embeddings.tables) {
    if (scenario.pipeline != PipelineType::Prefetch || !choices.one_in(2)) continue;
    table.cache_load_factor = choices.one_of({0x1p-40, 0.02, 0.5, 1.0});
  }
  if (is_stretched) return;
  // The kernels have code of their own for these widths.
  for (TableConfig& table : scenario.embeddings.tables) {
    const bool is_whole = table.sharding_type && !splits_columns(*table.sharding_type);
    if (table.embedding_dim != 68 || !is_whole || scenario.checkpoint || !is_light(scenario))
      continue;
    table.embedding_dim = choices.one_of({32, 32, 64, 68, 128, 256});
  }
  limit_memory(choices, scenario);
  if (choices.one_in(kCasesPerCollection)) add_collection(choices, scenario);
}

/// Whether it runs GPU code that few cases do: a user's parts, the averaging of cached rows, or
/// evictions from a batch in flight.
bool is_rare_on_gpus(const Scenario& scenario) {
  const auto collides = [](const TableConfig& table) {
    return table.managed_collision.has_value();
  };
  const std::int32_t group_size = scenario.embeddings.replication.sharding_group_size;
  const bool has_replicas = 0 < group_size && group_size < scenario.world_size;
  return scenario.collection || (scenario.pipeline == PipelineType::Prefetch && has_replicas) ||
         (scenario.pipeline == PipelineType::SemiSync &&
          std::ranges::any_of(scenario.embeddings.tables, collides));
}

/// The emulator would spend ten cases' time on making and reading their rows, a warp for each.
bool has_long_flat_shards(const TableConfig& table) {
  return table.storage != RowStorage::Sparse && table.num_embeddings > 1000 &&
         table.num_embeddings < 1 << 20;
}

// The draw is apart from the case's own, so the case is the same on any device.
ComputeDevice choose_device(const CaseSpace& space, std::int64_t number, const Scenario& scenario) {
  if (space.device) return *space.device;
  const bool is_small = !space.around && is_light(scenario);
  std::int64_t odds = is_rare_on_gpus(scenario) ? 2 : kSmallCasesPerEmulation;
  if (std::ranges::any_of(scenario.embeddings.tables, has_long_flat_shards)) odds *= 8;
  const bool is_drawn = Random(space.seed).at(number).at(-1).below(odds) == 0;
  return is_small && is_drawn ? ComputeDevice::CudaEmu : ComputeDevice::Cpu;
}

}  // namespace

std::optional<DataSummary> read_data_of(const CaseSpace& space) {
  Scenario widest = with_world(space.around.value(), space.world_sizes.empty()
                                                         ? kLargestDrawnWorld
                                                         : std::ranges::max(space.world_sizes));
  const std::int64_t own_batch =
      widest.batch_sizes.empty() ? 0 : std::ranges::max(widest.batch_sizes);
  const std::int64_t steps = std::max(widest.steps, most_varied_steps(widest));
  widest.steps = reads_file(widest) ? steps : 0;
  widest.batch_sizes = {std::max(own_batch, kLargestVariedBatch)};
  // No gradient is drawn for an evaluation.
  widest.pipeline = PipelineType::Eval;
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(widest);
  while (loader->next()) {
  }
  return loader->summary();
}

std::vector<std::int32_t> unchanged_worlds(const CaseSpace& space) {
  if (!space.around) return {};
  const std::int32_t own = space.around->world_size;
  std::vector<std::int32_t> sizes = space.world_sizes;
  if (sizes.empty()) return {own};
  std::ranges::sort(sizes, std::greater{},
                    [own](std::int32_t size) { return std::pair(size == own, size); });
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  return sizes;
}

bool is_unchanged_model(const CaseSpace& space, std::int64_t number) {
  return number % 2 == 0 && number / 2 < count_of(unchanged_worlds(space));
}

Case case_at(const CaseSpace& space, std::int64_t number) {
  if (space.draw) return {.scenario = space.draw(number)};
  SeededChoices choices(Random(space.seed).at(number));
  if (space.around && is_unchanged_model(space, number)) {
    const Scenario& model = *space.around;
    const std::int32_t size = unchanged_worlds(space)[number / 2];
    return {.scenario = size == model.world_size ? model : with_world(model, size),
            .device = space.device.value_or(ComputeDevice::Cpu)};
  }
  SeededChoices extras(Random(space.seed).at(number).at(-2));
  const bool is_stretched = !space.around && extras.one_in(kCasesPerStretch);
  Case drawn{
      .scenario = space.around   ? vary(choices, space)
                  : is_stretched ? stretch(choices, space)
                                 : generate(choices, space),
      .schedule_seed = static_cast<std::uint64_t>(choices.between(0, kScheduleSeedCount - 1)),
      // A stretched case costs as much as several others already.
      .is_rerun = number % kCasesPerRerun == 0 && !is_stretched};
  if (extras.one_in(2)) drawn.scenario.tuning = choose_tuning(extras);
  // Only a long run fills an MCH shard and outlasts a watch list, so few may go without one.
  if (drawn.scenario.steps >= 8 && !extras.one_in(4))
    shorten_mch_lists(extras, drawn.scenario.tuning);
  if (!space.around) add_extras(extras, is_stretched, drawn.scenario);
  drawn.device = choose_device(space, number, drawn.scenario);
  return drawn;
}

}  // namespace shardsim::sim::fuzz
