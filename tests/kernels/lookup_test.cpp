// The lookup kernels on hand-worked values, and on operands that they must refuse.

#include <gmock/gmock.h>

#include <limits>
#include <set>

#include "tests/kernels/lookup_fixture.h"

namespace shardsim {
namespace {

using testing::ElementsAre;

/// Keeps the last work instead of running it.
class HoldingStream final : public Stream {
 public:
  [[nodiscard]] DeviceId device() const override { return {}; }
  std::shared_ptr<Allocation> allocate(std::size_t size_bytes, const char* label) override {
    return allocate_host(size_bytes, label);
  }
  void enqueue(Work work) override { held = std::move(work); }
  std::shared_ptr<Event> record() override { return nullptr; }
  void wait(const std::shared_ptr<Event>& /*event*/, const char* /*label*/) override {}
  void synchronize(const std::shared_ptr<Event>& /*event*/) override {}

  Work held;
};

std::set<Allocation*> allocations_in(const std::vector<Region>& regions) {
  std::set<Allocation*> allocations;
  for (const Region& region : regions) allocations.insert(region.allocation);
  return allocations;
}

class LookupTest : public LookupFixture {
 protected:
  /// Rows (1, 2), (10, 20), (100, 200) and (1000, 2000), read by three pooled bags, a weighted bag
  /// and a sequence of two. No run reads the first store, the first offset or the first id.
  LookupBatch worked_batch() {
    const auto store = whole_store(table_of(4, 2));
    store->write({.rows = {0, 1, 2, 3}, .weights = {1, 2, 10, 20, 100, 200, 1000, 2000}});
    return {
        .stores = {whole_store(table_of(0, 3)), store},
        .runs = {{.store = 1, .bags = {1, 4}, .ids = {1, 5}, .vector_stride = 3},
                 {.store = 1, .bags = {4, 5}, .ids = {5, 8}, .weighted = true, .vector_offset = 8},
                 {.store = 1,
                  .ids = {8, 10},
                  .pooled = false,
                  .vector_offset = 10,
                  .vector_stride = 2}},
        .offsets = integers({99, 1, 3, 3, 5, 8}),
        .rows = integers({99, 0, 1, 1, 1, 2, kNoRow, 0, kNoRow, 2}),
        .weights = floats({9, 9, 9, 9, 9, 0.5, 9, -2})};
  }

  Tensor<float> worked_gradients() { return floats({1, 2, 9, 9, 9, 9, 3, 4, 8, 6, 9, 9, 1, 1}); }
  Tensor<float> sevens(std::int64_t size) { return floats(std::vector<float>(size, 7)); }

  std::vector<RowGradients> worked_results() {
    return {{}, {.rows = integers({7, 7, 7, 7}), .vectors = sevens(8)}};
  }

  /// Expects a ShapeError that says `text`. A stream that has failed is of no more use.
  void expect_refused(const char* text, const std::function<void(Stream&)>& launch) {
    const auto doomed = device->create_stream("doomed");
    const auto launch_and_wait = [&] {
      launch(*doomed);
      doomed->synchronize();
    };
    EXPECT_THAT(launch_and_wait, testing::ThrowsMessage<ShapeError>(testing::HasSubstr(text)));
  }

  void expect_batch_refused(const char* text, const std::function<void(LookupBatch&)>& spoil) {
    for (const auto& kernel : {make_cpu_fused_kernel(), make_cpu_dense_kernel()}) {
      LookupBatch batch = worked_batch();
      spoil(batch);
      const Tensor<float> vectors = sevens(14);
      const Tensor<float> per_id = sevens(batch.rows.size());
      const std::vector<RowGradients> results = worked_results();
      expect_refused(text, [&](Stream& on) { kernel->forward(on, batch, vectors); });
      expect_refused(text, [&](Stream& on) {
        kernel->backward_update(on, batch, vectors, {{}, {}});
      });
      expect_refused(text, [&](Stream& on) { kernel->row_gradients(on, batch, vectors, results); });
      expect_refused(text,
                     [&](Stream& on) { kernel->weight_gradients(on, batch, vectors, per_id); });
      EXPECT_THAT(download(*stream, vectors), testing::Each(7));
      EXPECT_THAT(batch.stores[1]->read(std::vector<std::int64_t>{0}).weights, ElementsAre(1, 2));
    }
  }
};

TEST_F(LookupTest, forward_writes_each_vector_and_nothing_between) {
  for_each_kernel([&](const LookupKernel& kernel) {
    const Tensor<float> output = sevens(15);
    kernel.forward(*stream, worked_batch(), output);
    EXPECT_THAT(download(*stream, output),
                ElementsAre(11, 22, 7, 0, 0, 7, 20, 40, 48, 96, 0, 0, 100, 200, 7));
  });
}

TEST_F(LookupTest, row_gradients_are_summed_sorted_and_padded) {
  for_each_kernel([&](const LookupKernel& kernel) {
    const std::vector<RowGradients> results = worked_results();
    kernel.row_gradients(*stream, worked_batch(), worked_gradients(), results);
    EXPECT_THAT(download(*stream, results[1].rows), ElementsAre(0, 1, 2, kNoRow));
    EXPECT_THAT(download(*stream, results[1].vectors), ElementsAre(-15, -10, 7, 10, 5, 4, 0, 0));
  });
}

TEST_F(LookupTest, an_update_divides_each_sum_and_leaves_other_rows) {
  for_each_kernel([&](const LookupKernel& kernel) {
    const LookupBatch batch = worked_batch();
    kernel.backward_update(*stream, batch, worked_gradients(),
                           {{}, {.optimizer = {.learning_rate = 4}, .gradient_divisor = 2}});
    EXPECT_THAT(batch.stores[1]->read(batch.stores[1]->held_rows()).weights,
                ElementsAre(31, 22, -4, 0, 90, 192, 1000, 2000));
  });
}

TEST_F(LookupTest, weight_gradients_cover_only_weighted_runs) {
  for_each_kernel([&](const LookupKernel& kernel) {
    const Tensor<float> result = sevens(10);
    kernel.weight_gradients(*stream, worked_batch(), worked_gradients(), result);
    EXPECT_THAT(download(*stream, result), ElementsAre(7, 7, 7, 7, 7, 2000, 0, 20, 7, 7));
  });
}

TEST_F(LookupTest, a_shard_without_rows_gives_zeros) {
  for_each_kernel([&](const LookupKernel& kernel) {
    for (const RowStorage storage : {RowStorage::Flat, RowStorage::Sparse}) {
      TableConfig table = table_of(0, 2, OptimizerType::Adam);
      table.storage = storage;
      LookupBatch batch = sequence_batch(whole_store(table), {kNoRow});
      batch.runs.push_back({.weighted = true});
      const Tensor<float> vectors = sevens(2);
      kernel.backward_update(*stream, batch, vectors, {{.optimizer = table.optimizer}});
      kernel.row_gradients(*stream, batch, vectors, {RowGradients{}});
      kernel.forward(*stream, batch, vectors);
      EXPECT_THAT(download(*stream, vectors), ElementsAre(0, 0));
    }
  });
}

TEST_F(LookupTest, a_table_of_five_billion_rows_costs_the_rows_touched) {
  constexpr std::int64_t kHigh = (std::int64_t{1} << 32) + 5;
  for_each_kernel([&](const LookupKernel& kernel) {
    config.dyadic_weights = true;
    const auto store = whole_store(table_of(5'000'000'000, 1));
    const std::vector<std::int64_t> rows{kHigh, 5, 4'999'999'999, kHigh};
    const std::vector<float> first = store->read(rows).weights;
    const LookupBatch batch = sequence_batch(store, rows);
    const Tensor<float> vectors = floats({2, 4, 8, 16});
    kernel.backward_update(*stream, batch, vectors, {UpdateStep{}});
    kernel.forward(*stream, batch, vectors);
    EXPECT_THAT(download(*stream, vectors),
                ElementsAre(first[0] - 9, first[1] - 2, first[2] - 4, first[0] - 9));
    EXPECT_THAT(store->held_rows(), ElementsAre(5, kHigh, 4'999'999'999));
  });
}

TEST_F(LookupTest, work_declares_what_it_touches) {
  const auto kernel = make_cpu_fused_kernel();
  HoldingStream holder;
  LookupBatch batch = worked_batch();
  const Tensor<float> vectors = sevens(14);
  const Tensor<float> per_id = sevens(10);
  const std::vector<RowGradients> results = worked_results();
  const auto expect_declared = [&](std::vector<Region> reads, const std::vector<Region>& writes) {
    reads.insert(reads.end(),
                 {batch.offsets.region(), batch.rows.region(), batch.weights.region()});
    EXPECT_EQ(allocations_in(holder.held.reads), allocations_in(reads));
    EXPECT_EQ(allocations_in(holder.held.writes), allocations_in(writes));
  };
  const Region flat = batch.stores[1]->region();
  kernel->forward(holder, batch, vectors);
  expect_declared({flat}, {vectors.region()});
  kernel->backward_update(holder, batch, vectors, {{}, {}});
  expect_declared({vectors.region()}, {flat});
  kernel->row_gradients(holder, batch, vectors, results);
  expect_declared({vectors.region()}, {{}, results[1].rows.region(), results[1].vectors.region()});
  kernel->weight_gradients(holder, batch, vectors, per_id);
  expect_declared({flat, vectors.region()}, {per_id.region()});

  batch.stores[1] = whole_store(table_of(5'000'000'000, 2));
  kernel->forward(holder, batch, vectors);
  expect_declared({}, {batch.stores[1]->region(), vectors.region()});
}

TEST_F(LookupTest, rows_are_made_by_the_work_which_keeps_its_stores_alive) {
  HoldingStream holder;
  LookupBatch batch = sequence_batch(whole_store(table_of(5'000'000'000, 1)), {3});
  const Tensor<float> output = sevens(1);
  make_cpu_fused_kernel()->forward(holder, batch, output);
  const std::weak_ptr<RowStore> store = batch.stores[0];
  batch.stores.clear();
  batch.runs.clear();
  ASSERT_FALSE(store.expired());
  EXPECT_EQ(store.lock()->held_row_count(), 0);
  holder.held.run();
  EXPECT_THAT(store.lock()->held_rows(), ElementsAre(3));
}

TEST_F(LookupTest, runs_must_lie_within_the_batch) {
  expect_batch_refused("reads store 2", [](auto& batch) { batch.runs[2].store = 2; });
  expect_batch_refused("reads store -1", [](auto& batch) { batch.runs[2].store = -1; });
  expect_batch_refused("lookup rows", [](auto& batch) { batch.runs[2].ids = {9, 11}; });
  expect_batch_refused("lookup rows", [](auto& batch) { batch.runs[2].ids = {9, 8}; });
  expect_batch_refused("lookup weights", [](auto& batch) { batch.runs[2].weighted = true; });
  expect_batch_refused("lookup offsets", [](auto& batch) { batch.runs[1].bags = {5, 6}; });
  expect_batch_refused("without bags", [](auto& batch) { batch.runs[1].bags = {4, 4}; });
}

TEST_F(LookupTest, vectors_must_lie_apart_within_their_tensor) {
  expect_batch_refused("do not fit", [](auto& batch) { batch.runs[2].vector_offset = 11; });
  expect_batch_refused("do not fit", [](auto& batch) { batch.runs[2].vector_offset = -1; });
  expect_batch_refused("do not fit", [](auto& batch) { batch.runs[2].vector_stride = 1; });
  expect_batch_refused("do not fit", [](auto& batch) {
    batch.runs[0].vector_stride = std::numeric_limits<std::int64_t>::max();
  });
}

TEST_F(LookupTest, bags_must_tile_their_run) {
  expect_batch_refused("its bags have ids 1 to 5", [](auto& batch) { batch.runs[0].ids = {2, 5}; });
  expect_batch_refused("its bags have ids 5 to 8", [](auto& batch) { batch.runs[1].ids = {5, 7}; });
  expect_batch_refused("bag 2 begins at id 50 and ends at id 3", [&](auto& batch) {
    batch.offsets = integers({99, 1, 50, 3, 5, 8});
  });
}

TEST_F(LookupTest, rows_must_lie_within_their_shard) {
  expect_batch_refused("table \"item\": local row 4 is outside a shard of 4 rows",
                       [&](auto& batch) {
                         batch.rows = integers({0, 0, 0, 0, 0, 0, 0, 0, 0, 4});
                       });
  expect_batch_refused("local row -2", [&](auto& batch) {
    batch.rows = integers({0, 0, 0, 0, 0, 0, 0, 0, 0, -2});
  });
}

TEST_F(LookupTest, steps_and_results_must_match_the_stores) {
  const auto kernel = make_cpu_fused_kernel();
  const LookupBatch batch = worked_batch();
  const Tensor<float> vectors = worked_gradients();
  const auto refuses_steps = [&](const char* text, const std::vector<UpdateStep>& steps) {
    expect_refused(text, [&](Stream& on) { kernel->backward_update(on, batch, vectors, steps); });
  };
  const auto refuses_results = [&](const char* text, const std::vector<RowGradients>& results) {
    expect_refused(text, [&](Stream& on) { kernel->row_gradients(on, batch, vectors, results); });
  };
  refuses_steps("update steps", {UpdateStep{}});
  refuses_steps("state that lars needs", {{}, {.optimizer = {.type = OptimizerType::Lars}}});
  refuses_results("row gradient results", {});
  refuses_results("rows of row gradients", {{}, {integers({0, 0, 0}), sevens(6)}});
  refuses_results("vectors of row gradients", {{}, {integers({0, 0, 0, 0}), sevens(7)}});
  expect_refused("weight gradients",
                 [&](Stream& on) { kernel->weight_gradients(on, batch, vectors, sevens(9)); });
}

}  // namespace
}  // namespace shardsim
