#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardsim/comm/communicator.h"

namespace shardsim::mpi {

/// One collective, as a member that waits in it knows it.
struct Rendezvous {
  std::uint64_t group_key = 0;  ///< The same on all members of a group, and on no other group.
  std::span<const Rank> world_ranks;
  std::string description;
  std::int64_t step = -1;
};

/// What this rank has heard of another.
struct PeerStatus {
  struct Wait {
    std::string collective;
    std::vector<Rank> missing;
  };

  std::string last_collective;
  std::map<std::uint64_t, Wait> waits;  ///< By group: where it says that it has long been waiting.
  bool has_failed = false;  ///< It knows that the job has failed, and joins nothing more.
  bool has_finished = false;
  bool is_lost = false;  ///< Some rank has given up waiting for it.
};

/// Why `missing` (ascending) do not come. A rank that waits for others itself passes the blame on
/// to them. `what_happened` follows the lost ranks' numbers, and `statuses` is by world rank.
[[nodiscard]] RankLostError explain_absence(const Rendezvous& rendezvous,
                                            const std::vector<Rank>& missing,
                                            const std::vector<PeerStatus>& statuses,
                                            const std::string& what_happened);

}  // namespace shardsim::mpi
