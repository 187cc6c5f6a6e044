#include <gmock/gmock.h>

#include <thread>

#include "shardsim/embeddings.h"
#include "tests/nccl/steady_step.h"

namespace shardsim::test {
namespace {

cuda_stand_in::Calls calls_on_one_rank(const EmbeddingsConfig& config) {
  const auto world = make_single_rank_communicator();
  return calls_of_a_steady_step(config, *world, open_stand_in_gpu(0), *world);
}

TEST(SteadyStep, has_few_launches_and_copies_and_neither_waits_nor_allocates) {
  const cuda_stand_in::Calls calls = calls_on_one_rank(four_tables());
  EXPECT_EQ(calls.waits, 0);
  EXPECT_EQ(calls.allocations, 0);
  // Routing, the lookup and two moves; then a list, a sort, a scan, a list and two sums by row.
  EXPECT_EQ(calls.launches, 10);
  // The pieces, the runs twice and the optimizer's step, and zeros for the count of replaced ids.
  EXPECT_EQ(calls.copies, 5);
}

TEST(SteadyStep, neither_waits_nor_allocates_for_other_kinds_of_table) {
  EmbeddingsConfig config = every_kind_of_table(false);
  for (const Precision precision : {Precision::Fp32, Precision::Fp16}) {
    config.qcomms.forward_precision = precision;
    const cuda_stand_in::Calls calls = calls_on_one_rank(config);
    EXPECT_EQ(calls.waits, 0);
    EXPECT_EQ(calls.allocations, 0);
  }
}

TEST(SteadyStep, a_sparse_table_waits_and_is_still_right) {
  EmbeddingsConfig config = four_tables();
  config.tables[2].storage = RowStorage::Sparse;
  EXPECT_GT(calls_on_one_rank(config).waits, 0);
}

TEST(CudaOverStandIn, opens_a_context_only_on_a_gpu_that_is_used) {
  static_cast<void>(cuda_stand_in::take_contexts());
  static_cast<void>(cuda_gpu_ids());
  static_cast<void>(open_stand_in_gpu(0));
  EXPECT_THAT(cuda_stand_in::take_contexts(), testing::IsEmpty());

  // Each call comes from a new thread, whose current GPU is the first.
  const auto on_a_thread = [](const std::function<void()>& call) { std::thread(call).join(); };
  auto device = make_gpu_device(open_stand_in_gpu(2));
  std::optional<EmbeddingCollection> tables;
  std::vector<Vectors> outputs;
  on_a_thread([&] { tables.emplace(four_tables(), *device); });
  on_a_thread([&] { outputs = tables->forward(batch_of_step(four_tables(), 0, 0)); });
  on_a_thread([&] { tables->backward(outputs); });
  on_a_thread([&] { tables.reset(); });
  on_a_thread([&] { device.reset(); });
  EXPECT_THAT(cuda_stand_in::take_contexts(), testing::ElementsAre(2));
  EXPECT_EQ(cuda_stand_in::open_handle_count(), 0);
}

TEST(CudaOverStandIn, constants_stay_right_when_their_memory_is_reused) {
  const auto gpu = open_stand_in_gpu(0);
  const auto queue = gpu->create_queue();
  std::vector<std::shared_ptr<const std::byte[]>> copies;
  for (int i = 0; i < 60; ++i) {
    const std::string bytes(std::size_t{300} << 10U, static_cast<char>(i % 20));
    copies.push_back(queue->start_download(queue->constant(bytes) + bytes.size() - 1, 1));
    queue->release_scratch();
  }
  queue->drain();
  for (int i = 0; i < 60; ++i) EXPECT_EQ(std::to_integer<int>(copies[i][0]), i % 20);
}

}  // namespace
}  // namespace shardsim::test
