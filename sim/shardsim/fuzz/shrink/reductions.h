#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardsim/scenario/scenario.h"

// Ways to make a scenario simpler, the boldest first. An edit applies to a copy of the scenario
// that it was listed for. It may leave it illegal or no simpler, or throw InputError.
namespace shardsim::sim::fuzz {

using Edit = std::function<void(Scenario&)>;
using Edits = std::vector<Edit>;

[[nodiscard]] Edits fewer_tables(const Scenario& scenario);
[[nodiscard]] Edits fewer_features(const Scenario& scenario);
[[nodiscard]] Edits fewer_ranks(const Scenario& scenario);
[[nodiscard]] Edits simpler_plans(const Scenario& scenario);
[[nodiscard]] Edits smaller_tables(const Scenario& scenario);

[[nodiscard]] Edits fewer_steps(const Scenario& scenario);
/// Smaller synthetic batches, and then the same batches written out.
[[nodiscard]] Edits literal_batches(const Scenario& scenario);
[[nodiscard]] Edits fewer_samples(const Scenario& scenario);
[[nodiscard]] Edits fewer_ids(const Scenario& scenario);
[[nodiscard]] Edits plainer_batches(const Scenario& scenario);
[[nodiscard]] Edits smaller_ids(const Scenario& scenario);

/// These work on the scenario's text, so they reach every option without naming any.
[[nodiscard]] Edits fewer_keys(const Scenario& scenario);
[[nodiscard]] Edits smaller_numbers(const Scenario& scenario);

/// A few of the numbers from 0 to below `number`, ascending.
[[nodiscard]] std::vector<std::int64_t> numbers_below(std::int64_t number);

/// The samples of all ranks and steps, and the most ids that they can hold.
struct Workload {
  double samples = 0;
  double ids = 0;
};
[[nodiscard]] Workload workload_of(const Scenario& scenario);

}  // namespace shardsim::sim::fuzz
