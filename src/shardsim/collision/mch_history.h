#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/collision/mch_residents.h"

namespace shardsim::collision {

/// The distinct ids that an MCH shard has seen since its last round. Residents change only in a
/// round, so they are kept apart from the candidates and need no index: each knows its entry.
class History {
 public:
  struct Entry {
    std::int64_t id = 0;
    std::int64_t count = 0;
    std::int64_t time = 0;
    std::int64_t place = 0;  ///< A resident's position, or the row that a candidate reads.
  };

  [[nodiscard]] std::span<const Entry> residents() const {
    return std::span(residents_).first(resident_count_);
  }
  [[nodiscard]] std::span<Entry> candidates() {
    return std::span(candidates_).first(candidate_count_);
  }
  [[nodiscard]] std::span<const Entry> candidates() const {
    return std::span(candidates_).first(candidate_count_);
  }
  [[nodiscard]] std::int64_t size() const { return resident_count_ + candidate_count_; }
  [[nodiscard]] bool has(const Usage& resident) const {
    return resident.last_entry >= first_entry_;
  }

  /// Comes before that many calls of `add_resident` and of `add_candidate`.
  void make_room(std::int64_t resident_count, std::int64_t candidate_count) {
    if (resident_count_ + resident_count > count_of(residents_)) {
      residents_.resize(resident_count_ + resident_count);
    }
    if (candidate_count == 0) return;
    const std::int64_t room = candidate_count_ + candidate_count;
    if (room > count_of(candidates_)) candidates_.resize(room);
    index_.reserve(room, candidates_.data(), candidate_count_);
  }

  /// `seen.place` is the position of `resident`.
  void add_resident(Usage& resident, Entry seen) {
    // Masks, since a branch on whether this is a repeat would be unpredictable.
    const std::int64_t known = resident.last_entry - first_entry_;
    const std::int64_t is_new = known >> 63U;
    const std::int64_t at = (resident_count_ & is_new) | (known & ~is_new);
    resident_count_ -= is_new;
    resident.last_entry = first_entry_ + at;
    seen.count += residents_[at].count & ~is_new;
    residents_[at] = seen;
  }

  [[gnu::always_inline]] void prefetch_candidate(std::uint64_t hash) const {
    index_.prefetch(hash);
  }

  /// Returns its position among the candidates.
  [[gnu::always_inline]] std::int64_t add_candidate(std::uint64_t hash, Entry seen) {
    const std::int64_t next = candidate_count_;
    const std::int64_t at = index_.find_or_insert(hash, seen.id, candidates_.data(), next);
    if (at == next) {
      candidate_count_ = next + 1;
    } else {
      seen.count += candidates_[at].count;
    }
    candidates_[at] = seen;
    return at;
  }

  void clear() {
    first_entry_ += resident_count_;
    resident_count_ = 0;
    index_.clear(candidate_count_);
    candidate_count_ = 0;
  }

 private:
  /// Residents' entries are numbered on from round to round, so none has to forget its old one.
  std::int64_t first_entry_ = 0;
  std::int64_t resident_count_ = 0;
  std::int64_t candidate_count_ = 0;
  // Both have unused room at their ends.
  std::vector<Entry> residents_;
  std::vector<Entry> candidates_;
  TagIndex index_;
};

}  // namespace shardsim::collision
