#pragma once

#include <mpi.h>

#include <deque>
#include <functional>
#include <map>

#include "shardsim/comm/mpi/control_message.h"
#include "shardsim/core/index.h"

namespace shardsim::mpi {

/// Throws EnvironmentError, with MPI's own words, unless `status` is MPI_SUCCESS.
void require_success(int status, const char* call);

/// Whether the request is done. It never blocks.
[[nodiscard]] bool is_complete(MPI_Request& request);

/// Carries control messages on tag 0 without ever blocking. Those of one sender arrive in order.
class Mailbox {
 public:
  explicit Mailbox(MPI_Comm comm) : comm_(comm) {}

  void send(Rank to, ControlMessage control);
  /// Makes progress, and hands over each message that has arrived whole.
  void poll(const std::function<void(Rank, ControlMessage)>& deliver);
  [[nodiscard]] bool is_sending_to(Rank rank) const { return outgoing_.contains(rank); }

 private:
  struct Pending {
    ControlMessage control;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  using PendingByRank = std::map<Rank, std::deque<Pending>>;

  static void remove_complete(PendingByRank& transfers,
                              const std::function<void(Rank, ControlMessage)>& deliver);

  MPI_Comm comm_;
  PendingByRank outgoing_;
  PendingByRank incoming_;
};

}  // namespace shardsim::mpi
