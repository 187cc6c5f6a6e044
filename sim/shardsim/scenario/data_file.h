#pragma once

#include <memory>

#include "shardsim/data/sample_reader.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// Opens `data.path`, with each feature that a table reads selected once, in the order of the
/// lookups. Throws InputError if the file cannot be read or lacks one.
[[nodiscard]] std::unique_ptr<SampleReader> open_data_file(const Scenario& scenario);

/// Throws InputError if the data is a pipe or a device, which gives its samples only once. `reader`
/// completes "... reads its data several times".
void require_rereadable_data(const Scenario& scenario, const std::string& reader);

}  // namespace shardsim::sim
