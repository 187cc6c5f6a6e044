#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/checks/check_results.h"
#include "shardsim/checks/judge/phases.h"
#include "shardsim/checks/judge/record.h"
#include "shardsim/core/observer.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

namespace checks {
struct CheckpointLink;
}

struct JudgeOptions {
  /// Ranks publish their layouts and nothing else.
  bool metadata_only = false;
  /// Each rank also runs an unfused reference of its model, with the fused and the dense kernel
  /// swapped.
  bool has_unfused = false;
  Record* record = nullptr;                      ///< Filled in, if given.
  const checks::CheckpointLink* link = nullptr;  ///< For a run that loads or saves.
  bool has_own_split_rule = false;
  const oracle::OwnFormula* own_formula = nullptr;
  /// What the run's earlier launches have added up to, which this one goes on with.
  checks::Tally* tally = nullptr;
  /// The ranks are an outside program's, which reports its outputs and what it declares here.
  std::optional<Capabilities> target;
};

/// Where a run's inputs and observations go.
class ObservationSink {
 public:
  virtual ~ObservationSink() = default;

  /// A step's true input, given before any rank is given that step.
  virtual void expect(std::shared_ptr<const StepInputs> step) = 0;
  virtual void observe(Rank rank, Observation observation) = 0;
  /// Gets every observation of the unfused reference, whether or not parity has a use for it.
  virtual void observe_unfused(Rank rank, Observation observation) = 0;
  /// Once a phase has a finding, later ones would only repeat it, so the run should stop.
  [[nodiscard]] virtual bool has_findings() const = 0;
};

/// Puts observations through the oracle and the checks. A phase of a step is judged as soon as all
/// ranks have reported it, and then let go, so memory does not grow with the steps. The verdict
/// does not depend on the order of arrival. No observation, however wrong, makes it throw or crash.
class Judge final : public ObservationSink {
 public:
  Judge(const Scenario& scenario, JudgeOptions options);
  ~Judge() override;

  void expect(std::shared_ptr<const StepInputs> step) override;
  void observe(Rank rank, Observation observation) override;
  void observe_unfused(Rank rank, Observation observation) override;
  [[nodiscard]] bool has_findings() const override;

  /// Adds what the runtime saw, what never arrived and the loader's warnings to the tally, and
  /// returns the verdict so far.
  Verdict finish(const RuntimeReport& runtime, const std::vector<std::string>& data_warnings = {});

  // The rest is for a caller that has the judge to itself, such as the adapter of a target.

  [[nodiscard]] checks::ModelUnderTest& tested();
  [[nodiscard]] checks::CheckResults& results();
  [[nodiscard]] const checks::Layouts& layouts() const;
  /// Looks a step up in the oracle before the ranks do. Requires that it is expected, and that all
  /// before it has been judged.
  [[nodiscard]] const checks::ModelledStep& look_up(std::int64_t step);
  /// Must come before the last rank's outputs.
  void observe_remapped(Rank rank, std::int64_t step, checks::RemappedIds remapped);
  /// An update depended on rounding, and the ranks do not report their state.
  [[nodiscard]] bool has_lost_state() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardsim::sim
