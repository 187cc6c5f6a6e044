// Per-rank code under the simulator, on world sizes, schedules and data that RapidCheck draws.
#include <gtest/gtest.h>
#include <shardsim/rapidcheck.h>

#include <numeric>
#include <vector>

using namespace shardsim;

namespace {

// The code under test: every rank learns the total of the values, of which it takes every n-th.
std::int64_t total_of_shares(sim::RankContext& rank, const std::vector<std::int16_t>& values,
                             bool leaves_if_idle) {
  Communicator& world = rank.communicator();
  if (leaves_if_idle && world.rank() >= std::ssize(values)) return 0;
  std::int64_t own = 0;
  for (std::size_t i = world.rank(); i < values.size(); i += world.size()) own += values[i];
  const auto stream = rank.device().create_stream("main");
  const auto total = upload(*stream, std::vector{own}, "total");
  all_reduce(*stream, world, {"total"}, total);
  return download(*stream, total)[0];
}

TEST(Total, does_not_depend_on_the_world_or_the_schedule) {
  EXPECT_TRUE(rc::check([](const std::vector<std::int16_t>& values) {
    const auto program = [&](sim::RankContext& rank) {
      RC_ASSERT(total_of_shares(rank, values, false) ==
                std::accumulate(values.begin(), values.end(), 0));
    };
    sim::require_pass(sim::check_ranks_once(program, *sim::any_run()));
  }));
}

TEST(Total, hangs_if_an_idle_rank_leaves) {
  sim::Outcome smallest;
  EXPECT_FALSE(rc::check([&](const std::vector<std::int16_t>& values) {
    const sim::Outcome outcome = sim::check_ranks_once(
        [&](sim::RankContext& rank) { total_of_shares(rank, values, true); }, *sim::any_run());
    if (!outcome.ok()) smallest = outcome;
    sim::require_pass(outcome);
  }));
  EXPECT_EQ(smallest.check, "no-deadlock");
}

TEST(Total, a_ranks_own_assertion_fails_the_property) {
  EXPECT_FALSE(rc::check([] {
    const auto program = [](sim::RankContext& rank) {
      RC_ASSERT(total_of_shares(rank, {1, 2}, false) == 4);
    };
    sim::require_pass(sim::check_ranks_once(program, *sim::any_run()));
  }));
}

}  // namespace
