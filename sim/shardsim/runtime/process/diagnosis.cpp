#include "shardsim/runtime/process/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "shardsim/core/text.h"

namespace shardsim::sim::runtime {
namespace {

constexpr std::size_t kMostStopMessages = 3;
constexpr std::size_t kMostWaitsShown = 3;

FailureKind kind_of_check(const std::string& check) {
  if (check == "happens-before") return FailureKind::Race;
  if (check == "shape-invariants") return FailureKind::IllegalBuffer;
  if (check == "collective-match") return FailureKind::CollectiveMismatch;
  return check == "no-deadlock" ? FailureKind::Deadlock : FailureKind::RankError;
}

std::string name_of_processes(std::vector<Rank> ranks) {
  std::erase(ranks, -1);
  std::ranges::sort(ranks);
  return ranks.empty() ? "a process of the script" : describe_ranks(ranks);
}

void add_store_stalls(std::span<const RankStatus> ranks, std::vector<Stall>& stalls,
                      std::vector<SourcePlace>& places) {
  std::map<std::string, Stall> by_keys;
  for (const RankStatus& status : ranks) {
    if (status.awaited_keys.empty()) continue;
    by_keys[status.awaited_keys].waiting.push_back(status.place.rank);
    places.push_back(status.place);
  }
  for (auto& [keys, stall] : by_keys) {
    stall.collective = "a store, for the keys " + keys + ",";
    for (Rank rank = 0; rank < count_of(ranks); ++rank) {
      if (ranks[rank].awaited_keys != keys) stall.missing.push_back(rank);
    }
    stalls.push_back(std::move(stall));
  }
}

std::optional<RuntimeFailure> explain_waits(const CallBoard& board,
                                            std::span<const RankStatus> ranks) {
  std::vector<SourcePlace> places;
  std::vector<Stall> stalls = board.stalls(places);
  add_store_stalls(ranks, stalls, places);
  if (stalls.empty()) return std::nullopt;
  const auto ending_of = [&](Rank rank) -> std::string {
    const RankStatus& status = ranks[rank];
    if (!status.has_ended || std::ranges::count(places, rank, &SourcePlace::rank) > 0) return {};
    return status.last_call.empty() ? "finished before any call"
                                    : "finished after " + status.last_call;
  };
  RuntimeFailure failure = explain_stalls(std::move(stalls), ending_of);
  for (const Rank rank : failure.ranks) {
    if (!ending_of(rank).empty()) failure.where.push_back(ranks[rank].place);
  }
  std::vector<SourcePlace> ended = failure.where;
  for (SourcePlace& place : ended) place.text += "\n    and then ended";
  failure.where.insert(failure.where.begin(), places.begin(), places.end());
  failure.message += describe_places(places) + describe_places(ended);
  return failure;
}

}  // namespace

Stop::Stop(const Json& json, Rank rank)
    : check(json.value("check", "")),
      unchecked(json.value("unchecked", "")),
      message(json.at("message")),
      place(read_place(json.value("place", Json()), rank)) {
  if (json.contains("earlier")) earlier = read_place(json.at("earlier"), rank);
}

RuntimeFailure explain_rival_joins(const Json& a, const Json& b) {
  RuntimeFailure failure{.kind = FailureKind::CollectiveMismatch,
                         .message = "two processes called init_process_group"};
  for (const Json* request : {&a, &b}) {
    const Rank rank = request->at("rank");
    failure.message += fmt::format(" {}as rank {} of {}", request == &a ? "" : "and ", rank,
                                   request->at("world_size").get<Rank>());
    failure.where.push_back(read_place(request->at("place"), rank));
    if (std::ranges::count(failure.ranks, rank) == 0) failure.ranks.push_back(rank);
  }
  failure.message += describe_places(failure.where);
  return failure;
}

RuntimeFailure explain_missing_ranks(std::vector<SourcePlace> joined, Rank size) {
  Stall stall{.collective = fmt::format("init_process_group, with a world of {},", size)};
  for (const SourcePlace& place : joined) stall.waiting.push_back(place.rank);
  for (Rank rank = 0; rank < size; ++rank) {
    if (!std::ranges::binary_search(stall.waiting, rank)) stall.missing.push_back(rank);
  }
  RuntimeFailure failure =
      explain_stalls({stall}, [](Rank) { return "no process took this rank"; });
  failure.message += describe_places(joined);
  failure.where = std::move(joined);
  return failure;
}

RuntimeFailure explain_stops(std::span<const Stop> stops) {
  const Stop& first = stops.front();
  std::vector<Stop> alike;
  std::ranges::copy_if(stops, std::back_inserter(alike), [&](const Stop& stop) {
    return stop.check == first.check && stop.unchecked == first.unchecked &&
           stop.place.file == first.place.file && stop.place.line == first.place.line;
  });
  std::ranges::stable_sort(alike, {}, [](const Stop& stop) { return stop.place.rank; });
  RuntimeFailure failure{.kind = kind_of_check(first.check)};
  std::vector<std::pair<std::string, std::vector<Rank>>> messages;
  std::vector<SourcePlace> earlier;
  for (const Stop& stop : alike) {
    auto known = std::ranges::find(messages, stop.message, [](const auto& m) { return m.first; });
    if (known == messages.end()) known = messages.insert(known, {stop.message, {}});
    known->second.push_back(stop.place.rank);
    if (stop.place.rank >= 0) failure.ranks.push_back(stop.place.rank);
    failure.where.push_back(stop.place);
    if (stop.earlier) earlier.push_back(*stop.earlier);
  }
  for (std::size_t i = 0; i < std::min(messages.size(), kMostStopMessages); ++i) {
    failure.message += fmt::format("{}{} {}", i == 0 ? "" : "\n",
                                   name_of_processes(messages[i].second), messages[i].first);
  }
  if (messages.size() > kMostStopMessages) failure.message += "\nand other ranks did the like";
  failure.message += describe_places(failure.where) + describe_places(earlier);
  failure.where.insert(failure.where.end(), earlier.begin(), earlier.end());
  return failure;
}

std::optional<RuntimeFailure> explain_standstill(const CallBoard& board,
                                                 std::span<const RankStatus> ranks,
                                                 std::vector<Stop>& stops) {
  std::optional<RuntimeFailure> failure =
      board.first_mismatch([&](Rank rank) { return ranks[rank].has_ended; });
  if (!failure) failure = explain_waits(board, ranks);
  if (!failure) return std::nullopt;
  for (const RankStatus& status : ranks) {
    if (status.unwinding) stops.push_back(*status.unwinding);
  }
  board.add_divergence(*failure);
  return failure;
}

RuntimeFailure explain_timeout(double seconds, std::vector<SourcePlace> stuck,
                               const CallBoard* board) {
  RuntimeFailure failure{.kind = FailureKind::Deadlock, .where = std::move(stuck)};
  for (const SourcePlace& place : failure.where) {
    if (place.rank >= 0) failure.ranks.push_back(place.rank);
  }
  failure.message = fmt::format(
      "{} made no progress in {}, outside any collective. If that is merely slow, raise "
      "--timeout.{}",
      name_of_processes(failure.ranks), as_duration(seconds), describe_places(failure.where));
  if (board == nullptr) return failure;
  std::vector<SourcePlace> waiting;
  const std::vector<Stall> stalls = board->stalls(waiting);
  for (const Stall& stall : std::span(stalls).first(std::min(stalls.size(), kMostWaitsShown))) {
    failure.message += "\n" + describe_waiting(stall.waiting, stall.collective, stall.missing, {});
  }
  failure.message += describe_places(waiting);
  failure.where.insert(failure.where.end(), waiting.begin(), waiting.end());
  return failure;
}

}  // namespace shardsim::sim::runtime
