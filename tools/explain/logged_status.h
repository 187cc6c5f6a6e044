#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/explain/evidence.h"

// A watchdog's timeout line names the call but no group, its status line the group but no call, and
// either may lack the rank in the world. This joins them.
namespace shardsim::explain {

/// What one message says of one rank's place in one group.
struct LoggedStatus {
  std::optional<Rank> rank;    ///< In the world, from the prefix "[rank3]".
  std::optional<Rank> member;  ///< In the group.
  std::optional<std::string> group;
  bool is_group_named = false;  ///< Otherwise `group` is a number that is local to the process.
  std::optional<std::int64_t> stuck;  ///< The number of a call that did not finish.
  std::optional<std::int64_t> enqueued;
  std::optional<std::int64_t> completed;
  std::string operation;
  std::int64_t input_count = -1;
  std::int64_t output_count = -1;
  const SourcePlace* place = nullptr;
};

/// `hearsay` is what a desync report says of other ranks. Call it after the dumps were added, whose
/// groups the logs' are matched with.
void add_statuses(std::vector<LoggedStatus> statuses, std::vector<LoggedStatus> hearsay,
                  Evidence& evidence);

}  // namespace shardsim::explain
