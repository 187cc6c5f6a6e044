#include <set>
#include <stdexcept>
#include <thread>

#include "shardsim/device/cpu_device.h"
#include "tests/runtime/schedules.h"

namespace shardsim::sim {
namespace {

using examples::barrier;
using testing::HasSubstr;

void run_all_kinds(RankContext& rank, Stream& main) {
  const auto half = examples::same_parity(rank.communicator());
  EXPECT_EQ(examples::wrong_collectives(rank.communicator(), main), "");
  EXPECT_EQ(examples::wrong_collectives(*half, main), "");
}

void run_three_steps(RankContext& rank, Stream& main) {
  for (std::int64_t step = 0; step < 3; ++step) {
    barrier(rank.communicator(), main, "sync", step);
    main.synchronize();
  }
}

TEST(Collectives, deliver_on_any_world_and_in_subgroups) {
  for (const std::int32_t size : {1, 2, 3, 7}) expect_passes(ranks(size), run_all_kinds);
  EXPECT_EQ(run_once(ranks(7), run_all_kinds).matched_collectives, 7 * 10);
}

TEST(Collectives, a_thousand_ranks_meet) {
  const RuntimeReport report = run_once(ranks(1024), [](RankContext& rank, Stream& main) {
    EXPECT_TRUE(examples::all_reduce_adds_in_rank_order(rank.communicator(), main));
  });
  EXPECT_EQ(report.finished_ranks, 1024);
}

TEST(Collectives, a_count_mismatch_names_the_pair_the_table_and_both_counts) {
  const RuntimeFailure failure = expect_fails(
      FailureKind::CollectiveMismatch, ranks(4),
      [](RankContext& rank, Stream& main) { examples::send_too_few(rank.communicator(), main); });
  EXPECT_EQ(failure.message, examples::kTooFewMessage);
  EXPECT_EQ(failure.ranks, (std::vector<Rank>{1, 3}));
  EXPECT_EQ(failure.table, "item");
  EXPECT_EQ(failure.step, 7);
}

TEST(Collectives, a_pair_of_which_one_side_lists_nothing_is_a_mismatch) {
  for (const CollectiveKind kind : {CollectiveKind::AllToAll, CollectiveKind::AllGather}) {
    for (const Rank talker : {0, 1}) {
      const auto program = [&](RankContext& rank, Stream& main) {
        Communicator& world = rank.communicator();
        std::vector<Segment> sent;
        std::vector<Segment> expected;
        if (world.rank() == talker) (talker == 0 ? sent : expected) = {{1 - talker, 0, 1}};
        examples::exchange_ids(world, main, kind, std::vector<std::int64_t>(sent.size()), sent,
                               expected);
      };
      EXPECT_THAT(expect_fails(FailureKind::CollectiveMismatch, ranks(2), program).message,
                  HasSubstr(talker == 0 ? "rank 0 sends 1 " : "rank 0 sends 0 "));
    }
  }
}

TEST(Collectives, another_kind_is_a_mismatch_even_if_a_member_never_comes) {
  for (const Rank absent : {-1, 3}) {
    const auto program = [&](RankContext& rank, Stream& main) {
      Communicator& world = rank.communicator();
      if (world.rank() != absent) examples::issue_another_kind(world, main);
    };
    EXPECT_EQ(expect_fails(FailureKind::CollectiveMismatch, ranks(4), program).message,
              examples::kAnotherKindMessage);
  }
}

TEST(Collectives, members_must_agree_on_the_name_of_a_subgroup) {
  const auto program = [](RankContext& rank, Stream& /*main*/) {
    Communicator& world = rank.communicator();
    world.subgroup({0, 1}, world.rank() == 0 ? "rows" : "columns").reset();
  };
  EXPECT_EQ(expect_fails(FailureKind::CollectiveMismatch, ranks(2), program).message,
            R"(rank 0 made the subgroup "rows" where rank 1 made "columns")");
}

TEST(Collectives, overlap_on_two_streams_only_with_two_communicators) {
  const auto program = [](bool has_second) {
    return [has_second](RankContext& rank, Stream& main) {
      const auto side = rank.device().create_stream("side");
      Communicator& world = rank.communicator();
      barrier(world, main, "first");
      if (!has_second && world.rank() == 0) side->wait_for(main, "first");
      barrier(has_second ? *world.subgroup({0, 1}, "copy") : world, *side, "second");
    };
  };
  expect_passes(ranks(2), program(true));
  EXPECT_THAT(expect_fails(FailureKind::Race, ranks(2), program(false)).message,
              HasSubstr(R"(rank 1: nothing orders the collectives "first" on stream "main" and )"
                        R"("second" on stream "side", which share group "world")"));
}

TEST(Collectives, need_a_simulated_stream) {
  const auto program = [](RankContext& rank, Stream& /*main*/) {
    barrier(rank.communicator(), *make_cpu_device()->create_stream("real"), "sync");
  };
  EXPECT_THAT(expect_fails(FailureKind::RankError, ranks(1), program).message,
              HasSubstr("needs a stream of a simulated device"));
}

TEST(Hangs, say_who_waits_for_whom_in_a_few_lines_at_128_ranks) {
  const RuntimeFailure hang =
      expect_fails(FailureKind::Deadlock, ranks(128), [](RankContext& rank, Stream& main) {
        barrier(rank.communicator(), main, "sync", 0);
        if (rank.communicator().rank() != 77) barrier(rank.communicator(), main, "sync", 1);
      });
  EXPECT_EQ(hang.message,
            "ranks 0-76, 78-127 wait in barrier \"sync\" of step 1 in group \"world\" for rank 77\n"
            "  rank 77: finished after barrier \"sync\" of step 0 in group \"world\"");
  EXPECT_EQ(hang.step, 1);
}

TEST(Hangs, show_a_cycle_from_both_ends) {
  const RuntimeFailure hang =
      expect_fails(FailureKind::Deadlock, ranks(2), [](RankContext& rank, Stream& main) {
        Communicator& world = rank.communicator();
        const auto copy = world.subgroup({0, 1}, "copy");
        barrier(world.rank() == 0 ? world : *copy, main, "a");
        barrier(world.rank() == 0 ? *copy : world, main, "b");
      });
  EXPECT_EQ(hang.message,
            "rank 0 waits in barrier \"a\" in group \"world\" for rank 1\n"
            "  rank 1: waiting in barrier \"a\" in group \"copy\"\n"
            "rank 1 waits in barrier \"a\" in group \"copy\" for rank 0\n"
            "  rank 0: waiting in barrier \"a\" in group \"world\"");
}

TEST(Hangs, in_many_groups_are_cut_short) {
  const RuntimeFailure hang =
      expect_fails(FailureKind::Deadlock, ranks(20), [](RankContext& rank, Stream& main) {
        const Rank self = rank.communicator().rank();
        if (self % 2 == 1) return;
        barrier(*rank.communicator().subgroup({self, self + 1}, "pair"), main, "sync");
      });
  EXPECT_THAT(hang.message, testing::EndsWith("and ranks wait in 6 more collectives"));
  EXPECT_EQ(hang.ranks, (std::vector<Rank>{0, 1}));
}

TEST(Errors, of_one_rank_end_and_unwind_all) {
  const auto alive = std::make_shared<int>();
  const RuntimeFailure failure =
      expect_fails(FailureKind::RankError, ranks(5), [&](RankContext& rank, Stream& main) {
        const std::weak_ptr<int> weak = alive;
        const std::shared_ptr<int> on_stack = weak.lock();
        if (rank.communicator().rank() == 2) throw std::range_error("bad batch");
        barrier(rank.communicator(), main, "sync");
        main.enqueue({.run = [on_stack] { ADD_FAILURE(); }});
        try {
          main.synchronize();
        } catch (const std::exception&) {
          ADD_FAILURE() << "a handler for errors saw the cancellation";
        }
      });
  EXPECT_EQ(failure.message, "rank 2: bad batch");
  EXPECT_THROW(std::rethrow_exception(failure.error), std::range_error);
  EXPECT_EQ(alive.use_count(), 1);
}

TEST(Errors, of_work_name_it) {
  const RuntimeFailure failure =
      expect_fails(FailureKind::RankError, ranks(1), [](RankContext& /*rank*/, Stream& main) {
        main.enqueue({.label = "lookup", .run = [&main] { main.synchronize(); }, .step = 2});
      });
  EXPECT_THAT(failure.message,
              testing::StartsWith(R"(rank 0, in "lookup" of step 2 on stream "main": a stream)"));
}

TEST(Errors, win_over_the_hang_of_a_destructor_that_they_unwind) {
  const RuntimeFailure failure =
      expect_fails(FailureKind::RankError, ranks(2), [](RankContext& rank, Stream& main) {
        if (rank.communicator().rank() == 0) return;
        const std::shared_ptr<void> drain(nullptr, [&](void*) { main.synchronize(); });
        barrier(rank.communicator(), main, "alone");
        throw std::runtime_error("the cause");
      });
  EXPECT_EQ(failure.message, "rank 1: the cause");
}

TEST(Errors, in_flight_stay_with_their_rank_across_switches) {
  expect_passes(ranks(4), [](RankContext& rank, Stream& main) {
    const std::string own = std::to_string(rank.communicator().rank());
    const auto rethrow_later = [&] {
      try {
        const std::shared_ptr<void> drain(nullptr, [&](void*) { run_three_steps(rank, main); });
        throw std::runtime_error(own);
      } catch (...) {
        run_three_steps(rank, main);
        EXPECT_EQ(std::uncaught_exceptions(), 0);
        throw;
      }
    };
    EXPECT_THAT(rethrow_later, testing::ThrowsMessage<std::runtime_error>(own));
  });
}

TEST(Runs, can_be_stopped_without_a_failure) {
  const RuntimeReport report = run_once(ranks(3), [](RankContext& rank, Stream& main) {
    for (int step = 0;; ++step) {
      if (step == 2 && rank.communicator().rank() == 1) rank.stop_simulation();
      run_three_steps(rank, main);
    }
  });
  EXPECT_TRUE(report.stopped);
  EXPECT_FALSE(report.failure);
}

TEST(Runs, keep_few_ranks_alive_when_none_waits_for_another) {
  int alive = 0;
  expect_passes(ranks(64), [&](RankContext& rank, Stream& main) {
    EXPECT_LE(++alive, 4);
    examples::same_parity(rank.communicator()).reset();
    download(main, upload(main, std::vector<int>{1}, "plan")).clear();
    --alive;
  });
}

TEST(Runs, differ_by_seed_and_repeat_on_any_thread) {
  const auto fingerprints = [] {
    std::vector<std::uint64_t> all;
    all.reserve(kScheduleCount);
    for (std::uint64_t seed = 0; seed < kScheduleCount; ++seed) {
      all.push_back(
          run_once({.world = {3, 3}, .schedule_seed = seed}, run_all_kinds).schedule_fingerprint);
    }
    return all;
  };
  std::vector<std::uint64_t> elsewhere;
  std::thread thread([&] { elsewhere = fingerprints(); });
  const std::vector<std::uint64_t> here = fingerprints();
  thread.join();
  EXPECT_EQ(here, elsewhere);
  EXPECT_EQ(std::set(here.begin(), here.end()).size(), kScheduleCount);
}

TEST(Runs, refuse_illegal_options) {
  for (const SimulationOptions& options : {SimulationOptions{.world = {0, 1}},
                                           {.world = {4, 3}},
                                           {.slow_rank = SlowRank{.rank = 1}},
                                           {.slow_rank = SlowRank{.slowdown = 0}},
                                           {.death = RankDeath{.rank = -1}}}) {
    EXPECT_THROW(run_once(options, run_three_steps), ConfigError);
  }
}

TEST(Faults, a_death_names_the_rank_its_last_collective_and_who_waits) {
  const RuntimeFailure failure = expect_fails(
      FailureKind::RankError, {.world = {4, 4}, .death = RankDeath{2, 3}}, run_three_steps);
  EXPECT_EQ(failure.message,
            "rank 2 died at its operation 3, after barrier \"sync\" of step 1 in group \"world\"\n"
            "ranks 0-1, 3 wait in barrier \"sync\" of step 2 in group \"world\" for rank 2\n"
            "  rank 2: died after barrier \"sync\" of step 1 in group \"world\"");
  EXPECT_THROW(std::rethrow_exception(failure.error), RankLostError);
}

TEST(Faults, a_death_at_any_operation_ends_the_run) {
  const std::int64_t count = run_once(ranks(3), run_all_kinds).operation_counts[1];
  ASSERT_GT(count, 10);
  for (std::int64_t operation = 0; operation <= count; ++operation) {
    const RuntimeReport report = run_once({.world = {3, 3},
                                           .schedule_seed = static_cast<std::uint64_t>(operation),
                                           .death = RankDeath{1, operation}},
                                          run_all_kinds);
    ASSERT_EQ(report.failure.has_value(), operation < count);
    if (operation == count) break;
    EXPECT_THAT(report.failure->message, testing::StartsWith("rank 1 died"));
  }
}

TEST(Faults, a_slow_rank_comes_last_and_changes_no_result) {
  SimulationOptions options{.world = {3, 3}, .slow_rank = SlowRank{1}};
  expect_passes(options, run_all_kinds);
  for (options.schedule_seed = 0; options.schedule_seed < 12; ++options.schedule_seed) {
    Rank latest = -1;
    run_once(options, [&](RankContext& rank, Stream& main) {
      run_three_steps(rank, main);
      latest = rank.communicator().rank();
    });
    EXPECT_EQ(latest, 1);
  }
}

std::vector<TimelineSpan> timeline_under(std::uint64_t seed, std::int64_t slowdown) {
  const auto program = [](RankContext& rank, Stream& main) {
    const auto side = rank.device().create_stream("side");
    side->enqueue({.label = "copy", .step = 5});
    main.wait_for(*side, "copied");
    barrier(rank.communicator(), main, "sync", 5);
    main.synchronize();
  };
  return run_once({.world = {2, 2},
                   .schedule_seed = seed,
                   .slow_rank = SlowRank{1, slowdown},
                   .record_timeline = true},
                  program)
      .timeline;
}

TEST(Timeline, follows_the_programs_order_under_every_schedule) {
  const std::vector<TimelineSpan> spans = timeline_under(0, 1);
  std::string outline;
  for (const TimelineSpan& span : spans) outline += span.stream + ":" + span.label + " ";
  const std::string one_rank = "host:synchronize main:copied main:sync side:copy ";
  ASSERT_EQ(outline, one_rank + one_rank);
  EXPECT_EQ(spans[1].awaited_lane, spans[3].lane);
  EXPECT_EQ(spans[1].awaited_ns, spans[3].end_ns);
  EXPECT_GE(spans[2].begin_ns, spans[3].end_ns);
  EXPECT_EQ(spans[0].end_ns, spans[2].end_ns);
  EXPECT_EQ(spans[2].collective, spans[6].collective);
  EXPECT_EQ(spans[2].step, 5);
  for (std::uint64_t seed = 1; seed < 12; ++seed) EXPECT_EQ(timeline_under(seed, 1), spans);
  EXPECT_TRUE(run_once(ranks(2), run_three_steps).timeline.empty());
}

TEST(Timeline, shows_the_others_waiting_for_a_slow_rank) {
  const std::vector<TimelineSpan> even = timeline_under(0, 1);
  const std::vector<TimelineSpan> skewed = timeline_under(0, 10);
  EXPECT_EQ(skewed[2].begin_ns, even[2].begin_ns);
  EXPECT_GT(skewed[2].end_ns, skewed[6].begin_ns);
  EXPECT_EQ(skewed[6].begin_ns, 10 * even[6].begin_ns);
}

TEST(Timeline, keeps_the_collective_that_a_run_hung_in) {
  const RuntimeReport report = run_once(
      {.world = {2, 2}, .death = RankDeath{0, 0}, .record_timeline = true}, run_three_steps);
  ASSERT_EQ(report.timeline.size(), 1U);
  EXPECT_EQ(report.timeline[0].rank, 1);
  EXPECT_FALSE(report.timeline[0].is_finished);
}

}  // namespace
}  // namespace shardsim::sim
