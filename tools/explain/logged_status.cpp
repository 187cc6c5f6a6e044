#include "tools/explain/logged_status.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/scenario/scenario.h"

namespace shardsim::explain {
namespace {

bool is_in_default_group(const LoggedStatus& status) { return status.group == "0"; }

/// A line without a prefix has only its rank in the group, which is the world's in the default one.
void identify_ranks(std::vector<LoggedStatus>& statuses, Evidence& evidence) {
  std::set<std::pair<Rank, std::int64_t>> prefixed;
  std::set<std::string> groups;
  for (const LoggedStatus& status : statuses) {
    if (status.rank && status.member && status.stuck)
      prefixed.emplace(*status.member, *status.stuck);
    if (status.group) groups.insert(*status.group);
  }
  const bool has_subgroup = groups.size() > groups.count("0");
  const bool is_ambiguous = has_subgroup && (groups.size() > 1 || !evidence.ranks.empty());
  for (LoggedStatus& status : statuses) {
    if (is_in_default_group(status) && status.member) status.rank = status.member;
    if (status.rank || !status.member) continue;
    // An exception's text repeats a timeout without the prefix.
    if (status.stuck && prefixed.contains({*status.member, *status.stuck})) continue;
    if (!is_ambiguous) status.rank = status.member;
    if (has_subgroup) {
      evidence.note_gap("group-ranks", is_ambiguous
                                           ? "Lines without the prefix [rankN] number their ranks "
                                             "within a subgroup, and are left out."
                                           : "The lines have no prefix [rankN], so their ranks are "
                                             "numbered within their group.");
    }
  }
  std::erase_if(statuses, [](const LoggedStatus& status) { return !status.rank; });
}

/// Gives a line without a group that of the same rank's line about the same call, or else that in
/// which all others are stuck at its number, if it is the default one.
void identify_groups(std::vector<LoggedStatus>& statuses) {
  std::map<std::pair<Rank, std::int64_t>, const LoggedStatus*> by_rank;
  std::map<std::int64_t, bool> is_default_by_number;
  for (const LoggedStatus& status : statuses) {
    if (!status.group) continue;
    // A rank that never came shows which call the others are stuck in.
    const std::int64_t number = status.stuck.value_or(status.completed.value_or(-1) + 1);
    if (status.stuck) by_rank.try_emplace({status.rank.value_or(0), number}, &status);
    is_default_by_number.try_emplace(number, true).first->second &= is_in_default_group(status);
  }
  for (LoggedStatus& status : statuses) {
    if (status.group || !status.stuck) continue;
    if (const auto own = by_rank.find({status.rank.value_or(0), *status.stuck});
        own != by_rank.end()) {
      status.group = own->second->group;
      status.is_group_named = own->second->is_group_named;
    } else if (is_default_by_number[*status.stuck] && status.rank == status.member) {
      status.group = "0";
    }
  }
  // A rank reports the calls behind its first too, and only for the first its group.
  std::erase_if(statuses, [&](const LoggedStatus& status) {
    const auto own = by_rank.lower_bound({status.rank.value_or(0), 0});
    return !status.group && own != by_rank.end() && own->first.first == status.rank &&
           own->first.second < status.stuck;
  });
}

/// Null if the status repeats what the rank's dump has, or cannot be placed among its groups.
Group* group_of(const LoggedStatus& status, Rank rank, Evidence& evidence,
                const std::multimap<Rank, Group*>& dumped) {
  if (is_in_default_group(status)) return &evidence.group(false, true, "0", {});
  const auto [first, last] = dumped.equal_range(rank);
  for (auto own = first; own != last && status.is_group_named; ++own) {
    if (own->second->name == status.group) return own->second;
  }
  if (evidence.rank(rank).most_unlisted[0] && !status.is_group_named) return nullptr;
  return &evidence.group(false, false, status.group.value_or(""), {});
}

void add_call(const LoggedStatus& status, Group& group, Entry& entry, Evidence& evidence) {
  const std::string& name = status.operation;
  // A scatter's own piece is logged as its input.
  const bool shares_input = name == "scatter" || name == "all_reduce" || name == "broadcast" ||
                            name == "reduce" || name == "gather" || name == "_all_gather_base" ||
                            name == "all_gather";
  const bool shares_output = name.ends_with("reduce_scatter") || name == "_reduce_scatter_base";
  const std::int64_t count = shares_input    ? status.input_count
                             : shares_output ? status.output_count
                                             : -1;
  // A line that is cut short has less to compare than a whole one of the same call.
  if (name.empty() || (entry.call != nullptr && count < 0)) return;
  Call call{.name = name};
  if (shares_input || shares_output) {
    call.parts.push_back(part_of("", count < 0 ? std::nullopt : std::optional(std::vector{count})));
  }
  entry.call = evidence.shared(std::move(call));
  if (name == "all_to_all" && status.input_count >= 0 && status.output_count >= 0) {
    entry.sent = status.input_count;
    entry.expected = status.output_count;
  }
  if (name.ends_with("_base") && count > 0) {
    const std::int64_t size = std::max(status.input_count, status.output_count) / count;
    if (size <= sim::kMaxWorldSize) group.least_size = std::max(group.least_size, size);
  }
}

void add_status(const LoggedStatus& status, Rank rank, Group& group, Evidence& evidence) {
  Track& track = group.tracks[rank];
  // A rank that has reported its last call cannot have gone on, unless the job was started again.
  const std::int64_t first = status.stuck.value_or(status.completed.value_or(0));
  const bool is_later = track.made_no_more && first > track.enqueued + 1;
  const bool is_earlier = status.enqueued && track.logged &&
                          track.logged->number > std::max<std::int64_t>(*status.enqueued, 0) + 1;
  if (is_later || is_earlier) group.flaw = "the evidence is of several runs; give that of one";
  track.enqueued =
      std::max({track.enqueued, status.enqueued.value_or(0), status.stuck.value_or(0)});
  if (status.enqueued && std::max<std::int64_t>(*status.enqueued, 0) == track.enqueued)
    track.made_no_more = true;
  std::optional<std::int64_t> stuck = status.stuck;
  if (!stuck && !status.completed) evidence.rank(rank).doubt = "the line is cut short";
  if (!stuck && status.completed && status.completed < status.enqueued) {
    stuck = std::max<std::int64_t>(*status.completed, 0) + 1;
  }
  if (!stuck || (track.logged && track.logged->number < *stuck)) return;
  if (!track.logged || track.logged->number > *stuck) track.logged = {.number = *stuck};
  if (status.place != nullptr) track.logged->place = status.place;
  add_call(status, group, *track.logged, evidence);
}

}  // namespace

void add_statuses(std::vector<LoggedStatus> statuses, std::vector<LoggedStatus> hearsay,
                  Evidence& evidence) {
  identify_ranks(statuses, evidence);
  identify_groups(statuses);
  // A desync report names no group, and numbers ranks within it.
  if (std::ranges::all_of(statuses,
                          [](const LoggedStatus& status) {
                            return status.group.value_or("0") == "0" &&
                                   status.member.value_or(-1) == status.rank;
                          }) &&
      !hearsay.empty()) {
    for (LoggedStatus& status : hearsay) status.rank = status.member;
    statuses.insert(statuses.end(), hearsay.begin(), hearsay.end());
    for (LoggedStatus& status : statuses) status.group = "0";
  }
  std::multimap<Rank, Group*> dumped;
  for (auto& [key, group] : evidence.groups) {
    for (const Rank rank : group.is_gloo ? std::vector<Rank>() : group.listed)
      dumped.emplace(rank, &group);
  }
  // Sends, receives and their batches are counted apart from collectives, by all the lines.
  std::set<std::pair<Rank, std::int64_t>> transfers;
  for (const LoggedStatus& status : statuses) {
    if (status.operation == "send" || status.operation == "recv" ||
        status.operation == "coalesced") {
      transfers.emplace(status.rank.value_or(0), status.stuck.value_or(0));
    }
  }
  std::map<std::pair<const Group*, Rank>, Rank> by_member;
  for (const LoggedStatus& status : statuses) {
    const Rank rank = status.rank.value_or(0);
    RankEvidence& own = evidence.rank(rank);
    if (transfers.contains({rank, status.stuck.value_or(-1)})) {
      if (!own.most_unlisted[0])
        own.doubt =
            "timed out in a send, a receive or a batch of calls, whose peers the log does not name";
      continue;
    }
    Group* const group = group_of(status, rank, evidence, dumped);
    if (group == nullptr) continue;
    add_status(status, rank, *group, evidence);
    if (!status.member || !group->listed.empty()) continue;
    const bool is_taken =
        by_member.try_emplace({group, *status.member}, rank).first->second != rank;
    if (is_taken || (*status.member != rank && !status.is_group_named)) {
      group->flaw = "the log does not show that these ranks mean one and the same group";
    }
  }
  if (const auto world = evidence.groups.find("device "); world != evidence.groups.end()) {
    const auto size = static_cast<Rank>(world->second.least_size);
    evidence.is_world_certain |= size >= evidence.least_world_size;
    evidence.least_world_size = std::max(evidence.least_world_size, size);
  }
}

}  // namespace shardsim::explain
