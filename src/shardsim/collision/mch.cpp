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
#include <numeric>
#include <utility>

#include "shardsim/collision/collision.h"
#include "shardsim/collision/collision_index.h"
#include "shardsim/collision/mch_history.h"
#include "shardsim/collision/mch_ranking.h"
#include "shardsim/core/tuning.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::collision {
namespace {

/// More steps or occurrences than any run has, and few enough that sums of them cannot overflow.
constexpr std::int64_t kMaxTally = std::int64_t{1} << 61;

/// In place of a row, this less k notes that the id is the history's k-th candidate.
constexpr std::int64_t kFirstUndecided = kNoRow - 1;

std::int64_t matched_ids_at_once() { return std::min(Matches::kMostIds, tuning().mch_matched_ids); }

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
        table_(table),
        shard_(shard),
        config_(table.managed_collision.value()),
        access_(table),
        capacity_(resident_capacity(shard)),
        fallback_(fallback_rule_of(shard)),
        ranking_(config_) {}

  std::vector<std::int64_t> remap(const StepInfo& step, std::span<const RemapRun> runs) override {
    access_.check(runs);
    std::int64_t recorded_count = 0;
    bool round_due = false;
    const std::int64_t old_resident_count = residents_.size();
    if (step.training) {
      round_due = ++step_count_ % config_.eviction_interval == 0;
      recorded_count = record(step, runs, round_due);
    }
    Round round = round_due ? run_round() : Round{};
    mark_new(round.new_rows, true);
    for (const RemapRun& run : runs) {
      const std::int64_t recorded =
          access_.allows(step, run) ? std::min(recorded_count, count_of(run.ids)) : 0;
      recorded_count -= recorded;
      if (round.evicted_a_seen_id) turn_out(run.ids.first(recorded), run.rows.first(recorded));
      if (round_due) settle(run.rows.first(recorded));
      look_up(run.ids.subspan(recorded), run.rows.subspan(recorded));
    }
    if (round_due) {
      history_.clear();
      occurrence_count_ = 0;
    }
    count_step(runs, count_of(round.new_rows), residents_.size() - old_resident_count);
    mark_new(round.new_rows, false);
    return std::move(round.new_rows);
  }

  [[nodiscard]] ResidentChanges take_changes() override { return changes_.take(*this); }
  [[nodiscard]] RemapCounts last_counts() const override { return counts_; }
  [[nodiscard]] std::int64_t slot_count() const override { return shard_.zch_slots.size(); }
  [[nodiscard]] std::int64_t step_count() const override { return step_count_; }

  [[nodiscard]] std::vector<Resident> residents() const override {
    std::vector<Resident> list;
    list.reserve(residents_.size());
    for (const Usage& usage : residents_.all()) {
      list.push_back({usage.id, mirror(count_of(list)), usage.count, usage.time});
    }
    std::ranges::sort(list, {}, &Resident::id);
    return list;
  }

  [[nodiscard]] RemapperState export_state() const override {
    RemapperState state{residents(), step_count_, {}, history_capacity_};
    state.history.reserve(history_.size());
    for (const auto entries : {history_.residents(), history_.candidates()}) {
      for (const History::Entry& seen : entries) {
        state.history.push_back({seen.id, seen.count, seen.time});
      }
    }
    std::ranges::sort(state.history, {}, &PendingId::id);
    return state;
  }

  void import_state(const RemapperState& state) override {
    require_possible_step(table_.name, state.step_count);
    Mch imported(seed_, table_, shard_);
    imported.step_count_ = state.step_count;
    imported.import_residents(state.residents);
    imported.import_history(state);
    *this = std::move(imported);
  }

 private:
  struct Round {
    std::vector<std::int64_t> new_rows;  ///< Those that have new owners.
    bool evicted_a_seen_id = false;
  };

  /// The row of a position in `residents_`, and the position of a row.
  [[nodiscard]] std::int64_t mirror(std::int64_t place) const { return capacity_ - 1 - place; }

  /// Whether an id that was given this row is resident. Unsigned, kNoRow lies past every row.
  [[nodiscard]] bool is_owned(std::int64_t row) const {
    return static_cast<std::uint64_t>(row) < static_cast<std::uint64_t>(capacity_);
  }

  void look_up(std::span<const std::int64_t> ids, std::span<std::int64_t> rows) const {
    Matches matches;
    for (std::int64_t first = 0; first < count_of(ids); first += matched_ids_at_once()) {
      residents_.match(ids.subspan(first, std::min(matched_ids_at_once(), count_of(ids) - first)),
                       matches);
      for (const std::int32_t i : std::span(matches.hits).first(matches.hit_count)) {
        rows[first + i] = mirror(matches.positions[i]);
      }
      for (const std::int32_t i : std::span(matches.misses).first(matches.miss_count)) {
        rows[first + i] = fallback_.miss_row(ids[first + i]);
      }
    }
  }

  /// Replaces each note by the row that the round has left its candidate.
  void settle(std::span<std::int64_t> rows) const {
    const std::span<const History::Entry> candidates = history_.candidates();
    if (candidates.empty()) return;
    for (std::int64_t& row : rows) {
      const std::int64_t is_note = -std::int64_t{row <= kFirstUndecided};
      row = (candidates[(kFirstUndecided - row) & is_note].place & is_note) | (row & ~is_note);
    }
  }

  /// Gives fallback rows to the ids that have lost theirs since they were recorded.
  void turn_out(std::span<const std::int64_t> ids, std::span<std::int64_t> rows) const {
    for (std::int64_t i = 0; i < count_of(ids); ++i) {
      if (is_new(rows[i])) rows[i] = fallback_.miss_row(ids[i]);
    }
  }

  [[nodiscard]] std::int64_t history_room(std::int64_t id_count) {
    if (config_.history == CollisionHistory::All) return id_count;
    if (history_capacity_ < 0) {
      history_capacity_ = first_batch_capacity(config_.eviction_interval, id_count);
    }
    return std::clamp<std::int64_t>(history_capacity_ - occurrence_count_, 0, id_count);
  }

  /// Adds the leading writable ids to the history, as far as it has room, and returns how many.
  /// Each gets its present row or, if a round is due and may admit it, a note for `settle`.
  std::int64_t record(const StepInfo& step, std::span<const RemapRun> runs, bool round_due) {
    std::int64_t id_count = 0;
    for (const RemapRun& run : runs) id_count += access_.allows(step, run) ? count_of(run.ids) : 0;
    const std::int64_t recorded_count = history_room(id_count);
    std::int64_t room = recorded_count;
    for (const RemapRun& run : runs) {
      if (!access_.allows(step, run)) continue;
      const std::int64_t count = std::min(room, count_of(run.ids));
      SHARDSIM_ASSERT(run.repeats.empty() || config_.history == CollisionHistory::All);
      for (std::int64_t first = 0; first < count; first += matched_ids_at_once()) {
        tally(run, {first, std::min(first + matched_ids_at_once(), count)}, round_due);
      }
      occurrence_count_ +=
          run.repeats.empty() ? count : std::reduce(run.repeats.begin(), run.repeats.end());
      room -= count;
    }
    return recorded_count;
  }

  void tally(const RemapRun& run, Range part, bool round_due) {
    const std::span<const std::int64_t> ids = run.ids.subspan(part.begin, part.size());
    std::int64_t* const rows = &run.rows[part.begin];
    Matches matches;
    residents_.match(ids, matches);
    history_.make_room(matches.hit_count, matches.miss_count);
    const auto misses = std::span(matches.misses).first(matches.miss_count);
    for (const std::int32_t i : misses) history_.prefetch_candidate(matches.hashes[i]);
    for (const std::int32_t i : std::span(matches.hits).first(matches.hit_count)) {
      const std::int64_t position = matches.positions[i];
      history_.add_resident(residents_[position],
                            {ids[i], run.occurrences(part.begin + i), step_count_, position});
      rows[i] = mirror(position);
    }
    const FallbackRule fallback = fallback_;
    for (const std::int32_t i : misses) {
      const std::int64_t row = fallback.miss_row(ids[i]);
      const std::int64_t candidate = history_.add_candidate(
          matches.hashes[i], {ids[i], run.occurrences(part.begin + i), step_count_, row});
      rows[i] = round_due ? kFirstUndecided - candidate : row;
    }
  }

  [[nodiscard]] bool passes_filter(const History::Entry& usage, double mean_count) const {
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

  Round run_round() {
    if (history_.size() == 0) return {};
    const double mean_count =
        static_cast<double>(occurrence_count_) / static_cast<double>(history_.size());
    const auto is_considered = [&,
                                all = config_.filter == AdmissionFilter::None](const auto& seen) {
      return all || passes_filter(seen, mean_count);
    };
    const std::span<const History::Entry> returned = history_.residents();
    for (std::int64_t k = 0; k < count_of(returned); ++k) {
      if (const std::int64_t ahead = k + kPrefetchDistance; ahead < count_of(returned)) {
        __builtin_prefetch(&residents_[returned[ahead].place]);
      }
      if (!is_considered(returned[k])) continue;
      Usage& resident = residents_[returned[k].place];
      resident.count += returned[k].count;
      resident.time = returned[k].time;
    }
    const std::span<const History::Entry> candidates = history_.candidates();
    for (std::int64_t k = 0; k < count_of(candidates); ++k) {
      const History::Entry& seen = candidates[k];
      if (is_considered(seen))
        ranking_.add_candidate({seen.id, seen.count, seen.time}, k, step_count_);
    }
    return admit(ranking_.decide(residents_.all(), capacity_ - residents_.size(), step_count_));
  }

  /// Also gives the winners' entries in the history their rows.
  Round admit(const RoundResult& result) {
    const auto& [winners, losers] = result;
    Round round;
    std::vector<std::int64_t>& rows = round.new_rows;
    rows.reserve(winners.size());
    residents_.extend(count_of(winners) - count_of(losers));
    for (const Contender& loser : losers) rows.push_back(mirror(loser.position));
    for (std::int64_t row = mirror(residents_.size() - 1); rows.size() < winners.size();) {
      rows.push_back(row++);
    }
    for (std::int64_t k = 0; k < count_of(rows); ++k) {
      if (const std::int64_t ahead = k + kPrefetchDistance; ahead < count_of(rows)) {
        if (ahead < count_of(losers)) residents_.prefetch(losers[ahead].id, losers[ahead].position);
        residents_.prefetch(winners[ahead].id, mirror(rows[ahead]));
        __builtin_prefetch(&history_.candidates()[winners[ahead].position]);
      }
      const std::int64_t position = mirror(rows[k]);
      if (k < count_of(losers)) {
        round.evicted_a_seen_id |= history_.has(residents_[position]);
        residents_.vacate(position);
      }
      History::Entry& winner = history_.candidates()[winners[k].position];
      winner.place = rows[k];
      residents_.seat({winner.id, winner.count, winner.time}, position);
    }
    for (const Contender& loser : losers) changes_.note(loser.id, kNoRow);
    for (std::int64_t k = 0; k < count_of(rows); ++k) changes_.note(winners[k].id, rows[k]);
    return round;
  }

  void mark_new(std::span<const std::int64_t> rows, bool is_new) {
    new_marks_.resize(residents_.size() / 64 + 1);
    for (const std::int64_t row : rows) {
      const auto bit = static_cast<std::uint64_t>(mirror(row) + 1);
      new_marks_[bit / 64] = is_new ? new_marks_[bit / 64] | std::uint64_t{1} << bit % 64 : 0;
    }
  }

  [[nodiscard]] bool is_new(std::int64_t row) const {
    const auto bit = static_cast<std::uint64_t>((mirror(row) + 1) & -std::int64_t{is_owned(row)});
    return (new_marks_[bit / 64] >> bit % 64 & 1U) != 0;
  }

  void count_step(std::span<const RemapRun> runs, std::int64_t new_count,
                  std::int64_t insert_count) {
    std::int64_t ids = 0;
    std::int64_t owned = 0;
    std::int64_t admitted = 0;
    for (const RemapRun& run : runs) {
      for (std::int64_t i = 0; i < count_of(run.rows); ++i) {
        const std::int64_t occurrences = run.occurrences(i);
        ids += occurrences;
        owned += occurrences * std::int64_t{is_owned(run.rows[i])};
        if (new_count > 0) admitted += occurrences * std::int64_t{is_new(run.rows[i])};
      }
    }
    counts_ = {.ids = ids,
               .hits = owned - admitted,
               .inserts = insert_count,
               .evictions = new_count - insert_count,
               .misses = ids - owned,
               .empty_slots = capacity_ - residents_.size()};
  }

  void import_residents(const std::vector<Resident>& residents) {
    const Range held{capacity_ - count_of(residents), capacity_};
    if (held.begin < 0) {
      throw bad_state(table_.name, fmt::format("{} residents are in a shard with room for {}",
                                               residents.size(), capacity_));
    }
    residents_.extend(count_of(residents));
    for (const Resident& resident : residents) {
      const Usage usage{resident.id, resident.count, resident.time};
      require_possible_usage(table_.name, usage, step_count_);
      if (!held.contains(resident.row) || residents_[mirror(resident.row)].count > 0 ||
          residents_.find(resident.id) != TagIndex::kAbsent) {
        throw bad_state(table_.name,
                        fmt::format("id {} is at row {}, but rows {} to {} must hold distinct ids",
                                    resident.id, resident.row, held.begin, held.end - 1));
      }
      residents_.seat(usage, mirror(resident.row));
    }
  }

  void import_history(const RemapperState& state) {
    history_capacity_ = config_.history == CollisionHistory::All ? -1 : state.history_capacity;
    history_.make_room(count_of(state.history), count_of(state.history));
    for (const auto& [id, count, time] : state.history) {
      require_possible_usage(table_.name, {id, count, time}, step_count_);
      const std::int64_t old_size = history_.size();
      if (const std::int64_t position = residents_.find(id); position != TagIndex::kAbsent) {
        history_.add_resident(residents_[position], {id, count, time, position});
      } else {
        history_.add_candidate(TagIndex::hash_of(id), {id, count, time, fallback_.miss_row(id)});
      }
      if (history_.size() == old_size) {
        throw bad_state(table_.name, fmt::format("id {} is in the history twice", id));
      }
      occurrence_count_ = std::min(occurrence_count_ + count, kMaxTally);
    }
  }

  std::uint64_t seed_;
  TableConfig table_;
  Shard shard_;
  ManagedCollisionConfig config_;
  WriteAccess access_;
  std::int64_t capacity_;
  FallbackRule fallback_;
  Ranking ranking_;

  std::int64_t step_count_ = 0;
  ResidentList residents_;
  History history_;
  std::int64_t occurrence_count_ = 0;  ///< In the history, with repeats.
  std::int64_t history_capacity_ = -1;

  ChangeLog changes_;
  RemapCounts counts_;
  /// Bit 1 + p says that position p has a new owner. Bit 0 stands for every miss. All are clear
  /// between steps.
  std::vector<std::uint64_t> new_marks_;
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
    ContenderSorter().keep_best(kept, capacity);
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
