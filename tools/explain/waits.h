#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tools/explain/mismatches.h"

// Who waited for whom when the job stopped, and where those waits lead.
namespace shardsim::explain {

struct Wait {
  std::string call;
  std::vector<Rank> waiting;
  std::vector<Rank> absent;         ///< They never made the call, or have it queued behind another.
  std::vector<Rank> unknown;        ///< The evidence does not say whether they did.
  std::vector<SourcePlace> places;  ///< Of the waiting.
  bool is_queued = false;           ///< The absent ranks did make the call.
  std::string remark;               ///< What to suspect, if all are there.
};

struct Waits {
  std::vector<Wait> waits;  ///< Those nearest to the cause first.
  /// Why a rank that waits in none of them may still not be free. It follows "rank 3: ".
  std::map<Rank, std::string> doubts;
};

[[nodiscard]] Waits find_waits(const Evidence& evidence);

/// A rank that waits for nobody and that others wait for, or else a cycle. Sorts `waits`.
[[nodiscard]] std::optional<Cause> find_cause_of_waits(const Evidence& evidence, Waits& waits);

/// A few lines at any number of ranks.
[[nodiscard]] std::string describe_waits(const Evidence& evidence, const Waits& waits);

}  // namespace shardsim::explain
