// Hosts that are no fibers, as those of other processes would be, under the same scheduler, groups
// and hang analysis.
#include "shardsim/runtime/host.h"

#include <set>

#include "shardsim/runtime/group.h"
#include "shardsim/runtime/simulated_device.h"
#include "tests/runtime/schedules.h"

namespace shardsim::sim {
namespace {

/// The labels of the barriers that one rank enters.
using BarrierScript = std::vector<const char*>;

/// Each step takes its script to the next collective, and returns.
class ScriptedHost final : public runtime::Host {
 public:
  ScriptedHost(runtime::RunState& run, runtime::Group& world, Rank rank, BarrierScript script,
               bool sleeps)
      : Host(run, rank),
        script_(std::move(script)),
        sleeps_(sleeps),
        world_(make_simulated_communicator(*this, world, rank)),
        main_(runtime::SimulatedDevice(*this, {DeviceKind::Cpu, 0}).create_stream("main")) {}

  void step() override {
    if (sleeps_ && sleep_until(stream(1), stream(1).end_position())) return;
    if (next_ == script_.size()) return finish();
    world_->enqueue(*main_, {.label = script_[next_++]});
    if (!sleeps_) main_->synchronize();
    if (status() == Status::Running) run().scheduler.make_ready(*this);
  }

 private:
  BarrierScript script_;
  bool sleeps_;
  std::size_t next_ = 0;
  std::unique_ptr<Communicator> world_;
  std::unique_ptr<Stream> main_;
};

RuntimeReport run_scripts(const SimulationOptions& options,
                          const std::vector<BarrierScript>& scripts, bool sleeps = true) {
  return runtime::simulate_hosts(
      options, [&](runtime::RunState& run, runtime::Group& world, Rank rank) {
        return std::make_unique<ScriptedHost>(run, world, rank, scripts[rank], sleeps);
      });
}

TEST(HostWithoutStack, meets_the_others_in_an_order_that_the_seed_decides) {
  const std::vector<BarrierScript> scripts(3, {"first", "second"});
  std::set<std::uint64_t> fingerprints;
  for (SimulationOptions options = ranks(3); options.schedule_seed < kScheduleCount;
       ++options.schedule_seed) {
    const RuntimeReport report = run_scripts(options, scripts);
    ASSERT_FALSE(report.failure) << report.failure->message;
    EXPECT_EQ(report.finished_ranks, 3);
    EXPECT_EQ(report.matched_collectives, 6);
    EXPECT_EQ(run_scripts(options, scripts).schedule_fingerprint, report.schedule_fingerprint);
    fingerprints.insert(report.schedule_fingerprint);
  }
  EXPECT_GT(fingerprints.size(), kScheduleCount / 2);
}

TEST(HostWithoutStack, hangs_and_mismatches_read_as_those_of_fibers) {
  const std::vector<std::pair<FailureKind, std::vector<BarrierScript>>> cases = {
      {FailureKind::Deadlock, {{"first", "second"}, {"first"}, {"first", "second"}}},
      {FailureKind::CollectiveMismatch, {{"first"}, {"other"}, {"first"}}}};
  for (const auto& each : cases) {
    const RuntimeFailure expected =
        expect_fails(each.first, ranks(3), [&](RankContext& rank, Stream& main) {
          for (const char* label : each.second[rank.communicator().rank()]) {
            rank.communicator().enqueue(main, {.label = label});
            main.synchronize();
          }
        });
    const RuntimeFailure failure = run_scripts(ranks(3), each.second).failure.value();
    EXPECT_EQ(failure.kind, expected.kind);
    EXPECT_EQ(failure.message, expected.message);
  }
}

TEST(HostWithoutStack, can_die_at_an_operation) {
  SimulationOptions options = ranks(2);
  options.death = RankDeath{1, 1};
  const RuntimeReport report = run_scripts(options, {{"first", "second"}, {"first", "second"}});
  EXPECT_THAT(report.failure.value().message,
              testing::StartsWith("rank 1 died at its operation 1"));
  EXPECT_EQ(report.matched_collectives, 2);
}

TEST(HostWithoutStack, is_refused_a_call_that_would_block) {
  const RuntimeReport report = run_scripts(ranks(2), {{"first"}, {"first"}}, false);
  EXPECT_THAT(report.failure.value().message, testing::HasSubstr("a host that cannot block"));
}

}  // namespace
}  // namespace shardsim::sim
