#include "tools/explain/dump_set.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::explain {
namespace {

constexpr const char* kDigits = "0123456789";
constexpr const char* kRankRemedy =
    "Name each dump after its rank, as in trace_3, or give the text before the rank with "
    "--rank-after.";
/// For the clocks of two hosts.
constexpr std::int64_t kClockSlackNs = 600'000'000'000;

/// The digits at `at`, or -1.
Rank rank_at(std::string_view text, std::size_t at) {
  text.remove_prefix(std::min(at, text.size()));
  const auto number = parse_id(text.substr(0, text.find_first_not_of(kDigits)));
  return number && *number >= 0 && *number < sim::kMaxWorldSize ? static_cast<Rank>(*number) : -1;
}

/// After the last `word` that a number follows.
Rank rank_following(std::string_view text, std::string_view word) {
  for (std::size_t at = text.size(); at > 0 && (at = text.rfind(word, at - 1)) != text.npos;) {
    const Rank rank = rank_at(text, text.find_first_not_of("_-=.", at + word.size()));
    if (rank >= 0) return rank;
  }
  return -1;
}

/// The file's name, or its folder's if only that has a number.
std::string numbered_name(const std::filesystem::path& path) {
  const std::string name = (path.extension() == ".bz2" ? path.stem() : path.filename()).string();
  return name.find_first_of(kDigits) != name.npos ? name : path.parent_path().filename().string();
}

std::size_t distinct_count(const std::vector<Rank>& ranks) {
  return std::ranges::count(ranks, -1) > 0 ? 0 : std::set(ranks.begin(), ranks.end()).size();
}

/// PyTorch ends a name with the rank, but people add hosts and dates after it.
void assign_ranks(std::vector<Dump>& dumps, const std::string& rank_after) {
  std::vector<Rank> last;
  std::vector<Rank> named;
  for (const Dump& dump : dumps) {
    const std::string name = numbered_name(dump.path);
    last.push_back(rank_at(name, name.find_last_not_of(kDigits, name.find_last_of(kDigits)) + 1));
    named.push_back(rank_after.empty() ? rank_following(lower_case(name), "rank")
                                       : rank_following(dump.path, rank_after));
  }
  const bool uses_named = !rank_after.empty() || distinct_count(named) > distinct_count(last);
  const bool is_open = rank_after.empty() && distinct_count(named) == distinct_count(last);
  for (std::size_t i = 0; i < dumps.size(); ++i) {
    dumps[i].rank = uses_named ? named[i] : last[i];
    const SourceLocation file{escape_controls(dumps[i].path)};
    if (dumps[i].rank < 0) {
      throw InputError("a dump does not hold its rank, and its name gives none below 65,536",
                       kRankRemedy, file);
    }
    if (is_open && named[i] >= 0 && named[i] != last[i]) {
      throw InputError(
          fmt::format("this could be the dump of rank {} or of rank {}", named[i], last[i]),
          kRankRemedy, file);
    }
  }
}

/// A rank that writes no dump leaves that of an earlier run in place.
void drop_other_runs(std::vector<Dump>& dumps, Evidence& evidence) {
  std::vector<const Dump*> timed;
  for (const Dump& dump : dumps) {
    if (dump.first_ns > 0) timed.push_back(&dump);
  }
  if (timed.empty()) return;
  const Dump& newest = **std::ranges::max_element(timed, {}, &Dump::first_ns);
  const std::int64_t start_ns = newest.first_ns - newest.timeout_ns - kClockSlackNs;
  const bool is_gloo = newest.is_gloo;
  std::set<Rank> stale;
  std::string example;
  std::erase_if(dumps, [&](const Dump& dump) {
    // One recorder may have been idle for long while the other worked.
    const bool is_stale =
        dump.is_gloo == is_gloo && dump.first_ns > 0 && dump.last.time_ns < start_ns;
    if (is_stale && stale.insert(dump.rank).second) example = escape_controls(dump.path);
    return is_stale;
  });
  if (stale.empty()) return;
  evidence.least_world_size = std::max(evidence.least_world_size, *stale.rbegin() + 1);
  evidence.note_gap(
      "earlier-run",
      fmt::format("Dumps of {}, such as {}, end long before another begins. They are taken "
                  "for an earlier run's, and left out.",
                  describe_ranks(std::vector(stale.begin(), stale.end())), example));
}

bool has_call_at(const Dump& dump, std::int64_t time_ns) {
  return dump.last.time_ns == time_ns ||
         std::ranges::any_of(dump.groups, [&](const Dump::Calls& calls) {
           return std::ranges::count(calls.track.entries, time_ns, &Entry::time_ns) > 0;
         });
}

/// Of several dumps of one recorder, such as a pickle and its JSON, the latest or fullest.
std::map<std::pair<Rank, bool>, Dump*> one_for_each_recorder(std::vector<Dump>& dumps) {
  std::map<std::pair<Rank, bool>, Dump*> chosen;
  const auto worth = [](const Dump* dump) {
    return std::pair(dump->last.time_ns, dump->has_frames);
  };
  for (Dump& dump : dumps) {
    Dump*& known = chosen[{dump.rank, dump.is_gloo}];
    Dump* lesser = &dump;
    if (known == nullptr || worth(&dump) > worth(known)) std::swap(known, lesser);
    if (lesser == nullptr || !lesser->last_group || has_call_at(*known, lesser->last.time_ns))
      continue;
    throw InputError(
        fmt::format("this and {} are both named for rank {}, but are of different processes",
                    excerpt(lesser->path), dump.rank),
        std::string("Give the dumps of one run. ") + kRankRemedy, {escape_controls(known->path)});
  }
  return chosen;
}

void add_dump(Dump& dump, Evidence& evidence) {
  RankEvidence& rank = evidence.rank(dump.rank);
  ++evidence.dump_count;
  evidence.has_wrapped |= dump.has_wrapped;
  evidence.has_unrecorded_transfers |= dump.has_unrecorded_transfers;
  rank.most_unlisted[dump.is_gloo ? 1 : 0] = dump.most_unlisted;
  if (!dump.doubt.empty()) rank.doubt = dump.doubt;
  rank.may_have_timed_out |= dump.may_have_timed_out;
  if (dump.may_have_timed_out)
    evidence.symptoms.insert("a dump that was written one timeout after its last call");
  evidence.least_world_size =
      std::max(evidence.least_world_size, static_cast<Rank>(dump.newest_group_size));
  evidence.has_group_of_one |= dump.newest_group_size == 1;
  for (std::size_t i = 0; i < dump.groups.size(); ++i) {
    Dump::Calls& calls = dump.groups[i];
    if (!calls.listed.empty() && std::ranges::count(calls.listed, dump.rank) == 0) {
      throw InputError(fmt::format("this is named for rank {}, which is not in its own group {}",
                                   dump.rank, excerpt(calls.name)),
                       kRankRemedy, {escape_controls(dump.path)});
    }
    Group& group =
        evidence.group(calls.is_gloo, calls.is_default, calls.name, std::move(calls.listed));
    if (!calls.flaw.empty()) group.flaw = calls.flaw;
    if (!group.tracks.empty() &&
        group.tracks.begin()->second.restart_count != calls.track.restart_count) {
      group.flaw = "it was made more than once, and the dumps may be of different times";
    }
    group.least_size = std::max(group.least_size, calls.least_size);
    group.tracks[dump.rank] = std::move(calls.track);
    if (dump.last_group != i || dump.last.time_ns < rank.last.time_ns) continue;
    rank.last = dump.last;
    rank.last_group = &group;
  }
}

/// Gloo retires a call a moment after it returns, so a dump at a job's end can have it pending. No
/// rank gets a sum or a gather before all have given their share.
void settle_last_calls(Group& group, const Evidence& evidence) {
  if (!group.is_gloo || group.tracks.empty()) return;
  const Track& shortest = std::ranges::min_element(group.tracks, {}, [](const auto& own) {
                            return own.second.enqueued;
                          })->second;
  if (shortest.entries.empty()) return;
  const Entry& last = shortest.entries.back();
  if (last.call == nullptr || has_root(*last.call) || last.call->name == "all_to_all") return;
  std::vector<Entry*> pending;
  for (auto& [rank, track] : group.tracks) {
    const Entry* const own = track.find(last.number);
    if (own == nullptr) return;
    if (!own->is_unfinished()) continue;
    if (own != &track.entries.back() || evidence.ranks.at(rank).last_group != &group) return;
    pending.push_back(&track.entries.back());
  }
  if (2 * pending.size() > group.tracks.size()) return;
  for (Entry* entry : pending) entry->state = CallState::Retired;
}

/// A gloo dump has the size of the rank's newest group. If that is larger than a subgroup is known
/// to be, and a rank with no subgroup's call has that size too, it may have skipped all of them.
void note_unseen_members(const std::vector<Dump>& dumps, Evidence& evidence) {
  std::map<Rank, std::int64_t> sizes;
  for (const Dump& dump : dumps) {
    if (dump.is_gloo && !dump.has_wrapped) sizes[dump.rank] = dump.newest_group_size;
  }
  std::map<Rank, std::int64_t> outsiders = sizes;
  std::vector<Group*> subgroups;
  for (auto& [key, group] : evidence.groups) {
    if (!group.is_gloo || group.is_default) continue;
    subgroups.push_back(&group);
    for (const auto& own : group.tracks) outsiders.erase(own.first);
  }
  if (subgroups.size() != 1 || evidence.knows_members_of(*subgroups[0])) return;
  const Group& group = *subgroups[0];
  const std::int64_t size = sizes[group.tracks.begin()->first];
  std::vector<Rank> suspects;
  for (const auto& [rank, own] : outsiders) {
    if (own == size) suspects.push_back(rank);
  }
  const bool agree =
      std::ranges::all_of(group.tracks, [&](const auto& own) { return sizes[own.first] == size; });
  if (!agree || suspects.empty() || count_of(group.tracks) + count_of(suspects) != size ||
      size == evidence.least_world_size)
    return;
  evidence.note_gap(
      "members",
      fmt::format(
          "By the size of its newest group, {} may belong to {}, but made none of its calls.",
          describe_ranks(suspects), group.title));
}

}  // namespace

void add_dumps(std::vector<Dump> dumps, const std::string& rank_after, Evidence& evidence) {
  assign_ranks(dumps, rank_after);
  std::set<Rank> idle;
  std::erase_if(dumps, [&](const Dump& dump) {
    if (!dump.is_recording) idle.insert(dump.rank);
    return !dump.is_recording;
  });
  drop_other_runs(dumps, evidence);
  for (const auto& chosen : one_for_each_recorder(dumps)) add_dump(*chosen.second, evidence);
  std::erase_if(idle, [&](Rank rank) { return evidence.ranks.contains(rank); });
  if (!idle.empty()) {
    evidence.least_world_size = std::max(evidence.least_world_size, *idle.rbegin() + 1);
    evidence.note_gap(
        "empty-dumps",
        fmt::format("The dumps of {} record nothing. Set TORCH_FR_BUFFER_SIZE=2000, and "
                    "dump gloo's calls with _dump_fr_trace.",
                    describe_ranks(std::vector(idle.begin(), idle.end()))));
  }
  for (auto& group : evidence.groups) settle_last_calls(group.second, evidence);
  note_unseen_members(dumps, evidence);
  // Gloo's one list of ranks is the world's only if no other group was made.
  const auto world = evidence.groups.find("gloo ");
  if (world == evidence.groups.end()) return;
  const auto size = static_cast<Rank>(world->second.least_size);
  evidence.least_world_size = std::max(evidence.least_world_size, size);
  evidence.is_world_certain |=
      size > 0 || (evidence.groups.size() == 1 && std::ranges::all_of(dumps, [&](const Dump& dump) {
                     return dump.newest_group_size == evidence.least_world_size;
                   }));
}

}  // namespace shardsim::explain
