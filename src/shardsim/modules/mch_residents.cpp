#include "shardsim/modules/mch_residents.h"

namespace shardsim::collision {

// Each loop asks for the memory that the next one reads, and only the last one branches on data.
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
  for (std::int32_t i = 0; i < id_count; ++i) {
    const std::int64_t position = index_.guess(matches.hashes[i]);
    __builtin_prefetch(usages + position);
    matches.positions[i] = position;
  }
  std::int64_t hit_count = 0;
  for (std::int32_t i = 0; i < id_count; ++i) {
    matches.hits[hit_count] = i;
    matches.misses[i - hit_count] = i;
    hit_count += usages[matches.positions[i]].id == ids[i] ? 1 : 0;
  }
  const std::int64_t doubt_count = id_count - hit_count;
  std::int64_t miss_count = 0;
  for (std::int64_t k = 0; k < doubt_count; ++k) {
    const std::int32_t i = matches.misses[k];
    const std::int64_t position = index_.find(matches.hashes[i], ids[i], usages);
    if (position == TagIndex::kAbsent) {
      matches.misses[miss_count++] = i;
    } else {
      matches.positions[i] = position;
      matches.hits[hit_count++] = i;
    }
  }
  matches.hit_count = hit_count;
  matches.miss_count = miss_count;
}

void ResidentList::extend(std::int64_t count) {
  if (count == 0) return;
  index_.reserve(size() + count, usages_.data(), size());
  reserve_for_random_access(usages_, size() + count);
  usages_.resize(size() + count);
}

}  // namespace shardsim::collision
