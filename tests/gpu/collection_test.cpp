// The public class on a GPU against itself on the CPU, and which of its tables the GPU holds whole.

#include <gmock/gmock.h>

#include "shardsim/core/random.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/embeddings.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
#include "tests/gpu/gpu_test.h"
#include "tests/support/scratch_folder.h"

namespace shardsim {
namespace {

using GpuCollection = GpuTest;

EmbeddingsConfig unlike_tables() {
  EmbeddingsConfig config{
      .tables = {{"narrow", 50, 4}, {"wide", 50, 130}, {"sparse", 50, 8}, {"mch", 9, 4}}};
  config.tables[0].pooling = Pooling::Mean;
  config.tables[1].optimizer.type = OptimizerType::Adam;
  config.tables[2].storage = RowStorage::Sparse;
  config.tables[2].pooling = Pooling::None;
  config.tables[3].managed_collision = {.eviction_interval = 1};
  return config;
}

JaggedBatch batch_below(std::int64_t limit, std::int64_t step) {
  JaggedBatch batch;
  for (const TableConfig& table : unlike_tables().tables) {
    const Random random = Random(step).at(count_of(batch.keys));
    std::vector<std::vector<std::int64_t>> bags(6);
    for (std::int64_t i = 0; i < 20; ++i) {
      bags[random.at(i).below(6)].push_back(random.at(i).at(0).below(limit));
    }
    batch.add(table.name, bags);
  }
  return batch;
}

/// Each step's outputs are its gradients. Gives those of an evaluation afterwards.
std::vector<Vectors> train_three_steps(EmbeddingCollection& tables) {
  for (std::int64_t step = 0; step < 3; ++step)
    tables.backward(tables.forward(batch_below(50, step)));
  return tables.forward(batch_below(50, 0), false);
}

TEST_P(GpuCollection, trains_as_on_the_cpu_and_shares_its_checkpoints) {
  const test::ScratchFolder folder;
  const CollectionOptions options{.frozen_tables = {"narrow"}};
  EmbeddingCollection on_cpu(unlike_tables(), options);
  EmbeddingCollection on_gpu(unlike_tables(), device(), options);
  EXPECT_EQ(train_three_steps(on_gpu), train_three_steps(on_cpu));

  on_gpu.save(folder.path("from-gpu"));
  on_cpu.save(folder.path("from-cpu"));
  EmbeddingCollection loaded_on_cpu(unlike_tables(), options);
  EmbeddingCollection loaded_on_gpu(unlike_tables(), device(), options);
  loaded_on_cpu.load(folder.path("from-gpu"));
  loaded_on_gpu.load(folder.path("from-cpu"));
  const std::vector<Vectors> expected = train_three_steps(on_cpu);
  EXPECT_EQ(train_three_steps(loaded_on_cpu), expected);
  EXPECT_EQ(train_three_steps(loaded_on_gpu), expected);
}

TEST_P(GpuCollection, refuses_a_bad_batch_in_the_cpus_words_and_goes_on_unchanged) {
  const auto error_of = [](EmbeddingCollection& tables) -> std::string {
    try {
      static_cast<void>(tables.forward(batch_below(70, 0)));
    } catch (const InputError& error) {
      return error.what();
    }
    return "";
  };
  EmbeddingCollection refusing(unlike_tables());
  EmbeddingCollection on_gpu(unlike_tables(), device());
  const std::string error = error_of(on_gpu);
  EXPECT_THAT(error, testing::HasSubstr("is outside table"));
  EXPECT_EQ(error, error_of(refusing));
  EmbeddingCollection undisturbed(unlike_tables());
  EXPECT_EQ(train_three_steps(on_gpu), train_three_steps(undisturbed));
}

TEST_P(GpuCollection, runs_a_users_own_parts_on_copies) {
  CollectionOptions options;
  options.parts.kernel = std::make_shared<BagKernel>();
  options.parts.optimizer.update = [](const RowUpdate<float>& row) { row.weights[0] += 1; };
  EmbeddingCollection on_cpu(unlike_tables(), options);
  EmbeddingCollection on_gpu(unlike_tables(), device(), options);
  EXPECT_EQ(train_three_steps(on_gpu), train_three_steps(on_cpu));
}

SHARDSIM_ON_GPUS(GpuCollection);

/// Of tables of 6 MiB and 3 MiB, on a card of `card_mib`.
std::vector<bool> which_are_sparse(std::size_t card_mib, RowStorage storage) {
  EmbeddingsConfig config{.tables = {{"large", 6 << 12, 64}, {"small", 3 << 12, 64}},
                          .flat_shard_limit_bytes = 1024};
  for (TableConfig& table : config.tables) table.storage = storage;
  const auto device = make_gpu_device(sim::make_emulated_gpu(0, card_mib << 20U));
  const auto stream = device->create_stream("main");
  const auto world = make_single_rank_communicator();
  const ShardedEmbeddings tables(config, *world, *stream, {.parts = parts_for(*stream)});
  stream->synchronize();
  std::vector<bool> sparse;
  for (const auto& shard : tables.held_shards()) sparse.push_back(shard->store().sparse());
  return sparse;
}

TEST(GpuFit, tables_are_flat_by_default_while_they_fit_the_smallest_first) {
  using testing::ElementsAre;
  EXPECT_THAT(which_are_sparse(11, RowStorage::Auto), ElementsAre(false, false));
  EXPECT_THAT(which_are_sparse(10, RowStorage::Auto), ElementsAre(true, false));
  EXPECT_THAT(which_are_sparse(3, RowStorage::Auto), ElementsAre(true, true));
  EXPECT_THAT(which_are_sparse(10, RowStorage::Flat), ElementsAre(false, false));
}

TEST(GpuFit, flat_tables_that_do_not_fit_are_refused_with_the_largest_and_the_shortfall) {
  using testing::HasSubstr;
  EXPECT_THAT([] { which_are_sparse(7, RowStorage::Flat); },
              testing::ThrowsMessage<EnvironmentError>(testing::AllOf(
                  HasSubstr("is 2.0 MiB short"), HasSubstr(R"(The largest is "large")"))));
}

}  // namespace
}  // namespace shardsim
