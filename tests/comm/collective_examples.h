#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/device/tensor.h"

// Per-rank programs that every transport must run alike.
namespace shardsim::examples {

inline void barrier(Communicator& group, Stream& stream, const char* label,
                    std::int64_t step = -1) {
  group.enqueue(stream, {.kind = CollectiveKind::Barrier, .label = label, .step = step});
}

template <typename T>
std::vector<T> all_reduce(Communicator& group, Stream& stream, ElementType type,
                          const std::vector<T>& terms) {
  const Tensor<T> sums = upload(stream, terms, "terms");
  shardsim::all_reduce(stream, group, {"sum"}, sums, type);
  return download(stream, sums);
}

/// Sends `values` as int64 in step 7, with tables named "user" and "item".
inline std::vector<std::int64_t> exchange_ids(Communicator& group, Stream& stream,
                                              CollectiveKind kind,
                                              const std::vector<std::int64_t>& values,
                                              const std::vector<Segment>& sent,
                                              const std::vector<Segment>& expected) {
  std::int64_t total = 0;
  for (const Segment& segment : expected) total += segment.count;
  const Tensor<std::int64_t> send = upload(stream, values, "sent ids");
  const Tensor<std::int64_t> receive(stream, total, "received ids");
  group.enqueue(stream, {.kind = kind,
                         .label = "ids",
                         .step = 7,
                         .type = ElementType::Int64,
                         .send = send.region(),
                         .receive = receive.region(),
                         .send_segments = sent,
                         .receive_segments = expected,
                         .table_names = std::make_shared<std::vector<std::string>>(
                             std::vector<std::string>{"user", "item"})});
  return download(stream, receive);
}

/// Some pairs exchange nothing, and list no segment for each other.
inline bool all_to_all_delivers(Communicator& group, Stream& stream) {
  const auto append = [](Rank from, Rank to, Rank peer, std::vector<Segment>& segments,
                         std::vector<std::int64_t>& values) {
    for (std::int32_t table = 0; table < 2; ++table) {
      const std::int64_t count = (from + 2 * to + 1) % 4 * std::int64_t{table + 2};
      if (count > 0) segments.push_back({peer, table, count});
      for (std::int64_t i = 0; i < count; ++i) {
        values.push_back(((from * std::int64_t{10'000} + to) * 2 + table) * 100 + i);
      }
    }
  };
  std::vector<Segment> sent;
  std::vector<Segment> expected;
  std::vector<std::int64_t> values;
  std::vector<std::int64_t> wanted;
  for (Rank peer = 0; peer < group.size(); ++peer) {
    append(group.rank(), peer, peer, sent, values);
    append(peer, group.rank(), peer, expected, wanted);
  }
  return exchange_ids(group, stream, CollectiveKind::AllToAll, values, sent, expected) == wanted;
}

/// Member r gives (r + 1) % 3 copies of r.
inline bool all_gather_delivers(Communicator& group, Stream& stream) {
  std::vector<Segment> expected;
  std::vector<std::int64_t> wanted;
  for (Rank peer = 0; peer < group.size(); ++peer) {
    expected.push_back({.peer = peer, .count = (peer + 1) % 3});
    wanted.insert(wanted.end(), (peer + 1) % 3, peer);
  }
  const std::vector<std::int64_t> own((group.rank() + 1) % 3, group.rank());
  return exchange_ids(group, stream, CollectiveKind::AllGather, own, {}, expected) == wanted;
}

/// In fp32, 2^24 + 1 is 2^24, so only the sum in rank order loses every one of the ones.
inline bool all_reduce_adds_in_rank_order(Communicator& group, Stream& stream) {
  constexpr float kLarge = 0x1p24F;
  std::vector<float> terms(11, group.rank() == 0 ? kLarge : 1.0F);
  std::vector<float> wanted(11, kLarge);
  terms[9] = 1;
  wanted[9] = static_cast<float>(group.size());
  return all_reduce(group, stream, ElementType::Fp32, terms) == wanted;
}

inline bool broadcast_delivers(Communicator& group, Stream& stream) {
  const Rank root = group.size() - 1;
  const auto values = upload(stream, std::vector<std::int32_t>(9, group.rank() + 5), "values");
  group.enqueue(stream, {.kind = CollectiveKind::Broadcast,
                         .label = "values",
                         .type = ElementType::Int32,
                         .send = group.rank() == root ? values.region() : Region{},
                         .receive = values.region(),
                         .root = root});
  return download(stream, values) == std::vector<std::int32_t>(9, root + 5);
}

/// Runs five collectives, one of each kind, and names those that gave a wrong result.
inline std::string wrong_collectives(Communicator& group, Stream& stream) {
  std::string wrong;
  barrier(group, stream, "start");
  if (!all_to_all_delivers(group, stream)) wrong += " all-to-all";
  if (!all_gather_delivers(group, stream)) wrong += " all-gather";
  if (!all_reduce_adds_in_rank_order(group, stream)) wrong += " all-reduce";
  if (!broadcast_delivers(group, stream)) wrong += " broadcast";
  return wrong;
}

/// The ranks whose numbers are as odd or even as this one's.
inline std::unique_ptr<Communicator> same_parity(Communicator& world) {
  std::vector<Rank> members;
  for (Rank rank = world.rank() % 2; rank < world.size(); rank += 2) members.push_back(rank);
  return world.subgroup(members, world.rank() % 2 == 0 ? "even" : "odd");
}

/// In the group "odd" of four ranks, rank 1 sends too few ids, which MPI itself would accept.
inline void send_too_few(Communicator& world, Stream& stream) {
  const auto group = same_parity(world);
  const Rank other = 1 - group->rank();
  const std::int64_t count = world.rank() == 1 ? 2 : 5;
  exchange_ids(*group, stream, CollectiveKind::AllToAll, std::vector<std::int64_t>(count + 1),
               {{other, 0, 1}, {other, 1, count}}, {{other, 0, 1}, {other, 1, 5}});
}
inline constexpr const char* kTooFewMessage =
    R"(all-to-all "ids" of step 7 in group "odd": rank 1 sends 2 elements of table "item" to )"
    R"(rank 3, which expects 5)";

/// Rank 2 reduces while the others are at a barrier.
inline void issue_another_kind(Communicator& world, Stream& stream) {
  if (world.rank() == 2) all_reduce(world, stream, ElementType::Fp32, std::vector<float>(3));
  barrier(world, stream, "end", 1);
  stream.synchronize();
}
inline constexpr const char* kAnotherKindMessage =
    R"(in group "world", rank 0 issued barrier "end" of step 1, but rank 2 issued all-reduce )"
    R"("sum" on 3 x fp32)";

}  // namespace shardsim::examples
