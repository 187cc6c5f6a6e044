#include "shardsim/comm/mpi/mailbox.h"

#include <fmt/core.h>

#include <array>
#include <climits>

namespace shardsim::mpi {
namespace {

constexpr int kControlTag = 0;

}  // namespace

void require_success(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw EnvironmentError(fmt::format("{} failed: {}", call, text.data()));
}

bool is_complete(MPI_Request& request) {
  int is_done = 0;
  require_success(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), "MPI_Test");
  return is_done != 0;
}

void Mailbox::send(Rank to, ControlMessage control) {
  SHARDSIM_ASSERT(control.bytes().size() <= INT_MAX);
  Pending& transfer = outgoing_[to].emplace_back(Pending{std::move(control)});
  const std::span<char> bytes = transfer.control.bytes();
  require_success(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, to, kControlTag,
                            comm_, &transfer.request),
                  "MPI_Isend");
}

void Mailbox::poll(const std::function<void(Rank, ControlMessage)>& deliver) {
  while (true) {
    int has_message = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    require_success(
        MPI_Improbe(MPI_ANY_SOURCE, kControlTag, comm_, &has_message, &message, &status),
        "MPI_Improbe");
    if (has_message == 0) break;
    int size_bytes = 0;
    require_success(MPI_Get_count(&status, MPI_BYTE, &size_bytes), "MPI_Get_count");
    Pending& transfer =
        incoming_[status.MPI_SOURCE].emplace_back(Pending{ControlMessage(size_bytes)});
    require_success(MPI_Imrecv(transfer.control.bytes().data(), size_bytes, MPI_BYTE, &message,
                               &transfer.request),
                    "MPI_Imrecv");
  }
  remove_complete(incoming_, deliver);
  remove_complete(outgoing_, nullptr);
}

void Mailbox::remove_complete(PendingByRank& transfers,
                              const std::function<void(Rank, ControlMessage)>& deliver) {
  for (auto peer = transfers.begin(); peer != transfers.end();) {
    std::deque<Pending>& queue = peer->second;
    for (; !queue.empty() && is_complete(queue.front().request); queue.pop_front()) {
      if (deliver) deliver(peer->first, std::move(queue.front().control));
    }
    peer = queue.empty() ? transfers.erase(peer) : std::next(peer);
  }
}

}  // namespace shardsim::mpi
