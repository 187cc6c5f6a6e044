// Whole training runs with a thread for each stream, which give ThreadSanitizer something to see.
#include <gtest/gtest.h>

#include <future>

#include "shardsim/comm/mpi_session.h"
#include "shardsim/core/random.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/train/dlrm.h"
#include "shardsim/train/pipeline.h"
#include "tests/mpi/job_harness.h"

namespace shardsim {
namespace {

constexpr std::int64_t kSampleCount = 8;
constexpr std::int64_t kStepCount = 7;
constexpr std::int64_t kRowCount = 40;
constexpr std::array kAllPipelines = {PipelineType::None,       PipelineType::Base,
                                      PipelineType::SparseDist, PipelineType::Prefetch,
                                      PipelineType::SemiSync,   PipelineType::Staged};

/// A table for each part that keeps something between phases.
EmbeddingsConfig varied_tables() {
  const auto table = [](const char* name, ShardingType type) {
    return TableConfig{.name = name,
                       .num_embeddings = kRowCount,
                       .embedding_dim = 8,
                       .optimizer = {.type = OptimizerType::RowwiseAdagrad, .learning_rate = 0.1F},
                       .sharding_type = type};
  };
  EmbeddingsConfig config{
      .tables = {table("mch", ShardingType::RowWise), table("mpzch", ShardingType::RowWise),
                 table("positions", ShardingType::ColumnWise),
                 table("sparse", ShardingType::TableWise), table("dense", ShardingType::RowWise),
                 table("copies", ShardingType::DataParallel)}};
  config.tables[0].managed_collision = ManagedCollisionConfig{.mch_size = 30};
  config.tables[1].managed_collision =
      ManagedCollisionConfig{.kind = CollisionKind::Mpzch, .eviction_policy = EvictionPolicy::Lru};
  config.tables[2].feature_processor = FeatureProcessorConfig{.max_length = 3};
  config.tables[2].column_sizes = {4, 4};
  config.tables[3].storage = RowStorage::Sparse;
  config.tables[4].compute_kernel = ComputeKernel::Dense;
  return config;
}

/// Every fourth one is for evaluation.
BatchIterator drawn_batches(const EmbeddingsConfig& config, Rank rank) {
  return BatchIterator([&config, rank, step = 0]() mutable -> std::optional<Batch> {
    if (++step > kStepCount) return std::nullopt;
    auto draw = [random = Random(1).at(rank).at(step), count = 0](std::int64_t end) mutable {
      return random.at(count++).below(end);
    };
    Batch batch{.training = step % 4 != 0};
    for (const TableConfig& table : config.tables) {
      std::vector<std::vector<std::int64_t>> bags(kSampleCount);
      for (std::vector<std::int64_t>& bag : bags) {
        bag.resize(draw(4));
        for (std::int64_t& id : bag) id = draw(kRowCount);
      }
      batch.features.add(table.name, bags);
    }
    for (std::int64_t sample = 0; sample < kSampleCount; ++sample) {
      batch.dense.push_back(static_cast<float>(draw(4)));
      batch.labels.push_back(static_cast<float>(draw(2)));
    }
    return batch;
  });
}

/// The logits of each step. The host waits for nothing until the end.
std::vector<std::vector<float>> train_dlrm(Communicator& world, CpuStreams streams,
                                           PipelineType type) {
  const EmbeddingsConfig config = varied_tables();
  const auto device = make_cpu_device(streams);
  const auto main = device->create_stream("main");
  ShardedEmbeddings embeddings(config, world, *main);
  Dlrm model({.dense_arch_layer_sizes = {8}, .over_arch_layer_sizes = {4, 1}}, config, 1, world,
             *main);
  const auto pipeline = make_pipeline({.type = type}, *device, *main, world, embeddings, model);
  BatchIterator batches = drawn_batches(config, world.rank());
  std::vector<Tensor<float>> tensors;
  while (pipeline->progress(batches)) tensors.push_back(model.predictions().logits);
  std::vector<std::vector<float>> logits;
  logits.reserve(tensors.size());
  for (const Tensor<float>& tensor : tensors) logits.push_back(download(*main, tensor));
  return logits;
}

void expect_threads_to_change_nothing(Communicator& world) {
  for (const PipelineType type : kAllPipelines) {
    const auto expected = train_dlrm(world, CpuStreams::Inline, type);
    EXPECT_EQ(count_of(expected), kStepCount);
    EXPECT_EQ(train_dlrm(world, CpuStreams::Threaded, type), expected)
        << "pipeline " << static_cast<int>(type);
  }
}

TEST(ThreadedTraining, gives_the_inline_result_under_every_pipeline) {
  expect_threads_to_change_nothing(*make_single_rank_communicator());
}

TEST(ThreadedTraining, of_two_models_at_once_shares_nothing) {
  const auto train = [] {
    return train_dlrm(*make_single_rank_communicator(), CpuStreams::Threaded,
                      PipelineType::SparseDist);
  };
  auto other = std::async(std::launch::async, train);
  EXPECT_EQ(train(), other.get());
}

TEST(ThreadedTraining, gives_the_inline_result_on_two_processes) {
  try {
    require_mpi();
  } catch (const EnvironmentError& error) {
    GTEST_SKIP() << error.what();
  }
  test::expect_clean(
      test::run_job(2, [] { expect_threads_to_change_nothing(start_mpi()->world()); }));
}

}  // namespace
}  // namespace shardsim
