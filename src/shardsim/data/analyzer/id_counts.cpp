#include "shardsim/data/analyzer/id_counts.h"

#include <algorithm>
#include <limits>

#include "shardsim/core/error.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

// Fibonacci hashing, after folding in the high half so that ids with a stride spread too.
std::size_t home_slot_of(std::int64_t id, unsigned slot_bits) {
  const auto bits = static_cast<std::uint64_t>(id);
  return ((bits ^ (bits >> 32U)) * 0x9e3779b97f4a7c15U) >> (64 - slot_bits);
}

}  // namespace

void IdCounts::count(std::span<const std::int64_t> ids, std::vector<std::int64_t>& indices) {
  constexpr std::size_t kPrefetchDistance = 64;
  indices.resize(ids.size());
  for (std::size_t i = 0; i < ids.size();) {
    // These stay in registers until an id is not found at once, which may grow the table.
    const std::span<Slot> slots = slots_;
    const unsigned bits = slot_bits_;
    const auto count_at = [&](Slot& slot) {
      if (++slot.low_count == 0) ++high_counts_[slot.index];
      indices[i++] = slot.index;
    };
    while (i < ids.size()) {
      const std::int64_t later = ids[std::min(i + kPrefetchDistance, ids.size() - 1)];
      __builtin_prefetch(&slots[home_slot_of(later, bits)]);
      // Nearly all ids are in their home slot or the next. A branch on which would mispredict.
      const std::size_t home = home_slot_of(ids[i], bits);
      Slot& slot = slots[(home + (slots[home].id != ids[i] ? 1 : 0)) & (slots.size() - 1)];
      if (slot.id != ids[i] || slot.index < 0) break;
      count_at(slot);
    }
    if (i < ids.size()) count_at(find_or_insert(ids[i]));
  }
}

void IdCounts::add(IdCount more) {
  Slot& slot = find_or_insert(more.id);
  const auto sum = static_cast<std::uint64_t>(saturating_add(count_in(slot), more.count));
  slot.low_count = static_cast<std::uint32_t>(sum);
  high_counts_[slot.index] = static_cast<std::uint32_t>(sum >> 32U);
}

void IdCounts::reset_counts() {
  for (Slot& slot : slots_) slot.low_count = 0;
  std::ranges::fill(high_counts_, 0);
}

std::vector<IdCount> IdCounts::by_index() const {
  std::vector<IdCount> entries(size());
  for (const Slot& slot : slots_) {
    if (slot.index >= 0) entries[slot.index] = {slot.id, count_in(slot)};
  }
  return entries;
}

std::vector<IdCount> IdCounts::by_id() const {
  std::vector<IdCount> entries = by_index();
  std::ranges::sort(entries, [](const IdCount& a, const IdCount& b) { return a.id < b.id; });
  return entries;
}

std::int64_t IdCounts::count_in(const Slot& slot) const {
  return static_cast<std::int64_t>(std::uint64_t{high_counts_[slot.index]} << 32U | slot.low_count);
}

// The id's slot, or else the empty one where it belongs.
IdCounts::Slot& IdCounts::find(std::int64_t id) {
  std::size_t place = home_slot_of(id, slot_bits_);
  while (slots_[place].index >= 0 && slots_[place].id != id) {
    place = (place + 1) & (slots_.size() - 1);
  }
  return slots_[place];
}

IdCounts::Slot& IdCounts::find_or_insert(std::int64_t id) {
  if (Slot& slot = find(id); slot.index >= 0) return slot;
  if (size() == std::numeric_limits<std::int32_t>::max()) {
    throw InputError("a feature has more distinct ids than an item of a dataset can list",
                     "Fold them with num_embeddings.");
  }
  if (2 * size() >= count_of(slots_)) grow();
  Slot& slot = find(id);
  slot = {id, static_cast<std::int32_t>(size())};
  high_counts_.push_back(0);
  return slot;
}

// The ids go back in their first order, which gives the common ones their home slots.
void IdCounts::grow() {
  const std::vector<IdCount> entries = by_index();
  slots_ = std::vector<Slot>();
  slots_.resize(std::size_t{1} << ++slot_bits_);
  std::int32_t index = 0;
  for (const IdCount& entry : entries) {
    find(entry.id) = {entry.id, index++, static_cast<std::uint32_t>(entry.count)};
  }
}

}  // namespace shardsim::analysis
