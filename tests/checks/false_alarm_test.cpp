// The oracle and the library were written apart, from the same rules. Small random models that mix
// all of those rules show that they read them alike.
#include <gtest/gtest.h>

#include <numeric>

#include "shardsim/core/names.h"
#include "shardsim/core/random.h"
#include "shardsim/verify/run.h"
#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::int32_t in(std::int32_t least, std::int32_t most) {
    return least + static_cast<std::int32_t>(random_.at(++rolls_).below(most - least + 1));
  }
  bool one_in(std::int32_t n) { return in(1, n) == 1; }
  template <typename Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[in(0, static_cast<std::int32_t>(values.size()) - 1)];
  }
  template <typename Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(in(0, static_cast<std::int32_t>(last)));
  }

 private:
  Random random_;
  std::uint64_t rolls_ = 0;
};

OptimizerConfig roll_optimizer(Dice& dice) {
  OptimizerConfig optimizer{.type = dice.up_to(values_of<OptimizerType>().back()),
                            .learning_rate = dice.among({0.5F, 0.75F, 0.01F}),
                            .eps = dice.among({1e-8F, 0.5F}),
                            .beta1 = dice.among({0.9F, 0.5F, 0.0F}),
                            .beta2 = dice.among({0.999F, 0.75F}),
                            .weight_decay = dice.among({0.0F, 0.25F, 0.01F}),
                            .momentum = dice.among({0.9F, 0.5F}),
                            .eta = dice.among({0.001F, 0.75F}),
                            .max_gradient = dice.among({0.0F, 0.0F, 0.3F})};
  if (optimizer.type == OptimizerType::RowwiseAdagrad) {
    optimizer.weight_decay_mode = dice.up_to(WeightDecayMode::Decouple);
    optimizer.max_norm = dice.among({0.0F, 1.0F});
  }
  return optimizer;
}

ManagedCollisionConfig roll_collision(Dice& dice, const TableConfig& table) {
  ManagedCollisionConfig config{.input_hash_size = dice.among({0, 0, 37})};
  if (dice.one_in(3)) config.read_only_features = {table.feature_names.back()};
  if (dice.one_in(2)) {
    config.eviction_policy = dice.up_to(EvictionPolicy::DistanceLfu);
    config.mch_size = dice.one_in(2) ? 0 : dice.in(0, 40) % table.num_embeddings;
    config.eviction_interval = dice.in(1, 2);
    config.decay_exponent = dice.among({1.0F, 0.5F, 0.0F});
    config.history = dice.up_to(CollisionHistory::FirstBatch);
    if (dice.one_in(3)) config.filter = dice.up_to(AdmissionFilter::Probabilistic);
    config.filter_threshold = 0.8;
    config.filter_probability = 0.5;
    return config;
  }
  config.kind = CollisionKind::Mpzch;
  config.eviction_policy = dice.among({EvictionPolicy::None, EvictionPolicy::SingleTtl,
                                       EvictionPolicy::PerFeatureTtl, EvictionPolicy::Lru});
  config.total_num_buckets = std::min<std::int64_t>(dice.in(0, 7), table.num_embeddings);
  config.max_probe = dice.among({1, 3, 128});
  config.single_ttl = dice.in(0, 2);
  if (config.eviction_policy == EvictionPolicy::PerFeatureTtl) {
    config.per_feature_ttl = {dice.in(0, 2), dice.in(0, 2)};
    config.per_feature_ttl.resize(table.feature_names.size());
  }
  config.disable_fallback = dice.one_in(2);
  config.opt_in_prob = dice.among({-1, -1, 60});
  if (config.opt_in_prob >= 0) config.percent_reserved_slots = dice.among({0, 30, 99});
  return config;
}

TableConfig roll_table(Dice& dice, const std::string& name, bool may_collide) {
  TableConfig table{.name = name,
                    .num_embeddings = dice.among<std::int64_t>({1, 3, 10, 17, 41, 5'000'000'000}),
                    .embedding_dim = dice.among({1, 3, 8, 12}),
                    .feature_names = {name},
                    .pooling = dice.up_to(Pooling::None),
                    .data_type = dice.one_in(4) ? Precision::Fp16 : Precision::Fp32,
                    .optimizer = roll_optimizer(dice),
                    .bounds_check = dice.up_to(BoundsCheck::Modulo),
                    .compute_kernel = dice.up_to(ComputeKernel::Dense),
                    .sharding_type = dice.up_to(values_of<ShardingType>().back())};
  if (table.sharding_type == ShardingType::ColumnWise ||
      table.sharding_type >= ShardingType::TableColumnWise) {
    table.min_partition = 4;
  }
  table.optimizer.stochastic_rounding = table.data_type == Precision::Fp16 && dice.one_in(2);
  if (table.num_embeddings < 100) table.storage = dice.up_to(RowStorage::Sparse);
  if (dice.one_in(2)) table.feature_names.push_back(name + "2");
  if (table.pooling == Pooling::None) {
    table.use_index_dedup = dice.one_in(2);
  } else {
    table.weighted = dice.one_in(3);
    if (dice.one_in(4)) table.feature_processor = {.max_length = dice.in(2, 4), .truncate = true};
  }
  if (may_collide && table.sharding_type != ShardingType::DataParallel && dice.one_in(2)) {
    table.bounds_check = BoundsCheck::Error;
    table.managed_collision = roll_collision(dice, table);
  }
  return table;
}

Scenario roll_scenario(std::uint64_t seed) {
  Dice dice(seed);
  Scenario scenario{.world_size = dice.in(1, 6),
                    .steps = dice.in(2, 5),
                    .batch_sizes = {dice.in(1, 4), dice.in(0, 4)},
                    .seed = seed,
                    .arithmetic = dice.up_to(Arithmetic::Float)};
  scenario.local_world_size = std::gcd(scenario.world_size, dice.in(1, 6));
  if (dice.one_in(3)) scenario.eval_steps = {1};
  if (dice.one_in(2))
    scenario.pipeline = dice.among({PipelineType::SemiSync, PipelineType::SparseDist});
  if (scenario.pipeline == PipelineType::SemiSync) scenario.start_batch = dice.in(0, 2);
  EmbeddingsConfig& config = scenario.embeddings;
  const bool replicated = dice.one_in(4);
  if (replicated) {
    config.replication = {std::gcd(scenario.world_size, dice.in(1, 3)), dice.in(0, 2),
                          dice.one_in(2)};
  }
  if (dice.one_in(3)) {
    config.qcomms = {dice.up_to(Precision::Bf16), dice.up_to(Precision::Bf16),
                     dice.among({1.0F, 3.0F}), dice.among({1.0F, 100.0F})};
  }
  for (std::int32_t count = dice.in(1, 2); count > 0; --count) {
    const TableConfig table = roll_table(dice, "t" + std::to_string(count), !replicated);
    const bool strays = table.bounds_check != BoundsCheck::Error;
    scenario.data.tables.push_back(
        {.id_range = strays ? 2 * table.num_embeddings : 0,
         .samples_per_bag = table.pooling == Pooling::None ? 1 : dice.in(1, 2)});
    config.tables.push_back(table);
  }
  return scenario;
}

TEST(FalseAlarms, random_models_have_no_findings) {
  constexpr std::uint64_t kCaseCount = 300;
  std::int64_t trained_evictions = 0;
  for (std::uint64_t seed = 0; seed < kCaseCount; ++seed) {
    const Scenario scenario = roll_scenario(seed);
    const Verdict verdict = run_scenario(scenario, {.schedule_seed = seed}).verdict;
    ASSERT_EQ(findings_of(verdict), "") << to_toml(scenario);
    ASSERT_EQ(verdict.verified_steps, scenario.steps);
    for (const TableSummary& table : verdict.tables) {
      trained_evictions += table.activity.trained_evictions;
    }
  }
  EXPECT_GT(trained_evictions, 0);
}

}  // namespace
}  // namespace shardsim::sim
