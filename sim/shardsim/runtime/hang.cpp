#include "shardsim/runtime/hang.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace shardsim::sim::runtime {
namespace {

constexpr std::size_t kMostStalls = 4;

Stall stall_of(const Group& group) {
  Stall stall;
  for (std::size_t member = 0; member < group.arrivals().size(); ++member) {
    const Rank rank = group.world_ranks()[member];
    const Contribution* arrival = group.arrivals()[member];
    if (arrival == nullptr) {
      stall.missing.push_back(rank);
      continue;
    }
    if (stall.waiting.empty()) {
      const CollectiveSummary& summary = arrival->summary;
      stall.collective =
          describe_collective(summary.kind, summary.label, summary.step, group.name());
      stall.step = summary.step;
    }
    stall.waiting.push_back(rank);
  }
  return stall;
}

std::string last_collective_of(const Host& host) {
  const Host::IssuedCollective& last = host.last_collective;
  if (last.group == nullptr) return "before any collective";
  return "after " + describe_collective(last.kind, last.label, last.step, *last.group);
}

// What a rank does in place of joining. One that is still running is blocked on a stream that,
// perhaps through waits, stands behind another collective.
std::string excuse_of(Rank rank, const std::vector<Stall>& stalls, const EndingOf& ending_of) {
  std::string excuse = ending_of(rank);
  if (!excuse.empty()) return excuse;
  for (const Stall& stall : stalls) {
    if (!std::ranges::binary_search(stall.waiting, rank)) continue;
    excuse += (excuse.empty() ? "waiting in " : " and in ") + stall.collective;
    if (excuse.ends_with(',')) excuse.pop_back();
  }
  return excuse;
}

std::string describe_stall(const Stall& stall, const std::vector<Stall>& stalls,
                           const EndingOf& ending_of) {
  std::map<std::string, std::vector<Rank>> by_excuse;
  for (const Rank rank : stall.missing)
    by_excuse[excuse_of(rank, stalls, ending_of)].push_back(rank);
  return describe_waiting(stall.waiting, stall.collective, stall.missing, by_excuse);
}

std::string describe_stalls(const std::vector<Stall>& stalls, const EndingOf& ending_of) {
  std::string text;
  for (std::size_t i = 0; i < std::min(stalls.size(), kMostStalls); ++i) {
    text += (i == 0 ? "" : "\n") + describe_stall(stalls[i], stalls, ending_of);
  }
  if (stalls.size() > kMostStalls) {
    text += fmt::format("\nand ranks wait in {} more collectives", stalls.size() - kMostStalls);
  }
  return text;
}

RuntimeFailure death_of(const Host& host, const std::string& stalls) {
  const std::string message =
      fmt::format("rank {} died at its operation {}, {}\n{}", host.rank(),
                  host.run().report.operation_counts[host.rank()], last_collective_of(host),
                  stalls.empty() ? "no rank was left waiting" : stalls);
  return {
      .kind = FailureKind::RankError,
      .message = message,
      .ranks = {host.rank()},
      .step = host.latest_step,
      .error = std::make_exception_ptr(RankLostError(message, {host.rank()}, host.latest_step))};
}

}  // namespace

RuntimeFailure explain_stalls(std::vector<Stall> stalls, const EndingOf& ending_of) {
  SHARDSIM_ASSERT(!stalls.empty());
  // A stall that misses an ended rank is a cause of the hang, and not a consequence.
  const auto has_ended = [&](Rank rank) { return !ending_of(rank).empty(); };
  std::ranges::stable_sort(stalls, {}, [&](const Stall& stall) {
    return std::tuple(std::ranges::none_of(stall.missing, has_ended), stall.step,
                      stall.waiting.front());
  });
  std::vector<Rank> ranks = stalls[0].waiting;
  ranks.insert(ranks.end(), stalls[0].missing.begin(), stalls[0].missing.end());
  std::ranges::sort(ranks);
  return {.kind = FailureKind::Deadlock,
          .message = describe_stalls(stalls, ending_of),
          .ranks = std::move(ranks),
          .step = stalls[0].step};
}

RuntimeFailure explain_hang(std::span<const Group* const> open,
                            std::span<const Host* const> hosts) {
  std::vector<Stall> stalls;
  stalls.reserve(open.size());
  for (const Group* group : open) stalls.push_back(stall_of(*group));
  const auto ending_of = [&](Rank rank) -> std::string {
    const Host& host = *hosts[rank];
    if (host.status() == Host::Status::Running) return {};
    return (host.status() == Host::Status::Dead ? "died " : "finished ") + last_collective_of(host);
  };
  const auto dead = std::ranges::find(hosts, Host::Status::Dead, &Host::status);
  if (dead == hosts.end()) return explain_stalls(std::move(stalls), ending_of);
  return death_of(**dead, stalls.empty() ? "" : explain_stalls(stalls, ending_of).message);
}

}  // namespace shardsim::sim::runtime
