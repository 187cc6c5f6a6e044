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

void IdCounts::index(std::span<const std::int64_t> ids, std::vector<std::uint32_t>& indices) {
  constexpr std::size_t kPrefetchDistance = 64;
  indices.resize(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    // These stay in registers until an id is not found at once, which may grow the table.
    const std::span<const Slot> slots = slots_;
    const unsigned bits = slot_bits_;
    for (; i < ids.size(); ++i) {
      const std::int64_t later = ids[std::min(i + kPrefetchDistance, ids.size() - 1)];
      __builtin_prefetch(&slots[home_slot_of(later, bits)]);
      // Nearly all ids are in their home slot or the next. A branch on which would mispredict.
      const std::size_t home = home_slot_of(ids[i], bits);
      const Slot& slot = slots[(home + (slots[home].id != ids[i] ? 1 : 0)) & (slots.size() - 1)];
      if (slot.id != ids[i] || slot.index < 0) break;
      indices[i] = slot.index;
    }
    if (i < ids.size()) indices[i] = find_or_insert(ids[i]);
  }
}

void IdCounts::count(std::span<const std::int64_t> ids, std::vector<std::uint32_t>& indices) {
  index(ids, indices);
  for (const std::uint32_t index : indices) ++counts_[index];
}

void IdCounts::add(IdCount more) {
  const std::int32_t index = find_or_insert(more.id);
  counts_[index] = saturating_add(counts_[index], more.count);
}

void IdCounts::reset_counts() { std::ranges::fill(counts_, 0); }

std::vector<IdCount> IdCounts::by_index() const {
  std::vector<IdCount> entries(size());
  for (const Slot& slot : slots_) {
    if (slot.index >= 0) entries[slot.index] = {slot.id, counts_[slot.index]};
  }
  return entries;
}

std::vector<IdCount> IdCounts::by_id() const {
  std::vector<IdCount> entries = by_index();
  std::erase_if(entries, [](const IdCount& entry) { return entry.count == 0; });
  std::ranges::sort(entries, [](const IdCount& a, const IdCount& b) { return a.id < b.id; });
  return entries;
}

// The id's slot, or else the empty one where it belongs.
IdCounts::Slot& IdCounts::find(std::int64_t id) {
  std::size_t place = home_slot_of(id, slot_bits_);
  while (slots_[place].index >= 0 && slots_[place].id != id) {
    place = (place + 1) & (slots_.size() - 1);
  }
  return slots_[place];
}

std::int32_t IdCounts::find_or_insert(std::int64_t id) {
  if (const Slot& slot = find(id); slot.index >= 0) return slot.index;
  if (size() == std::numeric_limits<std::int32_t>::max()) {
    throw InputError("a feature has more distinct ids than an item of a dataset can list",
                     "Fold them with num_embeddings.");
  }
  if (2 * size() >= count_of(slots_)) grow();
  Slot& slot = find(id);
  slot = {id, static_cast<std::int32_t>(size())};
  counts_.push_back(0);
  return slot.index;
}

// The ids go back in their first order, which gives the common ones their home slots.
void IdCounts::grow() {
  const std::vector<IdCount> entries = by_index();
  slots_ = std::vector<Slot>();
  slots_.resize(std::size_t{1} << ++slot_bits_);
  std::int32_t index = 0;
  for (const IdCount& entry : entries) find(entry.id) = {entry.id, index++};
}

}  // namespace shardsim::analysis
