// Random batches of inexact values: the fused kernel on every SIMD target, with flat and sparse
// stores, must give the bits of the dense kernel, whose sums must be close to double precision.

#include <fmt/core.h>

#include <cmath>
#include <map>

#include "shardsim/core/names.h"
#include "shardsim/device/thread_pool.h"
#include "tests/kernels/lookup_fixture.h"
#include "tests/kernels/random_batch.h"

namespace shardsim {
namespace {

class ParityTest : public LookupFixture {
 protected:
  using Results = KernelResults;

  Results run(const LookupKernel& kernel, const std::vector<TableConfig>& tables,
              RowStorage storage, const RandomBatch& source, float divisor) {
    return train_twice(*stream, kernel, tables, storage, source, divisor);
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
  for (const OptimizerType type : values_of<OptimizerType>()) {
    // 247 is a block of each size on the widest target: 128 + 64 + 32 + 16 + 4 + 3 × 1.
    for (const std::int64_t width : {1, 3, 8, 16, 21, 32, 64, 128, 247, 256, 300}) {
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

// Only unweighted ids take the loops that are made for one width and optimizer.
TEST_F(ParityTest, holds_in_the_loops_for_common_widths) {
  for (const OptimizerType type : {OptimizerType::Sgd, OptimizerType::RowwiseAdagrad}) {
    for (const std::int64_t width : {16, 32, 64, 128, 256}) {
      SCOPED_TRACE(fmt::format("{}, width {}", name_of(type), width));
      std::vector<TableConfig> tables(2, table_of(40, width, type));
      tables[1].data_type = Precision::Fp16;
      RandomBatch batch = random_batch(Random(width), tables, 12);
      for (BagRun& run : batch.runs) run.weighted = false;
      expect_parity(tables, batch, 3, {RowStorage::Flat});
    }
  }
}

TEST_F(ParityTest, holds_for_tables_and_outputs_beyond_the_caches) {
  constexpr std::int64_t kWidth = 256;
  constexpr std::int64_t kCount = 4200;
  const auto store = whole_store(table_of(1100, kWidth));
  std::vector<std::int64_t> rows(kCount);
  for (std::int64_t i = 0; i < kCount; ++i) rows[i] = Random(i).below(1101) - 1;
  LookupBatch batch = sequence_batch(store, rows);
  // Streaming stores need whole cache lines, which the second output does not have.
  for (const std::int64_t offset : {0, 1}) {
    batch.runs[0].vector_offset = offset;
    const auto output_of = [&](const LookupKernel& kernel) {
      const Tensor<float> output = floats(std::vector<float>(kCount * kWidth + 1, 7));
      kernel.forward(*stream, batch, output);
      return download(*stream, output);
    };
    const std::vector<float> expected = output_of(*make_cpu_dense_kernel());
    for_each_target(
        [&](const LookupKernel& kernel) { EXPECT_TRUE(output_of(kernel) == expected); });
  }
}

using ThreadParityTest = ParityTest;

TEST_F(ThreadParityTest, holds_on_any_number_of_threads) {
  std::vector<TableConfig> tables{table_of(3000, 64, OptimizerType::RowwiseAdagrad),
                                  table_of(5, 21, OptimizerType::Adam)};
  tables[1].data_type = Precision::Fp16;
  const RandomBatch batch = random_batch(Random(2), tables, 2000);
  const Results expected = run(*make_cpu_dense_kernel(), tables, RowStorage::Flat, batch, 2);
  for (const std::int32_t thread_count : {5, 2, 1}) {
    set_cpu_thread_count(thread_count);
    for (const RowStorage storage : {RowStorage::Flat, RowStorage::Sparse}) {
      for (const auto& [name, values] : run(*make_cpu_fused_kernel(), tables, storage, batch, 2)) {
        ASSERT_TRUE(float_bits(values) == float_bits(expected.at(name)))
            << name << ", " << name_of(storage) << ", " << thread_count << " threads";
      }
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
