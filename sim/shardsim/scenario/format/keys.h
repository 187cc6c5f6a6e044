#pragma once

#include "shardsim/scenario/format/section.h"
#include "shardsim/scenario/scenario.h"

// The keys of a scenario, one function and one file for each group. Each takes the top level of the
// document. A new section is a new function, called from `scenario_keys` in format.cpp.
namespace shardsim::sim {

/// [[tables]], with the [optimizer] and [data] that they inherit from.
void table_keys(Section& top, Scenario& scenario);
/// [qcomms], [replication], [topology] and [faults].
void cluster_keys(Section& top, Scenario& scenario);
/// [[pools]].
void pool_keys(Section& top, Scenario& scenario);
/// [model].
void model_keys(Section& top, Scenario& scenario);
/// [checkpoint].
void checkpoint_keys(Section& top, Scenario& scenario);
/// [[batches]].
void batch_keys(Section& top, Scenario& scenario);

}  // namespace shardsim::sim
