#include "shardsim/embedding/sharded/pools.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/runtime/simulation.h"

namespace shardsim {
namespace {

using Ids = std::vector<std::int64_t>;

constexpr DeviceId kFirstGpu{DeviceKind::Cuda, 0};

sim::RuntimeReport with_pool_ranks(
    const sim::SimulationOptions& simulation,
    const std::function<void(Communicator&, Stream&, const PoolOptions&)>& program) {
  return sim::simulate(simulation, [&](sim::RankContext& rank) {
    const auto stream = rank.device().create_stream("main");
    program(rank.communicator(), *stream,
            {.local_world_size = simulation.world.local_size,
             .find_device = [&](DeviceId id) -> Device& { return rank.device(id); }});
  });
}

void write_and_read_back(Communicator& world, Stream& stream, const PoolOptions& options) {
  const PoolConfig config{
      .name = "p", .pool_size = 5, .dim = 1, .device_map = {kFirstGpu, {DeviceKind::Cpu, 1}}};
  TensorPool pool(config, world, stream, options);
  const auto base = static_cast<float>(10 * world.rank());
  pool.update(Ids{4, 0, 4}, upload(stream, std::vector{base + 1, base + 2, base + 3}, "values"));
  EXPECT_THAT(download(stream, pool.lookup(Ids{0, 2, 4})), testing::ElementsAre(32, 0, 33));
}

TEST(TensorPool, keeps_the_last_write_of_the_highest_rank_with_shards_on_mixed_devices) {
  const auto report = with_pool_ranks({.world = {4, 4}}, write_and_read_back);
  EXPECT_FALSE(report.failure) << report.failure->message;
}

TEST(TensorPool, needs_each_wait_between_its_devices) {
  for (const char* wait :
       {"pool shard waits for ids", "pool shard waits for values", "lookup waits for pool shard"}) {
    const auto report =
        with_pool_ranks({.world = {4, 4}, .dropped_waits = {wait}}, write_and_read_back);
    ASSERT_TRUE(report.failure) << wait;
    EXPECT_EQ(report.failure->kind, sim::FailureKind::Race) << wait;
  }
}

TEST(KeyedJaggedTensorPool, stores_each_bag_under_its_own_id_on_every_host) {
  const auto report = with_pool_ranks(
      {.world = {4, 2}}, [](Communicator& world, Stream& stream, const PoolOptions& options) {
        KeyedJaggedTensorPool pool({.name = "p",
                                    .pool_size = 4,
                                    .feature_max_lengths = {{"f", 2}},
                                    .weighted = true,
                                    .sharding_type = PoolSharding::ReplicatedRowWise},
                                   world, stream, options);
        // An order that is not its own inverse, and an id that no float holds.
        JaggedBatch bags;
        if (world.rank() == 0) bags.add("f", {{20}, {16'777'217, -1}, {10}}, {{2}, {0.1F, 3}, {1}});
        pool.update(world.rank() == 0 ? Ids{2, 0, 1} : Ids{}, bags);
        JaggedBatch expected;
        expected.add("f", {{16'777'217, -1}, {10}, {20}, {}}, {{0.1F, 3}, {1}, {2}, {}});
        EXPECT_EQ(pool.lookup(Ids{0, 1, 2, 3}), expected);
      });
  EXPECT_EQ(report.finished_ranks, 4);
}

TEST(Pools, refuse_bad_input_before_anything_is_sent) {
  const auto report = with_pool_ranks(
      {.world = {1, 1}}, [](Communicator& world, Stream& stream, const PoolOptions&) {
        EXPECT_THROW(TensorPool({.name = "p", .pool_size = 4}, world, stream), ConfigError);
        EXPECT_THROW(TensorPool({.name = "p", .pool_size = 4, .dim = 1, .device_map = {kFirstGpu}},
                                world, stream),
                     ConfigError);
        TensorPool tensors({.name = "p", .pool_size = 4, .dim = 2}, world, stream);
        EXPECT_THROW(static_cast<void>(tensors.lookup(Ids{4})), InputError);
        EXPECT_THROW(tensors.update(Ids{1}, {}), InputError);

        KeyedJaggedTensorPool jagged(
            {.name = "p", .pool_size = 4, .feature_max_lengths = {{"f", 1}}}, world, stream);
        for (const char* feature : {"f", "other"}) {
          JaggedBatch bags;
          bags.add(feature, {{1, 2}});
          EXPECT_THROW(jagged.update(Ids{0}, bags), InputError);
        }
      });
  EXPECT_EQ(report.finished_ranks, 1);
  EXPECT_EQ(report.matched_collectives, 0);
}

}  // namespace
}  // namespace shardsim
