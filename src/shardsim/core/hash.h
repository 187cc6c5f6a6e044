#pragma once

#include <bit>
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

/// `hash_id` for code that cannot call the xxHash library, such as a kernel: XXH3's path for inputs
/// of four to eight bytes.
[[nodiscard]] constexpr std::uint64_t inline_hash_id(std::int64_t id, std::uint64_t seed) {
  constexpr std::uint64_t kSecret = 0x1cad21f72c81017c ^ 0xdb979083e96dd4de;
  constexpr std::uint64_t kMultiplier = 0x9fb21c651e98df25;
  const std::uint64_t swapped = ((seed & 0xFFU) << 24U) | ((seed & 0xFF00U) << 8U) |
                                ((seed >> 8U) & 0xFF00U) | ((seed >> 24U) & 0xFFU);
  std::uint64_t hash =
      std::rotl(static_cast<std::uint64_t>(id), 32) ^ (kSecret - (seed ^ (swapped << 32U)));
  hash = (hash ^ std::rotl(hash, 49) ^ std::rotl(hash, 24)) * kMultiplier;
  hash = (hash ^ ((hash >> 35U) + sizeof id)) * kMultiplier;
  return hash ^ (hash >> 28U);
}

}  // namespace shardsim
