#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/random.h"

namespace shardsim::sim {

/// A simulated stream ends the run when its work throws, so only a real one can go on after a flaw
/// that a kernel finds.
enum class Flaws : std::uint8_t { FoundOnHost, All };

/// Gives `forward` copies of a legal batch, each with one flaw at a place that `random` picks: a
/// missing feature, weight or id, an id outside its table, or a bag that is too long. Throws
/// InvariantError unless each gets an InputError that names the cause.
void check_bad_batches(const std::vector<TableConfig>& tables, const JaggedBatch& legal,
                       Flaws flaws, Random random,
                       const std::function<void(const JaggedBatch&)>& forward);

}  // namespace shardsim::sim
