#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/comm/communicator.h"

// The rules that every transport applies before it moves a payload, so that all of them refuse the
// same collectives in the same words. Ranks in messages are numbered in the world.
namespace shardsim {

/// "all-to-all", "barrier" and so on.
[[nodiscard]] std::string_view name_of(CollectiveKind kind);
[[nodiscard]] std::string_view name_of(ElementType type);

/// Whether `receive_segments` lay out what a member gets.
[[nodiscard]] constexpr bool is_segmented(CollectiveKind kind) {
  return kind == CollectiveKind::AllToAll || kind == CollectiveKind::AllGather;
}

/// Throws ShapeError unless the member's segments, root and buffers fit each other and the group.
void validate_collective(const Collective& collective, Rank member, std::int32_t group_size);

/// The world's numbers for a subgroup's `members`. Throws InvariantError unless they ascend, lie in
/// the parent group and include `caller`.
[[nodiscard]] std::vector<Rank> subgroup_world_ranks(const std::vector<Rank>& parent_world_ranks,
                                                     const std::vector<Rank>& members, Rank caller);

/// What a member says of its side of a collective, apart from its segments.
struct CollectiveSummary {
  Rank world_rank = 0;
  CollectiveKind kind = CollectiveKind::Barrier;
  std::string_view label;
  ElementType type = ElementType::Byte;
  Rank root = 0;  ///< In the world; -1 where the kind has none.
  std::int64_t step = -1;
  std::int64_t count = 0;  ///< Elements that it gathers, reduces or gets from a broadcast.
};

[[nodiscard]] CollectiveSummary summarize(const Collective& collective, Rank member,
                                          std::span<const Rank> world_ranks);

/// Such as: all-to-all "ids" of step 3 in group "world". An empty group is left out.
[[nodiscard]] std::string describe_collective(CollectiveKind kind, std::string_view label,
                                              std::int64_t step, std::string_view group = {});

/// Such as: rank 3; ranks 0-4, 7. Requires ascending ranks; a long list is cut short.
[[nodiscard]] std::string describe_ranks(std::span<const Rank> ranks);

/// Such as: ranks 0-2 wait in `collective` for rank 3. A few lines follow on where ranks are
/// instead.
[[nodiscard]] std::string describe_waiting(
    std::span<const Rank> waiting, std::string_view collective, std::span<const Rank> missing,
    const std::map<std::string, std::vector<Rank>>& by_whereabouts);

/// Throws CollectiveMismatchError unless two ranks gave a subgroup the same name.
void require_same_group_name(Rank first, std::string_view first_name, Rank second,
                             std::string_view second_name);

/// Throws CollectiveMismatchError unless the two issued the same collective.
void require_same_collective(std::string_view group, const CollectiveSummary& first,
                             const CollectiveSummary& second);

/// Throws CollectiveMismatchError unless `sent` (or, in an all-gather, the sender's count) is what
/// the receiver expects of the sender. `table_names` may be null.
void require_same_counts(std::string_view group, const CollectiveSummary& sender,
                         std::span<const Segment> sent, const CollectiveSummary& receiver,
                         std::span<const Segment> expected,
                         const std::vector<std::string>* table_names);

/// The segments of one peer, and where their elements lie in the buffer.
struct PeerShare {
  std::span<const Segment> segments;
  std::size_t offset_bytes = 0;
  std::size_t size_bytes = 0;
};

/// Walks a buffer's valid segments from peer to peer.
class SegmentCursor {
 public:
  SegmentCursor(std::span<const Segment> segments, ElementType type)
      : rest_(segments), element_bytes_(size_bytes_of(type)) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] Rank next_peer() const { return rest_.front().peer; }
  /// The share of `peer`, which may be empty. Requires that all lower peers were taken.
  PeerShare take(Rank peer);

 private:
  std::span<const Segment> rest_;
  std::size_t element_bytes_;
  std::size_t offset_bytes_ = 0;
};

/// The first byte of a region, or null if it has no allocation.
[[nodiscard]] inline std::byte* data_of(const Region& region) {
  return region.allocation == nullptr ? nullptr : region.allocation->data() + region.offset_bytes;
}

/// Like memcpy, but the buffers may be the same one, or null if they are empty.
inline void copy_payload(std::byte* to, const std::byte* from, std::size_t size_bytes) {
  if (size_bytes > 0 && to != from) std::memcpy(to, from, size_bytes);
}

/// The collective as work that declares its buffers and has nothing to run yet.
[[nodiscard]] Work work_of(const Collective& collective, Rank member);

}  // namespace shardsim
