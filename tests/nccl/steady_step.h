#pragma once

#include <gtest/gtest.h>

#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
#include "tests/stand_ins/cuda_runtime.h"

// Training on the real CUDA device and queues, over the stand-in runtime and with emulated kernels.
namespace shardsim::test {

inline std::shared_ptr<Gpu> open_stand_in_gpu(std::int32_t index) {
  sim::set_foreign_launcher(cuda_stand_in::launch);
  return open_cuda_gpu(index, on_emulator::kernels);
}

inline EmbeddingsConfig four_tables() {
  EmbeddingsConfig config;
  for (const char* name : {"a", "b", "c", "d"}) config.tables.push_back({name, 1000, 32});
  return config;
}

inline EmbeddingsConfig every_kind_of_table(bool splits_rows) {
  EmbeddingsConfig config = four_tables();
  config.tables.push_back({"e", 1000, 4});
  config.tables[0].pooling = Pooling::Mean;
  config.tables[0].sharding_type = ShardingType::TableWise;
  config.tables[1].pooling = Pooling::None;
  config.tables[1].sharding_type = splits_rows ? ShardingType::RowWise : ShardingType::ColumnWise;
  config.tables[2].sharding_type = ShardingType::DataParallel;
  // Its rate is 0, since a GPU sums these gradients in another order.
  config.tables[3].feature_processor = {.max_length = 8, .learning_rate = 0};
  config.tables[3].sharding_type = ShardingType::ColumnWise;
  config.tables[4].bounds_check = BoundsCheck::Modulo;
  config.tables[4].sharding_type = ShardingType::RowWise;
  return config;
}

/// Ten batches take turns, each with other ids in bags of other lengths. A step is steady once its
/// sizes have been seen, since a tensor of a new size class needs a new block.
inline JaggedBatch batch_of_step(const EmbeddingsConfig& config, std::int64_t step, Rank rank) {
  JaggedBatch batch;
  for (const TableConfig& table : config.tables) {
    const Random random = Random(step % 10).at(rank).at(count_of(batch.keys));
    const std::int64_t range = table.bounds_check == BoundsCheck::Modulo ? 5000 : 1000;
    std::vector<std::vector<std::int64_t>> bags(32);
    for (std::int64_t i = 0; i < 128; ++i) {
      bags[i / 8 * 2 + random.at(i).below(2)].push_back(random.at(i).at(0).below(range));
    }
    batch.add(table.name, bags);
  }
  return batch;
}

/// Trains with each step's outputs as its gradients, and gives the last. `before` comes once a
/// step's batch is on the device, and `after` once all its work is enqueued.
inline std::vector<float> train_steps(const EmbeddingsConfig& config, Communicator& world,
                                      Device& device, std::int64_t step_count,
                                      const std::function<void()>& before,
                                      const std::function<void()>& after) {
  const auto stream = device.create_stream("main");
  ShardedEmbeddings embeddings(config, world, *stream, {.parts = parts_for(*stream)});
  Tensor<float> last;
  for (std::int64_t step = 0; step < step_count; ++step) {
    const auto batch =
        KeyedJaggedTensor::on_host(batch_of_step(config, step, world.rank())).to(*stream);
    before();
    const auto context = embeddings.start_splits(*stream, batch, {step});
    embeddings.distribute_ids(*stream, *context);
    embeddings.lookup(*stream, *context);
    last = embeddings.distribute_output(*stream, *context).values;
    embeddings.backward(*stream, *context, last);
    after();
  }
  return download(*stream, last);
}

/// The most of each kind in a step after the first few. The result must be the CPU's, which is
/// trained over `cpu_world`.
inline cuda_stand_in::Calls calls_of_a_steady_step(const EmbeddingsConfig& config,
                                                   Communicator& world, std::shared_ptr<Gpu> gpu,
                                                   Communicator& cpu_world) {
  constexpr std::int64_t kSteps = 40;
  constexpr std::int64_t kFirstSteadyStep = 30;
  std::int64_t step = 0;
  cuda_stand_in::Calls most;
  const auto count = [&] {
    const cuda_stand_in::Calls own = cuda_stand_in::take_calls();
    if (step++ < kFirstSteadyStep) return;
    most = {std::max(most.launches, own.launches), std::max(most.copies, own.copies),
            std::max(most.waits, own.waits), std::max(most.allocations, own.allocations)};
  };
  // Without a thread, a step's calls are made by the time that it is enqueued.
  const auto device = make_gpu_device(std::move(gpu), {DeviceKind::Cuda, 0}, CpuStreams::Inline);
  const std::vector<float> actual = train_steps(
      config, world, *device, kSteps, [] { static_cast<void>(cuda_stand_in::take_calls()); },
      count);
  const std::vector<float> expected = train_steps(
      config, cpu_world, *make_cpu_device(), kSteps, [] {}, [] {});
  EXPECT_FALSE(expected.empty());
  EXPECT_TRUE(actual == expected);
  return most;
}

}  // namespace shardsim::test
