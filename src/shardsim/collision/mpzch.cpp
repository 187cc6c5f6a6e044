// MPZCH: an open-addressing table whose slots are the rows. An id takes a slot of its window when
// it is first seen, and keeps it until it has expired and another id needs it.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <utility>

#include "shardsim/collision/collision.h"
#include "shardsim/collision/collision_index.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/plan/routing.h"

namespace shardsim::collision {
namespace {

/// A WindowRule that refuses the ids of other shards.
class WindowFinder {
 public:
  WindowFinder(const ManagedCollisionConfig& config, const TablePlan& plan, const Shard& shard)
      : rule_(window_rule_of(config, plan, shard)) {}

  [[nodiscard]] bool owns(std::int64_t id) const {
    return rule_.buckets.contains(rule_.bucket_of_id(id));
  }

  [[nodiscard]] Window window_of(std::int64_t id) const {
    const std::int64_t bucket = rule_.bucket_of_id(id);
    if (!rule_.buckets.contains(bucket)) {
      throw ShapeError(fmt::format("id {} of bucket {} reached the shard of buckets [{}, {})", id,
                                   bucket, rule_.buckets.begin, rule_.buckets.end));
    }
    return rule_.window_of(id, bucket);
  }

  [[nodiscard]] const WindowRule& rule() const { return rule_; }

 private:
  WindowRule rule_;
};

/// The occupied slots. They are kept in small pages made on first use, so that memory follows the
/// residents and a probe still reads its neighbours in sequence.
class SlotTable {
 public:
  /// The id's row, or kNoRow.
  [[nodiscard]] std::int64_t row_of(std::int64_t id) const { return rows_.find(id); }
  void prefetch(std::int64_t id) const { rows_.prefetch(id); }
  [[nodiscard]] std::int64_t resident_count() const { return rows_.size(); }

  /// The first slot of the window that is empty or, if `or_expired`, has expired; or kNoRow.
  [[nodiscard]] std::int64_t first_free(const Window& window, bool or_expired,
                                        std::int64_t now) const {
    return walk(window,
                [&](std::int64_t, std::int64_t expiry) { return or_expired && expiry < now; });
  }

  /// The first empty slot of the window, or else the first that expired longest ago; or kNoRow.
  [[nodiscard]] std::int64_t empty_or_oldest(const Window& window, std::int64_t now) const {
    std::int64_t oldest = kNoRow;
    std::int64_t oldest_expiry = now;
    const std::int64_t empty = walk(window, [&](std::int64_t row, std::int64_t expiry) {
      if (expiry < oldest_expiry) {
        oldest = row;
        oldest_expiry = expiry;
      }
      return false;
    });
    return empty != kNoRow ? empty : oldest;
  }

  /// Gives `row` to an id that has none, and returns the id that this evicts, if any.
  std::optional<std::int64_t> assign(std::int64_t row, std::int64_t id, std::int64_t expiry) {
    const std::int64_t position = page_index_.insert(row / kPageSize, count_of(pages_));
    if (position == count_of(pages_)) pages_.push_back({.first_row = row - row % kPageSize});
    Page& page = pages_[position];
    const std::int64_t slot = row % kPageSize;
    std::optional<std::int64_t> evicted;
    if (std::exchange(page.occupied[slot], true)) {
      evicted = page.ids[slot];
      rows_.erase(page.ids[slot]);
    }
    page.ids[slot] = id;
    page.expiries[slot] = expiry;
    rows_.insert(id, row);
    return evicted;
  }

  /// Requires an occupied row.
  void extend(std::int64_t row, std::int64_t expiry) {
    std::int64_t& held = pages_[page_index_.find(row / kPageSize)].expiries[row % kPageSize];
    held = std::max(held, expiry);
  }

  [[nodiscard]] std::vector<Resident> residents() const {
    std::vector<Resident> list;
    for (const Page& page : pages_) {
      for (std::int64_t slot = 0; slot < kPageSize; ++slot) {
        if (!page.occupied[slot]) continue;
        list.push_back({page.ids[slot], page.first_row + slot, 0, page.expiries[slot]});
      }
    }
    std::ranges::sort(list, {}, &Resident::id);
    return list;
  }

 private:
  static_assert(PositionIndex::kAbsent == kNoRow);
  static constexpr std::int64_t kPageSize = 32;

  struct Page {
    std::int64_t first_row = 0;
    std::array<bool, kPageSize> occupied{};
    std::array<std::int64_t, kPageSize> expiries{};
    std::array<std::int64_t, kPageSize> ids{};
  };

  [[nodiscard]] const Page* page_of(std::int64_t row) const {
    const std::int64_t position = page_index_.find(row / kPageSize);
    return position == PositionIndex::kAbsent ? nullptr : &pages_[position];
  }

  /// The first slot that is empty or for which stop(row, expiry) holds; or kNoRow.
  template <typename Stop>
  [[nodiscard]] std::int64_t walk(const Window& window, Stop stop) const {
    std::int64_t row = window.start;
    for (std::int64_t left = window.length; left > 0;) {
      const Page* page = page_of(row);
      if (page == nullptr) return row;
      const std::int64_t end =
          std::min({page->first_row + kPageSize, window.range.end, row + left});
      for (left -= end - row; row < end; ++row) {
        const std::int64_t slot = row - page->first_row;
        if (!page->occupied[slot] || stop(row, page->expiries[slot])) return row;
      }
      if (row == window.range.end) row = window.range.begin;
    }
    return kNoRow;
  }

  std::vector<Page> pages_;
  PositionIndex page_index_;
  PositionIndex rows_;  ///< By id. An id only ever sits in its window, so a hit needs no probe.
};

class Mpzch final : public Remapper {
 public:
  Mpzch(std::uint64_t seed, const TableConfig& table, const TablePlan& plan, const Shard& shard)
      : seed_(seed),
        table_name_(table.name),
        config_(table.managed_collision.value()),
        access_(table),
        slot_count_(shard.rows.size()),
        windows_(config_, plan, shard) {}

  std::vector<std::int64_t> remap(const StepInfo& step, std::span<const RemapRun> runs) override {
    access_.check(runs);
    std::vector<std::int64_t> evicted;
    counts_ = {};
    new_rows_.clear();
    for (const RemapRun& run : runs) {
      if (!access_.allows(step, run)) continue;
      const std::int64_t expiry = expiry_of(run.feature_index, step.clock);
      map_run(run, [&](std::int64_t id) { return touch(id, step.clock, expiry, evicted); });
    }
    for (const RemapRun& run : runs) {
      if (!access_.allows(step, run)) map_run(run, [&](std::int64_t id) { return look_up(id); });
    }
    counts_.evictions = count_of(evicted);
    counts_.empty_slots = slot_count_ - slots_.resident_count();
    // They are distinct already: a slot that was just taken cannot expire within the step.
    std::ranges::sort(evicted);
    return evicted;
  }

  [[nodiscard]] ResidentChanges take_changes() override { return changes_.take(*this); }
  [[nodiscard]] RemapCounts last_counts() const override { return counts_; }
  [[nodiscard]] std::int64_t slot_count() const override { return slot_count_; }
  [[nodiscard]] std::int64_t step_count() const override { return 0; }
  [[nodiscard]] std::vector<Resident> residents() const override { return slots_.residents(); }
  [[nodiscard]] RemapperState export_state() const override { return {.residents = residents()}; }

  void import_state(const RemapperState& state) override {
    if (state.step_count != 0 || !state.history.empty()) {
      throw bad_state(table_name_, "it has MCH's step count or history, but the table is MPZCH");
    }
    SlotTable slots;
    for (const Resident& resident : state.residents) {
      if (!windows_.owns(resident.id) || !windows_.window_of(resident.id).contains(resident.row)) {
        throw bad_state(table_name_, fmt::format("id {} is at row {}, outside its window",
                                                 resident.id, resident.row));
      }
      if (slots.row_of(resident.id) != kNoRow ||
          slots.assign(resident.row, resident.id, resident.time)) {
        throw bad_state(table_name_, fmt::format("id {} or its row {} is listed twice", resident.id,
                                                 resident.row));
      }
    }
    slots_ = std::move(slots);
    changes_ = {};
  }

 private:
  template <typename RowOf>
  void map_run(const RemapRun& run, RowOf row_of) {
    const std::int64_t count = count_of(run.ids);
    for (std::int64_t i = 0; i < count; ++i) {
      if (i + kPrefetchDistance < count) slots_.prefetch(run.ids[i + kPrefetchDistance]);
      occurrences_ = run.occurrences(i);
      counts_.ids += occurrences_;
      run.rows[i] = row_of(run.ids[i]);
    }
  }

  [[nodiscard]] std::int64_t expiry_of(std::int32_t feature_index, std::int64_t now) const {
    if (config_.eviction_policy == EvictionPolicy::None) return 0;
    return saturating_add(now, config_.eviction_policy == EvictionPolicy::PerFeatureTtl
                                   ? config_.per_feature_ttl.at(feature_index)
                                   : config_.single_ttl);
  }

  std::int64_t found_at(std::int64_t row) {
    if (new_rows_.find(row) == PositionIndex::kAbsent) counts_.hits += occurrences_;
    return row;
  }

  std::int64_t missed(const Window& window) {
    counts_.misses += occurrences_;
    return windows_.rule().miss_row(window);
  }

  std::int64_t look_up(std::int64_t id) {
    const std::int64_t row = slots_.row_of(id);
    return row != kNoRow ? found_at(row) : missed(windows_.window_of(id));
  }

  std::int64_t touch(std::int64_t id, std::int64_t now, std::int64_t expiry,
                     std::vector<std::int64_t>& evicted) {
    const bool expires = config_.eviction_policy != EvictionPolicy::None;
    if (const std::int64_t row = slots_.row_of(id); row != kNoRow) {
      if (expires) slots_.extend(row, expiry);
      return found_at(row);
    }
    const Window window = windows_.window_of(id);
    if (config_.opt_in_prob >= 0 && admission_draw(seed_, now, id) * 100 >= config_.opt_in_prob) {
      return missed(window);
    }
    const std::int64_t row = config_.eviction_policy == EvictionPolicy::Lru
                                 ? slots_.empty_or_oldest(window, now)
                                 : slots_.first_free(window, expires, now);
    if (row == kNoRow) return missed(window);
    if (const auto old_owner = slots_.assign(row, id, expiry)) {
      changes_.note(*old_owner, kNoRow);
      evicted.push_back(row);
    } else {
      ++counts_.inserts;
    }
    changes_.note(id, row);
    new_rows_.insert(row, 0);
    return row;
  }

  std::uint64_t seed_;
  std::string table_name_;
  ManagedCollisionConfig config_;
  WriteAccess access_;
  std::int64_t slot_count_;
  WindowFinder windows_;
  SlotTable slots_;

  ChangeLog changes_;
  RemapCounts counts_;
  std::int64_t occurrences_ = 1;  ///< Of the id that is being mapped.
  PositionIndex new_rows_;        ///< Those given out in this step.
};

/// The local rows if every resident can keep its global row, as when only the buckets' owners have
/// changed; otherwise none.
std::vector<std::int64_t> unmoved_rows(const WindowFinder& windows, const Shard& shard,
                                       std::span<const Resident> residents) {
  std::vector<std::int64_t> rows;
  PositionIndex taken;
  for (const Resident& resident : residents) {
    if (!shard.rows.contains(resident.row)) return {};
    const std::int64_t row = to_underlying(local_row_of(GlobalRow{resident.row}, shard.rows));
    if (!windows.window_of(resident.id).contains(row)) return {};
    if (taken.insert(row, count_of(rows)) != count_of(rows)) return {};
    rows.push_back(row);
  }
  return rows;
}

}  // namespace

std::unique_ptr<Remapper> make_mpzch(std::uint64_t seed, const TableConfig& table,
                                     const TablePlan& plan, const Shard& shard) {
  return std::make_unique<Mpzch>(seed, table, plan, shard);
}

std::vector<std::int64_t> fit_mpzch(const TableConfig& table, const TablePlan& plan,
                                    const Shard& shard, std::span<const Resident> residents) {
  const WindowFinder windows(table.managed_collision.value(), plan, shard);
  std::vector<std::int64_t> rows = unmoved_rows(windows, shard, residents);
  if (!rows.empty()) return rows;

  std::vector<std::size_t> order(residents.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return residents[a].time > residents[b].time;
  });
  rows.resize(residents.size());
  SlotTable slots;
  for (const std::size_t i : order) {
    rows[i] = slots.first_free(windows.window_of(residents[i].id), false, 0);
    if (rows[i] != kNoRow) slots.assign(rows[i], residents[i].id, residents[i].time);
  }
  return rows;
}

}  // namespace shardsim::collision
