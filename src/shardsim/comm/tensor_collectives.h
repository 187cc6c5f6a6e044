#pragma once

#include <cstdint>
#include <numeric>
#include <type_traits>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/device/tensor.h"

// Collectives over typed tensors. Each is enqueued on `stream` unless it says that it blocks.
namespace shardsim {

template <typename T>
[[nodiscard]] constexpr ElementType element_type_of() {
  if constexpr (std::is_same_v<T, std::int32_t>) {
    return ElementType::Int32;
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    return ElementType::Int64;
  } else if constexpr (std::is_same_v<T, float>) {
    return ElementType::Fp32;
  } else if constexpr (std::is_same_v<T, double>) {
    return ElementType::Fp64;
  } else {
    static_assert(sizeof(T) == 1, "no element type for T");
    return ElementType::Byte;
  }
}

/// What a collective is called in findings.
struct CollectiveName {
  const char* label = "";
  std::int64_t step = -1;
  std::shared_ptr<const std::vector<std::string>> table_names;
};

/// One member's side of an all-to-all, in elements.
struct Splits {
  std::vector<Segment> send;
  std::vector<Segment> receive;

  /// The exchange that brings answers back.
  [[nodiscard]] Splits reversed() const { return {receive, send}; }
};

/// Appends to a list of segments, joining the last one where it can and leaving out empty ones.
inline void add_segment(std::vector<Segment>& segments, Rank peer, std::int32_t table,
                        std::int64_t count) {
  if (count == 0) return;
  if (!segments.empty() && segments.back().peer == peer && segments.back().table == table) {
    segments.back().count += count;
  } else {
    segments.push_back({peer, table, count});
  }
}

[[nodiscard]] inline std::int64_t total_of(const std::vector<Segment>& segments) {
  return std::accumulate(segments.begin(), segments.end(), std::int64_t{0},
                         [](std::int64_t sum, const Segment& next) { return sum + next.count; });
}

inline void all_to_all(Stream& stream, Communicator& group, const CollectiveName& name,
                       ElementType type, Region send, Region receive, Splits splits) {
  group.enqueue(stream, {.kind = CollectiveKind::AllToAll,
                         .label = name.label,
                         .step = name.step,
                         .type = type,
                         .send = send,
                         .receive = receive,
                         .send_segments = std::move(splits.send),
                         .receive_segments = std::move(splits.receive),
                         .table_names = name.table_names});
}

/// Sends the start of `send`, which may be longer than the splits need.
template <typename T>
[[nodiscard]] Tensor<T> all_to_all(Stream& stream, Communicator& group, const CollectiveName& name,
                                   const Tensor<T>& send, Splits splits) {
  Tensor<T> receive(stream, total_of(splits.receive), name.label);
  const Region sent = send.slice({0, total_of(splits.send)}).region();
  all_to_all(stream, group, name, element_type_of<T>(), sent, receive.region(), std::move(splits));
  return receive;
}

/// Joins every member's tensor in rank order. `counts` has each one's size.
template <typename T>
[[nodiscard]] Tensor<T> all_gather(Stream& stream, Communicator& group, const CollectiveName& name,
                                   const Tensor<T>& send, const std::vector<std::int64_t>& counts) {
  std::vector<Segment> segments;
  for (Rank peer = 0; peer < count_of(counts); ++peer)
    add_segment(segments, peer, -1, counts[peer]);
  Tensor<T> receive(stream, total_of(segments), name.label);
  group.enqueue(stream, {.kind = CollectiveKind::AllGather,
                         .label = name.label,
                         .step = name.step,
                         .type = element_type_of<T>(),
                         .send = send.region(),
                         .receive = receive.region(),
                         .receive_segments = std::move(segments)});
  return receive;
}

/// Joins tensors of one size in rank order.
template <typename T>
[[nodiscard]] Tensor<T> all_gather(Stream& stream, Communicator& group, const CollectiveName& name,
                                   const Tensor<T>& send) {
  return all_gather(stream, group, name, send,
                    std::vector<std::int64_t>(group.size(), send.size()));
}

/// Replaces `values` by the sum, in rank order, of every member's. Floats of 16 bits need `type`.
template <typename T>
void all_reduce(Stream& stream, Communicator& group, const CollectiveName& name,
                const Tensor<T>& values, ElementType type = element_type_of<T>()) {
  group.enqueue(stream, {.kind = CollectiveKind::AllReduce,
                         .label = name.label,
                         .step = name.step,
                         .type = type,
                         .send = values.region(),
                         .receive = values.region()});
}

/// Every member's values, of any number, by rank. Blocks the host.
template <typename T>
[[nodiscard]] std::vector<std::vector<T>> gather_from_all(Stream& stream, Communicator& group,
                                                          const CollectiveName& name,
                                                          const std::vector<T>& values) {
  const auto count = upload(stream, std::vector{count_of(values)}, name.label);
  const std::vector<std::int64_t> counts = download(stream, all_gather(stream, group, name, count));
  const std::vector<T> joined =
      download(stream, all_gather(stream, group, name, upload(stream, values, name.label), counts));
  std::vector<std::vector<T>> by_rank;
  auto next = joined.begin();
  for (const std::int64_t size : counts) {
    by_rank.emplace_back(next, next + size);
    next += size;
  }
  return by_rank;
}

/// A second communicator over the same ranks, for collectives on another stream.
[[nodiscard]] inline std::unique_ptr<Communicator> duplicate(Communicator& group,
                                                             const std::string& name) {
  std::vector<Rank> members(group.size());
  std::iota(members.begin(), members.end(), 0);
  return group.subgroup(members, name);
}

}  // namespace shardsim
