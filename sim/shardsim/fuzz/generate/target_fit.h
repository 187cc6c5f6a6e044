#pragma once

#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/verify/targets/support.h"

// Keeps generated scenarios within what a target supports.
namespace shardsim::sim::targets {

/// Those of the generator's features that are of use with this support.
[[nodiscard]] Features usable_features(const Support& support, Features features);

/// Takes out of a generated scenario most of what the target lacks, and leaves the rest as it is.
/// The result may still have a need, or fail preflight. Throws InputError if it has no plan.
void fit_to_support(const Support& support, Choices& choices, Scenario& scenario);

}  // namespace shardsim::sim::targets
