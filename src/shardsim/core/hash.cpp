#include "shardsim/core/hash.h"

#include <xxhash.h>

#include <bit>

namespace shardsim {

static_assert(std::endian::native == std::endian::little);

std::uint64_t hash_id(std::int64_t id, std::uint64_t seed) {
  return XXH3_64bits_withSeed(&id, sizeof id, seed);
}

std::uint64_t hash_text(std::string_view text) { return XXH3_64bits(text.data(), text.size()); }

}  // namespace shardsim
