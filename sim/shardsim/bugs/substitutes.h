#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim {
struct Parts;
}

namespace shardsim::sim {

/// The ids that `inject` accepts, sorted.
[[nodiscard]] std::vector<std::string> injectable_bugs();

/// Replaces one of a rank's parts with the faulty one that repeats `bug`. An unknown id is an
/// InputError.
void inject(std::string_view bug, Rank rank, Parts& parts);

}  // namespace shardsim::sim
