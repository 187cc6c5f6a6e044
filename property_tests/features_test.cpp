// Each feature of the library, alone and in company, passes every check on any number of ranks.
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "property_tests/property.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

// What a property's cases reached, so that one that passes by doing nothing fails.
struct Reached {
  TableActivity activity;
  std::map<std::string, std::int64_t> compared;
  std::set<ShardingType> sharding_types;
  bool shard_without_rows = false;
  bool rank_without_shards = false;

  void add(const RunResult& result) {
    std::set<Rank> owners;
    for (const CheckResult& check : result.verdict.checks) compared[check.name] += check.compared;
    for (const TableSummary& table : result.verdict.tables) {
      activity.replaced_ids += table.activity.replaced_ids;
      activity.hits += table.activity.hits;
      activity.misses += table.activity.misses;
      activity.trained_evictions += table.activity.trained_evictions;
      sharding_types.insert(table.sharding_type);
      for (const Tile& shard : table.shards) {
        shard_without_rows |= shard.sizes[0] == 0;
        owners.insert(shard.rank);
      }
    }
    rank_without_shards |= count_of(owners) < result.world_size;
  }
};

// The CUDA kernels, emulated, pass too. They add in the CPU's order except on a row with hundreds
// of gradients, so the bits may differ only where rounding had to be allowed for.
void check_on_emulator(Choices& choices, const Scenario& scenario) {
  RunOptions options = any_schedule(choices);
  const std::uint64_t digest = require_clean_run(scenario, options).verdict.digest;
  options.device = ComputeDevice::CudaEmu;
  const RunResult result = require_clean_run(scenario, options);
  require(!all_values_are_exact(result) || result.verdict.digest == digest,
          "the digest differs from the CPU's", scenario, options);
}

Reached check_features(const Features& features) {
  constexpr int kEmulatedCaseCount = 3;
  for_all_worlds(
      [&](Choices& choices, std::int32_t world_size) {
        check_on_emulator(choices, generate_scenario(choices, world_size, features));
      },
      kEmulatedCaseCount);
  Reached reached;
  for_all_worlds([&](Choices& choices, std::int32_t world_size) {
    const Scenario scenario = generate_scenario(choices, world_size, features);
    reached.add(require_clean_run(scenario, any_schedule(choices)));
  });
  for (const char* check : {"reference-forward", "reference-update", "fused-kernel-parity"}) {
    EXPECT_GT(reached.compared[check], 0) << check;
  }
  return reached;
}

void expect_collision_traffic(const Reached& reached) {
  EXPECT_GT(reached.activity.hits, 0);
  EXPECT_GT(reached.activity.misses, 0);
  EXPECT_GT(reached.activity.trained_evictions, 0);
}

TEST(OnAnyWorld, tables_of_any_size_take_empty_and_uneven_batches) {
  const Reached reached = check_features({Feature::UnevenBatches});
  EXPECT_EQ(reached.sharding_types.size(), 4);
  EXPECT_TRUE(reached.shard_without_rows);
  EXPECT_TRUE(reached.rank_without_shards);
}

TEST(OnAnyWorld, weights_and_shared_features_work) {
  check_features({Feature::Weights, Feature::SharedFeatures});
}

TEST(OnAnyWorld, mch_of_any_size_hits_misses_and_evicts) {
  expect_collision_traffic(check_features({Feature::Mch, Feature::UnevenBatches}));
}

TEST(OnAnyWorld, evictions_reset_the_state_of_every_optimizer) {
  expect_collision_traffic(check_features({Feature::Mch, Feature::Optimizers, Feature::Hosts}));
}

TEST(OnAnyWorld, mpzch_hits_misses_and_evicts) {
  expect_collision_traffic(check_features({Feature::Mpzch, Feature::SharedFeatures}));
}

TEST(OnAnyWorld, plain_hashing_takes_any_id) {
  Reached reached =
      check_features({Feature::PlainHash, Feature::SharedFeatures, Feature::ExplicitShards});
  EXPECT_GT(reached.compared["eviction-reset"], 0);
}

TEST(OnAnyWorld, managed_collision_serves_sequences) {
  expect_collision_traffic(
      check_features({Feature::Sequences, Feature::Mch, Feature::Mpzch, Feature::SharedFeatures}));
}

TEST(OnAnyWorld, evaluation_changes_nothing) {
  Reached reached = check_features({Feature::Evaluation, Feature::Mch, Feature::Mpzch});
  EXPECT_GT(reached.compared["read-only"], 0);
}

TEST(OnAnyWorld, all_seven_sharding_types_mix) {
  EXPECT_EQ(check_features({Feature::Hosts, Feature::UnevenBatches}).sharding_types.size(), 7);
}

TEST(OnAnyWorld, explicit_uneven_shards_work) {
  EXPECT_TRUE(check_features({Feature::Hosts, Feature::ExplicitShards}).shard_without_rows);
}

TEST(OnAnyWorld, the_planners_plans_work) { check_features({Feature::Planner, Feature::Hosts}); }

TEST(OnAnyWorld, replicas_agree_after_each_sync) {
  Reached reached = check_features({Feature::Replicas, Feature::Hosts, Feature::Optimizers});
  EXPECT_GT(reached.compared["replica-agreement"], 0);
}

TEST(OnAnyWorld, rows_beyond_32_bits_work) {
  check_features({Feature::HugeTables, Feature::Hosts});
}

TEST(OnAnyWorld, sequences_work_with_and_without_dedup) {
  check_features({Feature::Sequences, Feature::Hosts, Feature::UnevenBatches});
}

TEST(OnAnyWorld, batch_sizes_vary_by_rank_and_feature) {
  check_features({Feature::VariableBatch, Feature::UnevenBatches, Feature::Hosts});
}

TEST(OnAnyWorld, every_optimizer_follows_its_formula) {
  check_features({Feature::Optimizers, Feature::Hosts});
}

TEST(OnAnyWorld, fp16_tables_round_as_stated) {
  check_features({Feature::Fp16Tables, Feature::Optimizers});
}

TEST(OnAnyWorld, quantised_collectives_round_as_stated) {
  check_features({Feature::QuantizedComms, Feature::Hosts});
}

TEST(OnAnyWorld, bad_ids_are_counted_and_replaced) {
  EXPECT_GT(check_features({Feature::BadIds, Feature::Hosts}).activity.replaced_ids, 0);
}

TEST(OnAnyWorld, position_weights_learn_alike_on_every_rank) {
  Reached reached = check_features({Feature::PositionWeights, Feature::Hosts});
  EXPECT_GT(reached.compared["replica-agreement"], 0);
}

TEST(OnAnyWorld, pools_return_the_last_write_from_shards_on_any_device) {
  check_features({Feature::Pools, Feature::Hosts, Feature::UnevenBatches});
}

TEST(OnAnyWorld, pipelines_take_position_weights_and_managed_collision) {
  expect_collision_traffic(check_features(
      {Feature::Pipelines, Feature::PositionWeights, Feature::Mch, Feature::Evaluation}));
}

TEST(OnAnyWorld, any_mix_of_features_works_and_repeats_under_another_schedule) {
  for_all_worlds(
      [](Choices& choices, std::int32_t world_size) {
        const Scenario scenario = generate_scenario(choices, world_size, choose_features(choices));
        const RunResult first = require_clean_run(scenario, any_schedule(choices));
        const RunOptions other = any_schedule(choices);
        require(require_clean_run(scenario, other).verdict.digest == first.verdict.digest,
                "the digest differs from schedule " + std::to_string(first.schedule_seed) + "'s",
                scenario, other);
      },
      300);
}

TEST(OnAnyWorld, any_mix_of_features_works_on_the_emulator) {
  for_all_worlds(
      [](Choices& choices, std::int32_t world_size) {
        check_on_emulator(choices,
                          generate_scenario(choices, world_size, choose_features(choices)));
      },
      30);
}

void check_mch_with_a_faulty_split() {
  for_all_worlds([](Choices& choices, std::int32_t world_size) {
    require_clean_run(generate_scenario(choices, world_size, {Feature::Mch}),
                      {.inject = "mch-global-size-from-local"});
  });
}

TEST(AFailingProperty, prints_the_command_that_replays_it) {
  EXPECT_FATAL_FAILURE(check_mch_with_a_faulty_split(), "replay: ./shardsim run ");
}

}  // namespace
}  // namespace shardsim::sim
