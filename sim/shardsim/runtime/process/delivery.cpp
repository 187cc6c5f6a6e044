// Moves and reduces the payloads of calls that match.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

#include "shardsim/core/error.h"
#include "shardsim/runtime/process/call.h"

namespace shardsim::sim::runtime {
namespace {

// Payloads are not aligned.
template <typename Value, typename Combine>
void combine_into(std::string& total, std::string_view other, Combine combine) {
  for (std::size_t at = 0; at < total.size(); at += sizeof(Value)) {
    Value a;
    Value b;
    std::memcpy(&a, &total[at], sizeof a);
    std::memcpy(&b, &other[at], sizeof b);
    a = static_cast<Value>(combine(a, b));
    std::memcpy(&total[at], &a, sizeof a);
  }
}

template <typename Value>
void reduce_into(std::string& total, std::string_view other, const std::string& reduction) {
  // Integers wrap, as they do on both backends.
  using Wrapping = std::conditional_t<std::is_integral_v<Value>, std::uint64_t, Value>;
  if (reduction == "MIN") {
    combine_into<Value>(total, other, [](Value a, Value b) { return std::min(a, b); });
  } else if (reduction == "MAX") {
    combine_into<Value>(total, other, [](Value a, Value b) { return std::max(a, b); });
  } else if (reduction == "PRODUCT") {
    combine_into<Wrapping>(total, other, std::multiplies<>());
  } else if (reduction == "SUM" || reduction == "AVG" || reduction == "PREMUL_SUM") {
    combine_into<Wrapping>(total, other, std::plus<>());
  } else if constexpr (std::is_integral_v<Value>) {
    if (reduction == "BAND") return combine_into<Value>(total, other, std::bit_and<>());
    if (reduction == "BOR") return combine_into<Value>(total, other, std::bit_or<>());
    SHARDSIM_ASSERT(reduction == "BXOR");
    combine_into<Value>(total, other, std::bit_xor<>());
  } else {
    throw InvariantError("floats cannot be reduced by " + reduction);
  }
}

template <typename Value>
std::string reduced_as(std::span<const std::string_view> pieces, const std::string& reduction) {
  std::string total(pieces.front());
  for (const std::string_view piece : pieces.subspan(1)) {
    SHARDSIM_ASSERT(piece.size() == total.size());
    reduce_into<Value>(total, piece, reduction);
  }
  if (reduction == "AVG") {
    const auto count = static_cast<Value>(pieces.size());
    combine_into<Value>(total, total, [&](Value sum, Value /*same*/) { return sum / count; });
  }
  return total;
}

std::string reduced(std::span<const Call* const> sides, std::size_t part, std::size_t member) {
  std::vector<std::string_view> pieces;
  pieces.reserve(sides.size());
  for (const Call* side : sides) pieces.push_back(piece_for(side->parts[part].sent, member)->bytes);
  const std::string& dtype = sides[0]->parts[part].wire_dtype;
  if (dtype == "float32") return reduced_as<float>(pieces, sides[0]->reduction);
  if (dtype == "float64") return reduced_as<double>(pieces, sides[0]->reduction);
  SHARDSIM_ASSERT(dtype == "int64");
  return reduced_as<std::int64_t>(pieces, sides[0]->reduction);
}

}  // namespace

void Delivery::add(std::string_view piece, std::shared_ptr<const std::string> owner) {
  if (piece.empty()) return;
  bytes.push_back(piece);
  owners.push_back(std::move(owner));
  size_bytes += count_of(piece);
}

std::vector<Delivery> deliveries_of(std::span<const Call* const> sides) {
  std::vector<Delivery> deliveries(sides.size());
  for (std::size_t part = 0; part < sides[0]->parts.size(); ++part) {
    std::shared_ptr<const std::string> total;
    for (std::size_t member = 0; member < sides.size(); ++member) {
      if (sides[member]->parts[part].expected.empty()) continue;
      if (!sides[0]->reduction.empty()) {
        if (!total || sides[0]->parts[part].sent.size() > 1) {
          total = std::make_shared<std::string>(reduced(sides, part, member));
        }
        deliveries[member].add(*total, total);
        continue;
      }
      for (const Call* side : sides) {
        const Piece* piece = piece_for(side->parts[part].sent, member);
        if (piece != nullptr) deliveries[member].add(piece->bytes, side->payload);
      }
    }
  }
  return deliveries;
}

}  // namespace shardsim::sim::runtime
