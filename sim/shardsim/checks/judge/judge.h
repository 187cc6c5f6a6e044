#pragma once

#include <memory>

#include "shardsim/checks/judge/record.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/core/observer.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

namespace checks {
struct CheckpointLink;
}
namespace oracle {
class OwnFormula;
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

  /// Adds what the runtime saw, and what never arrived. A rank's ShapeError is a finding of
  /// shape-invariants, and any other error of rank-error.
  [[nodiscard]] Verdict finish(const RuntimeReport& runtime);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardsim::sim
