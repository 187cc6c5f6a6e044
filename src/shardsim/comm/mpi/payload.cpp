#include "shardsim/comm/mpi/payload.h"

#include <algorithm>
#include <vector>

#include "shardsim/comm/matching.h"
#include "shardsim/comm/reduction.h"

namespace shardsim::mpi {
namespace {

/// Sends and receives that are under way together, each cut into chunks that MPI can count.
class ChunkedTransfers final : public Transfers {
 public:
  ChunkedTransfers(Job& job, const Rendezvous& rendezvous, Rank member, std::span<const int> tags)
      : job_(job), rendezvous_(rendezvous), own_tag_(tags[member]), tags_(tags) {}

  void send(Rank member, const std::byte* from, std::size_t size_bytes) override {
    start(MPI_Isend, "MPI_Isend", member, own_tag_, from, size_bytes);
  }
  void receive(Rank member, std::byte* to, std::size_t size_bytes) override {
    start(MPI_Irecv, "MPI_Irecv", member, tags_[member], to, size_bytes);
  }
  void finish() override {
    job_.await_payload(rendezvous_, requests_, peers_);
    requests_.clear();
    peers_.clear();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size_bytes) override {
    copy_payload(to, from, size_bytes);
  }
  void add(ElementType type, std::byte* sums, const std::byte* terms,
           std::size_t size_bytes) override {
    add_elements(type, sums, terms, size_bytes);
  }
  std::byte* scratch(std::size_t size_bytes) override {
    scratch_ = std::make_unique_for_overwrite<std::byte[]>(size_bytes);
    return scratch_.get();
  }

 private:
  template <typename Call, typename Byte>
  void start(Call call, const char* name, Rank member, int tag, Byte* data,
             std::size_t size_bytes) {
    const std::size_t chunk_bytes = job_.options().chunk_bytes;
    const Rank peer = rendezvous_.world_ranks[member];
    const auto lock = job_.lock_mpi();
    for (std::size_t at = 0; at < size_bytes; at += chunk_bytes) {
      const auto count = static_cast<int>(std::min(chunk_bytes, size_bytes - at));
      peers_.push_back(peer);
      require_success(
          call(data + at, count, MPI_BYTE, peer, tag, job_.comm(), &requests_.emplace_back()),
          name);
    }
  }

  Job& job_;
  const Rendezvous& rendezvous_;
  int own_tag_;
  std::span<const int> tags_;
  std::vector<MPI_Request> requests_;
  std::vector<Rank> peers_;
  std::unique_ptr<std::byte[]> scratch_;
};

}  // namespace

void move_host_payload(Job& job, const Rendezvous& rendezvous, const Payload& payload,
                       std::span<const int> tags) {
  ChunkedTransfers transfers(job, rendezvous, payload.member, tags);
  move_payload(transfers, payload);
}

void move_through_host_copies(Job& job, const Rendezvous& rendezvous, const Payload& payload,
                              std::span<const int> tags) {
  const Collective& collective = payload.collective;
  const std::size_t sent_bytes = payload.send == nullptr ? 0 : collective.send.size_bytes;
  const std::vector<std::byte> sent(payload.send, payload.send + sent_bytes);
  std::vector<std::byte> received(payload.receive, payload.receive + collective.receive.size_bytes);
  move_host_payload(
      job, rendezvous,
      {collective, sent.data(), received.data(), payload.member, payload.member_count}, tags);
  std::ranges::copy(received, payload.receive);
}

}  // namespace shardsim::mpi
