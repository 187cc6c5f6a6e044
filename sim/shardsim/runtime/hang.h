#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/runtime/group.h"
#include "shardsim/runtime/host.h"

namespace shardsim::sim::runtime {

/// A call that some ranks wait in.
struct Stall {
  std::string collective;
  std::int64_t step = -1;
  std::vector<Rank> waiting;
  std::vector<Rank> missing;
};

/// Such as "finished after …". Empty for a rank that has not ended.
using EndingOf = std::function<std::string(Rank)>;

/// Who waits in what for whom, and where the absent ranks are. Requires a stall.
[[nodiscard]] RuntimeFailure explain_stalls(std::vector<Stall> stalls, const EndingOf& ending_of);

/// Why nobody can move although some rank has not finished. `open` has the groups in which someone
/// waits, and `hosts` is by rank. The message stays a few lines long at any number of ranks.
[[nodiscard]] RuntimeFailure explain_hang(std::span<const Group* const> open,
                                          std::span<const Host* const> hosts);

}  // namespace shardsim::sim::runtime
