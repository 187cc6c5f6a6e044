#pragma once

#include <cstdint>
#include <vector>

#include "tools/explain/evidence.h"

// Compares the ranks' sides of each call, by the rules that `launch` uses.
namespace shardsim::explain {

/// A finding whose `ranks` are those at fault.
struct Cause {
  sim::Finding finding;
  bool is_tie = false;  ///< No majority says which side is wrong.
};

struct Comparison {
  std::vector<Cause> mismatches;          ///< Each group's first, the earliest first.
  bool may_have_stopped_the_job = false;  ///< Some rank did not finish one of them.
  std::int64_t call_count = 0;            ///< Of calls with two sides or more.
  std::string unpaired;  ///< A pair with more sends than receives, or fewer, as a sentence.
  /// Calls that matched, but that ranks made from different lines, with the fewest ranks on one.
  struct Divergence {
    std::int64_t time_ns = 0;
    std::vector<Rank> odd_ranks;
    std::string text;
  };
  std::vector<Divergence> divergences;
};

[[nodiscard]] Comparison compare_calls(const Evidence& evidence);

}  // namespace shardsim::explain
