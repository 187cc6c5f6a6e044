#include "shardsim/comm/mpi/post.h"

#include <fmt/core.h>

#include <array>
#include <climits>

namespace shardsim::mpi {
namespace {

constexpr int kLetterTag = 0;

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

void Post::send(Rank to, Letter letter) {
  SHARDSIM_ASSERT(letter.bytes().size() <= INT_MAX);
  Parcel& parcel = outgoing_[to].emplace_back(Parcel{std::move(letter)});
  const std::span<char> bytes = parcel.letter.bytes();
  require_success(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, to, kLetterTag,
                            comm_, &parcel.request),
                  "MPI_Isend");
}

void Post::poll(const std::function<void(Rank, Letter)>& deliver) {
  while (true) {
    int has_letter = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    require_success(MPI_Improbe(MPI_ANY_SOURCE, kLetterTag, comm_, &has_letter, &message, &status),
                    "MPI_Improbe");
    if (has_letter == 0) break;
    int size_bytes = 0;
    require_success(MPI_Get_count(&status, MPI_BYTE, &size_bytes), "MPI_Get_count");
    Parcel& parcel = incoming_[status.MPI_SOURCE].emplace_back(Parcel{Letter(size_bytes)});
    require_success(
        MPI_Imrecv(parcel.letter.bytes().data(), size_bytes, MPI_BYTE, &message, &parcel.request),
        "MPI_Imrecv");
  }
  remove_complete(incoming_, deliver);
  remove_complete(outgoing_, nullptr);
}

void Post::remove_complete(Parcels& parcels, const std::function<void(Rank, Letter)>& deliver) {
  for (auto peer = parcels.begin(); peer != parcels.end();) {
    std::deque<Parcel>& queue = peer->second;
    for (; !queue.empty() && is_complete(queue.front().request); queue.pop_front()) {
      if (deliver) deliver(peer->first, std::move(queue.front().letter));
    }
    peer = queue.empty() ? parcels.erase(peer) : std::next(peer);
  }
}

}  // namespace shardsim::mpi
