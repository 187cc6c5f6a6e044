#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardsim/verify/run.h"

// Holds what a scenario and its flags ask for against what happened, so that a pass never stands
// for something that did not run.
namespace shardsim::sim {

/// Settings that ask for an effect which the table's optimizer does not have.
[[nodiscard]] std::vector<Unchecked> ignored_optimizer_keys(const Scenario& scenario);

/// If the data has no weights for a weighted table.
[[nodiscard]] std::optional<Unchecked> drawn_weights_of(const Scenario& scenario,
                                                        const DataSummary& data);

[[nodiscard]] Unchecked unreached_start_batch(const Scenario& scenario);
[[nodiscard]] Unchecked unreached_fault(const std::string& bug);

/// Decides `ok`, and adds to `unchecked` and `not_covered` unless there is a finding. Every run
/// ends here. `stopped_for` says why a run without a finding left out steps, if it did.
void close_result(const Scenario& scenario, const RunOptions& options, RunResult& result,
                  const std::optional<Unchecked>& stopped_for = std::nullopt);

}  // namespace shardsim::sim
