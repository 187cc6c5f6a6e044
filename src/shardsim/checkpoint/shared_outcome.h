#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardsim/comm/communicator.h"

namespace shardsim::io {

/// Runs each rank's `action` as work on its stream, and waits for all of them. If any throws an
/// InputError or an EnvironmentError, every rank throws the lowest such rank's, so that none is
/// left waiting. The action may outlive the call if the rank is ended, so it must own what it
/// captures.
void run_on_all_ranks(Stream& stream, Communicator& world, const char* label,
                      std::vector<Region> writes, std::function<void()> action);

/// Every rank's text, on rank 0; nothing on the others.
[[nodiscard]] std::vector<std::string> gather_on_first(Stream& stream, Communicator& world,
                                                       const char* label, const std::string& text);

}  // namespace shardsim::io
