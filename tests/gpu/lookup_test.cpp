// The GPU's two lookup kernels, against values worked out here and against the CPU's bits.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "shardsim/core/names.h"
#include "shardsim/core/tuning.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
#include "tests/gpu/gpu_test.h"
#include "tests/kernels/lookup_fixture.h"
#include "tests/kernels/random_batch.h"

namespace shardsim {
namespace {

using testing::ElementsAre;

constexpr std::int64_t kGpuChunkIds = std::int64_t{1} << Tuning{}.gpu_chunk_bits;

TableConfig gpu_table(std::int64_t row_count, std::int64_t width,
                      OptimizerType optimizer = OptimizerType::Sgd) {
  return {.name = "item",
          .num_embeddings = row_count,
          .embedding_dim = width,
          .weight_init_min = -1.0F,
          .weight_init_max = 1.0F,
          .optimizer = {.type = optimizer, .learning_rate = 0.3F, .weight_decay = 0.07F}};
}

/// A sequence run for each store, in which row r occurs counts[store][r] times, all interleaved.
RandomBatch batch_of_counts(const std::vector<std::vector<std::int64_t>>& counts,
                            std::int64_t width, bool weighted) {
  RandomBatch batch;
  for (std::int32_t store = 0; store < count_of(counts); ++store) {
    const std::int64_t first_id = count_of(batch.rows);
    for (std::int64_t turn = 0; turn < std::ranges::max(counts[store]); ++turn) {
      for (std::int64_t row = 0; row < count_of(counts[store]); ++row) {
        if (turn < counts[store][row]) batch.rows.push_back(row);
      }
      if (turn % 3 == 0) batch.rows.push_back(kNoRow);
    }
    batch.runs.push_back({.store = store,
                          .ids = {first_id, count_of(batch.rows)},
                          .pooled = false,
                          .weighted = weighted,
                          .vector_offset = first_id * width,
                          .vector_stride = width});
  }
  for (std::int64_t i = 0; i < count_of(batch.rows) * width; ++i) {
    batch.gradients.push_back(signed_unit(Random(1).at(i)));
    if (i % width == 0) batch.weights.push_back(signed_unit(Random(2).at(i)));
  }
  return batch;
}

void expect_same_bits(const KernelResults& actual, const KernelResults& expected) {
  for (const auto& [name, values] : expected) {
    // A NaN would hide a difference, and its own bits differ between chips.
    EXPECT_TRUE(std::ranges::all_of(values, [](float x) { return std::isfinite(x); })) << name;
    EXPECT_EQ(float_bits(actual.at(name)), float_bits(values)) << name;
  }
}

class GpuLookup : public GpuTest {
 protected:
  void for_both_kernels(const std::function<void(const LookupKernel&)>& body) {
    for (const bool fused : {true, false}) {
      SCOPED_TRACE(fused ? "fused" : "dense");
      open_anew();
      stream_ = device().create_stream("test");
      body(fused ? *parts().fused_kernel : *parts().dense_kernel);
    }
  }

  void expect_the_cpus_bits(const std::vector<TableConfig>& tables, const RandomBatch& batch,
                            RowStorage storage, float divisor = 1) {
    const KernelResults expected =
        train_twice(*make_cpu_device()->create_stream("cpu"), *make_cpu_dense_kernel(), tables,
                    storage, batch, divisor);
    for_both_kernels([&](const LookupKernel& kernel) {
      expect_same_bits(train_twice(*stream_, kernel, tables, storage, batch, divisor), expected);
    });
  }

  /// Its rows are {1, 2}, {10, 20} and {100, 200}.
  std::shared_ptr<RowStore> small_store() {
    TableConfig table = gpu_table(3, 2);
    auto store =
        std::make_shared<RowStore>(*stream_, EmbeddingsConfig{}, table, Range{0, 3}, Range{0, 2});
    store->write({.rows = {0, 1, 2}, .weights = {1, 2, 10, 20, 100, 200}});
    return store;
  }
  LookupBatch three_bags(const std::vector<std::int64_t>& offsets,
                         const std::vector<std::int64_t>& rows) {
    return {.stores = {small_store()},
            .runs = {{.bags = {0, 3}, .ids = {0, 4}, .weighted = true, .vector_stride = 3}},
            .offsets = upload(*stream_, offsets, "offsets"),
            .rows = upload(*stream_, rows, "rows"),
            .weights = floats({1, 2, std::numeric_limits<float>::infinity(), -1})};
  }
  Tensor<float> floats(const std::vector<float>& values) {
    return upload(*stream_, values, "floats");
  }

  std::unique_ptr<Stream> stream_;
};

TEST_P(GpuLookup, gives_the_values_of_a_worked_example) {
  for_both_kernels([&](const LookupKernel& kernel) {
    const LookupBatch batch = three_bags({0, 2, 2, 4}, {2, 0, kNoRow, 2});
    const Tensor<float> output = floats(std::vector<float>(8, 7));
    kernel.forward(*stream_, batch, output);
    EXPECT_THAT(download(*stream_, output), ElementsAre(102, 204, 7, 0, 0, 7, -100, -200));

    const Tensor<float> gradients = floats({4, 8, 0, 5, 5, 0, 1, 2});
    const Tensor<float> products = floats({7, 7, 7, 7});
    kernel.weight_gradients(*stream_, batch, gradients, products);
    EXPECT_THAT(download(*stream_, products), ElementsAre(2000, 20, 0, 500));

    const RowGradients sums{{*stream_, 3, "rows"}, {*stream_, 6, "sums"}};
    kernel.row_gradients(*stream_, batch, gradients, {sums});
    EXPECT_THAT(download(*stream_, sums.rows), ElementsAre(0, 2, kNoRow));
    EXPECT_THAT(download(*stream_, sums.vectors), ElementsAre(8, 16, 3, 6, 0, 0));

    kernel.backward_update(*stream_, batch, gradients, {{{.learning_rate = 0.5F}, 1, 2}});
    stream_->synchronize();
    EXPECT_THAT(batch.stores[0]->read(std::vector<std::int64_t>{0, 1, 2}).weights,
                ElementsAre(-1, -2, 10, 20, 99.25, 198.5));
  });
}

TEST_P(GpuLookup, has_the_cpus_bits_for_every_optimizer_width_and_precision) {
  std::int64_t seed = 0;
  for (const OptimizerType type : values_of<OptimizerType>()) {
    // Each size of team, whole and ragged, and then more than one tile.
    for (const std::int64_t width : {1, 3, 8, 16, 21, 64, 128, 131, 300}) {
      SCOPED_TRACE(fmt::format("{}, width {}", name_of(type), width));
      const Random random(++seed);
      std::vector<TableConfig> tables(2, gpu_table(5, width, type));
      tables[1].data_type = Precision::Fp16;
      for (TableConfig& table : tables) {
        table.optimizer.weight_decay_mode = static_cast<WeightDecayMode>(seed % 3);
        table.optimizer.max_norm = seed % 2 == 0 ? 1.7F : 0.0F;
        table.optimizer.stochastic_rounding = random.at(0).below(2) == 0;
      }
      expect_the_cpus_bits(tables, random_batch(random.at(1), tables, 3),
                           random.at(2).below(2) == 0 ? RowStorage::Flat : RowStorage::Sparse,
                           static_cast<float>(1 + seed % 4));
    }
  }
}

TEST_P(GpuLookup, serves_unlike_tables_in_one_launch) {
  std::vector<TableConfig> tables;
  for (const OptimizerType type : values_of<OptimizerType>()) {
    const auto number = static_cast<std::int64_t>(type);
    tables.push_back(gpu_table(7 + number, 1 + 37 * (number * 3 % 8), type));
    // Columns past a row's end then hold 0 / 0, which no sum may take in.
    tables.back().optimizer.eps = 0;
  }
  expect_the_cpus_bits(tables, random_batch(Random(1), tables, 6), RowStorage::Flat);
}

TEST_P(GpuLookup, pools_long_bags_between_runs_of_empty_ones) {
  for (const std::int64_t width : {4, 6, 128}) {
    RandomBatch batch;
    for (std::int64_t bag = 0; bag < 300; ++bag) {
      batch.offsets.push_back(batch.offsets.back() + (bag % 67 == 20 ? 7 + bag / 8 : 0));
      for (std::int64_t c = 0; c < width; ++c) {
        batch.gradients.push_back(signed_unit(Random(bag).at(c)));
      }
    }
    for (std::int64_t id = 0; id < batch.offsets.back(); ++id) {
      batch.rows.push_back(Random(id).below(9));
    }
    batch.runs = {{.bags = {0, 300}, .ids = {0, batch.offsets.back()}, .vector_stride = width}};
    batch.weights.resize(batch.rows.size());
    expect_the_cpus_bits({gpu_table(9, width)}, batch, RowStorage::Flat);
  }
}

TEST_P(GpuLookup, reaches_rows_past_32_bits_and_tables_whose_rows_total_past_63) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  std::vector<TableConfig> tables;
  for (const std::int64_t row_count : {5'000'000'000L, 1L << 62, 1L << 62, 1L, kMost, 2L}) {
    tables.push_back(gpu_table(row_count, 2, OptimizerType::RowwiseAdagrad));
  }
  const RandomBatch batch = random_batch(Random(1), tables, 20);
  ASSERT_GT(std::ranges::max(batch.rows), 1L << 62);
  expect_the_cpus_bits(tables, batch, RowStorage::Sparse);
}

TEST_P(GpuLookup, sums_a_hot_row_in_chunks_that_are_counted_from_its_own_first_id) {
  constexpr std::int64_t kChunk = kGpuChunkIds;
  const std::vector<std::vector<std::int64_t>> counts{
      {kChunk, 2 * kChunk, kChunk + 1, 3, 3 * kChunk + 7}, {kChunk - 1, kChunk + 2, kChunk + 1}};
  for (const std::int64_t width : {3, 20}) {
    const RandomBatch batch = batch_of_counts(counts, width, width == 3);
    const std::vector<TableConfig> tables{gpu_table(5, width, OptimizerType::Adagrad),
                                          gpu_table(3, width, OptimizerType::Lamb)};
    KernelResults expected;
    for (const BagRun& run : batch.runs) {
      std::vector<float>& sums = expected[fmt::format("row gradients {}", run.store)];
      sums.resize(count_of(counts[run.store]) * width);
      for (std::int64_t i = 0; i < count_of(sums); ++i) {
        std::vector<float> chunks(4);
        std::int64_t seen = 0;
        for (std::int64_t id = run.ids.begin; id < run.ids.end; ++id) {
          if (batch.rows[id] != i / width) continue;
          const float weight = run.weighted ? batch.weights[id] : 1;
          chunks[seen++ / kChunk] += weight * batch.gradients[id * width + i % width];
        }
        for (const float chunk : chunks) sums[i] += chunk;
      }
    }
    for_both_kernels([&](const LookupKernel& kernel) {
      const KernelResults actual =
          train_twice(*stream_, kernel, tables, RowStorage::Flat, batch, 1);
      expect_same_bits(actual, expected);
      // The second kernel must also train as the first did.
      expected = actual;
    });
  }
}

TEST_P(GpuLookup, trains_a_hot_row_as_the_cpu_does_where_its_sum_is_exact) {
  constexpr std::int64_t kWidth = 132;
  const std::int64_t count = 2 * kGpuChunkIds + 5;
  std::vector<float> gradients(count * kWidth);
  for (std::int64_t i = 0; i < count_of(gradients); ++i) {
    gradients[i] = static_cast<float>(Random(i).below(9) - 4);
  }
  const auto trained = [&](Stream& stream, const LookupKernel& kernel) {
    const TableConfig table = gpu_table(4, kWidth, OptimizerType::Lars);
    const LookupBatch batch{.stores = {std::make_shared<RowStore>(stream, EmbeddingsConfig{}, table,
                                                                  Range{0, 4}, Range{0, kWidth})},
                            .runs = {{.ids = {0, count}, .pooled = false, .vector_stride = kWidth}},
                            .rows = upload(stream, std::vector<std::int64_t>(count, 2), "rows")};
    kernel.backward_update(stream, batch, upload(stream, gradients, "gradients"),
                           {{table.optimizer}});
    stream.synchronize();
    return float_bits(batch.stores[0]->read(batch.stores[0]->held_rows()).weights);
  };
  const auto expected = trained(*make_cpu_device()->create_stream("cpu"), *make_cpu_dense_kernel());
  for_both_kernels(
      [&](const LookupKernel& kernel) { EXPECT_EQ(trained(*stream_, kernel), expected); });
}

TEST_P(GpuLookup, rounds_stochastically_by_the_global_row_and_column) {
  TableConfig table = gpu_table(1L << 40, 64);
  table.data_type = Precision::Fp16;
  table.optimizer.stochastic_rounding = true;
  const auto trained = [&](Stream& stream, const LookupKernel& kernel) {
    const LookupBatch batch{
        .stores = {std::make_shared<RowStore>(stream, EmbeddingsConfig{}, table,
                                              Range{1L << 35, (1L << 35) + 2}, Range{10, 60})},
        .runs = {{.ids = {0, 1}, .pooled = false}},
        .rows = upload<std::int64_t>(stream, {1}, "rows")};
    kernel.backward_update(stream, batch, upload(stream, std::vector(50, 1e-3F), "gradients"),
                           {{table.optimizer, 7}});
    stream.synchronize();
    return batch.stores[0]->read(std::vector<std::int64_t>{1}).weights;
  };
  const auto expected = trained(*make_cpu_device()->create_stream("cpu"), *make_cpu_dense_kernel());
  for_both_kernels(
      [&](const LookupKernel& kernel) { EXPECT_EQ(trained(*stream_, kernel), expected); });
}

TEST_P(GpuLookup, takes_batches_without_ids_bags_runs_or_tables) {
  const std::vector<TableConfig> tables{gpu_table(0, 4), gpu_table(3, 4), gpu_table(3, 5)};
  const std::vector<float> gradients(8, 1);
  const BagRun empty_bags{.store = 1, .bags = {0, 2}, .vector_stride = 4};
  const BagRun no_rows{.store = 0, .ids = {0, 2}, .pooled = false, .vector_stride = 4};
  for (const RowStorage storage : {RowStorage::Flat, RowStorage::Sparse}) {
    expect_the_cpus_bits({}, {}, storage);
    expect_the_cpus_bits(tables, {}, storage);
    expect_the_cpus_bits(tables, {.runs = {{.store = 2}, {.pooled = false}}}, storage);
    expect_the_cpus_bits(tables, {{empty_bags}, {0, 0, 0}, {1}, {1}, gradients}, storage);
    expect_the_cpus_bits(tables, {{no_rows}, {}, {kNoRow, kNoRow}, {1, 1}, gradients}, storage);
  }
}

TEST_P(GpuLookup, refuses_a_bad_batch_in_the_cpus_words_and_changes_no_row) {
  struct Case {
    std::vector<std::int64_t> offsets;
    std::vector<std::int64_t> rows;
    std::string message;
  };
  const std::vector<Case> cases{
      {{0, 2, 2, 4}, {0, 1, 3, 2}, "local row 3 is outside a shard of 3 rows"},
      {{0, 2, 2, 4}, {0, 1, 2, -2}, "local row -2 is outside"},
      {{0, 1L << 40, 2, 4}, {0, 1, 2, 2}, "bag 1 begins at id 1099511627776 and ends at id 2"},
      {{1, 2, 2, 4}, {0, 1, 2, 2}, "its bags have ids 1 to 4"},
      {{0, 2, 2, 5}, {0, 1, 2, 2}, "its bags have ids 0 to 5"},
      {{0, 2, 4}, {0, 1, 2, 2}, "bags of the lookup offsets"},
      {{0, 2, 2, 4}, {0, 1, 2}, "lookup rows"}};
  for (const Case& bad : cases) {
    for (int call = 0; call < 4; ++call) {
      for_both_kernels([&](const LookupKernel& kernel) {
        const LookupBatch batch = three_bags(bad.offsets, bad.rows);
        const Tensor<float> vectors = floats(std::vector<float>(8, 1));
        const Tensor<float> products(*stream_, batch.rows.size(), "products");
        const RowGradients sums{{*stream_, 3, "rows"}, {*stream_, 6, "sums"}};
        const auto attempt = [&] {
          if (call == 0) kernel.forward(*stream_, batch, vectors);
          if (call == 1) kernel.backward_update(*stream_, batch, vectors, {{}});
          if (call == 2) kernel.row_gradients(*stream_, batch, vectors, {sums});
          if (call == 3) kernel.weight_gradients(*stream_, batch, vectors, products);
          stream_->synchronize();
        };
        EXPECT_THAT(attempt, testing::ThrowsMessage<ShapeError>(testing::HasSubstr(bad.message)));
        EXPECT_THAT(batch.stores[0]->read(batch.stores[0]->held_rows()).weights,
                    ElementsAre(1, 2, 10, 20, 100, 200));
      });
    }
  }
}

SHARDSIM_ON_GPUS(GpuLookup);

TEST(EmulatedLookup, gives_the_same_bits_in_every_order_of_threads) {
  const std::vector<TableConfig> tables{gpu_table(3, 18, OptimizerType::RowwiseAdagrad),
                                        gpu_table(40, 30, OptimizerType::PartialRowwiseLamb)};
  RandomBatch batch = random_batch(Random(1), tables, 30);
  add_random_run(Random(2), 0, tables[0], 2 * kGpuChunkIds, batch);
  const Parts parts = on_emulator::make_parts();
  const auto run = [&](std::uint64_t seed, const LookupKernel& kernel) {
    const auto device =
        make_gpu_device(sim::make_emulated_gpu(seed), {DeviceKind::Cuda, 0}, CpuStreams::Inline);
    return train_twice(*device->create_stream("test"), kernel, tables, RowStorage::Flat, batch, 3);
  };
  const KernelResults expected = run(0, *parts.dense_kernel);
  for (std::uint64_t seed = 1; seed <= 8; ++seed) {
    SCOPED_TRACE(seed);
    expect_same_bits(run(seed, seed % 4 == 0 ? *parts.dense_kernel : *parts.fused_kernel),
                     expected);
  }
}

}  // namespace
}  // namespace shardsim
