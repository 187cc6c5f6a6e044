#include "shardsim/runtime/process/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"

namespace shardsim::sim::runtime {
namespace {

constexpr std::size_t kMostVariantsShown = 6;
constexpr std::size_t kMostPartsShown = 4;

Piece read_piece(const Json& piece) {
  return {piece.at("shape"), piece.value("order", std::vector<std::int64_t>())};
}

CallPart read_part(const Json& json, std::string_view& payload) {
  CallPart part{.dtype = json.at("dtype"), .wire_dtype = json.at("wire_dtype")};
  if (!json.at("common").is_null()) part.common = read_piece(json.at("common"));
  for (const Json& piece : json.at("expected")) part.expected.push_back(read_piece(piece));
  for (const Json& each : json.at("sent")) {
    Piece& piece = part.sent.emplace_back(read_piece(each));
    const auto size = static_cast<std::size_t>(piece.count() * json.at("wire_bytes").get<int>());
    SHARDSIM_ASSERT(size <= payload.size());
    piece.bytes = payload.substr(0, size);
    payload.remove_prefix(size);
  }
  return part;
}

std::string name_of_group(const Json& group, std::vector<Rank> members) {
  if (group.at("is_default")) return "the default group";
  std::ranges::sort(members);
  return "the group of " + describe_ranks(members);
}

std::string describe_piece(const std::string& dtype, const Piece& piece) {
  return fmt::format("{}[{}]", dtype, fmt::join(piece.shape, ", ")) +
         (piece.order.empty()
              ? ""
              : fmt::format(" with its axes in memory as ({})", fmt::join(piece.order, ", ")));
}

// An axis of size 1 changes no element's place, so a scalar matches a vector of one.
bool are_alike(const Piece& a, const Piece& b) {
  const auto axes_of = [](const Piece& piece) {
    std::vector<std::int64_t> sizes = piece.shape;
    std::erase(sizes, 1);
    return sizes;
  };
  if (a.shape == b.shape) return a.order == b.order;
  return (a.count() == 0 && b.count() == 0) || (axes_of(a) == axes_of(b) && a.order == b.order);
}

bool may_share_backend(const Call& a, const Call& b) {
  return a.backend.empty() || b.backend.empty() || a.backend == b.backend;
}

/// Such as "dtype". Empty if the two agree on all that members must have in common.
std::string_view difference_of(const Call& a, const Call& b) {
  if (!may_share_backend(a, b)) return "backend";
  if (a.name != b.name) return "operation";
  if (a.reduction != b.reduction) return "operator";
  if (a.root != b.root) return "root";
  if (a.setting != b.setting) return "backend or store";
  if (a.parts.size() != b.parts.size()) return "number of tensors";
  for (std::size_t i = 0; i < a.parts.size(); ++i) {
    const CallPart& one = a.parts[i];
    const CallPart& other = b.parts[i];
    if (one.dtype != other.dtype) return "dtype";
    if (one.common && other.common && !are_alike(*one.common, *other.common)) return "shape";
  }
  return {};
}

/// Puts items that are `same` together, the smallest sets first.
template <typename Item, typename Same>
std::vector<std::vector<Item>> odd_ones_first(std::span<const Item> items, Same same) {
  std::vector<std::vector<Item>> sets;
  for (const Item& item : items) {
    auto set = std::ranges::find_if(sets, [&](const auto& known) { return same(known[0], item); });
    if (set == sets.end()) set = sets.emplace(set);
    set->push_back(item);
  }
  std::ranges::stable_sort(sets, {}, &std::vector<Item>::size);
  return sets;
}

std::vector<Rank> ranks_of(std::span<const SourcePlace> places) {
  std::vector<Rank> ranks(places.size());
  std::ranges::transform(places, ranks.begin(), &SourcePlace::rank);
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

RuntimeFailure mismatch_at(const std::string& message, std::vector<SourcePlace> places) {
  return {.kind = FailureKind::CollectiveMismatch,
          .message = message + describe_places(places),
          .ranks = ranks_of(places),
          .where = std::move(places)};
}

// A coalesced call can have hundreds of parts, so the text starts at the first that differs.
std::string describe_against(const Call& call, const Call& other) {
  if (call.name != other.name || call.parts.size() <= kMostPartsShown) return call.describe();
  Call one = call;
  Call two = other;
  for (std::size_t i = 0; i < std::min(call.parts.size(), other.parts.size()); ++i) {
    one.parts = {call.parts[i]};
    two.parts = {other.parts[i]};
    if (difference_of(one, two).empty()) continue;
    return fmt::format("{}, tensor {} of {}", one.describe(), i + 1, call.parts.size());
  }
  return call.describe();
}

std::string describe_pair(const Call& sender, const std::string& sent, const Call& receiver,
                          const std::string& expected) {
  return fmt::format("rank {} sends {} to rank {}, which expects {}", sender.rank(), sent,
                     receiver.rank(), expected);
}

}  // namespace

std::int64_t Piece::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string Call::describe() const {
  std::string text = name + (reduction.empty() ? "" : "(" + reduction + ")");
  if (!setting.empty() || !backend.empty()) text += " on " + setting + backend;
  for (std::size_t i = 0; i < std::min(parts.size(), kMostPartsShown); ++i) {
    const CallPart& part = parts[i];
    const std::vector<Piece>& own = part.sent.empty() ? part.expected : part.sent;
    if (part.dtype.empty() && !part.common) continue;
    text += i == 0 ? " of " : ", ";
    if (part.common || (own.size() == 1 && name != "all_to_all_single")) {
      text += describe_piece(part.dtype, part.common ? *part.common : own.front());
    } else {
      text += part.dtype;
    }
  }
  if (parts.size() > kMostPartsShown) text += fmt::format(", … ({} tensors)", parts.size());
  if (root >= 0) text += fmt::format(" with root {}", root);
  if (!is_pairwise()) return text;
  text +=
      (name == "send" ? " to " : " from ") + (peer < 0 ? "any rank" : describe_ranks({&peer, 1}));
  return text + (tag == 0 ? "" : fmt::format(" with tag {}", tag));
}

SourcePlace read_place(const Json& place, Rank rank) {
  if (place.is_null()) return {.rank = rank};
  return {rank, place.at("file"), place.at("line"), place.at("function"), place.at("text")};
}

std::vector<Call> read_calls(const Json& request,
                             const std::shared_ptr<const std::string>& payload) {
  std::string_view unread = *payload;
  std::vector<Call> calls;
  for (const Json& json : request.at("calls")) {
    const Json& group = json.at("group");
    Call& call =
        calls.emplace_back(Call{.name = json.at("name"),
                                .group_key = group.at("key"),
                                .members = group.at("members"),
                                .reduction = json.value("operator", ""),
                                .setting = json.value("setting", ""),
                                .backend = json.value("backend", ""),
                                .tag = json.value("tag", std::int64_t{0}),
                                .place = read_place(request.at("place"), request.at("rank")),
                                .payload = payload});
    call.is_shadow = request.at("is_shadow");
    call.group_name = name_of_group(group, call.members);
    if (const Rank root = json.value("root", -1); root >= 0) call.root = call.members.at(root);
    if (const Rank peer = json.value("peer", -1); peer >= 0) call.peer = call.members.at(peer);
    for (const Json& part : json.at("parts")) call.parts.push_back(read_part(part, unread));
  }
  SHARDSIM_ASSERT(unread.empty());
  return calls;
}

std::vector<std::vector<const Call*>> sets_that_agree(std::span<const Call* const> present) {
  return odd_ones_first(present,
                        [](const Call* a, const Call* b) { return difference_of(*a, *b).empty(); });
}

std::optional<RuntimeFailure> find_disagreement(std::span<const Call* const> present,
                                                const std::string& title) {
  const auto sets = sets_that_agree(present);
  if (sets.size() == 1) return std::nullopt;
  std::string message = fmt::format("ranks differ in the {} of {}",
                                    difference_of(*sets[0][0], *sets.back()[0]), title);
  std::vector<SourcePlace> places;
  for (std::size_t i = 0; i < sets.size(); ++i) {
    for (const Call* call : sets[i]) places.push_back(call->place);
    if (i == kMostVariantsShown) message += "\n  and others differ again";
    if (i >= kMostVariantsShown) continue;
    message +=
        fmt::format("\n  {}: {}", describe_ranks(ranks_of(std::span(places).last(sets[i].size()))),
                    describe_against(*sets[i][0], *sets[i == 0 ? sets.size() - 1 : 0][0]));
  }
  return mismatch_at(message, std::move(places));
}

std::optional<RuntimeFailure> find_mismatch(std::span<const Call* const> sides,
                                            std::int64_t number) {
  std::vector<const Call*> present(sides.begin(), sides.end());
  std::erase(present, nullptr);
  const Call& first = *present.front();
  const std::string title = number == 0 ? "the call that makes " + first.group_name
                                        : fmt::format("call {} of {}", number, first.group_name);
  // A side of unknown backend agrees with both, and so must not stand for the others.
  std::ranges::stable_partition(present, [](const Call* side) { return !side->backend.empty(); });
  if (auto failure = find_disagreement(present, title)) return failure;

  std::string pairs;
  std::size_t pair_count = 0;
  std::vector<SourcePlace> places;
  for (std::size_t from = 0; from < sides.size(); ++from) {
    for (std::size_t to = 0; to < sides.size() && sides[from] != nullptr; ++to) {
      for (std::size_t i = 0; i < first.parts.size() && sides[to] != nullptr; ++i) {
        const Piece* sent = piece_for(sides[from]->parts[i].sent, to);
        const Piece* expected = piece_for(sides[to]->parts[i].expected, from);
        if (first.parts[i].common || sent == nullptr || expected == nullptr ||
            are_alike(*sent, *expected) || ++pair_count > kMostVariantsShown) {
          continue;
        }
        const std::string& dtype = first.parts[i].dtype;
        pairs += "\n  " + describe_pair(*sides[from], describe_piece(dtype, *sent), *sides[to],
                                        describe_piece(dtype, *expected));
        for (const Call* side : {sides[from], sides[to]}) {
          if (std::ranges::count(places, side->rank(), &SourcePlace::rank) > 0) continue;
          places.push_back(side->place);
        }
      }
    }
  }
  if (pair_count == 0) return std::nullopt;
  if (pair_count > kMostVariantsShown) {
    pairs += fmt::format("\n  and {} more", pair_count - kMostVariantsShown);
  }
  return mismatch_at(
      fmt::format("ranks disagree on what they exchange in {}, {}{}", first.name, title, pairs),
      std::move(places));
}

std::optional<RuntimeFailure> find_mismatch(const Call& send, const Call& receive) {
  if (!may_share_backend(send, receive)) {
    return mismatch_at(
        fmt::format("in {}, {}", send.group_name,
                    describe_pair(send, "on " + send.backend, receive, "it on " + receive.backend)),
        {send.place, receive.place});
  }
  const CallPart& sent = send.parts.at(0);
  const CallPart& expected = receive.parts.at(0);
  if (sent.dtype == expected.dtype && are_alike(sent.sent.at(0), expected.expected.at(0))) {
    return std::nullopt;
  }
  return mismatch_at(
      fmt::format("in {}, {}", send.group_name,
                  describe_pair(send, describe_piece(sent.dtype, sent.sent[0]), receive,
                                describe_piece(expected.dtype, expected.expected[0]))),
      {send.place, receive.place});
}

std::string describe_places(std::span<const SourcePlace> places) {
  std::string text;
  std::size_t count = 0;
  const auto same = [](const SourcePlace& a, const SourcePlace& b) { return a.text == b.text; };
  for (const std::vector<SourcePlace>& set : odd_ones_first(places, same)) {
    if (set[0].line == 0) continue;
    if (++count > kMostVariantsShown) return text + "\nand others elsewhere";
    const std::string who = set[0].rank < 0 ? "the script" : describe_ranks(ranks_of(set));
    text += fmt::format("\n{} at {}", who, set[0].text);
  }
  return text;
}

}  // namespace shardsim::sim::runtime
