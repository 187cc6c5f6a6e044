#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/runtime/process/call_board.h"
#include "shardsim/runtime/process/job.h"

// Says why a world of processes cannot go on.
namespace shardsim::sim::runtime {

/// A process's own word on why it stops: an error, its death, or what its watchers saw.
struct Stop {
  Stop(const Json& json, Rank rank);

  std::string check;
  std::string unchecked;  ///< If set, this is no failure but a question without an answer.
  std::string message;    ///< It follows the name of the ranks.
  SourcePlace place;
  std::optional<SourcePlace> earlier;
};

/// What is known of a rank when the run ends.
struct RankStatus {
  bool has_ended = false;  ///< It will make no more calls.
  SourcePlace place;       ///< Of its latest request, or where it exited.
  std::string last_call;
  std::string awaited_keys;       ///< If it waits for a store.
  std::optional<Stop> unwinding;  ///< An error that would end it, if its request were answered.
};

/// Two requests to join a world name one rank, or different world sizes.
[[nodiscard]] RuntimeFailure explain_rival_joins(const Json& a, const Json& b);
/// No process will take the ranks that `joined`, which is in rank order, lacks.
[[nodiscard]] RuntimeFailure explain_missing_ranks(std::vector<SourcePlace> joined, Rank size);

/// The first stop, with those of other ranks at the same line. The rest may be its echoes.
[[nodiscard]] RuntimeFailure explain_stops(std::span<const Stop> stops);

/// For a world in which no rank has stopped and none can move. Nothing if all is well. An error
/// that is the cause is added to `stops` instead.
[[nodiscard]] std::optional<RuntimeFailure> explain_standstill(const CallBoard& board,
                                                               std::span<const RankStatus> ranks,
                                                               std::vector<Stop>& stops);

/// `stuck` has the places of the processes that are in no call. `board` may be null.
[[nodiscard]] RuntimeFailure explain_timeout(double seconds, std::vector<SourcePlace> stuck,
                                             const CallBoard* board);

}  // namespace shardsim::sim::runtime
