#include "shardsim/comm/mpi/payload.h"

#include <algorithm>
#include <vector>

#include "shardsim/comm/matching.h"
#include "shardsim/comm/reduction.h"

namespace shardsim::mpi {
namespace {

/// Sends and receives that are under way together, each cut into chunks that MPI can count.
class Transfers {
 public:
  Transfers(Job& job, const Meeting& meeting, const Payload& payload)
      : job_(job), meeting_(meeting), payload_(payload) {}

  [[nodiscard]] Rank member_count() const { return static_cast<Rank>(payload_.tags.size()); }

  void send(Rank member, const std::byte* from, std::size_t size_bytes) {
    start(MPI_Isend, "MPI_Isend", member, payload_.tags[payload_.member], from, size_bytes);
  }
  void receive(Rank member, std::byte* to, std::size_t size_bytes) {
    start(MPI_Irecv, "MPI_Irecv", member, payload_.tags[member], to, size_bytes);
  }
  void finish() {
    job_.await_payload(meeting_, requests_, peers_);
    requests_.clear();
    peers_.clear();
  }

 private:
  template <typename Call, typename Byte>
  void start(Call call, const char* name, Rank member, int tag, Byte* data,
             std::size_t size_bytes) {
    const std::size_t chunk_bytes = job_.options().chunk_bytes;
    const Rank peer = meeting_.world_ranks[member];
    for (std::size_t at = 0; at < size_bytes; at += chunk_bytes) {
      const auto count = static_cast<int>(std::min(chunk_bytes, size_bytes - at));
      peers_.push_back(peer);
      require_success(
          call(data + at, count, MPI_BYTE, peer, tag, job_.comm(), &requests_.emplace_back()),
          name);
    }
  }

  Job& job_;
  const Meeting& meeting_;
  const Payload& payload_;
  std::vector<MPI_Request> requests_;
  std::vector<Rank> peers_;
};

void move_segments(Transfers& transfers, const Payload& payload) {
  const Collective& collective = payload.collective;
  SegmentCursor sent(collective.send_segments, collective.type);
  SegmentCursor expected(collective.receive_segments, collective.type);
  for (Rank member = 0; member < transfers.member_count(); ++member) {
    const PeerShare out = collective.kind == CollectiveKind::AllToAll
                              ? sent.take(member)
                              : PeerShare{.size_bytes = collective.send.size_bytes};
    const PeerShare in = expected.take(member);
    if (member == payload.member) {
      copy_payload(payload.receive + in.offset_bytes, payload.send + out.offset_bytes,
                   in.size_bytes);
    } else {
      transfers.receive(member, payload.receive + in.offset_bytes, in.size_bytes);
      transfers.send(member, payload.send + out.offset_bytes, out.size_bytes);
    }
  }
  transfers.finish();
}

void move_broadcast(Transfers& transfers, const Payload& payload) {
  const std::size_t size_bytes = payload.collective.receive.size_bytes;
  if (payload.member == payload.collective.root) {
    for (Rank member = 0; member < transfers.member_count(); ++member) {
      if (member != payload.member) transfers.send(member, payload.send, size_bytes);
    }
    copy_payload(payload.receive, payload.send, size_bytes);
  } else {
    transfers.receive(payload.collective.root, payload.receive, size_bytes);
  }
  transfers.finish();
}

// Each member collects one slice of everyone's terms, adds them in rank order, and sends the sums
// to all. That moves as many bytes as a ring does, whose order of addition would vary by slice.
void move_sums(Transfers& transfers, const Payload& payload) {
  const ElementType type = payload.collective.type;
  const std::size_t total_bytes = payload.collective.receive.size_bytes;
  const Rank member_count = transfers.member_count();
  const std::size_t element_bytes = size_bytes_of(type);
  const std::size_t slice_bytes =
      (total_bytes / element_bytes + member_count - 1) / member_count * element_bytes;
  const auto offset_of = [&](Rank member) { return std::min(member * slice_bytes, total_bytes); };
  const auto size_of = [&](Rank member) { return offset_of(member + 1) - offset_of(member); };

  const std::size_t own_bytes = size_of(payload.member);
  const auto terms = std::make_unique_for_overwrite<std::byte[]>(own_bytes * member_count);
  for (Rank member = 0; member < member_count; ++member) {
    transfers.receive(member, terms.get() + member * own_bytes, own_bytes);
    transfers.send(member, payload.send + offset_of(member), size_of(member));
  }
  transfers.finish();
  for (Rank member = 1; member < member_count; ++member) {
    add_elements(type, terms.get(), terms.get() + member * own_bytes, own_bytes);
  }
  for (Rank member = 0; member < member_count; ++member) {
    transfers.receive(member, payload.receive + offset_of(member), size_of(member));
    transfers.send(member, terms.get(), own_bytes);
  }
  transfers.finish();
}

}  // namespace

void move_payload(Job& job, const Meeting& meeting, const Payload& payload) {
  Transfers transfers(job, meeting, payload);
  const CollectiveKind kind = payload.collective.kind;
  if (is_segmented(kind)) move_segments(transfers, payload);
  if (kind == CollectiveKind::AllReduce) move_sums(transfers, payload);
  if (kind == CollectiveKind::Broadcast) move_broadcast(transfers, payload);
}

}  // namespace shardsim::mpi
