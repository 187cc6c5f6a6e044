#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "shardsim/checks/check_results.h"
#include "shardsim/checks/model_under_test.h"
#include "shardsim/core/observer.h"
#include "shardsim/scenario/batches/batch_loader.h"

// Each phase advances the oracle and runs all of its checks, so that one fault is seen from every
// side. Except for the forward phase, they require a report from every rank.
namespace shardsim::sim::checks {

// Where observations wait until every rank has reported their phase.

/// One report from each rank.
template <typename Report>
class Reports {
 public:
  explicit Reports(std::int32_t world_size) : world_size_(world_size) {}

  /// False if the rank has reported already.
  [[nodiscard]] bool add(Rank rank, Report report) {
    slots_.resize(world_size_);
    if (slots_[rank].arrived) return false;
    slots_[rank] = {true, std::move(report)};
    ++count_;
    return true;
  }

  [[nodiscard]] bool is_complete() const { return count_ == world_size_; }
  /// The lowest rank that has reported, or that has not; -1 if there is none.
  [[nodiscard]] Rank first_rank(bool arrived) const {
    for (Rank rank = 0; rank < world_size_; ++rank) {
      if ((!slots_.empty() && slots_[rank].arrived) == arrived) return rank;
    }
    return -1;
  }

  /// Null if it has not arrived, or has been let go.
  [[nodiscard]] const Report* of(Rank rank) const {
    return slots_.empty() || !slots_[rank].report ? nullptr : &*slots_[rank].report;
  }

  void release(Rank rank) { slots_[rank].report.reset(); }
  void release() {
    for (Slot& slot : slots_) slot.report.reset();
  }

 private:
  struct Slot {
    bool arrived = false;
    std::optional<Report> report;
  };

  std::int32_t world_size_;
  std::int32_t count_ = 0;
  std::vector<Slot> slots_;
};

/// The state of the model and of its unfused reference at one moment. A report of the reference
/// that is identical to the model's is let go at once.
struct StateReports {
  explicit StateReports(std::int32_t world_size) : model(world_size), unfused(world_size) {}

  Reports<StateReported> model;
  Reports<StateReported> unfused;
};

/// By lookup, the global rows that a rank's own ids were given, where a target shows them.
using RemappedIds = std::vector<std::optional<std::vector<std::int64_t>>>;

struct StepInbox {
  explicit StepInbox(std::int32_t world_size)
      : batches(world_size),
        lookups(world_size),
        remapped(world_size),
        outputs(world_size),
        unfused_outputs(world_size),
        gradients(world_size),
        updated(world_size),
        synced(world_size),
        evaluated(world_size) {}

  std::shared_ptr<const StepInputs> inputs;
  bool syncs = false;
  Reports<BatchReceived> batches;
  Reports<LookupDone> lookups;
  Reports<RemappedIds> remapped;
  Reports<OutputProduced> outputs;
  Reports<OutputProduced> unfused_outputs;
  Reports<GradientReceived> gradients;
  StateReports updated;
  StateReports synced;
  StateReports evaluated;
  ModelledStep modelled;  ///< From the forward phase on.
};

/// Looks the step up in the oracle. `judge_forward` does so itself if nobody has.
void model_step(ModelUnderTest& tested, StepInbox& inbox);

/// Batch, routing, eviction and outputs, of whichever ranks have reported them.
void judge_forward(ModelUnderTest& tested, StepInbox& inbox, CheckResults& results);

/// The gradients, and the state after the optimizer's step.
void judge_update(ModelUnderTest& tested, const StepInbox& inbox, CheckResults& results);

/// In place of `judge_update`, where no state is reported: the oracle takes its own result. False
/// if that depends on rounding, after which the oracle's state means nothing.
[[nodiscard]] bool assume_update(ModelUnderTest& tested, const StepInbox& inbox);

/// The state after the replicas were averaged.
void judge_sync(ModelUnderTest& tested, const StepInbox& inbox, CheckResults& results);

/// A state that nothing should have changed: the initial one, the final one, or an evaluation
/// step's.
void judge_resting_state(ModelUnderTest& tested, std::int64_t step, const StateReports& reports,
                         CheckResults& results);

// A run's digest is the sum, modulo 2^64, of a hash of each value and its global place. It thus
// depends on no order of arrival, and on the plan and the world only where the values do.

/// Of one rank's well-formed outputs.
[[nodiscard]] std::uint64_t digest_outputs(const ModelUnderTest& tested, const ModelledStep& step,
                                           Rank rank, const std::vector<Vectors>& outputs);

/// Of the weights and state of the touched rows, and of the position weights.
[[nodiscard]] std::uint64_t digest_state(const ModelUnderTest& tested);

}  // namespace shardsim::sim::checks
