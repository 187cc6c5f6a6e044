#include <set>

#include "tests/api/api_support.h"
#include "tests/mpi/job_harness.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;

void rank_two_leaves_early(sim::RankContext& rank) {
  const auto main = rank.device().create_stream("main");
  if (rank.communicator().rank() != 2) barrier(*main, rank.communicator(), {"sync"});
  main->synchronize();
}

TEST(CheckRanks, runs_each_world_under_each_schedule_on_the_hosts_asked_for) {
  std::multiset<std::pair<int, int>> last_devices;
  const sim::Outcome outcome = sim::check_ranks(
      [&](sim::RankContext& rank) {
        Communicator& world = rank.communicator();
        const auto main = rank.device().create_stream("main");
        const auto value = upload(*main, std::vector{world.rank()}, "value");
        broadcast(*main, world, {"last"}, value, world.size() - 1);
        EXPECT_EQ(download(*main, value).at(0), world.size() - 1);
        if (world.rank() == world.size() - 1) {
          last_devices.emplace(world.size(), rank.device().id().index);
        }
      },
      {.world_sizes = {3, 6}, .schedule_count = 2, .local_world_size = 4});
  EXPECT_TRUE(sim::passes(outcome));
  EXPECT_EQ(outcome.run_count, 4);
  EXPECT_EQ(last_devices, (std::multiset<std::pair<int, int>>{{3, 0}, {3, 0}, {6, 1}, {6, 1}}));
}

TEST(CheckRanks, names_the_check_that_each_kind_of_fault_breaks) {
  const auto mismatch = [](sim::RankContext& rank) {
    const auto main = rank.device().create_stream("main");
    all_reduce(*main, rank.communicator(), {"sum"},
               upload(*main, std::vector<float>(1 + rank.communicator().rank()), "sum"));
  };
  const auto race = [](sim::RankContext& rank) {
    const auto main = rank.device().create_stream("main");
    const auto side = rank.device().create_stream("side");
    static_cast<void>(download(*side, upload(*main, std::vector{1.0F}, "value")));
  };
  const auto misplacement = [](sim::RankContext& rank) {
    const auto value = Tensor<float>::on_host(std::vector{1.0F}, "value");
    rank.device().create_stream("main")->enqueue({.reads = {value.region()}, .run = [] {}});
  };
  EXPECT_TRUE(sim::fails(sim::check_ranks(rank_two_leaves_early), "no-deadlock"));
  EXPECT_TRUE(sim::fails(sim::check_ranks(mismatch), "collective-match"));
  EXPECT_TRUE(sim::fails(sim::check_ranks(race), "happens-before"));
  EXPECT_TRUE(sim::fails(sim::check_ranks(misplacement), "device-placement"));
  const sim::Outcome thrown =
      sim::check_ranks_once([](sim::RankContext&) { throw std::range_error("mine"); }, {2, 7});
  EXPECT_TRUE(sim::fails(thrown, "rank-error"));
  EXPECT_THROW(std::rethrow_exception(thrown.error), std::range_error);
  EXPECT_FALSE(sim::fails(thrown, "no-deadlock"));
  EXPECT_FALSE(sim::fails({}, ""));
}

TEST(CheckRanks, a_failure_says_how_to_replay_it_and_that_runs_it_alone) {
  const sim::Outcome first = sim::check_ranks(rank_two_leaves_early);
  EXPECT_EQ(first.run_count, 13);
  EXPECT_THAT(first.message, testing::StartsWith("no-deadlock fails on 3 ranks under schedule 0:"));
  EXPECT_THAT(
      sim::passes(first).message(),
      HasSubstr("\nreplay: SHARDSIM_REPLAY=world=3,schedule=0 GTEST_FILTER=CheckRanks.a_f"));

  const ScopedVariable replay("SHARDSIM_REPLAY", "world=3,schedule=0");
  const sim::Outcome again = sim::check_ranks(rank_two_leaves_early);
  EXPECT_EQ(again.run_count, 1);
  EXPECT_EQ(again.message, first.message);
  EXPECT_EQ(sim::check_ranks(rank_two_leaves_early, {{1, 2}}).run_count, 12);
}

TEST(CheckRanks, refuses_a_sweep_or_a_replay_that_makes_no_sense) {
  const auto sweeping = [](const sim::Sweep& sweep) {
    return [sweep] { return sim::check_ranks([](sim::RankContext&) {}, sweep); };
  };
  EXPECT_THAT(sweeping({.schedule_count = 0}), is_refused_with("0 schedules"));
  EXPECT_THAT(sweeping({{0}}), is_refused_with("0 ranks"));
  for (const char* text : {"3", "world=3", "case=", "case=-1", "case=1x", "case=1,case=2"}) {
    const ScopedVariable replay("SHARDSIM_REPLAY", text);
    EXPECT_THAT(sweeping({}), is_refused_with("SHARDSIM_REPLAY is")) << text;
  }
}

// The failure must really be recorded, so it happens in a child process.
TEST(RanksPassDeathTest, a_failed_assertion_ends_the_sweep_and_is_told_with_its_run) {
  const auto fail_and_print = [] {
    std::fputs(sim::ranks_pass([](sim::RankContext& rank) {
                 ASSERT_LT(rank.communicator().rank(), 3);
               }).message(),
               stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(fail_and_print(), testing::ExitedWithCode(0),
              "an assertion fails on 4 ranks under schedule 0");
}

}  // namespace
}  // namespace shardsim::test
