#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/core/observer.h"

namespace shardsim::sim {

inline constexpr std::size_t kMostFlawsTold = 8;

/// A rectangle that shards do not cover exactly once.
struct Flaw {
  enum class Kind : std::uint8_t { Gap, Overlap, Beyond };

  Kind kind = Kind::Gap;
  Range rows;
  Range columns;
  std::array<std::size_t, 2> shards{};  ///< The two that overlap.
};

/// The shards may stand in any order and need not form a grid. Without a size, a gap counts only
/// where a shard follows it. One flaw more than kMostFlawsTold shows that there are others.
[[nodiscard]] std::vector<Flaw> flaws_of(std::span<const Tile> shards,
                                         std::optional<std::array<std::int64_t, 2>> size);

}  // namespace shardsim::sim
