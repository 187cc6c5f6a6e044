#include <cmath>

#include "shardsim/core/names.h"
#include "tests/api/api_support.h"

namespace shardsim::test {
namespace {

EmbeddingCollection started_from_file(const EmbeddingsConfig& config, sim::RankContext& rank,
                                      const CollectionOptions& options = {}) {
  EmbeddingCollection tables(config, rank.communicator(), rank.device(), options);
  for (const TableConfig& table : config.tables) {
    tables.load_weights(table.name, kMatrices + "f4.npy");
  }
  return tables;
}

TEST(LearningRate, holds_from_the_next_backward_for_one_table_or_all) {
  EmbeddingsConfig config{.tables = {seven_by_eight(ShardingType::RowWise, "a"),
                                     seven_by_eight(ShardingType::DataParallel, "b"),
                                     seven_by_eight(ShardingType::ColumnWise, "c")}};
  config.tables[2].compute_kernel = ComputeKernel::Dense;
  EXPECT_TRUE(sim::ranks_pass([&](sim::RankContext& rank) {
    EmbeddingCollection tables = started_from_file(config, rank);
    train_each_row(tables);
    tables.set_learning_rate(2);
    train_each_row(tables);
    tables.set_learning_rate("b", 8);
    train_each_row(tables);
    EXPECT_EQ(rows_of(tables, 0), written_matrix_less(4.5));
    EXPECT_EQ(rows_of(tables, 1), written_matrix_less(10.5));
    EXPECT_EQ(rows_of(tables, 2), written_matrix_less(4.5));
  }));
}

TEST(Frozen, a_table_stays_as_it_is_beside_one_that_learns) {
  for (int type = 0; type < count_of(names_of<ShardingType>()); ++type) {
    EmbeddingsConfig config{.tables = {seven_by_eight(static_cast<ShardingType>(type), "frozen"),
                                       seven_by_eight(static_cast<ShardingType>(type))}};
    config.tables[0].optimizer = {.type = OptimizerType::Adam, .weight_decay = 0.5};
    config.tables[0].feature_processor = {.max_length = 2};
    config.replication.sharding_group_size = type % 2 == 0 ? 2 : 0;
    const auto program = [&](sim::RankContext& rank) {
      EmbeddingCollection tables =
          started_from_file(config, rank, {.frozen_tables = {"frozen"}, .local_world_size = 2});
      train_each_row(tables);
      static_cast<void>(tables.forward(each_row()));
      tables.backward({{}, {7, 8, std::vector<float>(56, 1)}});
      EXPECT_EQ(rows_of(tables, 0), written_matrix());
      EXPECT_EQ(rows_of(tables, 1), written_matrix_less(1));
    };
    EXPECT_TRUE(sim::ranks_pass(program, {{4}})) << "sharding type " << type;
  }
}

TEST(Frozen, training_moves_no_more_bytes_than_evaluating) {
  const auto moved_bytes = [](const std::vector<std::string>& frozen, bool trains) {
    return sim::simulate({.world = {3, 3}},
                         [&](sim::RankContext& rank) {
                           EmbeddingCollection tables(
                               {.tables = {seven_by_eight(ShardingType::RowWise, "a"),
                                           seven_by_eight(ShardingType::DataParallel, "b")}},
                               rank.communicator(), rank.device(), {.frozen_tables = frozen});
                           trains ? train_each_row(tables) : static_cast<void>(rows_of(tables));
                         })
        .moved_bytes;
  };
  EXPECT_EQ(moved_bytes({"a", "b"}, true), moved_bytes({"a", "b"}, false));
  EXPECT_GT(moved_bytes({"a"}, true), moved_bytes({"a", "b"}, true));
  EXPECT_GT(moved_bytes({}, true), moved_bytes({"a"}, true));
}

TEST(Frozen, every_rank_learns_which_table_is_frozen_on_only_some) {
  const auto program = [](sim::RankContext& rank) {
    CollectionOptions options;
    if (rank.communicator().rank() == 2) options.frozen_tables = {"t"};
    EXPECT_THAT(
        [&] {
          EmbeddingCollection({.tables = {seven_by_eight()}}, rank.communicator(), rank.device(),
                              options);
        },
        is_refused_with("\"t\" is frozen on rank 2, but not on rank 0"));
  };
  EXPECT_TRUE(sim::ranks_pass(program, {{3}}));
}

TEST(Frozen, optimizer_and_collision_state_are_untouched_when_a_checkpoint_thaws_it) {
  TableConfig table = seven_by_eight();
  table.num_embeddings = 5;
  table.optimizer.type = OptimizerType::Adagrad;
  table.managed_collision = {.eviction_interval = 1};
  const ScratchFolder folder;
  EmbeddingCollection frozen({.tables = {table}}, {.frozen_tables = {"t"}});
  const std::vector<float> before = rows_of(frozen);
  for (int step = 0; step < 3; ++step) train_each_row(frozen);
  EXPECT_EQ(rows_of(frozen), before);
  frozen.save(folder.path());

  EmbeddingCollection thawed({.tables = {table}});
  EmbeddingCollection fresh({.tables = {table}});
  thawed.load(folder.path());
  for (int step = 0; step < 3; ++step) {
    train_each_row(thawed);
    train_each_row(fresh);
    EXPECT_EQ(rows_of(thawed), rows_of(fresh));
  }
  EXPECT_NE(rows_of(thawed), before);
}

TEST(Collection, goes_on_from_a_checkpoint_on_another_world_as_if_it_had_not_stopped) {
  TableConfig table = seven_by_eight();
  table.optimizer.type = OptimizerType::Adam;
  const TrainingState state{{.sample = 14, .step = 2}, {{"dense", {{2, 1}, {3, 4}}}}};
  const ScratchFolder folder;
  std::vector<float> unbroken;
  ASSERT_TRUE(sim::ranks_pass(
      [&](sim::RankContext& rank) {
        EmbeddingCollection tables = started_from_file({.tables = {table}}, rank);
        train_each_row(tables);
        tables.save(folder.path(), state);
        train_each_row(tables);
        unbroken = rows_of(tables);
      },
      {{3}, 1}));
  EXPECT_TRUE(sim::ranks_pass(
      [&](sim::RankContext& rank) {
        EmbeddingCollection tables({.tables = {table}}, rank.communicator(), rank.device());
        for (int round = 0; round < 2; ++round) {
          const RestoredState restored = tables.load(folder.path());
          EXPECT_EQ(restored.state, state);
          EXPECT_THAT(restored.warnings, testing::IsEmpty());
          train_each_row(tables);
          EXPECT_EQ(rows_of(tables), unbroken);
        }
      },
      {{1, 2, 5}}));
}

TEST(Collection, a_checkpoint_undoes_later_steps_but_not_the_learning_rate) {
  TableConfig table = seven_by_eight();
  table.storage = RowStorage::Sparse;
  const ScratchFolder folder;
  EmbeddingCollection tables({.tables = {table}, .dyadic_weights = true});
  tables.save(folder.path());
  const std::vector<float> first = rows_of(tables);
  train_each_row(tables);
  tables.set_learning_rate(4);
  tables.load(folder.path());
  EXPECT_EQ(rows_of(tables), first);
  train_each_row(tables);
  EXPECT_EQ(rows_of(tables)[9], first[9] - 4);
}

TEST(Collection, survives_a_missing_checkpoint_and_serves_nothing_of_a_damaged_one) {
  const ScratchFolder folder;
  EmbeddingCollection tables({.tables = {seven_by_eight()}});
  tables.load_weights("t", kMatrices + "f4.npy");
  EXPECT_THROW(tables.load(folder.path()), CheckpointError);
  EXPECT_THAT(
      [&] {
        tables.save(folder.path(), {.tensors = {{"dense", {{2, 2}, {1}}}}});
      },
      is_refused_with("\"dense\" has 1 values"));
  EXPECT_EQ(rows_of(tables), written_matrix());

  tables.save(folder.path());
  for (const std::string& name : folder.names()) {
    if (name.ends_with(".safetensors")) folder.write(name, "damaged");
  }
  EXPECT_THROW(tables.load(folder.path()), CheckpointError);
  EXPECT_THAT([&] { return rows_of(tables); }, is_refused_with("part of a checkpoint"));
}

TEST(Collection, warns_of_each_table_that_a_new_world_changes) {
  EmbeddingsConfig config{.tables = {seven_by_eight(), seven_by_eight(ShardingType::RowWise, "u")}};
  for (TableConfig& table : config.tables) {
    table.num_embeddings = 64;
    table.managed_collision.emplace();
  }
  const ScratchFolder folder;
  EmbeddingCollection alone(config);
  train_each_row(alone);
  alone.save(folder.path());
  EXPECT_TRUE(sim::ranks_pass(
      [&](sim::RankContext& rank) {
        EmbeddingCollection tables(config, rank.communicator(), rank.device());
        const std::vector<std::string> warnings = tables.load(folder.path()).warnings;
        for (const char* table : {"table \"t\"", "table \"u\""})
          EXPECT_THAT(warnings, testing::Contains(testing::StartsWith(table)));
      },
      {{2}, 1}));
}

TEST(Collection, refuses_a_mistaken_call_and_goes_on_working) {
  EXPECT_THAT([] { EmbeddingCollection({.tables = {seven_by_eight()}}, {.frozen_tables = {"u"}}); },
              is_refused_with("no table \"u\""));
  EXPECT_THAT([] { EmbeddingCollection({.tables = {seven_by_eight()}}, {.local_world_size = -1}); },
              is_refused_with("local_world_size"));
  EmbeddingCollection tables({.tables = {seven_by_eight()}});
  tables.load_weights("t", kMatrices + "f4.npy");
  for (const float rate : {-1.0F, std::nanf(""), HUGE_VALF}) {
    EXPECT_THAT([&] { tables.set_learning_rate(rate); }, is_refused_with("learning rate"));
  }
  static_cast<void>(tables.forward(each_row()));
  const ScratchFolder folder;
  const std::vector<float> ones(56, 1);
  EXPECT_THAT([&] { return tables.forward(each_row()); }, is_refused_with("Call backward first"));
  EXPECT_THAT([&] { tables.save(folder.path()); }, is_refused_with("Call backward first"));
  EXPECT_THAT([&] { tables.load(folder.path()); }, is_refused_with("Call backward first"));
  EXPECT_THAT([&] { tables.load_weights("t", "w"); }, is_refused_with("Call backward first"));
  EXPECT_THAT([&] { tables.backward({}); }, is_refused_with("0 gradients for 1"));
  EXPECT_THAT([&] { tables.backward({Vectors()}); }, is_refused_with("\"id\" is 0 x 0"));
  EXPECT_THAT([&] { tables.backward({{8, 7, ones}}); }, is_refused_with("its output is 7 x 8"));
  tables.backward({{7, 8, ones}});
  EXPECT_EQ(rows_of(tables), written_matrix_less(0.5));
}

TEST(Collection, trains_with_an_own_optimizer_at_the_current_rate) {
  const auto update = [](const RowUpdate<float>& row) {
    for (float& weight : row.weights) {
      weight -= row.config.learning_rate * static_cast<float>(row.step);
    }
  };
  EmbeddingsConfig config{.tables = {seven_by_eight(), seven_by_eight(ShardingType::RowWise, "u")}};
  config.tables[0].optimizer.type = OptimizerType::Lars;
  EXPECT_TRUE(sim::ranks_pass([&](sim::RankContext& rank) {
    EmbeddingCollection tables =
        started_from_file(config, rank, {.parts = {.optimizer = {OptimizerType::Lars, update}}});
    train_each_row(tables);
    tables.set_learning_rate(2);
    train_each_row(tables);
    EXPECT_EQ(rows_of(tables, 0), written_matrix_less(4.5));
    EXPECT_EQ(rows_of(tables, 1), written_matrix_less(2.5));
  }));
}

}  // namespace
}  // namespace shardsim::test
