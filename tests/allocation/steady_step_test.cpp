// A program of its own, since it replaces operator new.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

#include "shardsim/comm/matching.h"
#include "shardsim/core/random.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"

namespace {

std::atomic<std::int64_t> allocation_count = 0;
std::atomic<std::size_t> allocated_bytes = 0;

void* counted_block(std::size_t size_bytes, std::size_t alignment) {
  ++allocation_count;
  allocated_bytes += size_bytes;
  void* const block = std::aligned_alloc(alignment, (size_bytes / alignment + 1) * alignment);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

}  // namespace

void* operator new(std::size_t size) { return counted_block(size, alignof(std::max_align_t)); }
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept try {
  return operator new(size);
} catch (const std::bad_alloc&) {
  return nullptr;
}
void* operator new(std::size_t size, std::align_val_t alignment) {
  return counted_block(size, static_cast<std::size_t>(alignment));
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*size*/) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*size*/, std::align_val_t /*alignment*/) noexcept {
  std::free(block);
}

namespace shardsim {
namespace {

/// Rank 0 of two. Its peer has the same batch, and sends zeros for vectors.
class MirroredPair final : public Communicator {
 public:
  [[nodiscard]] Rank rank() const override { return 0; }
  [[nodiscard]] std::int32_t size() const override { return 2; }

  void enqueue(Stream& /*stream*/, Collective collective) override {
    validate_collective(collective, 0, 2);
    std::byte* const received = data_of(collective.receive);
    const std::size_t size_bytes = collective.receive.size_bytes;
    if (collective.type == ElementType::Fp32) {
      std::fill_n(received, size_bytes, std::byte{0});
      return;
    }
    copy_payload(received, data_of(collective.send), size_bytes / 2);
    copy_payload(received + size_bytes / 2, received, size_bytes / 2);
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& /*members*/,
                                         const std::string& /*name*/) override {
    return std::make_unique<MirroredPair>();
  }
};

struct HeapUse {
  std::int64_t count = 0;
  std::size_t bytes = 0;
};

/// Of two steps, one of them with an eviction round, after the same two have run several times.
HeapUse steady_heap_use(const TableConfig& table, std::int64_t batch_size) {
  MirroredPair world;
  const auto stream = make_cpu_device()->create_stream("main");
  ShardedEmbeddings embeddings({.tables = {table}}, world, *stream);
  std::vector<std::vector<std::int64_t>> bags(batch_size);
  for (std::int64_t i = 0; i < 3 * batch_size; ++i) bags[i / 3].push_back(Random(i).below(900));
  JaggedBatch features;
  features.add(table.name, bags);
  const KeyedJaggedTensor batch = KeyedJaggedTensor::on_host(features).to(*stream);
  const std::int64_t vector_count = table.pooling == Pooling::None ? 3 * batch_size : batch_size;
  const Tensor<float> gradients =
      upload(*stream, std::vector(vector_count * table.embedding_dim, 1.0F), "gradients");

  HeapUse before;
  for (std::int64_t step = 0; step < 10; ++step) {
    if (step == 8) before = {allocation_count, allocated_bytes};
    const auto context = embeddings.start_splits(*stream, batch, {.step = step});
    embeddings.distribute_ids(*stream, *context);
    embeddings.lookup(*stream, *context);
    const Embeddings outputs = embeddings.distribute_output(*stream, *context);
    embeddings.backward(*stream, *context, gradients);
  }
  return {allocation_count - before.count, allocated_bytes - before.bytes};
}

void expect_only_descriptions_of_work(const TableConfig& table) {
  const HeapUse small = steady_heap_use(table, 256);
  const HeapUse large = steady_heap_use(table, 8192);
  EXPECT_GT(small.count, 0) << "nothing is being counted";
  EXPECT_EQ(large.count, small.count);
  EXPECT_EQ(large.bytes, small.bytes);
  EXPECT_LT(large.bytes, 2 * (32U << 10U));
  testing::Test::RecordProperty("allocations_per_step", static_cast<int>(large.count / 2));
  testing::Test::RecordProperty("bytes_per_step", static_cast<int>(large.bytes / 2));
}

TableConfig table_sharded(ShardingType type) {
  return {.name = "item",
          .num_embeddings = 2000,
          .embedding_dim = 32,
          .optimizer = {.type = OptimizerType::RowwiseAdagrad},
          .sharding_type = type};
}

TEST(SteadyStep, allocates_nothing_that_grows_with_a_table_wise_batch) {
  TableConfig table = table_sharded(ShardingType::TableWise);
  table.ranks = {0};
  expect_only_descriptions_of_work(table);
}

TEST(SteadyStep, allocates_nothing_that_grows_with_a_column_wise_batch) {
  TableConfig table = table_sharded(ShardingType::ColumnWise);
  table.min_partition = 16;
  expect_only_descriptions_of_work(table);
}

TEST(SteadyStep, allocates_nothing_that_grows_with_a_row_wise_batch) {
  TableConfig table = table_sharded(ShardingType::RowWise);
  table.num_embeddings = 900;
  table.pooling = Pooling::Mean;
  expect_only_descriptions_of_work(table);
}

TEST(SteadyStep, allocates_nothing_that_grows_with_a_sequence_batch_under_mch) {
  TableConfig table = table_sharded(ShardingType::RowWise);
  table.pooling = Pooling::None;
  table.managed_collision.emplace();
  expect_only_descriptions_of_work(table);
}

}  // namespace
}  // namespace shardsim
