#pragma once

#include <cstdint>
#include <string_view>

namespace shardsim {

/// XXH3 seeds. They differ so that the ids routed to one shard still spread over its fallback rows.
inline constexpr std::uint64_t kRoutingHashSeed = 1;
inline constexpr std::uint64_t kFallbackHashSeed = 2;

/// XXH3-64 of the id's eight little-endian bytes.
[[nodiscard]] std::uint64_t hash_id(std::int64_t id, std::uint64_t seed);
/// XXH3-64 of the bytes, with seed 0.
[[nodiscard]] std::uint64_t hash_text(std::string_view text);

}  // namespace shardsim
