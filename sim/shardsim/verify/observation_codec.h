#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "shardsim/core/observer.h"

// Observations as bytes, between processes of one build. It is not a stored format.
namespace shardsim::sim {

void append_encoded(const Observation& observation, std::vector<std::byte>& bytes);

/// Takes one observation off the front of `bytes`. Throws ShapeError if they are not one.
[[nodiscard]] Observation take_decoded(std::span<const std::byte>& bytes);

}  // namespace shardsim::sim
