#include "tools/explain/mismatches.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::explain {
namespace {

constexpr std::size_t kMostDivergences = 8;

struct Side {
  Rank rank = 0;
  const Entry* entry = nullptr;
};

/// By rank.
using Sides = std::vector<Side>;

std::vector<SourcePlace> places_of(const Sides& sides) {
  std::vector<SourcePlace> places;
  for (const Side& side : sides) places.push_back(place_on(side.rank, side.entry->place));
  return places;
}

Cause mismatch_of(std::string message, std::vector<Rank> ranks, const Sides& sides, bool is_tie) {
  std::vector<SourcePlace> places = places_of(sides);
  message += sim::runtime::describe_places(places);
  std::ranges::stable_partition(places, [&](const SourcePlace& place) {
    return std::ranges::binary_search(ranks, place.rank);
  });
  return {{.check = "collective-match",
           .message = std::move(message),
           .ranks = std::move(ranks),
           .where = std::move(places)},
          is_tie};
}

/// A log that lacks the sizes of some ranks still has their operations.
bool lacks_sizes(const Call& call) { return !call.parts.empty() && !call.parts[0].common; }

std::optional<Cause> find_odd_sides(const Sides& sides, const std::string& title) {
  const Call* const first = sides[0].entry->call;
  const auto agrees = [first](const Side& side) {
    return side.entry->call == first ||
           (!lacks_sizes(*first) &&
            sim::runtime::sets_that_agree(std::array{first, side.entry->call}).size() == 1);
  };
  if (std::ranges::all_of(sides, agrees)) return std::nullopt;
  std::vector<Call> calls;
  for (const Side& side : sides) {
    calls.push_back(*side.entry->call);
    calls.back().place = place_on(side.rank, side.entry->place);
  }
  // One without sizes agrees with any, so it must not stand for its set.
  std::ranges::stable_sort(calls, {}, lacks_sizes);
  std::vector<const Call*> present;
  present.reserve(calls.size());
  for (const Call& call : calls) present.push_back(&call);
  const auto failure = sim::runtime::find_disagreement(present, title);
  if (!failure) return std::nullopt;
  const auto sets = sim::runtime::sets_that_agree(present);
  const bool is_tie = sets.back().size() == sets[sets.size() - 2].size();
  std::vector<Rank> ranks;
  for (const auto& set : std::span(sets).first(sets.size() - (is_tie ? 0 : 1))) {
    for (const Call* call : set) ranks.push_back(call->rank());
  }
  std::ranges::sort(ranks);
  return Cause{{.check = "collective-match",
                .message = failure->message,
                .ranks = ranks,
                .where = failure->where},
               is_tie};
}

std::optional<Cause> find_wrong_roots(const Sides& sides, bool is_whole, const std::string& title) {
  std::vector<Rank> roots;
  for (const Side& side : sides) {
    if (!side.entry->is_root) return std::nullopt;
    if (*side.entry->is_root) roots.push_back(side.rank);
  }
  if (roots.size() == 1 || (roots.empty() && !is_whole)) return std::nullopt;
  const std::string who =
      roots.empty() ? "no rank takes itself" : describe_ranks(roots) + " each take themselves";
  return mismatch_of(
      fmt::format("{} for the root of {}, {}", who, sides[0].entry->call->name, title), roots,
      sides, !roots.empty());
}

/// NCCL does not compare an all-gather's list of outputs with its input.
std::optional<Cause> find_odd_outputs(const Sides& sides, const std::string& title) {
  const Entry& first = *sides[0].entry;
  const auto differs = [&](const Side& side) { return side.entry->expected != first.expected; };
  if (first.call->name == "all_to_all" || std::ranges::none_of(sides, differs)) return std::nullopt;
  std::map<std::int64_t, std::size_t> votes;
  for (const Side& side : sides) ++votes[side.entry->expected];
  if (votes.contains(-1)) return std::nullopt;
  const auto count = &decltype(votes)::value_type::second;
  const auto usual = std::ranges::max_element(votes, {}, count);
  const bool is_tie = std::ranges::count(votes, usual->second, count) > 1;
  std::vector<Rank> ranks;
  for (const Side& side : sides) {
    if (is_tie || side.entry->expected != usual->first) ranks.push_back(side.rank);
  }
  const Side& odd = *std::ranges::find_if(
      sides, [&](const Side& side) { return side.entry->expected != usual->first; });
  return mismatch_of(
      fmt::format("in {}, {}, rank {} has an output of {} elements, and others of {}",
                  first.call->describe(), title, odd.rank, odd.entry->expected, usual->first),
      ranks, sides, is_tie);
}

/// Requires all members.
std::optional<Cause> find_wrong_pairs(const Sides& sides, const std::string& title) {
  const std::size_t size = sides.size();
  const auto has_counts = [size](const Side& side) {
    return side.entry->by_peer != nullptr && side.entry->by_peer->size() == 2 * size;
  };
  if (!std::ranges::all_of(sides, has_counts)) return std::nullopt;
  std::map<Rank, std::int64_t> faults;
  std::int64_t pair_count = 0;
  std::string first;
  for (std::size_t from = 0; from < size; ++from) {
    for (std::size_t to = 0; to < size; ++to) {
      const std::int64_t sent = (*sides[from].entry->by_peer)[to];
      const std::int64_t expected = (*sides[to].entry->by_peer)[size + from];
      if (sent == expected) continue;
      for (const Rank rank : std::set{sides[from].rank, sides[to].rank}) ++faults[rank];
      if (pair_count++ > 0) continue;
      first = fmt::format("rank {} sends {} elements to rank {}, which expects {}",
                          sides[from].rank, sent, sides[to].rank, expected);
    }
  }
  if (pair_count == 0) return std::nullopt;
  std::vector<Rank> ranks;
  for (const auto& [rank, count] : faults) {
    if (count == pair_count) ranks.push_back(rank);
  }
  if (pair_count > 1) first += fmt::format(", and {} more pairs differ", pair_count - 1);
  return mismatch_of(
      fmt::format("ranks disagree on what they exchange in all_to_all, {}\n  {}", title, first),
      ranks, sides, ranks.size() > 1);
}

/// Requires all members.
std::optional<Cause> find_wrong_total(const Sides& sides, const std::string& title) {
  std::int64_t sent = 0;
  std::int64_t expected = 0;
  for (const Side& side : sides) {
    if (side.entry->sent < 0) return std::nullopt;
    sent = saturating_add(sent, side.entry->sent);
    expected = saturating_add(expected, side.entry->expected);
  }
  if (sent == expected) return std::nullopt;
  return mismatch_of(
      fmt::format("in all_to_all, {}, the ranks send {} elements in all, and expect {}. Splits are "
                  "not recorded, so the pair that disagrees cannot be named.",
                  title, sent, expected),
      {}, sides, false);
}

class Comparer {
 public:
  explicit Comparer(const Evidence& evidence) : evidence_(evidence) {}

  void add(const Group& group) {
    if (!group.flaw.empty()) return;
    group_ = &group;
    member_count_ = evidence_.members_of(group).size();
    knows_members_ = evidence_.knows_members_of(group);
    std::map<std::int64_t, Sides> dumped;
    std::map<std::int64_t, Sides> logged;
    for (const auto& [rank, track] : group.tracks) {
      auto next = dumped.begin();
      for (const Entry& entry : track.entries) {
        if (entry.call == nullptr) continue;
        const auto own = dumped.try_emplace(next, entry.number);
        own->second.push_back({rank, &entry});
        next = std::next(own);
      }
      if (track.logged && track.logged->call != nullptr)
        logged[track.logged->number].push_back({rank, &*track.logged});
    }
    if (compare_transfers(group)) return;
    // A log has no shapes or dtypes, so its sides are compared among themselves.
    for (const auto* calls : {&dumped, &logged}) {
      for (const auto& [number, sides] : *calls) {
        if (compare(sides, fmt::format("call {} of {}", number, group.title))) return;
      }
    }
  }

  void add_fingerprints() {
    Sides sides;
    for (const auto& [rank, entry] : evidence_.fingerprints) sides.push_back({rank, &entry});
    if (sides.empty()) return;
    const std::int64_t number = sides[0].entry->number;
    note(find_odd_sides(
             sides, number > 0 ? fmt::format("call {} of their group", number) : "their next call"),
         sides);
  }

  Comparison finish() {
    std::ranges::stable_sort(found_, {}, [](const auto& found) { return found.first; });
    for (auto& found : found_) result_.mismatches.push_back(std::move(found.second));
    std::ranges::stable_sort(result_.divergences, {}, &Comparison::Divergence::time_ns);
    return std::move(result_);
  }

 private:
  /// A pair's sends and receives meet in order. After a wrap, nothing says where each side's begin.
  bool compare_transfers(const Group& group) {
    std::map<std::pair<Rank, Rank>, std::array<std::vector<const Transfer*>, 2>> by_pair;
    for (const auto& [rank, track] : group.tracks) {
      for (const Transfer& transfer : track.all_transfers) {
        const std::optional<Rank> peer = peer_of(transfer, group);
        const bool sends = transfer.entry.call->name == "send";
        if (peer)
          by_pair[sends ? std::pair(rank, *peer) : std::pair(*peer, rank)][sends ? 0 : 1].push_back(
              &transfer);
      }
    }
    const auto is_whole = [&](Rank rank) {
      return !group.tracks.contains(rank) || !group.tracks.at(rank).has_wrapped;
    };
    for (const auto& [pair, sides] : by_pair) {
      const auto [from, to] = pair;
      if (!is_whole(from) || !is_whole(to)) continue;
      if (sides[0].size() != sides[1].size()) {
        result_.unpaired = fmt::format("In {}, rank {} made {} to rank {}, which made {} from it.",
                                       group.title, from, counted(count_of(sides[0]), "send"), to,
                                       counted(count_of(sides[1]), "receive"));
      }
      for (std::size_t i = 0; i < std::min(sides[0].size(), sides[1].size()); ++i) {
        ++result_.call_count;
        const std::string sent = describe(*sides[0][i]);
        const std::string received = describe(*sides[1][i]);
        if (sent.substr(4) == received.substr(4)) continue;
        const Sides both{{from, &sides[0][i]->entry}, {to, &sides[1][i]->entry}};
        return note(mismatch_of(fmt::format("in {}, the {} by rank {} meets a {} by rank {}",
                                            group.title, sent, from, received, to),
                                {std::min(from, to), std::max(from, to)}, both, true),
                    both);
      }
    }
    return false;
  }

  bool compare(const Sides& sides, const std::string& title) {
    if (sides.size() < 2) return false;
    ++result_.call_count;
    if (note(find_odd_sides(sides, title), sides)) return true;
    if (note(find_odd_outputs(sides, title), sides)) return true;
    // On gloo a call that a member lacks stops the group, so a later one shows that none is unseen.
    const bool has_gone_on =
        group_->is_gloo && group_->tracks.at(sides[0].rank).enqueued > sides[0].entry->number;
    const bool is_whole = sides.size() == member_count_ && (knows_members_ || has_gone_on);
    if (note(find_wrong_roots(sides, is_whole, title), sides)) return true;
    if (note(find_wrong_pairs(sides, title), sides)) return true;
    if (is_whole && note(find_wrong_total(sides, title), sides)) return true;
    note_lines(sides);
    return false;
  }

  bool note(std::optional<Cause> cause, const Sides& sides) {
    if (!cause) return false;
    std::int64_t time_ns = 0;
    for (const Side& side : sides) {
      time_ns = std::max(time_ns, side.entry->time_ns);
      result_.may_have_stopped_the_job |= side.entry->state != CallState::Finished;
    }
    found_.emplace_back(time_ns == 0 ? INT64_MAX : time_ns, std::move(*cause));
    return true;
  }

  void note_lines(const Sides& sides) {
    const Entry& first = *sides[0].entry;
    const auto is_elsewhere = [&](const Side& side) { return side.entry->place != first.place; };
    if (result_.divergences.size() == kMostDivergences || std::ranges::none_of(sides, is_elsewhere))
      return;
    // The root of a call, and the ranks of a barrier, often come from lines of their own.
    if (has_root(*first.call) || first.call->name.ends_with("barrier")) return;
    std::map<const SourcePlace*, std::vector<Rank>> by_place;
    for (const Side& side : sides) by_place[side.entry->place].push_back(side.rank);
    if (by_place.contains(nullptr)) return;
    const std::vector<Rank>& odd = std::ranges::min_element(by_place, {}, [](const auto& own) {
                                     return std::pair(own.second.size(), own.second[0]);
                                   })->second;
    if (std::ranges::count(result_.divergences, odd, &Comparison::Divergence::odd_ranks) > 0)
      return;
    result_.divergences.push_back(
        {first.time_ns, odd,
         describe(first, *group_) + ":" + sim::runtime::describe_places(places_of(sides))});
  }

  const Evidence& evidence_;
  const Group* group_ = nullptr;
  std::size_t member_count_ = 0;
  bool knows_members_ = false;
  std::vector<std::pair<std::int64_t, Cause>> found_;
  Comparison result_;
};

}  // namespace

Comparison compare_calls(const Evidence& evidence) {
  Comparer comparer(evidence);
  for (const auto& group : evidence.groups) comparer.add(group.second);
  comparer.add_fingerprints();
  return comparer.finish();
}

}  // namespace shardsim::explain
