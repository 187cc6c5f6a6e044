#pragma once

#include "shardsim/scenario/format/section.h"
#include "shardsim/scenario/scenario.h"

// The groups of keys that have a file of their own. format.cpp has the others, and calls them all
// from `scenario_keys`.
namespace shardsim::sim {

/// [[tables]], with the [optimizer] and [data] that they inherit from.
void table_keys(Section& top, Scenario& scenario);
/// [checkpoint].
void checkpoint_keys(Section& top, Scenario& scenario);
/// [[batches]].
void batch_keys(Section& top, Scenario& scenario);

// The target protocol writes its requests with these too, so a new key reaches targets by itself.
void shape_keys(Section& keys, TableConfig& table);
void optimizer_keys(Section& keys, OptimizerConfig& config, const OptimizerConfig& base);
void collision_keys(Section& keys, ManagedCollisionConfig& config);
void feature_processor_keys(Section& keys, FeatureProcessorConfig& config);
void qcomms_keys(Section& keys, QuantizedCommsConfig& config);

}  // namespace shardsim::sim
