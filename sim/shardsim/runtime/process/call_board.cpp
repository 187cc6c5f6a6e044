#include "shardsim/runtime/process/call_board.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/core/text.h"

namespace shardsim::sim::runtime {
namespace {

constexpr std::size_t kMostDivergences = 64;

std::int64_t sent_bytes_of(const Call& call) {
  std::int64_t total = 0;
  for (const CallPart& part : call.parts) {
    for (const Piece& piece : part.sent) total += count_of(piece.bytes);
  }
  return total;
}

std::size_t member_of(const Call& call, Rank rank) {
  return std::ranges::find(call.members, rank) - call.members.begin();
}

bool are_a_pair(const Call& send, const Call& receive) {
  return send.name == "send" && receive.name == "recv" && send.group_key == receive.group_key &&
         send.tag == receive.tag && send.peer == receive.rank() &&
         (receive.peer < 0 || receive.peer == send.rank());
}

std::vector<Rank> sorted(std::vector<Rank> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

const SourcePlace* first_elsewhere(std::span<const SourcePlace> places) {
  const auto other = std::ranges::find_if(
      places, [&](const SourcePlace& place) { return place.text != places[0].text; });
  return other == places.end() ? nullptr : &*other;
}

}  // namespace

void Operation::arrive(StreamQueue& /*queue*/) { board.arrive(*this); }

std::vector<const Call*> CallBoard::Meeting::sides() const {
  std::vector<const Call*> calls(operations.size());
  std::ranges::transform(operations, calls.begin(), [](const Operation* operation) {
    return operation == nullptr ? nullptr : operation->calls.data();
  });
  return calls;
}

std::shared_ptr<Operation> CallBoard::issue(Host& host, std::vector<Call> calls,
                                            const std::string& lane) {
  const Call& first = calls.at(0);
  std::shared_ptr<StreamQueue>& stream = streams_[{host.rank(), first.group_key + " " + lane}];
  if (!stream) stream = host.add_stream(first.group_name + (lane.empty() ? "" : ", " + lane));
  const std::string label =
      fmt::format("{} at {}:{}", calls.size() > 1 ? "batch_isend_irecv" : first.name,
                  std::filesystem::path(first.place.file).filename().string(), first.place.line);
  auto operation = std::make_shared<Operation>(*this, std::move(calls), *stream);
  operation->deliveries.resize(operation->calls.size());
  operation->open_count = operation->calls.size();
  stream->push({.label = labels_.insert(label).first->c_str(), .joint = operation});
  operation->position = stream->end_position();
  return operation;
}

void CallBoard::arrive(Operation& operation) {
  if (!operation.calls[0].is_pairwise()) return arrive_at_collective(operation);
  // Its stream lets go of it as its last call ends.
  const std::shared_ptr<JointWork> kept = operation.queue.tasks().front().joint;
  for (std::size_t index = 0; index < operation.calls.size(); ++index) {
    arrive_at_pair({&operation, index});
  }
}

void CallBoard::arrive_at_collective(Operation& operation) {
  const Call& call = operation.calls[0];
  Meeting& meeting = meetings_[call.group_key];
  meeting.operations.resize(call.members.size());
  meeting.operations.at(member_of(call, call.rank())) = &operation;
  if (++meeting.arrival_count < meeting.operations.size()) return;
  const std::vector<const Call*> sides = meeting.sides();
  if (find_mismatch(sides, meeting.number)) {
    has_mismatch_ = true;
    return;
  }
  note_places(meeting);
  if (sides.size() > 1 && meeting.number > 0) run_.report.matched_collectives += count_of(sides);
  std::vector<Delivery> deliveries = deliveries_of(sides);
  std::int64_t end_ns = 0;
  for (std::size_t member = 0; member < sides.size(); ++member) {
    end_ns = std::max(end_ns, meeting.operations[member]->queue.begin_ns() +
                                  collective_ns(std::max(sent_bytes_of(*sides[member]),
                                                         deliveries[member].size_bytes)));
  }
  const std::int64_t collective = run_.collective_count++;
  ++meeting.number;
  meeting.arrival_count = 0;
  for (std::size_t member = 0; member < sides.size(); ++member) {
    Operation& own = *std::exchange(meeting.operations[member], nullptr);
    own.deliveries[0] = std::move(deliveries[member]);
    end_call(own, end_ns, collective);
  }
}

void CallBoard::arrive_at_pair(OpenPair own) {
  const auto other = std::ranges::find_if(open_pairs_, [&](const OpenPair& open) {
    return are_a_pair(open.call(), own.call()) || are_a_pair(own.call(), open.call());
  });
  if (other == open_pairs_.end()) return open_pairs_.push_back(own);
  const auto [send, receive] =
      own.call().name == "send" ? std::pair(own, *other) : std::pair(*other, own);
  if (auto mismatch = find_mismatch(send.call(), receive.call())) {
    if (!std::exchange(has_mismatch_, true)) pair_mismatch_ = std::move(mismatch);
    return open_pairs_.push_back(own);
  }
  open_pairs_.erase(other);
  const std::string_view bytes = send.call().parts[0].sent[0].bytes;
  receive.operation->deliveries[receive.index].add(bytes, send.call().payload);
  receive.operation->source = static_cast<std::int64_t>(member_of(send.call(), send.call().rank()));
  run_.report.matched_collectives += 2;
  const std::int64_t end_ns =
      std::max(send.operation->queue.begin_ns(), receive.operation->queue.begin_ns()) +
      collective_ns(count_of(bytes));
  const std::int64_t collective = run_.collective_count++;
  end_call(*send.operation, end_ns, collective);
  end_call(*receive.operation, end_ns, collective);
}

void CallBoard::end_call(Operation& operation, std::int64_t end_ns, std::int64_t collective) {
  operation.end_ns = std::max(operation.end_ns, end_ns);
  if (--operation.open_count > 0) return;
  TimelineSpan span{
      .kind = SpanKind::Collective, .end_ns = operation.end_ns, .collective = collective};
  for (const Call& call : operation.calls) span.sent_bytes += sent_bytes_of(call);
  for (const Delivery& each : operation.deliveries) span.received_bytes += each.size_bytes;
  run_.report.moved_bytes += span.received_bytes;
  const Rank rank = operation.queue.rank();
  operation.queue.pass(span);
  on_complete_(rank);
}

// The root of a call, and the ranks of a barrier, often come from lines of their own.
void CallBoard::note_places(const Meeting& meeting) {
  const Call& first = meeting.operations[0]->calls[0];
  if (first.root >= 0 || meeting.number == 0) return;
  std::vector<SourcePlace> places;
  for (const Call* side : meeting.sides()) {
    if (side->is_shadow) return;
    places.push_back(side->place);
    if (!side->parts.empty()) visited_places_.emplace(side->rank(), side->place.text);
  }
  const SourcePlace* other = first_elsewhere(places);
  if (other == nullptr || divergences_.size() == kMostDivergences) return;
  for (const Divergence& known : divergences_) {
    if (known.places[0].text == places[0].text &&
        first_elsewhere(known.places)->text == other->text) {
      return;
    }
  }
  divergences_.push_back(
      {fmt::format("{}, call {} of {}", first.describe(), meeting.number, first.group_name),
       std::move(places)});
}

void CallBoard::add_divergence(RuntimeFailure& failure) const {
  if (divergences_.empty()) return;
  const Divergence& first = divergences_.front();
  failure.message +=
      fmt::format("\nThe ranks may have lost step earlier. They met from different lines in {}:{}",
                  first.title, describe_places(first.places));
  failure.where.insert(failure.where.end(), first.places.begin(), first.places.end());
}

std::string CallBoard::crossed_calls() const {
  for (const Divergence& divergence : divergences_) {
    const SourcePlace& one = divergence.places[0];
    const SourcePlace& other = *first_elsewhere(divergence.places);
    if (visited_places_.contains({one.rank, other.text}) &&
        visited_places_.contains({other.rank, one.text})) {
      return fmt::format(
          "ranks met from different lines in {}, though each also runs the other's line. If they "
          "make these calls in different orders, they mix up their values.{}",
          divergence.title, describe_places(divergence.places));
    }
  }
  return {};
}

void CallBoard::note_creation(std::vector<Rank> members, SourcePlace place) {
  const Rank rank = place.rank;
  creations_.at(rank).push_back({std::move(members), std::move(place)});
}

// PyTorch names a group by how many came before it. A group of one meets nobody by its name.
std::optional<RuntimeFailure> CallBoard::unequal_creations(
    const std::function<bool(Rank)>& has_ended) const {
  const std::size_t most = std::ranges::max(creations_, {}, &std::vector<Creation>::size).size();
  for (std::size_t index = 0; index < most; ++index) {
    std::map<std::string, std::vector<Rank>> by_group;
    RuntimeFailure failure{.kind = FailureKind::CollectiveMismatch};
    bool has_shared_group = false;
    for (Rank rank = 0; rank < count_of(creations_); ++rank) {
      if (index < creations_[rank].size()) {
        const Creation& own = creations_[rank][index];
        by_group[fmt::format("new_group([{}])", fmt::join(own.members, ", "))].push_back(rank);
        has_shared_group |= own.members.size() > 1;
        failure.where.push_back(own.place);
      } else if (has_ended(rank)) {
        by_group["no such call"].push_back(rank);
      } else {
        continue;
      }
      failure.ranks.push_back(rank);
    }
    if (by_group.size() < 2 || !has_shared_group) continue;
    std::vector<std::pair<std::string, std::vector<Rank>>> sets(by_group.begin(), by_group.end());
    std::ranges::stable_sort(sets, {}, [](const auto& set) { return set.second.size(); });
    failure.message = fmt::format(
        "ranks differ in their call {} of new_group. Every rank must make every group, in one "
        "order, also those that it is not in.",
        index + 1);
    constexpr std::size_t kMostShown = 6;
    for (const auto& [group, ranks] : std::span(sets).first(std::min(sets.size(), kMostShown))) {
      failure.message += fmt::format("\n  {}: {}", describe_ranks(ranks), group);
    }
    failure.message += describe_places(failure.where);
    return failure;
  }
  return std::nullopt;
}

std::optional<RuntimeFailure> CallBoard::first_mismatch(
    const std::function<bool(Rank)>& has_ended) const {
  if (auto failure = unequal_creations(has_ended)) return failure;
  for (const auto& [key, meeting] : meetings_) {
    if (meeting.arrival_count == 0) continue;
    if (auto failure = find_mismatch(meeting.sides(), meeting.number)) return failure;
  }
  return pair_mismatch_;
}

std::vector<Stall> CallBoard::stalls(std::vector<SourcePlace>& places) const {
  std::vector<Stall> found;
  for (const auto& [key, meeting] : meetings_) {
    if (meeting.arrival_count == 0) continue;
    Stall& stall = found.emplace_back();
    std::vector<const Call*> sides = meeting.sides();
    std::erase(sides, nullptr);
    const Call& first = *sides.front();
    stall.collective = meeting.number == 0 ? fmt::format("{} for {},", first.name, first.group_name)
                                           : fmt::format("{}, call {} of {},", first.describe(),
                                                         meeting.number, first.group_name);
    for (const Rank rank : sorted(first.members)) {
      const Operation* own = meeting.operations[member_of(first, rank)];
      (own == nullptr ? stall.missing : stall.waiting).push_back(rank);
      if (own != nullptr) places.push_back(own->calls[0].place);
    }
  }
  std::vector<OpenPair> pairs(open_pairs_.begin(), open_pairs_.end());
  std::ranges::stable_sort(pairs, {}, [](const OpenPair& open) { return open.call().rank(); });
  for (const OpenPair& open : pairs) {
    const Call& call = open.call();
    Stall stall{.collective = call.describe(), .waiting = {call.rank()}, .missing = {call.peer}};
    if (call.peer < 0) {
      stall.missing = sorted(call.members);
      std::erase(stall.missing, call.rank());
    }
    const StreamQueue& queue = open.operation->queue;
    if (queue.tasks().size() > 1 && call.name == "send" &&
        queue.name().find(", peer") != std::string::npos) {
      stall.collective += " (NCCL runs a pair's calls in order; use batch_isend_irecv)";
    }
    found.push_back(std::move(stall));
    places.push_back(call.place);
  }
  return found;
}

void CallBoard::record_unfinished() const {
  const auto record = [](const Operation& operation, std::int64_t collective,
                         std::vector<Rank> absent) {
    operation.queue.record_span({.kind = SpanKind::Collective,
                                 .end_ns = operation.queue.begin_ns() + collective_ns(0),
                                 .collective = collective,
                                 .is_finished = false,
                                 .absent = std::move(absent)});
  };
  for (const auto& [key, meeting] : meetings_) {
    const std::int64_t collective = run_.collective_count++;
    bool is_first = true;
    for (const Operation* operation : meeting.operations) {
      if (operation == nullptr) continue;
      std::vector<Rank> absent;
      for (std::size_t member = 0; member < meeting.operations.size() && is_first; ++member) {
        if (meeting.operations[member] != nullptr) continue;
        absent.push_back(operation->calls[0].members[member]);
      }
      record(*operation, collective, sorted(std::move(absent)));
      is_first = false;
    }
  }
  std::set<const Operation*> recorded;
  for (const OpenPair& open : open_pairs_) {
    if (!recorded.insert(open.operation).second) continue;
    std::vector<Rank> absent;
    if (open.call().peer >= 0 && !pair_mismatch_) absent.push_back(open.call().peer);
    record(*open.operation, run_.collective_count++, std::move(absent));
  }
}

}  // namespace shardsim::sim::runtime
