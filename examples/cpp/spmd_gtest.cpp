// Per-rank code under the simulator, from GoogleTest: a pass, and then each kind of fault.
#include <shardsim/gtest.h>

#include <iostream>
#include <vector>

using namespace shardsim;

namespace {

// The code under test. It needs only a communicator and a stream, so it runs over MPI too.
float mean_loss(Communicator& world, Stream& stream, float loss) {
  const Tensor<float> sum = upload(stream, std::vector{loss}, "loss");
  all_reduce(stream, world, {"loss"}, sum);
  return download(stream, sum)[0] / static_cast<float>(world.size());
}

TEST(MeanLoss, is_the_same_on_every_rank) {
  EXPECT_TRUE(sim::ranks_pass([](sim::RankContext& rank) {
    Communicator& world = rank.communicator();
    const auto stream = rank.device().create_stream("main");
    EXPECT_EQ(mean_loss(world, *stream, 2.0F * world.rank()), world.size() - 1);
  }));
}

TEST(MeanLoss, hangs_if_a_rank_without_samples_skips_it) {
  const sim::Outcome outcome = sim::check_ranks([](sim::RankContext& rank) {
    const auto stream = rank.device().create_stream("main");
    const bool has_samples = rank.communicator().rank() < 2;
    if (has_samples) mean_loss(rank.communicator(), *stream, 1);
  });
  EXPECT_TRUE(sim::fails(outcome, "no-deadlock"));
  std::cout << outcome.message << '\n';
}

TEST(Gather, mismatches_if_ranks_take_their_own_count_for_everyones) {
  const auto program = [](sim::RankContext& rank) {
    Communicator& world = rank.communicator();
    const auto stream = rank.device().create_stream("main");
    const int count = 12 / world.size() + (world.rank() < 12 % world.size() ? 1 : 0);
    const auto ids = upload(*stream, std::vector<std::int64_t>(count), "ids");
    EXPECT_EQ(download(*stream, all_gather(*stream, world, {"ids"}, ids)).size(), 12U);
  };
  EXPECT_TRUE(sim::ranks_pass(program, {.world_sizes = {2, 4, 6}}));
  EXPECT_TRUE(sim::fails(sim::check_ranks(program), "collective-match"));
}

void double_on_a_side_stream(sim::RankContext& rank, bool waits) {
  const auto main = rank.device().create_stream("main");
  const auto side = rank.device().create_stream("side");
  const Tensor<float> value = upload(*main, std::vector{1.0F}, "value");
  value.record_stream(*side);
  side->wait_for(*main, "doubling waits for the upload");
  side->enqueue(
      {.label = "double", .writes = {value.region()}, .run = [to = value.span()] { to[0] *= 2; }});
  if (waits) main->wait_for(*side, "the download waits for doubling");
  EXPECT_EQ(download(*main, value)[0], 2);
}

TEST(Streams, race_without_a_wait) {
  EXPECT_TRUE(sim::ranks_pass([](auto& rank) { double_on_a_side_stream(rank, true); }));
  EXPECT_TRUE(sim::fails(sim::check_ranks([](auto& rank) { double_on_a_side_stream(rank, false); }),
                         "happens-before"));
}

}  // namespace
