// Values worked by hand, which hold whatever the oracle says.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/embeddings.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Eight rows of one column, each of which starts at 2.
TableConfig twos(const std::string& name = "t") {
  return {.name = name,
          .num_embeddings = 8,
          .embedding_dim = 1,
          .weight_init_min = 2.0F,
          .weight_init_max = 2.0F,
          .sharding_type = ShardingType::RowWise};
}

JaggedBatch bags_of(const std::vector<std::vector<std::int64_t>>& bags,
                    const std::vector<std::vector<float>>& weights = {}) {
  JaggedBatch batch;
  batch.add("t", bags, weights);
  return batch;
}

Vectors column(const std::vector<float>& values) { return {count_of(values), 1, values}; }

sim::RuntimeReport on_two_ranks(const TableConfig& table,
                                const std::function<void(EmbeddingCollection&)>& program) {
  return sim::simulate({.world = {2, 2}}, [&](sim::RankContext& rank) {
    EmbeddingCollection collection({.tables = {table}}, rank.communicator(), rank.device());
    program(collection);
  });
}

TEST(EmbeddingBagCollection, sums_weighted_rows_and_trains_a_repeated_row_once) {
  TableConfig table = twos();
  table.weighted = true;
  table.optimizer = {.type = OptimizerType::Adagrad, .learning_rate = 1};
  EmbeddingBagCollection collection({.tables = {table}});
  EXPECT_THAT(collection.forward(bags_of({{1, 1}, {}, {7}}, {{1, 3}, {}, {0.5F}})),
              ElementsAre(column({8, 0, 1})));
  collection.backward({column({1, 5, -1})});
  EXPECT_THAT(collection.forward(bags_of({{1}, {7}, {0}}, {{1}, {1}, {1}}), false),
              ElementsAre(column({1, 3, 2})));
}

TEST(EmbeddingBagCollection, keeps_the_configs_order_and_names_shared_features) {
  TableConfig mean = twos("mean");
  mean.pooling = Pooling::Mean;
  mean.feature_names = {"t"};
  mean.sharding_type = ShardingType::DataParallel;
  EmbeddingBagCollection collection({.tables = {mean, twos()}});
  EXPECT_THAT(collection.forward(bags_of({{0, 1, 2}}), false),
              ElementsAre(column({2}), column({6})));
  EXPECT_EQ(collection.index_of("t@t"), 1);
  EXPECT_THROW(static_cast<void>(collection.index_of("t")), InputError);
}

TEST(EmbeddingBagCollection, divides_a_mean_once_when_a_bag_spans_ranks) {
  TableConfig table = twos();
  table.pooling = Pooling::Mean;
  const auto report = on_two_ranks(table, [](EmbeddingCollection& collection) {
    EXPECT_THAT(collection.forward(bags_of({{0, 4}, {}})), ElementsAre(column({2, 0})));
    collection.backward({column({4, 4})});
    EXPECT_THAT(collection.forward(bags_of({{0}, {4}}), false), ElementsAre(column({1, 1})));
  });
  EXPECT_EQ(report.finished_ranks, 2);
}

TEST(EmbeddingBagCollection, counts_positions_before_the_split_and_averages_their_gradient) {
  TableConfig table = twos();
  table.optimizer.learning_rate = 0;
  table.feature_processor = {.max_length = 2, .truncate = true, .learning_rate = 1};
  const auto report = on_two_ranks(table, [](EmbeddingCollection& collection) {
    EXPECT_THAT(collection.forward(bags_of({{0, 4, 5}, {4}})), ElementsAre(column({4, 2})));
    collection.backward({column({1, 1})});
    // The weights are now 1 - 4 and 1 - 2.
    EXPECT_THAT(collection.forward(bags_of({{0, 4}, {4}}), false), ElementsAre(column({-8, -6})));
  });
  EXPECT_EQ(report.finished_ranks, 2);
}

TEST(EmbeddingCollection, gives_a_vector_per_id_and_sums_the_gradients_of_repeats) {
  TableConfig table = twos();
  table.pooling = Pooling::None;
  table.use_index_dedup = true;
  const auto report = on_two_ranks(table, [](EmbeddingCollection& collection) {
    EXPECT_EQ(collection.forward(bags_of({{7, 0}, {7}})).at(0).count, 3);
    collection.backward({column({2, 8, 4})});
    EXPECT_THAT(collection.forward(bags_of({{7, 1, 0, 7}}), false),
                ElementsAre(column({-1, 2, -2, -1})));
  });
  EXPECT_EQ(report.finished_ranks, 2);
}

TEST(EmbeddingCollection, names_a_bad_id_and_goes_on_working) {
  EmbeddingCollection collection({.tables = {twos()}});
  for (const std::int64_t id : {8, -1}) {
    EXPECT_THAT(
        [&] {
          return collection.forward(bags_of({{1}, {2, id}}));
        },
        ThrowsMessage<InputError>(
            AllOf(HasSubstr("feature \"t\", sample 1"), HasSubstr("id " + std::to_string(id)))));
  }
  EXPECT_THAT(collection.forward(bags_of({{1}})), ElementsAre(column({2})));
}

TEST(EmbeddingCollection, refuses_a_bad_id_before_any_collective) {
  const auto report = on_two_ranks(twos(), [](EmbeddingCollection& collection) {
    static_cast<void>(collection.forward(bags_of({{8}})));
  });
  ASSERT_TRUE(report.failure);
  EXPECT_THROW(std::rethrow_exception(report.failure->error), InputError);
  const auto constructed = on_two_ranks(twos(), [](EmbeddingCollection& /*unused*/) {});
  EXPECT_EQ(report.matched_collectives, constructed.matched_collectives);
}

TEST(EmbeddingCollection, names_both_lengths_of_an_overlong_bag) {
  TableConfig table = twos();
  table.feature_processor = {.max_length = 2};
  EmbeddingCollection collection({.tables = {table}});
  EXPECT_THAT(
      [&] {
        return collection.forward(bags_of({{1, 2, 3}}));
      },
      ThrowsMessage<InputError>(
          AllOf(HasSubstr("\"t\""), HasSubstr("3 ids"), HasSubstr("max_length 2"))));
}

TEST(EmbeddingCollection, refuses_a_batch_without_a_feature_or_its_weights) {
  TableConfig weighted = twos();
  weighted.weighted = true;
  for (const TableConfig& table : {twos("other"), weighted}) {
    EmbeddingCollection collection({.tables = {table}});
    EXPECT_THROW(static_cast<void>(collection.forward(bags_of({{1}}))), InputError);
    EXPECT_THROW(collection.backward({column({1})}), InputError);
  }
}

TEST(ShardedEmbeddings, a_batch_left_on_the_host_is_a_misplacement) {
  const auto report = sim::simulate({.world = {1, 1}}, [](sim::RankContext& rank) {
    const auto main = rank.device().create_stream("main");
    ShardedEmbeddings embeddings({.tables = {twos()}}, rank.communicator(), *main);
    static_cast<void>(
        embeddings.start_splits(*main, KeyedJaggedTensor::on_host(bags_of({{1}})), {}));
  });
  ASSERT_TRUE(report.failure);
  EXPECT_EQ(report.failure->kind, sim::FailureKind::Misplacement);
  EXPECT_THAT(report.failure->message, AllOf(HasSubstr("batch ids"), HasSubstr("host")));
}

TEST(ShardedEmbeddings, refuses_phases_out_of_order) {
  const auto report = sim::simulate({.world = {1, 1}}, [](sim::RankContext& rank) {
    const auto main = rank.device().create_stream("main");
    ShardedEmbeddings embeddings({.tables = {twos()}}, rank.communicator(), *main);
    const auto context = embeddings.start_splits(*main, {}, {});
    EXPECT_THROW(embeddings.lookup(*main, *context), InvariantError);
  });
  EXPECT_EQ(report.finished_ranks, 1);
}

TEST(ShardedEmbeddings, ranks_that_plan_differently_are_named_with_the_table_and_both_counts) {
  const auto report = sim::simulate({.world = {2, 2}}, [](sim::RankContext& rank) {
    TableConfig table = twos();
    table.embedding_dim = 3 + rank.communicator().rank();
    EmbeddingCollection collection({.tables = {table}}, rank.communicator(), rank.device());
    static_cast<void>(collection.forward(bags_of({{1}})));
  });
  ASSERT_TRUE(report.failure);
  EXPECT_EQ(report.failure->kind, sim::FailureKind::CollectiveMismatch);
  EXPECT_EQ(report.failure->table, "t");
  EXPECT_THAT(report.failure->ranks, testing::UnorderedElementsAre(0, 1));
  EXPECT_THAT(report.failure->message, AllOf(HasSubstr("3"), HasSubstr("4")));
}

}  // namespace
}  // namespace shardsim
