#include "shardsim/fuzz/generate/generator.h"

#include <algorithm>
#include <limits>

#include "shardsim/core/traits.h"
#include "shardsim/plan/replication.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kOrdinarySize = 9;

std::int64_t most_copies_of(const Scenario& scenario, const TableConfig& table) {
  // The planner may choose data-parallel.
  if (table.sharding_type.value_or(ShardingType::DataParallel) == ShardingType::DataParallel) {
    return scenario.world_size;
  }
  return count_of(
      replica_group_of(scenario.embeddings.replication, world_of(scenario), WorldRank{0}));
}

std::int64_t& largest_size_of(Scenario& scenario) {
  std::int64_t* largest = &scenario.steps;
  const auto consider = [&](std::int64_t& size) { largest = size > *largest ? &size : largest; };
  std::ranges::for_each(scenario.batch_sizes, consider);
  for (SyntheticBags& bags : scenario.data.tables) consider(bags.max_length);
  return *largest;
}

void choose_cluster(Choices& choices, const Features& features, Scenario& scenario) {
  if (features.contains(Feature::Hosts)) {
    scenario.local_world_size = choose_divisor(choices, scenario.world_size);
  }
  if (features.contains(Feature::SlowRank)) {
    scenario.faults.slow_rank = static_cast<Rank>(choices.between(0, scenario.world_size - 1));
  }
  if (features.contains(Feature::Replicas)) {
    scenario.embeddings.replication = {
        .sharding_group_size = choose_divisor(choices, scenario.world_size),
        .sync_interval = choices.one_of<std::int64_t>({1, 1, 2, 3, 0}),
        .use_inter_host_allreduce = choices.one_in(2)};
  }
  if (features.contains(Feature::QuantizedComms)) {
    QuantizedCommsConfig& qcomms = scenario.embeddings.qcomms;
    qcomms.forward_precision = choices.any<Precision>();
    qcomms.backward_precision = choices.any<Precision>();
    if (qcomms.forward_precision != Precision::Fp32) {
      qcomms.forward_loss_scale = choices.one_of({1.0F, 1.0F, 8.0F, 0.3F, 16384.0F});
    }
    if (qcomms.backward_precision != Precision::Fp32) {
      qcomms.backward_loss_scale = choices.one_of({1.0F, 1.0F, 128.0F, 0.3F, 16384.0F});
    }
  }
}

void choose_steps(Choices& choices, const Features& features, const Stretch& stretch,
                  Scenario& scenario) {
  const bool evicts = features.contains(Feature::Mch) || features.contains(Feature::Mpzch);
  scenario.steps = choices.between(evicts ? 2 : 1, evicts ? 8 : 5);
  scenario.batch_sizes = {choices.between(1, 6)};
  if (features.contains(Feature::LargeSizes) && choices.one_in(3)) {
    if (choices.one_in(2)) {
      scenario.steps = choices.between(9, 20);
    } else {
      scenario.batch_sizes = {choices.one_of<std::int64_t>({17, 32, 33, 65, 130})};
      scenario.steps = std::min<std::int64_t>(scenario.steps, 3);
    }
  }
  if (stretch.is_costly()) {
    scenario.steps = stretch.of(Dimension::Steps, 2);
    scenario.batch_sizes = {
        stretch.of(Dimension::Batch, std::min<std::int64_t>(scenario.batch_sizes[0], 2))};
  }
  // Enough ids to fill them, and then to evict a few at a time.
  if (stretch.dimension == Dimension::Slots) {
    scenario.steps = choices.between(8, 24);
    scenario.batch_sizes = {stretch.size / 8};
    // So few at a time that one watch list serves for several rounds.
    if (stretch.size < 200) {
      scenario.steps = stretch.size;
      scenario.batch_sizes = {choices.between(1, 3)};
    }
  }
  if (features.contains(Feature::UnevenBatches)) {
    for (auto more = choices.between(1, 3); more > 0; --more) {
      scenario.batch_sizes.push_back(choices.one_of<std::int64_t>({0, 0, 1, 2, 3, 9}));
    }
  }
  if (features.contains(Feature::Pipelines)) {
    scenario.pipeline = choices.any<PipelineType>();
    if (scenario.pipeline == PipelineType::SemiSync) scenario.start_batch = choices.between(0, 2);
  }
  if (features.contains(Feature::Evaluation) && scenario.pipeline != PipelineType::Eval) {
    for (std::int64_t step = 0; step < scenario.steps; ++step) {
      // Each evaluation has every row read.
      if (choices.one_in(scenario.steps > 20 ? scenario.steps / 4 : 3))
        scenario.eval_steps.push_back(step);
    }
  }
}

PoolConfig choose_pool(Choices& choices, const std::string& name) {
  PoolConfig pool{.name = name,
                  .pool_size = choices.one_of<std::int64_t>({1, 2, 5, 8, 31, 5'000'000'029}),
                  .sharding_type = choices.any<PoolSharding>()};
  if (choices.one_in(2)) {
    pool.feature_max_lengths = {{"a", choices.between(1, 3)}};
    if (choices.one_in(2)) pool.feature_max_lengths.push_back({"b", choices.between(0, 2)});
    pool.weighted = choices.one_in(2);
  } else {
    pool.dim = choices.between(1, 5);
  }
  for (auto count = choices.between(0, 3); count > 0; --count) {
    pool.device_map.push_back({choices.one_of({DeviceKind::Cpu, DeviceKind::Cuda}),
                               static_cast<std::int32_t>(choices.between(0, 1))});
  }
  return pool;
}

void choose_checkpoint(Choices& choices, Scenario& scenario) {
  CheckpointConfig config{.after_step = choices.between(0, scenario.steps - 1),
                          .world_size = scenario.world_size};
  // A pool's placement names ranks, and is not chosen anew.
  if (scenario.pools.empty() && !choices.one_in(4)) {
    config.world_size = static_cast<std::int32_t>(choices.between(1, 9));
    config.local_world_size = choose_divisor(choices, config.world_size);
  }
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const bool collides = std::ranges::any_of(
      tables, [](const TableConfig& table) { return table.managed_collision.has_value(); });
  if (collides) config.sharding_group_size = 0;
  if (!collides && choices.one_in(4))
    config.sharding_group_size = choose_divisor(choices, config.world_size);
  for (const TableConfig& table : tables) {
    ResumedTable resumed{.name = table.name,
                         .sharding_type = choices.any<ShardingType>(),
                         .compute_kernel = choices.up_to(ComputeKernel::Dense)};
    if (table.managed_collision && resumed.sharding_type == ShardingType::DataParallel) {
      resumed.sharding_type = ShardingType::RowWise;
    }
    if (splits_columns(*resumed.sharding_type)) {
      resumed.min_partition =
          choices.one_of<std::int64_t>({4, 1, 5, 8}) * (1 + table.embedding_dim / 100);
    }
    if (choices.one_in(2)) resumed.storage = RowStorage::Sparse;
    config.tables.push_back(resumed);
  }
  if (choices.one_in(3)) config.write_fault = choices.any<WriteFault>();
  if (config.write_fault != WriteFault::None) config.fault_operation = choices.between(0, 20);
  config.reshard = choices.one_in(6);
  scenario.checkpoint = config;
}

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

Features choose_features(Choices& choices) {
  Features features;
  const std::int64_t odds = choices.one_of({8, 8, 4, 4, 4, 2});
  for (int feature = 0; feature < static_cast<int>(Feature::Count); ++feature) {
    if (choices.one_in(odds)) features.insert(static_cast<Feature>(feature));
  }
  // These stand for many alternatives each, which would otherwise be rarer than any other feature.
  for (const Feature feature : {Feature::Optimizers, Feature::Pipelines}) {
    if (choices.one_in(2)) features.insert(feature);
  }
  // Most forms of a rank list need several hosts.
  if (features.contains(Feature::ExplicitShards) && choices.one_in(2))
    features.insert(Feature::Hosts);
  // One such case costs as much as several others.
  if (!choices.one_in(5)) features.erase(Feature::LargeSizes);
  return features;
}

Scenario generate_scenario(Choices& choices, std::int32_t world_size, const Features& features,
                           const Stretch& stretch) {
  Scenario scenario{.world_size = world_size};
  scenario.seed = choices.between(1, 1'000'000);
  scenario.arithmetic = choices.one_in(3) ? Arithmetic::Float : Arithmetic::Exact;
  choose_cluster(choices, features, scenario);
  choose_steps(choices, features, stretch, scenario);

  add_generated_table(choices, features, scenario, stretch);
  if (features.contains(Feature::AlikeTables)) add_alike_table(choices, scenario);
  const bool has_many = features.contains(Feature::LargeSizes) && choices.one_in(4);
  std::int64_t more = has_many ? choices.between(4, 10) : choices.one_of({0, 0, 0, 1, 1, 2, 3});
  if (stretch.dimension != Dimension::None)
    more = std::min<std::int64_t>(more, stretch.size > 100 ? 0 : 1);
  if (stretch.dimension == Dimension::Tables)
    more = stretch.size - count_of(scenario.embeddings.tables);
  for (; more > 0; --more) {
    if (features.contains(Feature::AlikeTables) && choices.one_in(2)) {
      add_alike_table(choices, scenario);
      continue;
    }
    Features some;
    for (const Feature feature : features) {
      if (feature != Feature::LargeSizes && !choices.one_in(3)) some.insert(feature);
    }
    add_generated_table(choices, some, scenario);
  }
  limit_work(scenario);
  scenario.data.shuffle_keys = features.contains(Feature::ShuffledKeys);
  for (auto count = features.contains(Feature::Pools) ? choices.between(1, 2) : 0; count > 0;
       --count) {
    scenario.pools.push_back(choose_pool(choices, "p" + std::to_string(scenario.pools.size())));
  }
  if (features.contains(Feature::Checkpoints)) choose_checkpoint(choices, scenario);
  if (features.contains(Feature::LiteralBatches)) generate_literal_batches(choices, scenario);
  return scenario;
}

std::int64_t work_of(const Scenario& scenario) {
  std::int64_t per_sample = 0;
  for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
    const TableConfig& table = scenario.embeddings.tables[i];
    per_sample += count_of(table.feature_names) * scenario.data.tables[i].max_length *
                  table.embedding_dim * most_copies_of(scenario, table);
  }
  return per_sample * std::ranges::max(scenario.batch_sizes) * scenario.world_size * scenario.steps;
}

void limit_work(Scenario& scenario) {
  while (work_of(scenario) > kMostGeneratedWork) {
    std::int64_t& size = largest_size_of(scenario);
    if (size <= kOrdinarySize) break;
    size /= 2;
  }
  for (SyntheticBags& bags : scenario.data.tables) {
    bags.min_length = std::min(bags.min_length, bags.max_length);
  }
  std::erase_if(scenario.eval_steps, [&](std::int64_t step) { return step >= scenario.steps; });
}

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
