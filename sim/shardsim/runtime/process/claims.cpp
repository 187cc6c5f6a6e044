#include "shardsim/runtime/process/claims.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/comm/matching.h"
#include "shardsim/runtime/process/call.h"

namespace shardsim::sim::runtime {
namespace {

constexpr std::size_t kMostClaimsShown = 6;
constexpr std::size_t kMostClaimCharacters = 300;

// A collective between the two would have changed a count for one of them alone.
bool are_unordered(const Json& one, const Json& other) {
  const Json& positions = other.at("positions");
  return std::ranges::all_of(one.at("positions").items(), [&](const auto& group) {
    return positions.value(group.key(), group.value()) == group.value();
  });
}

}  // namespace

void Claims::add(const Json& claim, Rank rank) {
  rank = claim.value("rank", rank);
  if (claim.contains("update"))
    return updates_.push_back({claim.at("update"), read_place(claim.at("place"), rank)});
  if (claim.contains("if_shared")) return users_[claim.at("if_shared")].push_back({claim, rank});
  if (claim.contains("problem")) return add_problem({claim, rank});
  const auto entry = open_.try_emplace(claim.at("key")).first;
  entry->second.push_back({claim, rank});
  if (entry->second.size() < claim.at("size")) return;
  compare(std::move(entry->second));
  open_.erase(entry);
}

void Claims::add_problem(const Claim& claim) {
  std::vector<Claim>& known =
      problems_[claim.json.value("check", "") + claim.json.value("warning", "")];
  if (std::ranges::count(known, claim.rank, &Claim::rank) == 0) known.push_back(claim);
}

void Claims::add_summary(const Json& request, JobReport& job) {
  const Rank rank = request.at("rank");
  for (const Json& access : request.at("file_accesses"))
    accesses_[access.at("path")].push_back({access, rank});
  for (const Json& value : request.at("records")) {
    job.records.push_back({value.at("name"), value.at("numbers"), value.at("tolerance"),
                           read_place(value.at("place"), rank)});
  }
  for (const auto& [name, count] : request.at("counts").items()) {
    job.counts[name] += count.get<std::int64_t>();
  }
  for (const Json& each : request.at("verified"))
    job.verified[each.at(0)].insert(each.at(1).get<std::string>());
  for (const Json& each : request.at("idle")) job.idle.emplace(each.at(0), each.at(1));
  for (const Json& note : request.at("notes")) job.not_covered.insert(note.get<std::string>());
  for (const Json& call : request.at("unwaited")) {
    std::string message =
        fmt::format("nothing waits for the {} at {}", call.at("name").get<std::string>(),
                    read_place(call.at("place"), -1).text);
    if (std::ranges::count(job.warnings, message, &JobNote::message) > 0) continue;
    job.warnings.push_back({"never-waited", std::move(message)});
  }
}

void Claims::compare(std::vector<Claim> claims) {
  std::ranges::sort(claims, {}, &Claim::rank);
  std::vector<std::string> names;
  std::map<std::string, std::map<std::string, std::vector<Rank>>> holders;
  for (const Claim& claim : claims) {
    for (const auto& [name, text] : claim.json.at("values").items()) {
      if (!holders.contains(name)) names.push_back(name);
      holders[name][text.get<std::string>()].push_back(claim.rank);
    }
  }
  const Json& first = claims.front().json;
  for (const std::string& name : names) {
    std::vector<std::pair<std::string, std::vector<Rank>>> sets(holders[name].begin(),
                                                                holders[name].end());
    if (sets.size() == 1) {
      if (first.value("warning", "").empty())
        counts_[first.at("check")] += count_of(sets[0].second) - 1;
      continue;
    }
    std::ranges::sort(sets, {},
                      [](const auto& set) { return std::pair(set.second.size(), set.second[0]); });
    JobFinding finding{.message = "ranks differ in " + name};
    for (std::size_t i = 0; i < sets.size(); ++i) {
      const auto& [text, ranks] = sets[i];
      if (i < kMostClaimsShown) {
        finding.message +=
            fmt::format("\n  {}: {:.{}}", describe_ranks(ranks), text, kMostClaimCharacters);
      }
      for (const Rank rank : ranks) {
        finding.where.push_back(
            read_place(std::ranges::find(claims, rank, &Claim::rank)->json.at("place"), rank));
      }
    }
    if (const std::string remedy = first.at("remedy"); !remedy.empty())
      finding.message += "\n" + remedy;
    return report(first, std::move(finding));
  }
}

void Claims::report(const Json& claim, JobFinding finding) {
  finding.check = claim.value("check", "");
  finding.message += describe_places(finding.where);
  if (const std::string kind = claim.value("warning", ""); !kind.empty()) {
    warnings_.try_emplace(kind, std::move(finding.message));
  } else {
    findings_.try_emplace(finding.check, finding);
  }
}

void Claims::find_file_race() {
  for (auto& [path, accesses] : accesses_) {
    std::ranges::stable_sort(accesses, {}, &Claim::rank);
    for (const Claim& write : accesses) {
      if (!write.json.at("writes")) continue;
      for (const Claim& other : accesses) {
        if (other.rank == write.rank || !are_unordered(write.json, other.json)) continue;
        return report(
            {{"warning", "file-race"}},
            {.message = fmt::format(
                 "rank {} writes {} and rank {} {} it, with no collective between. "
                 "Unless something else orders them, add a barrier.",
                 write.rank, path, other.rank, other.json.at("writes") ? "writes" : "reads"),
             .where = {read_place(write.json.at("place"), write.rank),
                       read_place(other.json.at("place"), other.rank)}});
      }
    }
  }
}

void Claims::close(JobReport& job) {
  for (auto& [key, claims] : open_) compare(std::move(claims));
  for (const auto& [resource, claims] : users_) {
    if (claims.size() < 2) continue;
    for (const Claim& claim : claims) add_problem(claim);
  }
  for (auto& [check, claims] : problems_) {
    std::ranges::sort(claims, {}, &Claim::rank);
    const Json& first = claims.front().json;
    JobFinding finding;
    std::vector<Rank> alike;
    std::vector<Rank> others;
    for (const Claim& claim : claims) {
      (claim.json.at("problem") == first.at("problem") ? alike : others).push_back(claim.rank);
      finding.where.push_back(read_place(claim.json.at("place"), claim.rank));
    }
    finding.message = describe_ranks(alike) + " " + first.at("problem").get<std::string>();
    if (!others.empty())
      finding.message += "\nThe like happened on " + describe_ranks(others) + ".";
    report(first, std::move(finding));
  }
  find_file_race();
  job.updates = std::move(updates_);
  for (const auto& [check, count] : counts_) job.counts[check] += count;
  for (auto& [check, finding] : findings_) job.findings.push_back(std::move(finding));
  for (auto& [kind, message] : warnings_) job.warnings.push_back({kind, std::move(message)});
}

}  // namespace shardsim::sim::runtime
