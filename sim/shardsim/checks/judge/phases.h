#pragma once

#include <cstdint>

#include "shardsim/checks/check_results.h"
#include "shardsim/checks/judge/inbox.h"
#include "shardsim/checks/model_under_test.h"

// Each phase advances the oracle and runs all of its checks, so that one fault is seen from every
// side. Except for the forward phase, they require a report from every rank.
namespace shardsim::sim::checks {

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

}  // namespace shardsim::sim::checks
