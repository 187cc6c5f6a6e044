#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/os/json_values.h"
#include "shardsim/runtime/simulation.h"

// One rank's side of a torch.distributed call, and the rules by which the sides must match.
//
// Every call has one form. A side sends no piece, one piece to whoever expects one, or a piece to
// each member, and expects pieces likewise. With an operator, what it expects is reduced.
namespace shardsim::sim::runtime {

struct Piece {
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> order;  ///< Of the axes in memory, unless that is their own.
  std::string_view bytes;           ///< Of a piece that is sent.

  [[nodiscard]] std::int64_t count() const;
};

/// One tensor's share of a call. A coalesced call has several.
struct CallPart {
  std::string dtype;
  std::string wire_dtype;       ///< As it travels: float32, float64 or int64 if it is reduced.
  std::optional<Piece> common;  ///< The shape that all members must give.
  std::vector<Piece> sent;
  std::vector<Piece> expected;
};

struct Call {
  std::string name;
  std::string group_key;
  std::string group_name;     ///< Such as "the default group".
  std::vector<Rank> members;  ///< Their ranks in the world, by their ranks in the group.
  std::string reduction;      ///< "SUM" and so on, or empty.
  std::string setting;        ///< What else the members must agree on.
  std::string backend;        ///< In a group that has two, if the tensors' device is known.
  Rank root = -1;             ///< In the world.
  Rank peer = -1;             ///< In the world. -1 also for a receive from anyone.
  std::int64_t tag = 0;
  std::vector<CallPart> parts;
  bool is_shadow = false;  ///< Made for a rank that has run out of data, by PyTorch's Join.
  SourcePlace place;
  std::shared_ptr<const std::string> payload;  ///< It holds the bytes of the pieces.

  [[nodiscard]] Rank rank() const { return place.rank; }
  [[nodiscard]] bool is_pairwise() const { return name == "send" || name == "recv"; }
  /// Such as: all_reduce(SUM) of float32[4, 2].
  [[nodiscard]] std::string describe() const;
};

[[nodiscard]] SourcePlace read_place(const Json& place, Rank rank);
/// The calls of one request.
[[nodiscard]] std::vector<Call> read_calls(const Json& request,
                                           const std::shared_ptr<const std::string>& payload);

/// Why the sides of a group's `number`-th collective do not fit, if they do not. `sides` is by
/// member, and null for those who have not come.
[[nodiscard]] std::optional<RuntimeFailure> find_mismatch(std::span<const Call* const> sides,
                                                          std::int64_t number);
[[nodiscard]] std::optional<RuntimeFailure> find_mismatch(const Call& send, const Call& receive);

/// The sides that agree on all that members must have in common, with the smallest set first.
[[nodiscard]] std::vector<std::vector<const Call*>> sets_that_agree(
    std::span<const Call* const> present);
/// Why there is more than one such set, if there is. `title` is such as "call 3 of the world".
[[nodiscard]] std::optional<RuntimeFailure> find_disagreement(std::span<const Call* const> present,
                                                              const std::string& title);

/// A line for each distinct place, with its ranks. The places of fewer ranks come first.
[[nodiscard]] std::string describe_places(std::span<const SourcePlace> places);

/// What a side receives. The bytes are in order, and `owners` keeps them.
struct Delivery {
  std::vector<std::string_view> bytes;
  std::vector<std::shared_ptr<const std::string>> owners;
  std::int64_t size_bytes = 0;

  void add(std::string_view piece, std::shared_ptr<const std::string> owner);
};

/// By member. Requires sides that match. Reductions take the members in order.
[[nodiscard]] std::vector<Delivery> deliveries_of(std::span<const Call* const> sides);

/// The piece of `pieces`, a side's sent or expected ones, that is for `member`; or null.
[[nodiscard]] inline const Piece* piece_for(const std::vector<Piece>& pieces, std::size_t member) {
  return pieces.empty() ? nullptr : &pieces[pieces.size() == 1 ? 0 : member];
}

}  // namespace shardsim::sim::runtime
