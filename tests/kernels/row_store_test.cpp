#include "shardsim/kernels/row_store.h"

#include <gmock/gmock.h>

#include "shardsim/embedding/row_cache.h"
#include "tests/kernels/lookup_fixture.h"

namespace shardsim {
namespace {

using testing::ElementsAre;
using RowList = std::vector<std::int64_t>;

class RowStoreTest : public LookupFixture {
 protected:
  static TableConfig stored_as(RowStorage storage, TableConfig table) {
    table.storage = storage;
    return table;
  }
};

TEST_F(RowStoreTest, a_shard_starts_as_its_part_of_the_table) {
  for (const RowStorage storage : {RowStorage::Flat, RowStorage::Sparse}) {
    for (const Precision precision : {Precision::Fp32, Precision::Fp16}) {
      TableConfig table = stored_as(storage, table_of(100, 9, OptimizerType::PartialRowwiseAdam));
      table.data_type = precision;
      RowStore store(*stream, config, table, {40, 60}, {4, 7});
      std::vector<float> expected(3);
      InitialWeights(config, table).fill(45, 4, expected);
      EXPECT_EQ(store.read(RowList{5}).weights, expected);
      store.hold(RowList{5});
      const RowValues values = store.read(RowList{5});
      EXPECT_EQ(values.weights, expected);
      EXPECT_THAT(values.momentum1, ElementsAre(0, 0, 0));
      EXPECT_THAT(values.exp_avg_sq, ElementsAre(0));
    }
  }
}

TEST_F(RowStoreTest, holds_the_state_that_its_optimizer_needs) {
  std::vector<RowList> widths;
  for (const OptimizerType type : values_of<OptimizerType>()) {
    const auto store = whole_store(table_of(2, 5, type));
    widths.push_back({store->momentum1_width(), store->exp_avg_sq_width()});
  }
  EXPECT_EQ(widths,
            (std::vector<RowList>{{0, 0}, {5, 0}, {1, 0}, {5, 5}, {5, 1}, {5, 5}, {5, 1}, {5, 0}}));
}

TEST_F(RowStoreTest, reset_undoes_a_write_and_spares_other_rows) {
  for (const RowStorage storage : {RowStorage::Flat, RowStorage::Sparse}) {
    const auto store = whole_store(stored_as(storage, table_of(9, 1, OptimizerType::Adam)));
    const float first = store->read(RowList{7}).weights[0];
    store->write({.rows = {7, 2}, .weights = {1, 2}, .momentum1 = {3, 4}, .exp_avg_sq = {5, 6}});
    EXPECT_THAT(store->read(RowList{2, 7}).exp_avg_sq, ElementsAre(6, 5));
    store->reset(RowList{7, 8});
    const RowValues values = store->read(RowList{2, 7});
    EXPECT_THAT(values.weights, ElementsAre(2, first));
    EXPECT_THAT(values.momentum1, ElementsAre(4, 0));
    EXPECT_THAT(values.exp_avg_sq, ElementsAre(6, 0));
  }
}

TEST_F(RowStoreTest, fp16_rounds_written_weights_but_not_state) {
  TableConfig table = table_of(1, 1, OptimizerType::Adagrad);
  table.data_type = Precision::Fp16;
  const auto store = whole_store(table);
  store->write({.rows = {0}, .weights = {1.0009F}, .momentum1 = {1.0009F}});
  EXPECT_THAT(store->read(RowList{0}).weights, ElementsAre(1 + 0x1p-10F));
  EXPECT_THAT(store->read(RowList{0}).momentum1, ElementsAre(1.0009F));
}

TEST_F(RowStoreTest, auto_storage_is_flat_up_to_the_limit_with_state_counted) {
  config.flat_shard_limit_bytes = 200;
  EXPECT_EQ(whole_store(table_of(10, 4, OptimizerType::RowwiseAdagrad))->held_row_count(), 10);
  EXPECT_EQ(whole_store(table_of(11, 4, OptimizerType::RowwiseAdagrad))->held_row_count(), 0);
  EXPECT_THAT(whole_store(table_of(3, 4))->held_rows(), ElementsAre(0, 1, 2));
  for (const std::int64_t row_count : {25, 26}) {
    TableConfig halves = table_of(row_count, 4);
    halves.data_type = Precision::Fp16;
    EXPECT_EQ(whole_store(halves)->held_row_count(), row_count == 25 ? 25 : 0);
  }
}

TEST_F(RowStoreTest, a_cache_keeps_its_share_of_the_latest_rows_or_one_whole_batch) {
  TableConfig table = table_of(12, 4);
  table.cache_load_factor = 0.25;
  const auto backing = whole_store(table);
  RowCache cache(*stream, config, table, {0, 12}, {0, 4});
  const auto held_after = [&](const RowList& batch) {
    cache.install(cache.prefetch(batch, *backing), *backing);
    return cache.store()->held_rows();
  };
  EXPECT_THAT(held_after({0, 1, 2}), ElementsAre(0, 1, 2));
  EXPECT_THAT(held_after({0, 7}), ElementsAre(0, 2, 7));
  EXPECT_THAT(held_after({3, 4, 5, 6}), ElementsAre(3, 4, 5, 6));
  EXPECT_THAT(held_after({3}), ElementsAre(3, 5, 6));
}

TEST_F(RowStoreTest, a_sparse_store_keeps_its_rows_as_it_grows) {
  const auto store = whole_store(table_of(std::int64_t{1} << 44, 1, OptimizerType::Adam));
  EXPECT_EQ(store->read(RowList{3}).weights.size(), 1U);
  EXPECT_EQ(store->held_row_count(), 0);
  RowList rows;
  std::vector<float> values;
  for (std::int64_t i = 0; i < 3000; ++i) {
    // All alike in their low 32 bits.
    rows.push_back(i << 32);
    values.push_back(static_cast<float>(i));
  }
  store->write({rows, values, values, values});
  EXPECT_EQ(store->held_rows(), rows);
  const RowValues read = store->read(rows);
  EXPECT_EQ(read.weights, values);
  EXPECT_EQ(read.momentum1, values);
  EXPECT_EQ(read.exp_avg_sq, values);
}

TEST_F(RowStoreTest, a_large_flat_store_is_aligned_for_huge_pages) {
  const auto store = whole_store(table_of(4097, 128));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(store->accessor().weights) % (2U << 20U), 0U);
}

TEST_F(RowStoreTest, flat_storage_beyond_the_machine_names_the_table_and_the_remedy) {
  for (const std::int64_t row_count : {std::int64_t{1} << 40, std::int64_t{1} << 62}) {
    EXPECT_THAT([&] { whole_store(stored_as(RowStorage::Flat, table_of(row_count, 128))); },
                testing::ThrowsMessage<EnvironmentError>(testing::AllOf(
                    testing::HasSubstr("\"item\""), testing::HasSubstr("storage = \"sparse\""))));
  }
}

TEST_F(RowStoreTest, bad_rows_and_sizes_are_refused_before_anything_changes) {
  for (const RowStorage storage : {RowStorage::Flat, RowStorage::Sparse}) {
    const auto store = whole_store(stored_as(storage, table_of(4, 1, OptimizerType::Adam)));
    store->write({{0}, {7}, {7}, {7}});
    EXPECT_THROW(static_cast<void>(store->read(RowList{4})), ShapeError);
    EXPECT_THROW(static_cast<void>(store->read(RowList{kNoRow})), ShapeError);
    EXPECT_THROW(store->reset(RowList{0, 4}), ShapeError);
    EXPECT_THROW(store->hold(RowList{-2}), ShapeError);
    EXPECT_THROW(store->write({{0, 4}, {1, 1}, {1, 1}, {1, 1}}), ShapeError);
    EXPECT_THROW(store->write({{0}, {}, {1}, {1}}), ShapeError);
    EXPECT_THROW(store->write({{0}, {1}, {}, {1}}), ShapeError);
    EXPECT_THROW(store->write({{0}, {1}, {1}, {}}), ShapeError);
    EXPECT_THAT(store->read(RowList{0}).weights, ElementsAre(7));
  }
  EXPECT_THROW(RowStore(*stream, config, table_of(4, 1), {3, 2}, {0, 1}), ShapeError);
}

}  // namespace
}  // namespace shardsim
