#include "shardsim/runtime/exchange.h"

#include <vector>

#include "shardsim/comm/reduction.h"
#include "shardsim/device/gpu.h"
#include "shardsim/kernels/gpu_sum.h"

namespace shardsim::sim::runtime {
namespace {

using Members = std::span<const Contribution* const>;

void copy_on(GpuQueue* gpu, std::byte* to, const std::byte* from, std::size_t size_bytes) {
  if (gpu == nullptr) {
    copy_payload(to, from, size_bytes);
  } else if (to != from) {
    gpu->copy(to, from, size_bytes);
  }
}

void add_on(GpuQueue* gpu, ElementType type, std::byte* sums, const std::byte* terms,
            std::size_t size_bytes) {
  if (gpu == nullptr) return add_elements(type, sums, terms, size_bytes);
  // Only the emulator's queues have no CUDA stream.
  const GpuAdder add = gpu->native() == nullptr ? on_emulator::adder() : cuda_adder();
  add(*gpu, type, sums, terms, size_bytes);
}

// Calls `visit(sender, sent, receiver, expected)` for each pair of which either side has segments
// for the other. Senders go in order, so each receiver's segments are walked once.
template <typename Visit>
void for_each_pair(Members members, Visit visit) {
  const auto size = static_cast<Rank>(members.size());
  const ElementType type = members[0]->collective.type;
  std::vector<SegmentCursor> expected;
  expected.reserve(members.size());
  for (const Contribution* member : members) {
    expected.emplace_back(member->collective.receive_segments, type);
  }
  const auto visit_silent_senders = [&](Rank receiver, Rank below) {
    SegmentCursor& cursor = expected[receiver];
    while (!cursor.done() && cursor.next_peer() < below) {
      const Rank sender = cursor.next_peer();
      visit(*members[sender], PeerShare{}, *members[receiver], cursor.take(sender));
    }
  };
  const auto visit_pair = [&](Rank sender, const PeerShare& sent, Rank receiver) {
    visit_silent_senders(receiver, sender);
    visit(*members[sender], sent, *members[receiver], expected[receiver].take(sender));
  };
  for (Rank sender = 0; sender < size; ++sender) {
    const Collective& collective = members[sender]->collective;
    if (collective.kind == CollectiveKind::AllToAll) {
      for (SegmentCursor cursor(collective.send_segments, type); !cursor.done();) {
        const Rank receiver = cursor.next_peer();
        visit_pair(sender, cursor.take(receiver), receiver);
      }
    } else if (collective.send.size_bytes > 0) {
      const PeerShare all{.size_bytes = collective.send.size_bytes};
      for (Rank receiver = 0; receiver < size; ++receiver) visit_pair(sender, all, receiver);
    }
  }
  for (Rank receiver = 0; receiver < size; ++receiver) visit_silent_senders(receiver, size);
}

void exchange_segments(std::string_view group, Members members, GpuQueue* gpu) {
  for_each_pair(members, [&](const Contribution& sender, const PeerShare& sent,
                             const Contribution& receiver, const PeerShare& expected) {
    require_same_counts(group, sender.summary, sent.segments, receiver.summary, expected.segments,
                        receiver.collective.table_names.get());
  });
  for_each_pair(members, [gpu](const Contribution& sender, const PeerShare& sent,
                               const Contribution& receiver, const PeerShare& expected) {
    copy_on(gpu, receiver.receive + expected.offset_bytes, sender.send + sent.offset_bytes,
            sent.size_bytes);
  });
}

void spread(const std::byte* from, Members members, GpuQueue* gpu) {
  for (const Contribution* member : members) {
    copy_on(gpu, member->receive, from, member->collective.receive.size_bytes);
  }
}

void reduce_in_rank_order(Members members, GpuQueue* gpu) {
  const Contribution& first = *members[0];
  const std::size_t size_bytes = first.collective.receive.size_bytes;
  copy_on(gpu, first.receive, first.send, size_bytes);
  for (const Contribution* member : members.subspan(1)) {
    add_on(gpu, first.collective.type, first.receive, member->send, size_bytes);
  }
  spread(first.receive, members, gpu);
}

}  // namespace

void require_agreement(std::string_view group, Members members) {
  const Contribution* first = nullptr;
  for (const Contribution* member : members) {
    if (member == nullptr) continue;
    if (first == nullptr) first = member;
    require_same_collective(group, first->summary, member->summary);
  }
}

void complete_collective(std::string_view group, Members members, GpuQueue* gpu) {
  require_agreement(group, members);
  const Collective& first = members[0]->collective;
  switch (first.kind) {
    case CollectiveKind::AllToAll:
    case CollectiveKind::AllGather:
      exchange_segments(group, members, gpu);
      break;
    case CollectiveKind::AllReduce:
      reduce_in_rank_order(members, gpu);
      break;
    case CollectiveKind::Broadcast:
      spread(members[first.root]->send, members, gpu);
      break;
    case CollectiveKind::Barrier:
      break;
  }
  if (gpu != nullptr) gpu->drain();
}

}  // namespace shardsim::sim::runtime
