#pragma once

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardsim/checks/judge/judge.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/ranks.h"

namespace shardsim::sim {

/// Two ranks, with evictions, a fallback range, optimizer state and an evaluation step.
inline constexpr const char* kCollisionRun = R"(
steps = 4
eval_steps = [2]
batch_size = 6
optimizer = { type = "rowwise_adagrad" }
data = { bag_length = [1, 3] }
[[tables]]
name = "t"
num_embeddings = 41
embedding_dim = 4
sharding_type = "row_wise"
managed_collision = { kind = "mch", mch_size = 11, eviction_interval = 1 }
)";

/// All that a real run told its sink, kept so that a test can change it before a judge sees it.
class Tape final : public ObservationSink {
 public:
  struct Entry {
    Rank rank;
    bool unfused;
    Observation observation;
  };

  explicit Tape(const std::string& text, const std::vector<std::string>& overrides = {})
      : scenario(parse_scenario(text, "", overrides)) {
    preflight(scenario);
    runtime = run_ranks(scenario, {}, *make_batch_loader(scenario), *this);
  }

  void expect(std::shared_ptr<const StepInputs> step) override { steps.push_back(*step); }
  void observe(Rank rank, Observation observation) override {
    entries.push_back({rank, false, std::move(observation)});
  }
  void observe_unfused(Rank rank, Observation observation) override {
    entries.push_back({rank, true, std::move(observation)});
  }
  [[nodiscard]] bool has_findings() const override { return false; }

  /// The rank's `index`-th report of a kind.
  template <typename Report>
  Report& report(Rank rank, int index = 0, bool unfused = false) {
    for (Entry& entry : entries) {
      auto* found = std::get_if<Report>(&entry.observation);
      if (found && entry.rank == rank && entry.unfused == unfused && index-- == 0) return *found;
    }
    throw std::out_of_range("no such report");
  }

  /// The rank's first report of its state at a moment, from `step` on.
  StateReported& state(Rank rank, StateMoment moment, std::int64_t step = 0, bool unfused = false) {
    for (int index = 0;; ++index) {
      auto& found = report<StateReported>(rank, index, unfused);
      if (found.moment == moment && (step == 0 || found.step >= step)) return found;
    }
  }

  void for_each_layout(const std::function<void(LayoutPublished&)>& change) {
    for (Rank rank = 0; rank < scenario.world_size; ++rank) change(report<LayoutPublished>(rank));
  }

  [[nodiscard]] Verdict judge(JudgeOptions options = {.has_unfused = true}) const {
    Judge judge(scenario, options);
    for (const StepInputs& step : steps) judge.expect(std::make_shared<StepInputs>(step));
    for (const Entry& entry : entries) {
      (judge.*(entry.unfused ? &Judge::observe_unfused : &Judge::observe))(entry.rank,
                                                                           entry.observation);
    }
    return judge.finish(runtime);
  }

  Scenario scenario;
  std::vector<StepInputs> steps;
  std::vector<Entry> entries;
  RuntimeReport runtime;
};

/// One line for each finding: "check: message".
inline std::string findings_of(const Verdict& verdict) {
  std::string text;
  for (const Finding& finding : verdict.findings)
    text += finding.check + ": " + finding.message + "\n";
  return text;
}

inline CheckResult result_in(const Verdict& verdict, std::string_view check) {
  return *std::ranges::find(verdict.checks, check, &CheckResult::name);
}

}  // namespace shardsim::sim
