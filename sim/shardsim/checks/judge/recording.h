#pragma once

#include "shardsim/checks/judge/inbox.h"
#include "shardsim/checks/judge/record.h"
#include "shardsim/checks/model_under_test.h"

namespace shardsim::sim::checks {

/// Appends a step whose batches, routing and shapes have passed, so that the oracle's ids and rows
/// are the ones that the ranks had.
void record_forward(const ModelUnderTest& tested, const StepInbox& inbox, Record& record);

void record_gradients(const StepInbox& inbox, RecordedStep& step);

void record_rows(const ModelUnderTest& tested, Record& record);

}  // namespace shardsim::sim::checks
