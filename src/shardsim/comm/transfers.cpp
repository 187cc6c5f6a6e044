#include "shardsim/comm/transfers.h"

#include <algorithm>
#include <span>

#include "shardsim/comm/matching.h"

namespace shardsim {
namespace {

/// Both directions between this member and `peer`, which may be itself.
void trade(Transfers& transfers, const Payload& payload, Rank peer, std::span<const std::byte> out,
           std::span<std::byte> in) {
  if (peer == payload.member) {
    if (!in.empty() && in.data() != out.data()) transfers.copy(in.data(), out.data(), in.size());
    return;
  }
  if (!in.empty()) transfers.receive(peer, in.data(), in.size());
  if (!out.empty()) transfers.send(peer, out.data(), out.size());
}

void move_segments(Transfers& transfers, const Payload& payload) {
  const Collective& collective = payload.collective;
  SegmentCursor sent(collective.send_segments, collective.type);
  SegmentCursor expected(collective.receive_segments, collective.type);
  for (Rank peer = 0; peer < payload.member_count; ++peer) {
    const PeerShare out = collective.kind == CollectiveKind::AllToAll
                              ? sent.take(peer)
                              : PeerShare{.size_bytes = collective.send.size_bytes};
    const PeerShare in = expected.take(peer);
    trade(transfers, payload, peer, {payload.send + out.offset_bytes, out.size_bytes},
          {payload.receive + in.offset_bytes, in.size_bytes});
  }
  transfers.finish();
}

void move_broadcast(Transfers& transfers, const Payload& payload) {
  const Rank root = payload.collective.root;
  const std::size_t size_bytes = payload.collective.receive.size_bytes;
  for (Rank peer = 0; peer < payload.member_count; ++peer) {
    trade(transfers, payload, peer, {payload.send, payload.member == root ? size_bytes : 0},
          {payload.receive, peer == root ? size_bytes : 0});
  }
  transfers.finish();
}

// Each member collects one slice of everyone's terms, adds them in rank order, and sends the sums
// to all. That moves as many bytes as a ring does, whose order of addition would vary by slice.
void move_sums(Transfers& transfers, const Payload& payload) {
  const ElementType type = payload.collective.type;
  const std::size_t total_bytes = payload.collective.receive.size_bytes;
  const Rank member_count = payload.member_count;
  const std::size_t element_bytes = size_bytes_of(type);
  const std::size_t slice_bytes =
      (total_bytes / element_bytes + member_count - 1) / member_count * element_bytes;
  const auto offset_of = [&](Rank member) { return std::min(member * slice_bytes, total_bytes); };
  const auto size_of = [&](Rank member) { return offset_of(member + 1) - offset_of(member); };

  const std::size_t own_bytes = size_of(payload.member);
  std::byte* const terms = own_bytes == 0 ? nullptr : transfers.scratch(own_bytes * member_count);
  for (Rank peer = 0; peer < member_count; ++peer) {
    trade(transfers, payload, peer, {payload.send + offset_of(peer), size_of(peer)},
          {terms + peer * own_bytes, own_bytes});
  }
  transfers.finish();
  for (Rank peer = 1; peer < member_count && own_bytes > 0; ++peer) {
    transfers.add(type, terms, terms + peer * own_bytes, own_bytes);
  }
  for (Rank peer = 0; peer < member_count; ++peer) {
    trade(transfers, payload, peer, {terms, own_bytes},
          {payload.receive + offset_of(peer), size_of(peer)});
  }
  transfers.finish();
}

}  // namespace

void move_payload(Transfers& transfers, const Payload& payload) {
  const CollectiveKind kind = payload.collective.kind;
  if (is_segmented(kind)) move_segments(transfers, payload);
  if (kind == CollectiveKind::AllReduce) move_sums(transfers, payload);
  if (kind == CollectiveKind::Broadcast) move_broadcast(transfers, payload);
}

}  // namespace shardsim
