#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <future>
#include <thread>

#include "shardsim/backend/mpi_launch.h"
#include "shardsim/comm/mpi_session.h"
#include "shardsim/device/cpu_device.h"
#include "tests/comm/collective_examples.h"
#include "tests/mpi/job_harness.h"

#ifdef SHARDSIM_TESTS_HAVE_MPI
#include "shardsim/mpi.h"
#endif

namespace shardsim {
namespace {

using examples::barrier;
using std::chrono::milliseconds;
using test::expect_clean;
using test::JobOutcome;
using test::run_job;
using test::ScopedVariable;
using testing::HasSubstr;
using testing::ThrowsMessage;

using RankProgram = std::function<void(MpiSession&, Communicator& world, Stream& main)>;

JobOutcome run_ranks(std::int32_t rank_count, const MpiOptions& options,
                     const RankProgram& program) {
  return run_job(rank_count, [&] {
    const auto session = start_mpi(options);
    program(*session, session->world(), *make_cpu_device()->create_stream("main"));
  });
}

constexpr MpiOptions kPatient{.timeout = std::chrono::seconds(30)};

std::unique_ptr<Stream> threaded_stream() {
  return make_cpu_device(CpuStreams::Threaded)->create_stream("threaded");
}

class Processes : public testing::Test {
 protected:
  void SetUp() override {
    try {
      require_mpi();
    } catch (const EnvironmentError& error) {
      EXPECT_THAT([] { start_mpi().reset(); }, ThrowsMessage<EnvironmentError>(HasSubstr("apt")));
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_F(Processes, collectives_deliver_in_chunks_on_inline_and_threaded_streams) {
  MpiOptions options = kPatient;
  options.chunk_bytes = 7;
  expect_clean(run_ranks(3, options, [](MpiSession& session, Communicator& world, Stream& main) {
    EXPECT_EQ(examples::wrong_collectives(world, main), "");
    EXPECT_EQ(examples::wrong_collectives(world, *threaded_stream()), "");
    EXPECT_EQ(examples::wrong_collectives(*examples::same_parity(world), main), "");
    EXPECT_EQ(session.matched_collectives(), 15);
    EXPECT_THROW(start_mpi().reset(), InvariantError);
  }));
}

TEST_F(Processes, two_groups_overlap_in_either_order_with_large_payloads) {
  expect_clean(run_ranks(2, kPatient, [](MpiSession&, Communicator& world, Stream&) {
    constexpr std::size_t kCount = 300'001;
    const std::array groups = {world.subgroup({0, 1}, "a"), world.subgroup({0, 1}, "b")};
    const std::array streams = {threaded_stream(), threaded_stream()};
    std::array<Tensor<int>, 2> sums;
    for (const int i : {world.rank(), 1 - world.rank()}) {
      sums[i] = upload(*streams[i], std::vector<int>(kCount, i + 1), "sums");
      for (int round = 0; round < 5; ++round) {
        groups[i]->enqueue(*streams[i], {.kind = CollectiveKind::AllReduce,
                                         .type = ElementType::Int32,
                                         .send = sums[i].region(),
                                         .receive = sums[i].region()});
      }
    }
    for (const int i : {0, 1}) {
      EXPECT_TRUE(download(*streams[i], sums[i]) == std::vector<int>(kCount, 32 * (i + 1)));
    }
  }));
}

TEST_F(Processes, a_short_send_fails_every_rank_in_the_simulators_words) {
  expect_clean(run_ranks(4, kPatient, [](MpiSession&, Communicator& world, Stream& main) {
    try {
      examples::send_too_few(world, main);
      barrier(world, main, "end");
      ADD_FAILURE() << "nothing was thrown";
    } catch (const CollectiveMismatchError& error) {
      EXPECT_STREQ(error.what(), examples::kTooFewMessage);
      EXPECT_EQ(error.ranks(), (std::vector<Rank>{1, 3}));
      EXPECT_EQ(error.table(), "item");
      EXPECT_EQ(error.step(), 7);
    }
  }));
}

TEST_F(Processes, another_kind_fails_every_rank_in_the_simulators_words) {
  expect_clean(run_ranks(3, kPatient, [](MpiSession&, Communicator& world, Stream&) {
    EXPECT_THAT([&] { examples::issue_another_kind(world, *threaded_stream()); },
                ThrowsMessage<CollectiveMismatchError>(examples::kAnotherKindMessage));
  }));
}

TEST_F(Processes, one_ranks_error_reaches_the_others) {
  expect_clean(run_ranks(2, kPatient, [](MpiSession& session, Communicator& world, Stream& main) {
    if (world.rank() == 1) return session.fail("bad batch");
    EXPECT_THAT([&] { barrier(world, main, "sync"); },
                ThrowsMessage<RankLostError>("rank 1: bad batch"));
  }));
}

TEST_F(Processes, a_rank_that_finishes_early_is_missed_at_once) {
  expect_clean(run_ranks(2, kPatient, [](MpiSession&, Communicator& world, Stream& main) {
    barrier(world, main, "sync", 0);
    if (world.rank() == 1) return;
    EXPECT_THAT([&] { barrier(world, main, "sync", 1); },
                ThrowsMessage<RankLostError>(
                    "rank 1 finished too early\n"
                    "rank 0 waits in barrier \"sync\" of step 1 in group \"world\" for rank 1\n"
                    "  rank 1: finished after barrier \"sync\" of step 0 in group \"world\""));
  }));
}

TEST_F(Processes, collectives_of_one_group_may_not_overtake_each_other) {
  expect_clean(run_ranks(1, kPatient, [](MpiSession&, Communicator& world, Stream& main) {
    const auto held = threaded_stream();
    std::promise<void> gate;
    held->enqueue({.run = [opened = gate.get_future().share()] { opened.wait(); }});
    barrier(world, *held, "first");
    EXPECT_THAT([&] { barrier(world, main, "second"); },
                ThrowsMessage<InvariantError>(HasSubstr("need two communicators")));
  }));
}

// Rank 0 waits for rank 1, which waits in another group for rank 2.
JobOutcome lose_rank_2(const MpiOptions& options, const std::function<void()>& fate) {
  return run_ranks(3, options, [&](MpiSession&, Communicator& world, Stream& main) {
    barrier(world, main, "sync", 4);
    if (world.rank() == 2) fate();
    const Rank self = world.rank();
    EXPECT_THROW(barrier(*world.subgroup({self, self + 1}, "pair"), main, "next"), RankLostError);
  });
}

constexpr const char* kLastSeen =
    R"(rank 2: last seen in barrier "sync" of step 4 in group "world")";

TEST_F(Processes, a_stalled_rank_ends_the_job_and_is_named) {
  const JobOutcome outcome = lose_rank_2({.timeout = milliseconds(1500)},
                                         [] { std::this_thread::sleep_for(kPatient.timeout); });
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, HasSubstr("rank 2 did not answer within 1.5 s\n"));
  EXPECT_THAT(outcome.output, HasSubstr(kLastSeen));
}

TEST_F(Processes, a_killed_rank_ends_the_job_and_is_named) {
  const JobOutcome outcome = lose_rank_2(kPatient, [] { std::raise(SIGKILL); });
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.output, HasSubstr("rank 2 died"));
  EXPECT_THAT(outcome.output, HasSubstr(kLastSeen));
}

TEST_F(Processes, a_rank_that_never_finishes_ends_the_job_and_is_named) {
  const JobOutcome outcome = run_ranks(2, {.timeout = milliseconds(1000)},
                                       [](MpiSession&, Communicator& world, Stream& main) {
                                         barrier(world, main, "sync");
                                         if (world.rank() == 0)
                                           std::this_thread::sleep_for(kPatient.timeout);
                                       });
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, HasSubstr("rank 0 did not finish in time"));
}

TEST_F(Processes, options_are_checked_before_mpi_starts) {
  EXPECT_THROW(start_mpi({.timeout = milliseconds(0)}).reset(), ConfigError);
  EXPECT_THROW(start_mpi({.chunk_bytes = 0}).reset(), ConfigError);
  EXPECT_THROW(start_mpi({.chunk_bytes = std::size_t{1} << 31U}).reset(), ConfigError);
}

#ifdef SHARDSIM_TESTS_HAVE_MPI
TEST_F(Processes, a_session_attaches_to_a_programs_own_communicator) {
  EXPECT_THROW(attach_mpi(MPI_COMM_WORLD).reset(), InvariantError);
  expect_clean(run_job(3, [] {
    MPI_Init(nullptr, nullptr);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &part);
    auto session = attach_mpi(part, kPatient);
    EXPECT_EQ(session->world().size(), 2 - rank % 2);
    EXPECT_EQ(examples::wrong_collectives(session->world(), *make_cpu_device()->create_stream("")),
              "");
    EXPECT_THAT([&] { examples::broadcast_delivers(session->world(), *threaded_stream()); },
                ThrowsMessage<EnvironmentError>(HasSubstr("MPI_THREAD_MULTIPLE")));
    session.reset();
    EXPECT_EQ(MPI_Barrier(part), MPI_SUCCESS);
    MPI_Finalize();
  }));
}
#endif

TEST(Launch, tells_a_rank_from_a_batch_script) {
  const ScopedVariable task("SLURM_PROCID", "0");
  EXPECT_FALSE(sim::is_under_mpi_launcher());
  for (const auto& [step, is_rank] : {std::pair("4294967290", false), std::pair("0", true)}) {
    const ScopedVariable variable("SLURM_STEP_ID", step);
    EXPECT_EQ(sim::is_under_mpi_launcher(), is_rank);
  }
}

TEST(Launch, keeps_the_users_settings_and_arguments) {
  const ScopedVariable setting("OMPI_MCA_btl", "self");
  const sim::MpiLaunch launch = sim::plan_local_mpi_launch(2, {"program", "a b; $c"});
  EXPECT_EQ(launch.arguments.back(), "a b; $c");
  EXPECT_THAT(launch.environment, testing::Contains("OMPI_MCA_btl=self"));
  EXPECT_THAT(launch.environment, testing::Contains(testing::StartsWith("OMPI_MCA_btl=")).Times(1));
}

TEST(Launch, uses_only_flags_that_mpich_has_too) {
  EXPECT_THAT(sim::plan_local_mpi_launch(9, {"program"}).arguments,
              testing::ElementsAre("mpirun", "--bind-to", "none", "--host", "localhost", "-np", "9",
                                   "program"));
}

TEST(Launch, refuses_what_mpirun_cannot_do) {
  EXPECT_THROW(static_cast<void>(sim::plan_local_mpi_launch(0, {"program"})), InputError);
  EXPECT_THROW(static_cast<void>(sim::plan_local_mpi_launch(1, {"program", ":"})), InputError);
  EXPECT_THAT([] { return sim::run_mpi_launch({.arguments = {"./no-such-mpirun"}}); },
              ThrowsMessage<EnvironmentError>(HasSubstr("install Open MPI")));
}

}  // namespace
}  // namespace shardsim
