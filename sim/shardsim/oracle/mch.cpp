#include <algorithm>
#include <cmath>
#include <utility>

#include "shardsim/core/hash.h"
#include "shardsim/core/random.h"
#include "shardsim/oracle/collision.h"

// Sorted ZCH. A round ranks the table's entries (residents by id, then empty slots by row) followed
// by the candidates, stably and by descending score. The last slot is reserved, and takes no part.
//
// Empty slots all score alike, so the highest of them are always the first to go, and those left
// are rows 0 to some n − 1. A round therefore lists only as many as it has candidates.
namespace shardsim::sim::oracle {
namespace {

class MchModel final : public CollisionModel {
 public:
  MchModel(ManagedCollisionConfig config, std::uint64_t seed, std::int64_t slot_count,
           std::int64_t row_count)
      : config_(std::move(config)),
        draws_(Random(seed).at(Purpose::Admission)),
        slot_count_(slot_count),
        row_count_(row_count),
        empty_count_(std::max<std::int64_t>(slot_count - 1, 0)) {}

  Admissions train(std::span<const WrittenId> ids, std::int64_t /*clock*/) override {
    ++time_;
    if (std::isinf(history_capacity_) && config_.history == CollisionHistory::FirstBatch) {
      history_capacity_ = std::floor(1.25 * static_cast<double>(config_.eviction_interval) *
                                     static_cast<double>(ids.size()));
    }
    for (const WrittenId& written : ids) {
      if (static_cast<double>(history_size_) >= history_capacity_) break;
      Resident& seen = history_[written.id];
      seen = {.id = written.id, .row = kNoRow, .count = seen.count + 1, .time = time_};
      ++history_size_;
    }
    if (time_ % config_.eviction_interval != 0) return {};
    Admissions admissions = swap_in(take_candidates());
    history_.clear();
    history_size_ = 0;
    return admissions;
  }

  [[nodiscard]] std::int64_t spare_row_count() const override {
    return row_count_ - std::max<std::int64_t>(slot_count_ - 1, 0);
  }

  [[nodiscard]] std::int64_t fallback_row(std::int64_t id) const override {
    const auto fallback_count = static_cast<std::uint64_t>(row_count_ - slot_count_);
    if (fallback_count == 0) return slot_count_ - 1;
    return slot_count_ + static_cast<std::int64_t>(hash_id(id, kFallbackHashSeed) % fallback_count);
  }

  [[nodiscard]] std::int64_t step_count() const override { return time_; }

  [[nodiscard]] CollisionState state() const override {
    return {listed(residents_), time_, listed(history_),
            history_capacity_ < 0x1p62 ? static_cast<std::int64_t>(history_capacity_) : -1};
  }

  void restore(const CollisionState& state) override {
    time_ = state.step_count;
    for (const Resident& resident : state.residents) residents_[resident.id] = resident;
    empty_count_ -= count_of(residents_);
    for (const Resident& seen : state.history) {
      history_[seen.id] = seen;
      history_size_ += seen.count;
    }
    if (config_.history == CollisionHistory::FirstBatch && state.history_capacity >= 0) {
      history_capacity_ = static_cast<double>(state.history_capacity);
    }
  }

  std::map<std::int64_t, std::int64_t> fit(const CollisionState& arriving) override {
    time_ = arriving.step_count;
    std::vector<Resident> kept = arriving.residents;
    std::ranges::stable_sort(kept, std::greater{}, [&](const Resident& resident) {
      return entry_of(Role::Occupied, resident).score;
    });
    kept.resize(std::min(count_of(kept), empty_count_));
    std::ranges::sort(kept, {}, &Resident::row);
    std::map<std::int64_t, std::int64_t> rows;
    std::int64_t row = empty_count_ - count_of(kept);
    for (const Resident& resident : kept) rows[resident.id] = row++;
    return rows;
  }

 private:
  enum class Role : std::uint8_t { Occupied, Empty, Candidate };

  struct Entry {
    Role role;
    Resident resident;
    double score;
  };

  [[nodiscard]] bool passes_filter(const Resident& seen) const {
    const auto count = static_cast<double>(seen.count);
    const double mean = static_cast<double>(history_size_) / static_cast<double>(history_.size());
    if (config_.filter == AdmissionFilter::Average) return count > mean;
    if (config_.filter == AdmissionFilter::Dynamic) return count > config_.filter_threshold * mean;
    if (config_.filter == AdmissionFilter::None) return true;
    return draws_.at(time_).at(seen.id).unit() <
           1 - std::pow(1 - config_.filter_probability, count);
  }

  /// Credits the residents with their history, and returns the other ids, most frequent first.
  std::vector<Resident> take_candidates() {
    std::vector<Resident> candidates;
    for (const auto& [id, seen] : history_) {
      if (!passes_filter(seen)) continue;
      const auto resident = residents_.find(id);
      if (resident == residents_.end()) {
        candidates.push_back(seen);
      } else {
        resident->second.count += seen.count;
        resident->second.time = seen.time;
      }
    }
    std::ranges::stable_sort(candidates, std::greater{}, &Resident::count);
    return candidates;
  }

  [[nodiscard]] Entry entry_of(Role role, const Resident& resident) const {
    if (config_.eviction_policy == EvictionPolicy::Lfu) {
      return {role, resident, static_cast<double>(resident.count)};
    }
    const auto age = static_cast<double>(time_ - resident.time + 1);
    const auto decay = static_cast<float>(std::pow(age, double{config_.decay_exponent}));
    const bool lru = config_.eviction_policy == EvictionPolicy::Lru;
    return {role, resident, lru ? -decay : static_cast<float>(resident.count) / decay};
  }

  [[nodiscard]] std::vector<Entry> ranked(const std::vector<Resident>& candidates) const {
    std::vector<Entry> entries;
    entries.reserve(residents_.size() + 2 * candidates.size());
    for (const auto& [id, resident] : residents_) {
      entries.push_back(entry_of(Role::Occupied, resident));
    }
    const std::int64_t first_empty = std::max<std::int64_t>(empty_count_ - count_of(candidates), 0);
    for (std::int64_t row = first_empty; row < empty_count_; ++row) {
      entries.push_back(entry_of(Role::Empty, {.row = row}));
    }
    for (const Resident& candidate : candidates) {
      entries.push_back(entry_of(Role::Candidate, candidate));
    }
    std::ranges::stable_sort(entries, std::greater{}, &Entry::score);
    return entries;
  }

  Admissions swap_in(const std::vector<Resident>& candidates) {
    const std::vector<Entry> entries = ranked(candidates);
    const std::size_t kept_count = entries.size() - candidates.size();
    Admissions admissions{.open = true};
    std::size_t winner = 0;
    for (std::size_t place = kept_count; place < entries.size(); ++place) {
      const Entry& loser = entries[place];
      if (loser.role == Role::Candidate) continue;
      if (loser.role == Role::Empty) {
        --empty_count_;
      } else {
        residents_.erase(loser.resident.id);
        admissions.evicted_rows.push_back(loser.resident.row);
      }
      while (entries[winner].role != Role::Candidate) ++winner;
      Resident admitted = entries[winner++].resident;
      admitted.row = loser.resident.row;
      residents_[admitted.id] = admitted;
      admissions.reset_rows.push_back(admitted.row);
    }
    std::ranges::sort(admissions.reset_rows);
    return admissions;
  }

  ManagedCollisionConfig config_;
  Random draws_;
  std::int64_t slot_count_;
  std::int64_t row_count_;
  std::int64_t empty_count_;
  std::int64_t time_ = 0;
  std::map<std::int64_t, Resident> history_;
  std::int64_t history_size_ = 0;
  double history_capacity_ = HUGE_VAL;
};

}  // namespace

std::unique_ptr<CollisionModel> make_mch_model(const ManagedCollisionConfig& config,
                                               std::uint64_t seed, std::int64_t slot_count,
                                               std::int64_t row_count) {
  return std::make_unique<MchModel>(config, seed, slot_count, row_count);
}

}  // namespace shardsim::sim::oracle
