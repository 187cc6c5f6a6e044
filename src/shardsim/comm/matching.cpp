#include "shardsim/comm/matching.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <utility>

namespace shardsim {
namespace {

[[noreturn]] void refuse_shape(const Collective& collective, const std::string& cause) {
  throw ShapeError(fmt::format(
      "{}: {}", describe_collective(collective.kind, collective.label, collective.step), cause));
}

std::int64_t elements_in(const Region& region, ElementType type) {
  return static_cast<std::int64_t>(region.size_bytes / size_bytes_of(type));
}

void validate_buffer(const Collective& collective, const char* side, const Region& region) {
  const std::size_t held = region.allocation == nullptr ? 0 : region.allocation->size_bytes();
  if (region.size_bytes > held || region.offset_bytes > held - region.size_bytes) {
    refuse_shape(collective, fmt::format("the {} buffer ends at byte {} of an allocation of {}",
                                         side, region.offset_bytes + region.size_bytes, held));
  }
  if (region.size_bytes % size_bytes_of(collective.type) != 0) {
    refuse_shape(collective, fmt::format("the {} buffer's {} bytes are not whole {} elements", side,
                                         region.size_bytes, name_of(collective.type)));
  }
}

void validate_segments(const Collective& collective, const char* side,
                       std::span<const Segment> segments, const Region& region,
                       std::int32_t group_size) {
  Rank lowest = 0;
  std::int64_t total = 0;
  for (const Segment& segment : segments) {
    if (segment.peer < lowest || segment.peer >= group_size) {
      refuse_shape(collective,
                   fmt::format("a {} segment names peer {}, but peers must ascend from 0 to {}",
                               side, segment.peer, group_size - 1));
    }
    if (segment.count < 0 || __builtin_add_overflow(total, segment.count, &total)) {
      refuse_shape(collective, fmt::format("a {} segment of peer {} has {} elements", side,
                                           segment.peer, segment.count));
    }
    lowest = segment.peer;
  }
  if (const std::int64_t held = elements_in(region, collective.type); total != held) {
    refuse_shape(collective, fmt::format("the {} segments have {} elements, but the buffer has {}",
                                         side, total, held));
  }
}

bool reads_send_buffer(const Collective& collective, Rank member) {
  return collective.kind == CollectiveKind::Broadcast ? member == collective.root
                                                      : collective.kind != CollectiveKind::Barrier;
}

void validate_overlap(const Collective& collective) {
  const Region& send = collective.send;
  const Region& receive = collective.receive;
  const bool overlap =
      send.allocation == receive.allocation &&
      std::max(send.offset_bytes, receive.offset_bytes) <
          std::min(send.offset_bytes + send.size_bytes, receive.offset_bytes + receive.size_bytes);
  if (overlap && (is_segmented(collective.kind) || send.offset_bytes != receive.offset_bytes)) {
    refuse_shape(collective, "the send and receive buffers overlap");
  }
}

std::string describe_side(const CollectiveSummary& side) {
  std::string text = fmt::format("rank {} issued {}", side.world_rank,
                                 describe_collective(side.kind, side.label, side.step));
  if (side.kind == CollectiveKind::Barrier) return text;
  text += is_segmented(side.kind) ? fmt::format(" on {}", name_of(side.type))
                                  : fmt::format(" on {} x {}", side.count, name_of(side.type));
  if (side.root >= 0) text += fmt::format(" from root {}", side.root);
  return text;
}

std::string table_name_at(std::int32_t table, const std::vector<std::string>* names) {
  if (table < 0) return "";
  return names != nullptr && table < count_of(*names) ? (*names)[table] : fmt::format("#{}", table);
}

std::vector<Rank> pair_of(const CollectiveSummary& a, const CollectiveSummary& b) {
  if (a.world_rank == b.world_rank) return {a.world_rank};
  return {std::min(a.world_rank, b.world_rank), std::max(a.world_rank, b.world_rank)};
}

[[noreturn]] void refuse_counts(std::string_view group, const CollectiveSummary& sender,
                                std::int64_t sent, const CollectiveSummary& receiver,
                                std::int64_t expected, const std::string& table) {
  throw CollectiveMismatchError(
      fmt::format(R"({}: rank {} sends {} elements{} to rank {}, which expects {})",
                  describe_collective(sender.kind, sender.label, sender.step, group),
                  sender.world_rank, sent,
                  table.empty() ? "" : fmt::format(" of table {:?}", table), receiver.world_rank,
                  expected),
      pair_of(sender, receiver), sender.step, table);
}

}  // namespace

std::string_view name_of(CollectiveKind kind) {
  static constexpr std::array<std::string_view, 5> kNames = {"all-to-all", "all-gather",
                                                             "all-reduce", "broadcast", "barrier"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view name_of(ElementType type) {
  static constexpr std::array<std::string_view, 7> kNames = {"byte", "int32", "int64", "fp16",
                                                             "bf16", "fp32",  "fp64"};
  return kNames.at(static_cast<std::size_t>(type));
}

void validate_collective(const Collective& collective, Rank member, std::int32_t group_size) {
  if (collective.kind == CollectiveKind::Barrier) return;
  if (collective.kind == CollectiveKind::Broadcast &&
      (collective.root < 0 || collective.root >= group_size)) {
    refuse_shape(collective, fmt::format("the root is {}, but the group has {} members",
                                         collective.root, group_size));
  }
  validate_buffer(collective, "receive", collective.receive);
  if (!reads_send_buffer(collective, member)) return;
  validate_buffer(collective, "send", collective.send);
  validate_overlap(collective);
  if (collective.kind == CollectiveKind::AllToAll) {
    validate_segments(collective, "send", collective.send_segments, collective.send, group_size);
  }
  if (is_segmented(collective.kind)) {
    validate_segments(collective, "receive", collective.receive_segments, collective.receive,
                      group_size);
  } else if (collective.send.size_bytes != collective.receive.size_bytes) {
    refuse_shape(collective,
                 fmt::format("the send buffer has {} elements, but the receive buffer has {}",
                             elements_in(collective.send, collective.type),
                             elements_in(collective.receive, collective.type)));
  }
}

std::vector<Rank> subgroup_world_ranks(const std::vector<Rank>& parent_world_ranks,
                                       const std::vector<Rank>& members, Rank caller) {
  if (std::ranges::adjacent_find(members, std::greater_equal<>()) != members.end() ||
      !std::ranges::binary_search(members, caller) || members.front() < 0 ||
      members.back() >= count_of(parent_world_ranks)) {
    throw InvariantError(
        fmt::format("the members of a subgroup must ascend from 0 to {} and include its caller, {}",
                    count_of(parent_world_ranks) - 1, caller));
  }
  std::vector<Rank> world_ranks(members.size());
  std::ranges::transform(members, world_ranks.begin(),
                         [&](Rank member) { return parent_world_ranks[member]; });
  return world_ranks;
}

CollectiveSummary summarize(const Collective& collective, Rank member,
                            std::span<const Rank> world_ranks) {
  CollectiveSummary summary{.world_rank = world_ranks[member],
                            .kind = collective.kind,
                            .label = collective.label,
                            .root = -1,
                            .step = collective.step};
  if (collective.kind == CollectiveKind::Barrier) return summary;
  summary.type = collective.type;
  if (collective.kind == CollectiveKind::Broadcast) summary.root = world_ranks[collective.root];
  summary.count = elements_in(is_segmented(collective.kind) ? collective.send : collective.receive,
                              collective.type);
  return summary;
}

std::string describe_collective(CollectiveKind kind, std::string_view label, std::int64_t step,
                                std::string_view group) {
  std::string text = fmt::format(R"({} "{}")", name_of(kind), label);
  if (step >= 0) text += fmt::format(" of step {}", step);
  if (!group.empty()) text += fmt::format(R"( in group "{}")", group);
  return text;
}

std::string describe_ranks(std::span<const Rank> ranks) {
  constexpr int kMostRuns = 8;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (int runs = 0; first < ranks.size() && runs < kMostRuns; ++runs) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", runs == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  if (first < ranks.size()) text += fmt::format(" and {} more", ranks.size() - first);
  return text;
}

std::string describe_waiting(std::span<const Rank> waiting, std::string_view collective,
                             std::span<const Rank> missing,
                             const std::map<std::string, std::vector<Rank>>& by_whereabouts) {
  constexpr int kMostLines = 4;
  std::string text = fmt::format("{} {} in {} for {}", describe_ranks(waiting),
                                 waiting.size() == 1 ? "waits" : "wait", collective,
                                 missing.empty() ? "no one" : describe_ranks(missing));
  int lines = 0;
  for (const auto& [whereabouts, ranks] : by_whereabouts) {
    if (lines++ == kMostLines) return text + "\n  and others elsewhere";
    text += fmt::format("\n  {}: {}", describe_ranks(ranks), whereabouts);
  }
  return text;
}

void require_same_group_name(Rank first, std::string_view first_name, Rank second,
                             std::string_view second_name) {
  if (first_name == second_name) return;
  if (second < first) return require_same_group_name(second, second_name, first, first_name);
  throw CollectiveMismatchError(
      fmt::format(R"(rank {} made the subgroup "{}" where rank {} made "{}")", first, first_name,
                  second, second_name),
      {first, second}, -1, "");
}

void require_same_collective(std::string_view group, const CollectiveSummary& first,
                             const CollectiveSummary& second) {
  if (first.kind == second.kind && first.label == second.label && first.type == second.type &&
      first.root == second.root && (is_segmented(first.kind) || first.count == second.count)) {
    return;
  }
  throw CollectiveMismatchError(fmt::format(R"(in group "{}", {}, but {})", group,
                                            describe_side(first), describe_side(second)),
                                pair_of(first, second), first.step >= 0 ? first.step : second.step,
                                "");
}

void require_same_counts(std::string_view group, const CollectiveSummary& sender,
                         std::span<const Segment> sent, const CollectiveSummary& receiver,
                         std::span<const Segment> expected,
                         const std::vector<std::string>* table_names) {
  if (sender.kind == CollectiveKind::AllGather) {
    std::int64_t total = 0;
    for (const Segment& segment : expected) total += segment.count;
    if (total == sender.count) return;
    refuse_counts(group, sender, sender.count, receiver, total,
                  table_name_at(expected.size() == 1 ? expected[0].table : -1, table_names));
  }
  const auto alike = [](const Segment& a, const Segment& b) {
    return a.table == b.table && a.count == b.count;
  };
  if (std::ranges::equal(sent, expected, alike)) return;
  std::map<std::int32_t, std::pair<std::int64_t, std::int64_t>> totals;
  for (const Segment& segment : sent) totals[segment.table].first += segment.count;
  for (const Segment& segment : expected) totals[segment.table].second += segment.count;
  for (const auto& [table, counts] : totals) {
    if (counts.first == counts.second) continue;
    refuse_counts(group, sender, counts.first, receiver, counts.second,
                  table_name_at(table, table_names));
  }
}

PeerShare SegmentCursor::take(Rank peer) {
  PeerShare share{.offset_bytes = offset_bytes_};
  std::size_t length = 0;
  for (; length < rest_.size() && rest_[length].peer == peer; ++length) {
    share.size_bytes += static_cast<std::size_t>(rest_[length].count) * element_bytes_;
  }
  share.segments = rest_.first(length);
  rest_ = rest_.subspan(length);
  offset_bytes_ += share.size_bytes;
  return share;
}

Work work_of(const Collective& collective, Rank member) {
  Work work{.label = collective.label, .step = collective.step};
  if (reads_send_buffer(collective, member)) work.reads = {collective.send};
  if (collective.kind != CollectiveKind::Barrier) work.writes = {collective.receive};
  return work;
}

}  // namespace shardsim
