// Random batches of inexact values: the fused kernel on every SIMD target, with flat and sparse
// stores, must give the bits of the dense kernel, whose sums must be close to double precision.

#include <fmt/core.h>

#include <cmath>
#include <map>

#include "shardsim/core/names.h"
#include "tests/kernels/lookup_fixture.h"

namespace shardsim {
namespace {

struct RandomBatch {
  std::vector<BagRun> runs;
  std::vector<std::int64_t> offsets{0};
  std::vector<std::int64_t> rows;
  std::vector<float> weights;
  std::vector<float> gradients;
};

float signed_unit(Random random) { return static_cast<float>(2 * random.unit() - 1); }

void add_random_run(Random random, std::int32_t store, const TableConfig& table,
                    std::int64_t bag_count, RandomBatch& batch) {
  const std::int64_t first_bag = count_of(batch.offsets) - 1;
  const std::int64_t first_id = count_of(batch.rows);
  for (std::int64_t bag = 0; bag < bag_count; ++bag) {
    for (std::int64_t i = random.at(0).at(bag).below(6); i > 0; --i) {
      const Random id = random.at(1).at(batch.rows.size());
      // Half the ids share a few rows, so that the order of a row's sum matters.
      const Random row = id.at(0).below(2) == 0 ? Random(id.at(1).below(3)) : id.at(2);
      batch.rows.push_back(id.at(3).below(10) == 0 ? kNoRow : row.below(table.num_embeddings));
      batch.weights.push_back(signed_unit(id.at(4)));
    }
    batch.offsets.push_back(count_of(batch.rows));
  }
  const BagRun run{.store = store,
                   .bags = {first_bag, first_bag + bag_count},
                   .ids = {first_id, count_of(batch.rows)},
                   .pooled = random.at(2).below(3) != 0,
                   .weighted = random.at(3).below(3) == 0,
                   .vector_offset = count_of(batch.gradients),
                   .vector_stride = table.embedding_dim + random.at(4).below(2)};
  for (std::int64_t i = 0; i < run.vector_count() * run.vector_stride; ++i) {
    batch.gradients.push_back(signed_unit(random.at(5).at(i)));
  }
  batch.runs.push_back(run);
}

/// The runs take the tables in turn.
RandomBatch random_batch(Random random, const std::vector<TableConfig>& tables,
                         std::int64_t most_bags) {
  RandomBatch batch;
  for (std::size_t run = 0; run < 3 * tables.size(); ++run) {
    const auto store = static_cast<std::int32_t>(run % tables.size());
    add_random_run(random.at(run), store, tables[store], random.at(run).below(most_bags + 1),
                   batch);
  }
  return batch;
}

class ParityTest : public LookupFixture {
 protected:
  using Results = std::map<std::string, std::vector<float>>;

  /// All that the kernel computes when it trains on `source` for two steps.
  Results run(const LookupKernel& kernel, std::vector<TableConfig> tables, RowStorage storage,
              const RandomBatch& source, float divisor) {
    LookupBatch batch{.runs = source.runs,
                      .offsets = integers(source.offsets),
                      .rows = integers(source.rows),
                      .weights = floats(source.weights)};
    std::vector<UpdateStep> steps;
    std::vector<RowGradients> sums;
    for (TableConfig& table : tables) {
      table.storage = storage;
      batch.stores.push_back(whole_store(table));
      steps.push_back({table.optimizer, 1, divisor});
      const std::int64_t room = std::min(table.num_embeddings, count_of(source.rows));
      sums.push_back({{*stream, room, "rows"}, {*stream, room * table.embedding_dim, "sums"}});
    }
    const Tensor<float> gradients = floats(source.gradients);
    const Tensor<float> output = floats(source.gradients);
    const Tensor<float> weight_gradients = floats(source.weights);
    kernel.weight_gradients(*stream, batch, gradients, weight_gradients);
    kernel.forward(*stream, batch, output);
    kernel.row_gradients(*stream, batch, gradients, sums);
    kernel.backward_update(*stream, batch, gradients, steps);
    for (UpdateStep& step : steps) ++step.number;
    kernel.backward_update(*stream, batch, output, steps);

    Results results{{"output", download(*stream, output)},
                    {"weight gradients", download(*stream, weight_gradients)}};
    for (std::size_t i = 0; i < tables.size(); ++i) {
      std::vector<std::int64_t> rows = download(*stream, sums[i].rows);
      std::erase(rows, kNoRow);
      const RowValues values = batch.stores[i]->read(rows);
      results[fmt::format("row gradients {}", i)] = download(*stream, sums[i].vectors);
      results[fmt::format("weights {}", i)] = values.weights;
      results[fmt::format("momentum1 {}", i)] = values.momentum1;
      results[fmt::format("exp_avg_sq {}", i)] = values.exp_avg_sq;
    }
    return results;
  }

  void expect_parity(const std::vector<TableConfig>& tables, const RandomBatch& batch,
                     float divisor, std::initializer_list<RowStorage> storages) {
    const Results expected =
        run(*make_cpu_dense_kernel(), tables, RowStorage::Sparse, batch, divisor);
    for_each_target([&](const LookupKernel& kernel) {
      for (const RowStorage storage : storages) {
        for (const auto& [name, values] : run(kernel, tables, storage, batch, divisor)) {
          ASSERT_EQ(float_bits(values), float_bits(expected.at(name)))
              << name << ", " << name_of(storage);
        }
      }
    });
  }
};

TEST_F(ParityTest, each_target_is_the_one_that_runs) {
  std::vector<std::string> names;
  for_each_target([&](const LookupKernel& /*kernel*/) { names.push_back(cpu_simd_target()); });
  EXPECT_EQ(names.front(), cpu_simd_target());
#if HWY_ARCH_X86
  for (std::size_t i = 0; i < names.size(); ++i) {
    EXPECT_EQ(names[i], hwy::TargetName(hwy::SupportedAndGeneratedTargets()[i]));
  }
#endif
}

TEST_F(ParityTest, holds_for_every_optimizer_width_and_precision) {
  std::int64_t seed = 0;
  for (const OptimizerType type : kAllOptimizers) {
    // 247 is a block of each size on the widest target: 128 + 64 + 32 + 16 + 4 + 3 × 1.
    for (const std::int64_t width : {1, 3, 8, 16, 21, 64, 128, 247, 300}) {
      SCOPED_TRACE(fmt::format("{}, width {}", name_of(type), width));
      const Random random(++seed);
      std::vector<TableConfig> tables(2, table_of(11, width, type));
      tables[1].data_type = Precision::Fp16;
      for (TableConfig& table : tables) {
        table.optimizer.learning_rate = 0.3F;
        table.optimizer.weight_decay = 0.07F;
        table.optimizer.weight_decay_mode = static_cast<WeightDecayMode>(seed % 3);
        table.optimizer.max_norm = seed % 2 == 0 ? 1.7F : 0.0F;
        table.optimizer.stochastic_rounding = random.at(0).below(2) == 0;
      }
      expect_parity(tables, random_batch(random.at(1), tables, 4), static_cast<float>(1 + seed % 4),
                    {RowStorage::Flat, RowStorage::Sparse});
    }
  }
}

TEST_F(ParityTest, holds_for_any_number_of_sorting_passes) {
  for (const std::int64_t row_count : {1L, 2L, 2048L, 2049L, 5'000'000'000L, 1L << 62}) {
    for (const std::int64_t most_bags : {20, 600}) {
      SCOPED_TRACE(fmt::format("{} rows, {} bags", row_count, most_bags));
      const std::vector<TableConfig> tables{table_of(row_count, 2, OptimizerType::RowwiseAdagrad)};
      expect_parity(tables, random_batch(Random(row_count), tables, most_bags), 1,
                    {RowStorage::Auto});
    }
  }
}

/// A sum in double precision, and how far a float sum of the same products may be from it.
struct BoundedSum {
  double value = 0;
  double magnitude = 0;
  int term_count = 0;

  void add(double term) {
    value += term;
    magnitude += std::abs(term);
    ++term_count;
  }
  void expect_near(float actual) const {
    EXPECT_NEAR(actual, value, (term_count + 1) * 0x1p-24 * magnitude);
  }
};

TEST_F(ParityTest, sums_are_within_rounding_of_double_precision) {
  constexpr std::int64_t kWidth = 21;
  const std::vector<TableConfig> tables(3, table_of(11, kWidth));
  const RandomBatch batch = random_batch(Random(1), tables, 12);
  const auto store = whole_store(tables[0]);
  const std::vector<float> table = store->read(store->held_rows()).weights;
  std::map<std::int64_t, BoundedSum> outputs;
  std::map<std::int64_t, BoundedSum> weight_gradients;
  std::map<std::int64_t, BoundedSum> row_gradients;
  for (const BagRun& run : batch.runs) {
    for (std::int64_t id = run.ids.begin, bag = run.bags.begin; id < run.ids.end; ++id) {
      while (batch.offsets[bag + 1] <= id) ++bag;
      if (batch.rows[id] == kNoRow) continue;
      const std::int64_t vector = run.pooled ? bag - run.bags.begin : id - run.ids.begin;
      const double weight = run.weighted ? batch.weights[id] : 1;
      for (std::int64_t c = 0; c < kWidth; ++c) {
        const std::int64_t in_table = batch.rows[id] * kWidth + c;
        const std::int64_t in_vectors = run.vector_offset + vector * run.vector_stride + c;
        outputs[in_vectors].add(weight * table[in_table]);
        if (run.store == 0) row_gradients[in_table].add(weight * batch.gradients[in_vectors]);
        if (run.weighted)
          weight_gradients[id].add(double{table[in_table]} * batch.gradients[in_vectors]);
      }
    }
  }
  ASSERT_FALSE(weight_gradients.empty());
  for_each_kernel([&](const LookupKernel& kernel) {
    const Results results = run(kernel, tables, RowStorage::Flat, batch, 1);
    for (const auto& [i, sum] : outputs) sum.expect_near(results.at("output")[i]);
    for (const auto& [i, sum] : weight_gradients)
      sum.expect_near(results.at("weight gradients")[i]);
    std::size_t packed = 0;
    for (const auto& [i, sum] : row_gradients)
      sum.expect_near(results.at("row gradients 0")[packed++]);
  });
}

}  // namespace
}  // namespace shardsim
