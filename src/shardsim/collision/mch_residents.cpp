#include "shardsim/collision/mch_residents.h"

#include <sys/mman.h>

#include <memory>

namespace shardsim::collision {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t size_bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kPageBytes = std::size_t{2} << 20U;
  if (std::align(kPageBytes, kPageBytes, data, size_bytes) == nullptr) return;
  // A refusal changes nothing but speed.
  ::madvise(data, size_bytes - size_bytes % kPageBytes, MADV_HUGEPAGE);
#endif
}

// Each loop asks for the memory that a later one reads, and only the few doubts take a branch.
void ResidentList::match(std::span<const std::int64_t> ids, Matches& matches) const {
  const auto id_count = static_cast<std::int32_t>(ids.size());
  matches.hit_count = 0;
  matches.miss_count = id_count;
  if (usages_.empty()) {
    for (std::int32_t i = 0; i < id_count; ++i) {
      matches.hashes[i] = TagIndex::hash_of(ids[i]);
      matches.misses[i] = i;
    }
    return;
  }
  const Usage* const usages = usages_.data();
  for (std::int32_t i = 0; i < id_count; ++i) {
    const std::uint64_t hash = TagIndex::hash_of(ids[i]);
    index_.prefetch(hash);
    matches.hashes[i] = hash;
  }
  std::array<std::int32_t, Matches::kMostIds> doubts;
  std::size_t doubt_count = 0;
  for (std::int32_t i = 0; i < id_count; ++i) {
    const auto [position, is_only] = index_.guess(matches.hashes[i]);
    __builtin_prefetch(usages + position);
    matches.positions[i] = position;
    doubts[doubt_count] = i;
    doubt_count += is_only ? 0 : 1;
  }
  for (const std::int32_t i : std::span(doubts).first(doubt_count)) {
    matches.positions[i] =
        std::max<std::int64_t>(index_.find(matches.hashes[i], ids[i], usages), 0);
  }
  std::int64_t hit_count = 0;
  for (std::int32_t i = 0; i < id_count; ++i) {
    matches.hits[hit_count] = i;
    matches.misses[i - hit_count] = i;
    hit_count += usages[matches.positions[i]].id == ids[i] ? 1 : 0;
  }
  matches.hit_count = hit_count;
  matches.miss_count = id_count - hit_count;
}

void ResidentList::extend(std::int64_t count) {
  if (count == 0) return;
  index_.reserve(size() + count, usages_.data(), size());
  reserve_for_random_access(usages_, size() + count);
  usages_.resize(size() + count);
}

}  // namespace shardsim::collision
