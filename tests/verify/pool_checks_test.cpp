// Each check of pools fails when one thing that a real run reported is changed.
#include <gtest/gtest.h>

#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/ranks.h"
#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

template <typename Report>
class PoolTamperer final : public ObservationSink {
 public:
  PoolTamperer(Judge& judge, void (*change)(Report&)) : judge_(judge), change_(change) {}

  void expect(std::shared_ptr<const StepInputs> step) override { judge_.expect(std::move(step)); }
  void observe(Rank rank, Observation observation) override {
    auto* report = std::get_if<Report>(&observation);
    if (report != nullptr && rank == 0) change_(*report);
    judge_.observe(rank, std::move(observation));
  }
  void observe_unfused(Rank /*rank*/, Observation /*observation*/) override {}
  [[nodiscard]] bool has_findings() const override { return judge_.has_findings(); }

 private:
  Judge& judge_;
  void (*change_)(Report&);
};

template <typename Report>
std::string check_failed_by(void (*change)(Report&)) {
  const Scenario scenario = load_scenario("fixtures/scenarios/pools.toml");
  Judge judge(scenario, {});
  PoolTamperer<Report> sink(judge, change);
  const Verdict verdict = judge.finish(run_ranks(scenario, {}, *make_batch_loader(scenario), sink));
  return verdict.findings.empty() ? "none" : verdict.findings.front().check;
}

TEST(PoolChecks, catch_a_wrong_layout_or_device) {
  const auto failed_by = check_failed_by<PoolPublished>;
  EXPECT_EQ(failed_by([](auto&) {}), "none");
  EXPECT_EQ(failed_by([](auto& pool) { ++pool.shards[1].begin; }), "exact-cover");
  EXPECT_EQ(failed_by([](auto& pool) { ++pool.shards.back().end; }), "exact-cover");
  EXPECT_EQ(failed_by([](auto& pool) { pool.shards[1].begin = --pool.shards[0].end; }),
            "global-size-agreement");
  EXPECT_EQ(failed_by([](auto& pool) { ++pool.held_row_count; }), "global-size-agreement");
  EXPECT_EQ(failed_by([](auto& pool) { pool.shard_device.kind = DeviceKind::Cuda; }),
            "device-placement");
}

TEST(PoolChecks, catch_a_wrong_entry_or_call) {
  const auto failed_by = check_failed_by<PoolCalled>;
  EXPECT_EQ(failed_by([](auto& call) {
              if (!call.is_update && !call.values.empty()) call.values.back() += 1e-6F;
            }),
            "reference-forward");
  EXPECT_EQ(failed_by([](auto& call) {
              if (!call.is_update && !call.bags.values.empty()) ++call.bags.values.back();
            }),
            "reference-forward");
  EXPECT_EQ(failed_by([](auto& call) { call.ids.pop_back(); }), "shape-invariants");
  EXPECT_EQ(failed_by([](auto& call) { call.call = 0; }), "exactly-once");
  EXPECT_EQ(failed_by([](auto& call) { ++call.call; }), "exactly-once");
  EXPECT_EQ(failed_by([](auto& call) { call.is_update = true; }), "exactly-once");
}

TEST(PoolChecks, catch_calls_that_no_rank_reports) {
  const Scenario scenario = load_scenario("fixtures/scenarios/pools.toml");
  Tape tape(to_toml(scenario));
  ASSERT_EQ(findings_of(tape.judge()), "");
  std::erase_if(tape.entries, [](const Tape::Entry& entry) {
    return std::holds_alternative<PoolCalled>(entry.observation);
  });
  EXPECT_EQ(result_in(tape.judge(), "exactly-once").status, CheckStatus::Fail);
}

}  // namespace
}  // namespace shardsim::sim
