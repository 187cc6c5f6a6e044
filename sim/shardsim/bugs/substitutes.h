#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardsim::sim {

struct RankParts;

/// The ids that `inject` accepts, sorted.
[[nodiscard]] std::vector<std::string> injectable_bugs();

/// Replaces or wraps a part with the faulty one that repeats `bug`. An unknown id is an InputError.
void inject(std::string_view bug, RankParts& parts);

/// The labels of the waits that the simulated device must ignore to repeat `bug`, if any.
[[nodiscard]] std::vector<std::string> waits_dropped_by(std::string_view bug);

}  // namespace shardsim::sim
