// Managed collision and replica averaging on a GPU, against the CPU's.

#include <gmock/gmock.h>

#include <limits>

#include "shardsim/core/hash.h"
#include "shardsim/embedding/remap_step.h"
#include "shardsim/embedding/replica_kernel.h"
#include "tests/collision/remap_harness.h"
#include "tests/gpu/gpu_test.h"

namespace shardsim {
namespace {

using remap_testing::Ids;

std::vector<float> all_values_of(const RowValues& rows) {
  std::vector<float> values = rows.weights;
  values.insert(values.end(), rows.momentum1.begin(), rows.momentum1.end());
  values.insert(values.end(), rows.exp_avg_sq.begin(), rows.exp_avg_sq.end());
  return values;
}

// A table of each kind and policy, with each kind of store among them.
EmbeddingsConfig every_collision_kind() {
  using enum EvictionPolicy;
  constexpr CollisionKind kMpzch = CollisionKind::Mpzch;
  const std::vector<ManagedCollisionConfig> kinds{
      {.mch_size = 10},
      {.eviction_policy = Lru, .eviction_interval = 1},
      {.eviction_policy = DistanceLfu, .mch_size = 3, .filter = AdmissionFilter::Average},
      {.eviction_interval = 3, .history = CollisionHistory::FirstBatch},
      {.kind = kMpzch, .eviction_policy = None, .max_probe = 2, .disable_fallback = true},
      {.kind = kMpzch, .eviction_policy = Lru, .total_num_buckets = 4, .max_probe = 3},
      {.kind = kMpzch, .eviction_policy = PerFeatureTtl, .per_feature_ttl = {0, 2, 1}},
      {.kind = kMpzch,
       .eviction_policy = SingleTtl,
       .opt_in_prob = 60,
       .percent_reserved_slots = 20},
      {.kind = CollisionKind::Hash, .eviction_policy = None}};
  EmbeddingsConfig config;
  for (const ManagedCollisionConfig& kind : kinds) {
    const std::size_t t = config.tables.size();
    TableConfig table = remap_testing::collision_table(41, kind);
    table.name += std::to_string(t);
    table.embedding_dim = t == 1 ? 37 : 3;
    table.feature_names = {table.name + "a", table.name + "b", table.name + "_readonly"};
    table.data_type = t % 3 == 2 ? Precision::Fp16 : Precision::Fp32;
    table.storage = t % 2 == 0 ? RowStorage::Sparse : RowStorage::Flat;
    table.optimizer.type = t % 4 < 2 ? OptimizerType::PartialRowwiseAdam : OptimizerType::Adagrad;
    config.tables.push_back(std::move(table));
  }
  return config;
}

// The second of two ranks.
struct CollisionRank {
  static constexpr std::int32_t kShard = 1;

  struct Outcome {
    Ids rows;
    Ids earlier_rows;
    std::vector<Eviction> evictions;
  };

  CollisionRank(Device& device, Parts used)
      : parts(std::move(used)), stream(device.create_stream("main")) {
    for (std::int32_t t = 0; t < count_of(config.tables); ++t) {
      shards.push_back(std::make_shared<TableShard>(*stream, config, plan, t, kShard, parts));
    }
  }

  // Two runs for each feature, as if from two ranks.
  LocalBatch draw_batch(Random random) {
    LocalBatch batch;
    Ids ids;
    for (std::int32_t run = 0; run < 6 * count_of(shards); ++run) {
      const auto t = static_cast<std::int32_t>(run / 3 % shards.size());
      const Router router(config.tables[t], plan.tables[t]);
      const std::int64_t begin = count_of(ids);
      for (const std::int64_t id : remap_testing::skewed_ids(random.at(run), 24, 150)) {
        if (router.row_shard_of(id) == kShard) ids.push_back(id);
      }
      batch.runs.push_back(
          {.bags = {.store = t, .ids = {begin, count_of(ids)}}, .feature_index = run % 3});
    }
    batch.ids = upload(*stream, ids, "ids");
    return batch;
  }

  Outcome remap(const StepInfo& step, LocalBatch batch) {
    const auto evictions = std::make_shared<std::vector<Eviction>>();
    enqueue_remap(*stream, *kernels, shards, step, batch, {&earlier}, evictions);
    Outcome outcome{download(*stream, batch.rows), download(*stream, earlier.rows), *evictions};
    earlier = std::move(batch);
    return outcome;
  }

  // Stands for training, so that a reset shows. The stream must be idle.
  void overwrite(const Ids& rows, float value) {
    for (const auto& shard : shards) {
      RowValues values = shard->read(rows);
      for (auto* field : {&values.weights, &values.momentum1, &values.exp_avg_sq}) {
        for (float& element : *field) element = value += 0.25F;
      }
      shard->write(values);
    }
  }

  [[nodiscard]] std::vector<float> all_values(std::size_t shard) const {
    Ids rows(shards[shard]->store().row_count());
    for (std::int64_t row = 0; row < count_of(rows); ++row) rows[row] = row;
    return all_values_of(shards[shard]->read(rows));
  }

  EmbeddingsConfig config = every_collision_kind();
  ShardingPlan plan = make_plan(config, {2, 2});
  Parts parts;
  std::unique_ptr<Stream> stream;
  TableShards shards;
  std::shared_ptr<RemapStep> kernels = parts.make_remap_step();
  LocalBatch earlier;
};

class GpuShards : public GpuTest {
 protected:
  std::unique_ptr<Device> cpu_device_ = make_cpu_device();
};

TEST_P(GpuShards, every_kind_remaps_evicts_and_counts_as_on_the_cpu_also_after_a_load) {
  CollisionRank cpu(*cpu_device_, {});
  CollisionRank gpu(device(), parts());
  std::vector<RemapperState> saved;
  std::int64_t evicted_count = 0;
  std::int64_t dropped_count = 0;
  for (std::int64_t step = 0; step < 30; ++step) {
    SCOPED_TRACE(step);
    const StepInfo info{.step = step, .training = step % 5 != 3 && step != 21, .clock = step};
    const Ids rows_before = download(*cpu.stream, cpu.earlier.rows);
    const auto expected = cpu.remap(info, cpu.draw_batch(Random(step)));
    const auto actual = gpu.remap(info, gpu.draw_batch(Random(step)));
    ASSERT_EQ(actual.rows, expected.rows);
    ASSERT_EQ(actual.earlier_rows, expected.earlier_rows);
    if (expected.earlier_rows != rows_before) ++dropped_count;
    for (std::size_t t = 0; t < cpu.shards.size(); ++t) {
      SCOPED_TRACE(t);
      const Eviction& eviction = expected.evictions.at(t);
      evicted_count += eviction.counts.evictions;
      ASSERT_EQ(actual.evictions.at(t).reset.rows, eviction.reset.rows);
      ASSERT_EQ(all_values_of(actual.evictions[t].reset), all_values_of(eviction.reset));
      ASSERT_TRUE(!info.training || actual.evictions[t].counts == eviction.counts);
      ASSERT_EQ(gpu.all_values(t), cpu.all_values(t));
      const RemapperState state = cpu.shards[t]->remapper()->export_state();
      ASSERT_TRUE(gpu.shards[t]->remapper()->export_state() == state);
      if (step == 6) saved.push_back(state);
      if (step != 20) continue;
      for (CollisionRank* rank : {&cpu, &gpu}) rank->shards[t]->remapper()->import_state(saved[t]);
    }
    for (CollisionRank* rank : {&cpu, &gpu}) rank->overwrite({step % 7, 7 + step % 11}, 2);
  }
  EXPECT_GT(evicted_count, 200);
  EXPECT_GT(dropped_count, 10);
}

TEST_P(GpuShards, an_id_of_another_shard_is_refused_in_the_cpus_words) {
  const auto error_of = [](CollisionRank rank, std::int32_t table, bool training) -> std::string {
    LocalBatch batch{.runs = {{.bags = {.store = table, .ids = {0, 1}}}}};
    batch.ids = upload(*rank.stream, Ids{0}, "ids");
    try {
      static_cast<void>(rank.remap({.training = training}, batch));
    } catch (const ShapeError& error) {
      return error.what();
    }
    return "";
  };
  for (const std::int32_t table : {5, 8}) {
    for (const bool training : {false, true}) {
      const std::string error = error_of({device(), parts()}, table, training);
      EXPECT_THAT(error, testing::HasSubstr("reached the shard of"));
      EXPECT_EQ(error, error_of({*cpu_device_, {}}, table, training));
    }
  }
}

TEST_P(GpuShards, replicas_read_and_average_held_and_unmade_rows_as_on_the_cpu) {
  CollisionRank cpu(*cpu_device_, {});
  CollisionRank gpu(device(), parts());
  auto rows = std::make_shared<RowsByShard>(cpu.shards.size(), Ids{1, 4, 19});
  (*rows)[3].clear();
  std::vector<std::vector<float>> buffers;
  for (CollisionRank* rank : {&cpu, &gpu}) {
    rank->overwrite({4, 5}, 1);
    std::int64_t size = 0;
    for (std::size_t t = 0; t < rows->size(); ++t) {
      size += count_of(all_values_of(rank->shards[t]->read((*rows)[t])));
    }
    const Tensor<float> buffer(*rank->stream, size, "sums");
    rank->parts.replica_kernel->read_rows(*rank->stream, rank->shards, rows, buffer, 0);
    rank->parts.replica_kernel->write_means(*rank->stream, rank->shards, rows, buffer, 3, 0);
    buffers.push_back(download(*rank->stream, buffer));
  }
  EXPECT_EQ(buffers[1], buffers[0]);
  for (std::size_t t = 0; t < rows->size(); ++t)
    EXPECT_EQ(gpu.all_values(t), cpu.all_values(t)) << t;
  EXPECT_EQ(gpu.shards[0]->read(Ids{4}).weights[0], 1.25F / 3);
}

SHARDSIM_ON_GPUS(GpuShards);

TEST(InlineHashId, equals_the_xxhash_librarys) {
  for (const std::uint64_t seed : {kRoutingHashSeed, kFallbackHashSeed, Random(0).bits()}) {
    Ids ids = remap_testing::skewed_ids(Random(seed), 500, 500);
    ids.insert(ids.end(), {0, -1, std::numeric_limits<std::int64_t>::min()});
    for (const std::int64_t id : ids) ASSERT_EQ(inline_hash_id(id, seed), hash_id(id, seed)) << id;
  }
}

}  // namespace
}  // namespace shardsim
