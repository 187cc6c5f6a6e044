#pragma once

#include <cstdint>

#include "shardsim/checks/inbox.h"
#include "shardsim/checks/ledger.h"
#include "shardsim/checks/subject.h"

// Each phase advances the oracle and runs all of its checks, so that one fault is seen from every
// side. Except for the forward phase, they require a report from every rank.
namespace shardsim::sim::checks {

/// Looks the step up in the oracle. `judge_forward` does so itself if nobody has.
void model_step(Subject& subject, StepInbox& inbox);

/// Batch, routing, eviction and outputs, of whichever ranks have reported them.
void judge_forward(Subject& subject, bool has_twin, StepInbox& inbox, Ledger& ledger);

/// The gradients, and the state after the optimizer's step.
void judge_update(Subject& subject, bool has_twin, const StepInbox& inbox, Ledger& ledger);

/// In place of `judge_update`, where no state is reported: the oracle takes its own result. False
/// if that depends on rounding, after which the oracle's state means nothing.
[[nodiscard]] bool assume_update(Subject& subject, const StepInbox& inbox);

/// The state after the replicas were averaged.
void judge_sync(Subject& subject, bool has_twin, const StepInbox& inbox, Ledger& ledger);

/// A state that nothing should have changed: the first, the last, or an evaluation step's.
void judge_resting_state(Subject& subject, bool has_twin, std::int64_t step,
                         const StateReports& reports, Ledger& ledger);

}  // namespace shardsim::sim::checks
