#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardsim/backend/backend.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim::fuzz {

struct Case {
  Scenario scenario;
  std::uint64_t schedule_seed = 0;
  /// It also runs again from its text, and under the next schedule seed, to show that it repeats.
  bool is_rerun = false;
  ComputeDevice device = ComputeDevice::Cpu;
};

/// The cases of a campaign.
struct CaseSpace {
  std::uint64_t seed = 1;
  std::vector<std::int32_t> world_sizes;  ///< Empty: mostly small.
  /// A model to keep. It must pass preflight on each of `world_sizes`.
  std::optional<Scenario> around;
  /// If given, it makes each case's scenario from the case's number, in place of all of the above.
  std::function<Scenario(std::int64_t)> draw;
  /// Left out: the CPU, but the emulator for a few of the small cases that are not `around` a
  /// model.
  std::optional<ComputeDevice> device;
};

/// The world sizes on which the model of `around` runs unchanged, in their order: its own if that
/// is allowed, and then the others from the largest. Empty without a model.
[[nodiscard]] std::vector<std::int32_t> unchanged_worlds(const CaseSpace& space);
/// Those runs are the first even cases, so that a short campaign has variations too.
[[nodiscard]] bool is_unchanged_model(const CaseSpace& space, std::int64_t number);

/// Depends on its arguments alone.
[[nodiscard]] Case case_at(const CaseSpace& space, std::int64_t number);

/// Reads the rows that the cases around a scenario can reach, if it has a data file. A fault in
/// them is the user's to fix, so it is thrown here and is no failure of a case.
[[nodiscard]] std::optional<DataSummary> read_data_of(const CaseSpace& space);

}  // namespace shardsim::sim::fuzz
