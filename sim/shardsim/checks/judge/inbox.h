#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "shardsim/checks/model_under_test.h"
#include "shardsim/core/observer.h"
#include "shardsim/scenario/batches/batch_loader.h"

// Where observations wait until every rank has reported their phase.
namespace shardsim::sim::checks {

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

}  // namespace shardsim::sim::checks
