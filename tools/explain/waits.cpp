#include "tools/explain/waits.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"

namespace shardsim::explain {
namespace {

constexpr std::int64_t kNever = INT64_MAX;
/// A program may start this many calls before it waits for one.
constexpr std::int64_t kMostCallsInFlight = 16;

class WaitFinder {
 public:
  explicit WaitFinder(const Evidence& evidence) : evidence_(evidence) {
    const auto has_dump = [](const auto& own) { return own.second.most_unlisted[1].has_value(); };
    lacks_a_gloo_dump_ =
        std::ranges::count_if(evidence.ranks, has_dump) < evidence.least_world_size;
    for (const auto& [key, group] : evidence.groups) {
      for (const auto& [rank, track] : group.tracks) note_first_unfinished(group, rank, track);
    }
  }

  Waits find() {
    for (const auto& [key, group] : evidence_.groups) {
      add_transfers(group);
      group.flaw.empty() ? add_collective(group) : add_flawed(group);
    }
    if (const sim::runtime::Stall& barrier = evidence_.monitored_barrier;
        !barrier.missing.empty()) {
      add({.call = "a monitored barrier", .waiting = barrier.waiting, .absent = barrier.missing});
    }
    for (const auto& [rank, own] : evidence_.ranks) {
      if (!own.doubt.empty()) result_.doubts[rank] = own.doubt;
      if (own.failed_in_call) doubt(rank, "a call timed out or lost its connection");
      if (!own.echo.empty()) doubt(rank, "ended with " + own.echo);
    }
    for (const Wait& wait : result_.waits) {
      for (const Rank rank : wait.waiting) result_.doubts.erase(rank);
    }
    return std::move(result_);
  }

 private:
  void doubt(Rank rank, const std::string& reason) { result_.doubts.try_emplace(rank, reason); }

  void add(Wait wait) {
    for (const Rank rank : std::span(wait.waiting).subspan(wait.places.size())) {
      const auto own = evidence_.ranks.find(rank);
      wait.places.push_back(
          place_on(rank, own == evidence_.ranks.end() ? nullptr : own->second.place));
    }
    result_.waits.push_back(std::move(wait));
  }

  /// The number of the rank's first call in the group that is known not to have finished.
  [[nodiscard]] std::int64_t first_unfinished(const Group& group, Rank rank,
                                              const Track& track) const {
    const auto open = std::ranges::find_if(track.entries, &Entry::is_unfinished);
    std::int64_t number = open == track.entries.end() ? kNever : open->number;
    if (track.logged) number = std::min(number, track.logged->number);
    const RankEvidence& own = evidence_.ranks.at(rank);
    // A traceback from another line is of a wait, or of a call that gloo does not record.
    const bool is_elsewhere =
        own.place != nullptr && own.last.place != nullptr && own.place != own.last.place;
    if (group.is_gloo && own.failed_in_call && own.last_group == &group && !is_elsewhere &&
        own.doubt.empty()) {
      number = std::min(number, own.last.number);
    }
    return number;
  }

  void note_first_unfinished(const Group& group, Rank rank, const Track& track) {
    if (group.is_gloo) return;
    std::int64_t& first = first_open_records_.try_emplace(rank, kNever).first->second;
    const auto open = std::ranges::find_if(track.entries, &Entry::is_unfinished);
    if (open != track.entries.end()) first = std::min(first, open->record);
  }

  /// The most calls that the rank can have made in the group.
  [[nodiscard]] std::int64_t most_calls(const Group& group, Rank rank) const {
    if (const auto track = group.tracks.find(rank); track != group.tracks.end()) {
      return track->second.made_no_more ? track->second.enqueued : kNever;
    }
    const auto own = evidence_.ranks.find(rank);
    if (own == evidence_.ranks.end()) return kNever;
    return own->second.most_unlisted[group.is_gloo ? 1 : 0].value_or(kNever);
  }

  void add_flawed(const Group& group) {
    for (const auto& [rank, track] : group.tracks) {
      const std::int64_t number = first_unfinished(group, rank, track);
      if (number != kNever) doubt(rank, "in a call of " + group.title);
    }
  }

  void add_collective(const Group& group) {
    const std::vector<Rank> members = evidence_.members_of(group);
    std::int64_t number = kNever;
    std::int64_t latest = 0;
    for (const auto& [rank, track] : group.tracks) {
      number = std::min(number, first_unfinished(group, rank, track));
      latest = std::max(latest, track.enqueued);
    }
    std::int64_t fewest = kNever;
    for (const Rank rank : members) fewest = std::min(fewest, most_calls(group, rank));
    if (fewest < latest && fewest + 1 < number && !could_be_passed(group, fewest + 1)) {
      return doubt_the_laggards(group, members, fewest);
    }
    if (fewest < latest && (group.is_gloo || number == kNever))
      number = std::min(number, fewest + 1);
    if (group.is_gloo) doubt_gloos_last_calls(group, members);
    if (group.is_gloo && number == kNever) number = first_with_late_ranks(group);
    if (number != kNever) add_wait(group, members, number);
  }

  /// Those that made the call more than a timeout after another member, who must have given up.
  [[nodiscard]] static std::vector<Rank> late_ranks(const Group& group, std::int64_t number) {
    std::vector<std::pair<Rank, std::int64_t>> times;
    std::int64_t deadline_ns = kNever;
    for (const auto& [rank, track] : group.tracks) {
      const Entry* const entry = track.find(number);
      if (entry == nullptr || entry->time_ns <= 0) continue;
      times.emplace_back(rank, entry->time_ns);
      deadline_ns = std::min(deadline_ns, entry->time_ns + track.timeout_ns);
    }
    std::vector<Rank> late;
    for (const auto& [rank, time_ns] : times) {
      if (time_ns > deadline_ns) late.push_back(rank);
    }
    return late;
  }

  [[nodiscard]] static std::int64_t first_with_late_ranks(const Group& group) {
    std::set<std::int64_t> numbers;
    for (const auto& [rank, track] : group.tracks) {
      for (const Entry& entry : track.entries) {
        if (entry.state != CallState::Finished) numbers.insert(entry.number);
      }
    }
    for (const std::int64_t number : numbers) {
      if (!late_ranks(group, number).empty()) return number;
    }
    return kNever;
  }

  /// Whether ranks can have gone beyond this call, though a member never made it.
  [[nodiscard]] static bool could_be_passed(const Group& group, std::int64_t number) {
    return std::ranges::all_of(group.tracks, [&](const auto& own) {
      const Track& track = own.second;
      const Entry* const entry = track.find(number);
      if (track.enqueued < number) return true;
      if (entry == nullptr || entry->call == nullptr) return false;
      // Gloo retires what has failed too, but then no later call is still pending.
      const std::vector<sim::runtime::CallPart>& parts = entry->call->parts;
      const bool is_empty = !parts.empty() && parts[0].common && parts[0].common->count() == 0;
      return has_root(*entry->call) || is_empty ||
             (entry->state == CallState::Retired && !track.entries.back().is_unfinished());
    });
  }

  void doubt_the_laggards(const Group& group, const std::vector<Rank>& members,
                          std::int64_t fewest) {
    for (const Rank rank : members) {
      doubt(rank, most_calls(group, rank) == fewest
                      ? fmt::format("without call {} of {}, which others have gone beyond. Its "
                                    "evidence may be of an earlier moment or run",
                                    fewest + 1, group.title)
                      : "ahead of others in " + group.title);
    }
  }

  /// A retired call may have failed for want of a member that left no dump.
  void doubt_gloos_last_calls(const Group& group, const std::vector<Rank>& members) {
    const auto is_unknown = [&](Rank rank) { return most_calls(group, rank) == kNever; };
    const bool may_have_unseen = count_of(members) < group.least_size || lacks_a_gloo_dump_;
    const bool lacks_some = (may_have_unseen && !evidence_.knows_members_of(group)) ||
                            std::ranges::any_of(members, is_unknown);
    const bool is_alone = !group.is_default && members.size() == 1 && !evidence_.has_group_of_one;
    for (const auto& [rank, track] : group.tracks) {
      if (is_alone) {
        doubt(rank, "the only rank with calls in " + group.title);
      } else if (lacks_some && evidence_.ranks.at(rank).last_group == &group) {
        doubt(rank, fmt::format("the last call, in {}, may have failed for want of a member",
                                group.title));
      }
    }
  }

  void add_wait(const Group& group, const std::vector<Rank>& members, std::int64_t number) {
    Wait wait;
    const Entry* named = nullptr;
    std::vector<Rank> past;
    std::vector<Rank> queued;
    for (const Rank rank : members) {
      const auto found = group.tracks.find(rank);
      if (found == group.tracks.end() || found->second.enqueued < number) {
        (most_calls(group, rank) < number ? wait.absent : wait.unknown).push_back(rank);
        continue;
      }
      const Track& track = found->second;
      const Entry* entry = track.find(number);
      const std::int64_t own_first = first_unfinished(group, rank, track);
      if (own_first > number && (entry == nullptr || entry->state != CallState::Retired)) {
        if (entry != nullptr || evidence_.ranks.at(rank).doubt.empty()) past.push_back(rank);
        if (own_first != kNever)
          doubt(rank, fmt::format("in call {} of {}", own_first, group.title));
        continue;
      }
      if (entry != nullptr && entry->state == CallState::Queued && !group.is_gloo &&
          first_open_records_.at(rank) < entry->record) {
        queued.push_back(rank);
      }
      if (entry == nullptr && track.logged && track.logged->number == number)
        entry = &*track.logged;
      if (entry != nullptr && (named == nullptr || named->call == nullptr)) named = entry;
      const bool has_place = entry != nullptr && entry->place != nullptr;
      wait.waiting.push_back(rank);
      wait.places.push_back(
          place_on(rank, has_place ? entry->place : evidence_.ranks.at(rank).place));
    }
    if (wait.waiting.empty()) {
      for (const Rank rank : wait.absent)
        doubt(rank,
              fmt::format("without call {} of {}, which others finished", number, group.title));
      return;
    }
    wait.call = describe(named != nullptr ? *named : Entry{.number = number}, group);
    if (wait.absent.empty() && wait.unknown.empty()) {
      wait.remark = late_arrivals(group, number);
      if (wait.remark.empty()) wait.remark = remark_on(group, named, past);
      // A GPU may run a call only after an earlier one of another group.
      if (queued.size() < wait.waiting.size()) hold_back(wait, queued);
    }
    add(std::move(wait));
  }

  static void hold_back(Wait& wait, const std::vector<Rank>& queued) {
    const auto is_queued = [&](Rank rank) { return std::ranges::binary_search(queued, rank); };
    std::erase_if(wait.waiting, is_queued);
    std::erase_if(wait.places, [&](const SourcePlace& place) { return is_queued(place.rank); });
    wait.absent = queued;
    wait.is_queued = !queued.empty();
  }

  [[nodiscard]] static std::string late_arrivals(const Group& group, std::int64_t number) {
    const std::vector<Rank> late = late_ranks(group, number);
    if (late.empty()) return "";
    return describe_ranks(late) +
           " made it only after the first rank's timeout, by the hosts' clocks, so find what was "
           "slow there";
  }

  [[nodiscard]] std::string remark_on(const Group& group, const Entry* entry,
                                      const std::vector<Rank>& past) const {
    if (!past.empty()) {
      return fmt::format(
          "{} finished it, so suspect the GPUs and links of those that did not, or a wrong root or "
          "split",
          describe_ranks(past));
    }
    std::string remark = evidence_.knows_members_of(group)
                             ? "every member made the call, so suspect "
                             : "every rank that is known to be a member made the call, so suspect "
                               "a member that left no trace, or ";
    const bool is_all_to_all =
        entry != nullptr && entry->call != nullptr && entry->call->name == "all_to_all";
    return remark + (is_all_to_all ? "the splits" : "the root, the operator") +
           ", the order of streams, or hardware";
  }

  void add_transfers(const Group& group) {
    // Each pair's oldest unfinished send, and its oldest unfinished receive.
    std::map<std::tuple<Rank, Rank, bool>, const Transfer*> oldest;
    for (const auto& [rank, track] : group.tracks) {
      for (const Transfer& transfer : track.transfers) {
        if (const std::optional<Rank> peer = peer_of(transfer, group)) {
          oldest.try_emplace({rank, *peer, transfer.entry.call->name == "send"}, &transfer);
        } else {
          doubt(rank, "in a send or a receive of " + group.title);
        }
      }
    }
    for (const auto& [ends, transfer] : oldest) {
      const auto [rank, peer, sends] = ends;
      Wait wait{.call = fmt::format("{} {} rank {} in {}", describe(*transfer),
                                    sends ? "to" : "from", peer, group.title),
                .waiting = {rank},
                .places = {place_on(rank, transfer->entry.place)}};
      if (const auto other = oldest.find({peer, rank, !sends}); other == oldest.end()) {
        const auto own = evidence_.ranks.find(peer);
        (own != evidence_.ranks.end() && own->second.most_unlisted[0] ? wait.absent : wait.unknown)
            .push_back(peer);
      } else {
        wait.remark = fmt::format(
            "rank {} is in {}, so compare their sizes, and suspect the order of streams or "
            "hardware",
            peer, describe(*other->second));
      }
      add(std::move(wait));
    }
  }

  const Evidence& evidence_;
  std::map<Rank, std::int64_t> first_open_records_;  ///< Of collectives on a device.
  bool lacks_a_gloo_dump_ = false;
  Waits result_;
};

/// Gloo's dumps list no members, so one that never made a call in a subgroup cannot be seen. If all
/// that can be seen are `idle`, they may be waiting there.
void doubt_unseen_members(const Evidence& evidence, std::set<Rank>& idle, Waits& waits) {
  for (const auto& [key, group] : evidence.groups) {
    if (!group.is_gloo || group.is_default || evidence.knows_members_of(group)) continue;
    const bool may_be_stuck = std::ranges::all_of(group.tracks, [&](const auto& own) {
      const Track& track = own.second;
      const std::int64_t later = evidence.ranks.at(own.first).last.record -
                                 (track.entries.empty() ? 0 : track.entries[0].record);
      return (idle.contains(own.first) || waits.doubts.contains(own.first)) &&
             later < kMostCallsInFlight;
    });
    for (const auto& own : group.tracks) {
      if (!may_be_stuck || idle.erase(own.first) == 0) continue;
      waits.doubts[own.first] =
          fmt::format("may have timed out in {}, for a member that never used it", group.title);
    }
  }
}

/// To gloo's recorder, a rank looks `idle` while it is in a send or a receive, and after a timeout.
void doubt_unrecorded_waits(const Evidence& evidence, const std::set<Rank>& waiting,
                            std::set<Rank>& idle, Waits& waits) {
  // A log that has the failures of all waiting ranks would have an idle rank's too.
  const bool is_log_whole = std::ranges::all_of(waiting, [&](Rank rank) {
    const auto own = evidence.ranks.find(rank);
    return (own != evidence.ranks.end() && own->second.failed_in_call) ||
           std::ranges::binary_search(evidence.monitored_barrier.waiting, rank);
  });
  std::erase_if(idle, [&](Rank rank) {
    const auto own = evidence.ranks.find(rank);
    if (own != evidence.ranks.end() && own->second.may_have_timed_out && !is_log_whole) {
      waits.doubts[rank] = "may have timed out too, by the dump's time. The whole log would tell";
    } else if (evidence.has_unrecorded_transfers) {
      waits.doubts[rank] = "may be in a send or a receive, which this job makes and gloo omits";
    }
    return waits.doubts.contains(rank);
  });
}

/// By rank, the waits that it is in.
std::multimap<Rank, std::size_t> waits_by_rank(const std::vector<Wait>& waits) {
  std::multimap<Rank, std::size_t> by_rank;
  for (std::size_t i = 0; i < waits.size(); ++i) {
    for (const Rank rank : waits[i].waiting) by_rank.emplace(rank, i);
  }
  return by_rank;
}

/// Puts `first` first, then the waits for their ranks, and so on.
void sort_from(std::vector<std::size_t> first, std::vector<Wait>& waits) {
  std::multimap<Rank, std::size_t> missed_by;
  for (std::size_t i = 0; i < waits.size(); ++i) {
    for (const Rank rank : waits[i].absent) missed_by.emplace(rank, i);
  }
  std::set<std::size_t> placed(first.begin(), first.end());
  for (std::size_t next = 0; next < first.size(); ++next) {
    for (const Rank rank : waits[first[next]].waiting) {
      for (auto own = missed_by.find(rank); own != missed_by.end(); own = missed_by.find(rank)) {
        if (placed.insert(own->second).second) first.push_back(own->second);
        missed_by.erase(own);
      }
    }
  }
  for (std::size_t i = 0; i < waits.size(); ++i) {
    if (!placed.contains(i)) first.push_back(i);
  }
  std::vector<Wait> sorted;
  sorted.reserve(waits.size());
  for (const std::size_t i : first) sorted.push_back(std::move(waits[i]));
  waits = std::move(sorted);
}

SourcePlace last_place_of(const Evidence& evidence, Rank rank) {
  const auto own = evidence.ranks.find(rank);
  if (own == evidence.ranks.end()) return {.rank = rank};
  return place_on(rank, own->second.place != nullptr ? own->second.place : own->second.last.place);
}

/// `places` are those of `ranks`, where they are not waiting.
Cause deadlock_of(const std::string& headline, std::vector<Rank> ranks,
                  std::vector<SourcePlace> places, std::span<const Wait> shown,
                  const std::string& chain, bool is_tie) {
  std::vector<SourcePlace> where = places;
  for (SourcePlace& place : places) place.text += ", in the last call";
  for (const Wait& wait : shown) {
    places.insert(places.end(), wait.places.begin(), wait.places.end());
    where.insert(where.end(), wait.places.begin(), wait.places.end());
  }
  std::ranges::stable_partition(where, [&](const SourcePlace& place) {
    return std::ranges::binary_search(ranks, place.rank);
  });
  return {{.check = "no-deadlock",
           .message = headline + "\n" + chain + sim::runtime::describe_places(places),
           .ranks = std::move(ranks),
           .where = std::move(where)},
          is_tie};
}

std::optional<Cause> find_idle_ranks(const Evidence& evidence, Waits& waits) {
  const auto by_rank = waits_by_rank(waits.waits);
  std::set<Rank> idle;
  std::set<Rank> waiting;
  std::set<Rank> others;
  for (const Wait& wait : waits.waits) {
    for (const Rank rank : wait.absent) {
      if (!by_rank.contains(rank) && !waits.doubts.contains(rank) && !wait.is_queued)
        idle.insert(rank);
    }
    waiting.insert(wait.waiting.begin(), wait.waiting.end());
    others.insert(wait.waiting.begin(), wait.waiting.end());
    others.insert(wait.unknown.begin(), wait.unknown.end());
  }
  doubt_unseen_members(evidence, idle, waits);
  doubt_unrecorded_waits(evidence, waiting, idle, waits);
  std::vector<std::size_t> direct;
  for (std::size_t i = 0; i < waits.waits.size(); ++i) {
    if (std::ranges::any_of(waits.waits[i].absent, [&](Rank rank) { return idle.contains(rank); }))
      direct.push_back(i);
  }
  if (direct.empty()) return std::nullopt;
  sort_from(direct, waits.waits);
  const Wait& first = waits.waits[0];
  const std::vector<Rank> absent(idle.begin(), idle.end());
  std::vector<SourcePlace> places;
  places.reserve(absent.size());
  for (const Rank rank : absent) places.push_back(last_place_of(evidence, rank));
  // A pasted log may lack most of the ranks that wait.
  const bool has_all = evidence.is_world_certain || evidence.dump_count > 0;
  // Ranks that were last in a group of their own may all have stopped for one of them, so they
  // share a vote.
  std::size_t votes = 0;
  std::set<const Group*> own_groups;
  for (const Rank rank : absent) {
    const auto own = evidence.ranks.find(rank);
    const Group* const last = own == evidence.ranks.end() ? nullptr : own->second.last_group;
    if (last == nullptr || last->tracks.contains(first.waiting[0]) ||
        own_groups.insert(last).second)
      ++votes;
  }
  const bool is_extra = has_all && direct.size() == 1 && votes > others.size();
  const bool is_tie = !is_extra && idle.size() >= waiting.size();
  const std::string headline =
      is_extra ? fmt::format("{} made a call that {} never made, unless all of those stopped early",
                             describe_ranks(first.waiting), describe_ranks(absent))
               : fmt::format("{} never made a call that others wait in{}", describe_ranks(absent),
                             is_tie ? fmt::format(", unless {} made one too many",
                                                  describe_ranks(first.waiting))
                                    : "");
  return deadlock_of(headline, is_extra ? first.waiting : absent, places, {&first, 1},
                     describe_waits(evidence, waits), is_tie);
}

/// Waits of which each has an absent rank that waits in the next. Empty if there are none such.
std::vector<std::size_t> find_cycle(const std::vector<Wait>& waits) {
  const auto by_rank = waits_by_rank(waits);
  std::vector<std::vector<std::size_t>> next(waits.size());
  for (std::size_t i = 0; i < waits.size(); ++i) {
    std::set<std::size_t> own;
    for (const Rank rank : waits[i].absent) {
      for (auto [wait, end] = by_rank.equal_range(rank); wait != end; ++wait)
        own.insert(wait->second);
    }
    next[i].assign(own.rbegin(), own.rend());
  }
  // Depth first. Each edge is taken once.
  std::vector<bool> is_on_path(waits.size());
  for (std::size_t start = 0; start < waits.size(); ++start) {
    for (std::vector<std::size_t> path{start}; !path.empty();) {
      std::vector<std::size_t>& edges = next[path.back()];
      is_on_path[path.back()] = !edges.empty();
      if (edges.empty()) {
        path.pop_back();
        continue;
      }
      const std::size_t to = edges.back();
      edges.pop_back();
      if (is_on_path[to]) return {std::ranges::find(path, to), path.end()};
      path.push_back(to);
    }
  }
  return {};
}

std::optional<Cause> find_crossed_waits(const Evidence& evidence, Waits& waits) {
  const std::vector<std::size_t> cycle = find_cycle(waits.waits);
  if (cycle.empty()) return std::nullopt;
  // By wait, the ranks in it that the wait before it lacks. The fewest are the odd ones.
  std::vector<std::vector<Rank>> sides(cycle.size());
  for (std::size_t i = 0; i < cycle.size(); ++i) {
    const Wait& before = waits.waits[cycle[(i + cycle.size() - 1) % cycle.size()]];
    std::ranges::set_intersection(waits.waits[cycle[i]].waiting, before.absent,
                                  std::back_inserter(sides[i]));
  }
  const std::size_t fewest = std::ranges::min(sides, {}, &std::vector<Rank>::size).size();
  std::set<Rank> odd;
  std::int64_t odd_side_count = 0;
  for (const std::vector<Rank>& side : sides) {
    if (side.size() > fewest) continue;
    odd.insert(side.begin(), side.end());
    ++odd_side_count;
  }
  sort_from(cycle, waits.waits);
  return deadlock_of(
      fmt::format("ranks wait for each other in a cycle of {}", counted(count_of(cycle), "call")),
      {odd.begin(), odd.end()}, {}, std::span(waits.waits).first(cycle.size()),
      describe_waits(evidence, waits), odd_side_count > 1);
}

}  // namespace

Waits find_waits(const Evidence& evidence) { return WaitFinder(evidence).find(); }

std::optional<Cause> find_cause_of_waits(const Evidence& evidence, Waits& waits) {
  if (auto cause = find_idle_ranks(evidence, waits)) return cause;
  return find_crossed_waits(evidence, waits);
}

std::string describe_waits(const Evidence& evidence, const Waits& waits) {
  constexpr std::size_t kMostShown = 3;
  const auto by_rank = waits_by_rank(waits.waits);
  const auto whereabouts_of = [&](Rank rank) -> std::string {
    if (const auto own = by_rank.find(rank); own != by_rank.end())
      return "waiting in " + waits.waits[own->second].call;
    if (waits.doubts.contains(rank)) return waits.doubts.at(rank);
    const auto own = evidence.ranks.find(rank);
    if (own == evidence.ranks.end() || own->second.last_group == nullptr)
      return "in no call that is known";
    const Entry& last = own->second.last;
    const bool is_transfer = own->second.last_group->tracks.at(rank).enqueued == 0 ||
                             last.call == nullptr || last.call->name == "send" ||
                             last.call->name == "recv" || last.call->name == "coalesced";
    return "in no call since " + (is_transfer ? "the last in " + own->second.last_group->title
                                              : describe(last, *own->second.last_group));
  };
  std::vector<std::string> lines;
  for (const Wait& wait : std::span(waits.waits).first(std::min(waits.waits.size(), kMostShown))) {
    std::map<std::string, std::vector<Rank>> by_whereabouts;
    for (const Rank rank : wait.absent) by_whereabouts[whereabouts_of(rank)].push_back(rank);
    if (!wait.unknown.empty())
      by_whereabouts["no evidence of whether the call was made"] = wait.unknown;
    std::vector<Rank> missing;
    std::ranges::merge(wait.absent, wait.unknown, std::back_inserter(missing));
    lines.push_back(missing.empty()
                        ? fmt::format("{} did not finish {}\n  {}", describe_ranks(wait.waiting),
                                      wait.call, wait.remark)
                        : describe_waiting(wait.waiting, wait.call + ",", missing, by_whereabouts));
  }
  if (waits.waits.size() > kMostShown) {
    lines.push_back("and ranks wait in " + counted(count_of(waits.waits) - 3, "more call"));
  }
  return joined(lines, "\n");
}

}  // namespace shardsim::explain
