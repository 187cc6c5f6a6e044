#pragma once

#include "shardsim/checks/inbox.h"
#include "shardsim/checks/record.h"
#include "shardsim/checks/subject.h"

namespace shardsim::sim::checks {

/// Appends a step whose batches, routing and shapes have passed, so that the oracle's ids and rows
/// are the ones that the ranks had.
void record_forward(const Subject& subject, const StepInbox& inbox, Record& record);

void record_gradients(const StepInbox& inbox, RecordedStep& step);

void record_rows(const Subject& subject, Record& record);

}  // namespace shardsim::sim::checks
