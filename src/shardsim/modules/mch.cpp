// MCH: ids are counted as they pass, and every few steps an eviction round gives the slots to those
// that the policy scores best.
//
// A round fills the highest free rows and never frees one, so the residents always hold the rows
// just below the reserved last slot. They are stored from there downwards, and a free slot takes no
// memory.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "shardsim/modules/collision.h"
#include "shardsim/modules/collision_index.h"
#include "shardsim/modules/mch_ranking.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::collision {
namespace {

/// More steps or occurrences than any run has, and few enough that sums of them cannot overflow.
constexpr std::int64_t kMaxTally = std::int64_t{1} << 61;

std::int64_t resident_capacity(const Shard& shard) {
  return std::max<std::int64_t>(shard.zch_slots.size() - 1, 0);
}

void require_possible_step(const std::string& table, std::int64_t step_count) {
  if (step_count >= 0 && step_count <= kMaxTally) return;
  throw bad_state(table, fmt::format("the step count is {}", step_count));
}

void require_possible_usage(const std::string& table, const Usage& usage, std::int64_t step_count) {
  if (usage.count >= 1 && usage.count <= kMaxTally && usage.time >= 1 && usage.time <= step_count) {
    return;
  }
  throw bad_state(table, fmt::format("id {} was seen {} times, last at step {} of {}", usage.id,
                                     usage.count, usage.time, step_count));
}

/// floor(1.25 × interval × id_count), or the largest count if that is more.
std::int64_t first_batch_capacity(std::int64_t interval, std::int64_t id_count) {
  std::int64_t ids = 0;
  if (__builtin_mul_overflow(interval, id_count, &ids)) {
    return std::numeric_limits<std::int64_t>::max();
  }
  return saturating_add(ids, ids / 4);
}

class Mch final : public Remapper {
 public:
  Mch(std::uint64_t seed, const TableConfig& table, const Shard& shard)
      : seed_(seed),
        table_name_(table.name),
        config_(table.managed_collision.value()),
        access_(table),
        slot_count_(shard.zch_slots.size()),
        capacity_(resident_capacity(shard)),
        fallback_(fallback_rule_of(shard)),
        ranking_(config_) {}

  std::vector<std::int64_t> remap(const StepInfo& step, std::span<const RemapRun> runs) override {
    access_.check(runs);
    std::vector<std::int64_t> reset_rows;
    std::int64_t recorded_count = 0;
    bool round_due = false;
    const std::int64_t old_resident_count = count_of(residents_);
    if (step.training) {
      ++step_count_;
      recorded_count = record(step, runs);
      round_due = step_count_ % config_.eviction_interval == 0;
      if (round_due) reset_rows = run_round();
    }
    for (const RemapRun& run : runs) {
      const std::int64_t recorded =
          access_.allows(step, run) ? std::min(recorded_count, count_of(run.ids)) : 0;
      recorded_count -= recorded;
      for (std::int64_t& row : run.rows.first(recorded)) row = history_[row].row;
      look_up(run.ids.subspan(recorded), run.rows.subspan(recorded));
    }
    if (round_due) clear_history();
    count_step(runs, reset_rows, count_of(residents_) - old_resident_count);
    return reset_rows;
  }

  [[nodiscard]] ResidentChanges take_changes() override { return changes_.take(*this); }
  [[nodiscard]] RemapCounts last_counts() const override { return counts_; }
  [[nodiscard]] std::int64_t slot_count() const override { return slot_count_; }
  [[nodiscard]] std::int64_t step_count() const override { return step_count_; }

  [[nodiscard]] std::vector<Resident> residents() const override {
    std::vector<Resident> list;
    list.reserve(residents_.size());
    for (const Usage& usage : residents_) {
      list.push_back({usage.id, mirror(count_of(list)), usage.count, usage.time});
    }
    std::ranges::sort(list, {}, &Resident::id);
    return list;
  }

  [[nodiscard]] RemapperState export_state() const override {
    RemapperState state{residents(), step_count_, {}, history_capacity_};
    state.history.reserve(history_.size());
    for (const Seen& seen : history_) {
      state.history.push_back({seen.usage.id, seen.usage.count, seen.usage.time});
    }
    std::ranges::sort(state.history, {}, &PendingId::id);
    return state;
  }

  void import_state(const RemapperState& state) override {
    require_possible_step(table_name_, state.step_count);
    Mch imported = *this;
    imported.changes_ = {};
    imported.step_count_ = state.step_count;
    imported.import_residents(state.residents);
    imported.import_history(state);
    *this = std::move(imported);
  }

 private:
  /// A distinct id of the history. Residents change only in a round, so its row is looked up once.
  struct Seen {
    Usage usage;
    std::int64_t row = kNoRow;
  };

  /// The row of a position in `residents_`, and the position of a row.
  [[nodiscard]] std::int64_t mirror(std::int64_t place) const { return capacity_ - 1 - place; }

  /// Whether an id that was given this row is resident.
  [[nodiscard]] bool is_owned(std::int64_t row) const { return row != kNoRow && row < capacity_; }
  [[nodiscard]] bool is_resident(const Seen& seen) const { return is_owned(seen.row); }

  [[nodiscard]] std::int64_t row_of(std::int64_t id) const {
    const std::int64_t position = resident_index_.find(id);
    return position == PositionIndex::kAbsent ? fallback_.miss_row(id) : mirror(position);
  }

  void look_up(std::span<const std::int64_t> ids, std::span<std::int64_t> rows) const {
    for (std::int64_t i = 0; i < count_of(ids); ++i) {
      if (i + kPrefetchDistance < count_of(ids))
        resident_index_.prefetch(ids[i + kPrefetchDistance]);
      rows[i] = row_of(ids[i]);
    }
  }

  [[nodiscard]] std::int64_t history_room(std::int64_t id_count) {
    if (config_.history == CollisionHistory::All) return id_count;
    if (history_capacity_ < 0) {
      history_capacity_ = first_batch_capacity(config_.eviction_interval, id_count);
    }
    return std::clamp<std::int64_t>(history_capacity_ - occurrence_count_, 0, id_count);
  }

  /// Adds the leading writable ids to the history, as far as it has room, and returns how many. The
  /// row of each is left holding its position in the history.
  std::int64_t record(const StepInfo& step, std::span<const RemapRun> runs) {
    std::int64_t id_count = 0;
    for (const RemapRun& run : runs) id_count += access_.allows(step, run) ? count_of(run.ids) : 0;
    const std::int64_t recorded_count = history_room(id_count);
    const std::int64_t first_new = count_of(history_);
    std::int64_t room = recorded_count;
    for (const RemapRun& run : runs) {
      if (!access_.allows(step, run)) continue;
      const std::int64_t count = std::min(room, count_of(run.ids));
      SHARDSIM_ASSERT(run.repeats.empty() || config_.history == CollisionHistory::All);
      tally(run, count);
      room -= count;
    }
    for (std::int64_t i = first_new; i < count_of(history_); ++i) {
      if (i + kPrefetchDistance < count_of(history_)) {
        resident_index_.prefetch(history_[i + kPrefetchDistance].usage.id);
      }
      history_[i].row = row_of(history_[i].usage.id);
    }
    return recorded_count;
  }

  void tally(const RemapRun& run, std::int64_t count) {
    const std::span<const std::int64_t> ids = run.ids.first(count);
    for (std::int64_t i = 0; i < count_of(ids); ++i) {
      if (i + kPrefetchDistance < count_of(ids))
        history_index_.prefetch(ids[i + kPrefetchDistance]);
      const std::int64_t position = history_index_.insert(ids[i], count_of(history_));
      if (position == count_of(history_)) history_.push_back({.usage = {.id = ids[i]}});
      Usage& usage = history_[position].usage;
      usage.count += run.occurrences(i);
      occurrence_count_ += run.occurrences(i);
      usage.time = step_count_;
      run.rows[i] = position;
    }
  }

  [[nodiscard]] bool passes_filter(const Usage& usage, double mean_count) const {
    const auto count = static_cast<double>(usage.count);
    switch (config_.filter) {
      case AdmissionFilter::None:
        return true;
      case AdmissionFilter::Average:
        return count > mean_count;
      case AdmissionFilter::Dynamic:
        return count > config_.filter_threshold * mean_count;
      case AdmissionFilter::Probabilistic:
        break;
    }
    return admission_draw(seed_, step_count_, usage.id) <
           1 - std::pow(1 - config_.filter_probability, count);
  }

  /// Returns the rows that have new owners, and brings the history's rows up to date.
  std::vector<std::int64_t> run_round() {
    if (history_.empty()) return {};
    const double mean_count =
        static_cast<double>(occurrence_count_) / static_cast<double>(history_.size());
    for (std::int64_t position = 0; position < count_of(history_); ++position) {
      if (const std::int64_t ahead = position + kPrefetchDistance;
          ahead < count_of(history_) && is_resident(history_[ahead])) {
        __builtin_prefetch(&residents_[mirror(history_[ahead].row)]);
      }
      const Seen& seen = history_[position];
      if (!passes_filter(seen.usage, mean_count)) continue;
      if (is_resident(seen)) {
        Usage& resident = residents_[mirror(seen.row)];
        resident.count += seen.usage.count;
        resident.time = seen.usage.time;
      } else {
        ranking_.add_candidate(seen.usage, position, step_count_);
      }
    }
    return admit(ranking_.decide(residents_, capacity_ - count_of(residents_), step_count_));
  }

  std::vector<std::int64_t> admit(const RoundResult& result) {
    std::vector<std::int64_t> rows;
    rows.reserve(result.winners.size());
    for (std::int64_t k = 0; k < count_of(result.losers); ++k) {
      if (k + kPrefetchDistance < count_of(result.losers)) {
        resident_index_.prefetch(result.losers[k + kPrefetchDistance].id);
        history_index_.prefetch(result.losers[k + kPrefetchDistance].id);
      }
      const Contender& loser = result.losers[k];
      resident_index_.erase(loser.id);
      const std::int64_t seen = history_index_.find(loser.id);
      if (seen != PositionIndex::kAbsent) history_[seen].row = fallback_.miss_row(loser.id);
      changes_.note(loser.id, kNoRow);
      rows.push_back(mirror(loser.position));
    }
    residents_.resize(residents_.size() + result.winners.size() - result.losers.size());
    for (std::int64_t row = mirror(count_of(residents_) - 1);
         rows.size() < result.winners.size();) {
      rows.push_back(row++);
    }
    for (std::int64_t k = 0; k < count_of(rows); ++k) {
      if (const std::int64_t ahead = k + kPrefetchDistance; ahead < count_of(rows)) {
        resident_index_.prefetch(result.winners[ahead].id);
        __builtin_prefetch(&history_[result.winners[ahead].position]);
        __builtin_prefetch(&residents_[mirror(rows[ahead])]);
      }
      Seen& winner = history_[result.winners[k].position];
      winner.row = rows[k];
      changes_.note(winner.usage.id, rows[k]);
      residents_[mirror(rows[k])] = winner.usage;
      resident_index_.insert(winner.usage.id, mirror(rows[k]));
    }
    return rows;
  }

  void count_step(std::span<const RemapRun> runs, std::span<const std::int64_t> new_rows,
                  std::int64_t insert_count) {
    counts_ = {.inserts = insert_count,
               .evictions = count_of(new_rows) - insert_count,
               .empty_slots = capacity_ - count_of(residents_)};
    is_new_.resize(residents_.size());
    for (const std::int64_t row : new_rows) is_new_[mirror(row)] = true;
    for (const RemapRun& run : runs) {
      for (std::int64_t i = 0; i < count_of(run.rows); ++i) {
        const std::int64_t row = run.rows[i];
        counts_.ids += run.occurrences(i);
        if (!is_owned(row)) {
          counts_.misses += run.occurrences(i);
        } else if (new_rows.empty() || !is_new_[mirror(row)]) {
          counts_.hits += run.occurrences(i);
        }
      }
    }
    for (const std::int64_t row : new_rows) is_new_[mirror(row)] = false;
  }

  void clear_history() {
    history_.clear();
    history_index_.clear();
    occurrence_count_ = 0;
  }

  void import_residents(const std::vector<Resident>& residents) {
    const Range held{capacity_ - count_of(residents), capacity_};
    if (held.begin < 0) {
      throw bad_state(table_name_, fmt::format("{} residents are in a shard with room for {}",
                                               residents.size(), capacity_));
    }
    residents_.assign(residents.size(), {});
    resident_index_ = {};
    for (const Resident& resident : residents) {
      const Usage usage{resident.id, resident.count, resident.time};
      require_possible_usage(table_name_, usage, step_count_);
      if (!held.contains(resident.row) || residents_[mirror(resident.row)].count > 0 ||
          resident_index_.insert(resident.id, mirror(resident.row)) != mirror(resident.row)) {
        throw bad_state(table_name_,
                        fmt::format("id {} is at row {}, but rows {} to {} must hold distinct ids",
                                    resident.id, resident.row, held.begin, held.end - 1));
      }
      residents_[mirror(resident.row)] = usage;
    }
  }

  void import_history(const RemapperState& state) {
    clear_history();
    history_capacity_ = config_.history == CollisionHistory::All ? -1 : state.history_capacity;
    for (const PendingId& pending : state.history) {
      const Usage usage{pending.id, pending.count, pending.time};
      require_possible_usage(table_name_, usage, step_count_);
      if (history_index_.insert(pending.id, count_of(history_)) != count_of(history_)) {
        throw bad_state(table_name_, fmt::format("id {} is in the history twice", pending.id));
      }
      history_.push_back({usage, row_of(pending.id)});
      occurrence_count_ = std::min(occurrence_count_ + pending.count, kMaxTally);
    }
  }

  std::uint64_t seed_;
  std::string table_name_;
  ManagedCollisionConfig config_;
  WriteAccess access_;
  std::int64_t slot_count_;
  std::int64_t capacity_;
  FallbackRule fallback_;
  Ranking ranking_;

  std::int64_t step_count_ = 0;
  std::vector<Usage> residents_;
  PositionIndex resident_index_;
  std::vector<Seen> history_;
  PositionIndex history_index_;
  std::int64_t occurrence_count_ = 0;  ///< In the history, with repeats.
  std::int64_t history_capacity_ = -1;

  ChangeLog changes_;
  RemapCounts counts_;
  std::vector<bool> is_new_;  ///< By position in `residents_`; all false between steps.
};

}  // namespace

std::unique_ptr<Remapper> make_mch(std::uint64_t seed, const TableConfig& table,
                                   const Shard& shard) {
  return std::make_unique<Mch>(seed, table, shard);
}

std::vector<std::int64_t> fit_mch(const TableConfig& table, const Shard& shard,
                                  std::span<const Resident> residents, std::int64_t step_count) {
  require_possible_step(table.name, step_count);
  Scorer scorer(table.managed_collision.value());
  std::vector<Contender> kept;
  kept.reserve(residents.size());
  for (const Resident& resident : residents) {
    require_possible_usage(table.name, {resident.id, resident.count, resident.time}, step_count);
    kept.push_back(
        {scorer.score(resident.count, resident.time, step_count), 0, resident.id, count_of(kept)});
  }
  const std::int64_t capacity = resident_capacity(shard);
  if (count_of(kept) > capacity) {
    std::vector<Contender> scratch;
    sort_best_first(kept, scratch);
    kept.resize(capacity);
  }
  // Keeping the order of the old rows leaves an unchanged shard as it was.
  std::ranges::sort(kept, {}, [&](const Contender& contender) {
    return std::pair(residents[contender.position].row, contender.id);
  });
  std::vector<std::int64_t> rows(residents.size(), kNoRow);
  std::int64_t row = capacity - count_of(kept);
  for (const Contender& contender : kept) rows[contender.position] = row++;
  return rows;
}

}  // namespace shardsim::collision
