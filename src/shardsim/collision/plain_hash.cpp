// Plain hashing: an id reads the row of its remainder, whoever else does. The first id to train a
// row is called its owner for good, so that hits and collisions compare with the managed kinds'.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/collision/collision.h"
#include "shardsim/collision/collision_index.h"

namespace shardsim::collision {
namespace {

class PlainHash final : public Remapper {
 public:
  PlainHash(const TableConfig& table, const Shard& shard)
      : table_name_(table.name),
        access_(table),
        row_count_(table.num_embeddings),
        rows_(shard.rows) {}

  std::vector<std::int64_t> remap(const StepInfo& step, std::span<const RemapRun> runs) override {
    access_.check(runs);
    const std::int64_t old_owner_count = count_of(owners_);
    for (const RemapRun& run : runs)
      std::ranges::transform(run.ids, run.rows.begin(),
                             [&](std::int64_t id) { return row_of(id); });
    counts_ = {};
    for (const bool writes : {true, false}) {
      for (const RemapRun& run : runs) {
        if (access_.allows(step, run) == writes) visit(run, writes, old_owner_count);
      }
    }
    counts_.inserts = count_of(owners_) - old_owner_count;
    counts_.empty_slots = rows_.size() - count_of(owners_);
    return {};
  }

  /// Always from scratch, since no device needs a copy to find an id's row.
  [[nodiscard]] ResidentChanges take_changes() override { return ChangeLog().take(*this); }
  [[nodiscard]] RemapCounts last_counts() const override { return counts_; }
  [[nodiscard]] std::int64_t slot_count() const override { return rows_.size(); }
  [[nodiscard]] std::int64_t step_count() const override { return 0; }

  [[nodiscard]] std::vector<Resident> residents() const override {
    std::vector<Resident> list;
    list.reserve(owners_.size());
    for (const std::int64_t id : owners_) list.push_back({id, row_of(id)});
    std::ranges::sort(list, {}, &Resident::id);
    return list;
  }

  [[nodiscard]] RemapperState export_state() const override { return {.residents = residents()}; }

  void import_state(const RemapperState& state) override {
    if (state.step_count != 0 || !state.history.empty()) {
      throw bad_state(table_name_, "it has MCH's step count or history, but the table is hashed");
    }
    std::vector<std::int64_t> owners;
    PositionIndex by_row;
    for (const Resident& resident : state.residents) {
      if (!Range{0, rows_.size()}.contains(resident.row) ||
          resident.row != hashed_local_row(resident.id, row_count_, rows_)) {
        throw bad_state(table_name_, fmt::format("id {} is at row {}, which it does not hash to",
                                                 resident.id, resident.row));
      }
      if (by_row.insert(resident.row, count_of(owners)) != count_of(owners)) {
        throw bad_state(table_name_, fmt::format("row {} is listed twice", resident.row));
      }
      owners.push_back(resident.id);
    }
    owners_ = std::move(owners);
    by_row_ = std::move(by_row);
  }

 private:
  [[nodiscard]] std::int64_t row_of(std::int64_t id) const {
    const std::int64_t row = hashed_local_row(id, row_count_, rows_);
    if (Range{0, rows_.size()}.contains(row)) return row;
    throw ShapeError(fmt::format("id {} of row {} reached the shard of rows [{}, {})", id,
                                 rows_.begin + row, rows_.begin, rows_.end));
  }

  void visit(const RemapRun& run, bool writes, std::int64_t old_owner_count) {
    const std::int64_t count = count_of(run.ids);
    for (std::int64_t i = 0; i < count; ++i) {
      if (i + kPrefetchDistance < count) by_row_.prefetch(run.rows[i + kPrefetchDistance]);
      counts_.ids += run.occurrences(i);
      const std::int64_t owner =
          writes ? by_row_.insert(run.rows[i], count_of(owners_)) : by_row_.find(run.rows[i]);
      if (owner == count_of(owners_)) owners_.push_back(run.ids[i]);
      if (owner == PositionIndex::kAbsent || owners_[owner] != run.ids[i]) {
        counts_.misses += run.occurrences(i);
      } else if (owner < old_owner_count) {
        counts_.hits += run.occurrences(i);
      }
    }
  }

  std::string table_name_;
  WriteAccess access_;
  std::int64_t row_count_;
  Range rows_;
  std::vector<std::int64_t> owners_;  ///< In the order in which they came.
  PositionIndex by_row_;
  RemapCounts counts_;
};

}  // namespace

std::unique_ptr<Remapper> make_plain_hash(const TableConfig& table, const Shard& shard) {
  return std::make_unique<PlainHash>(table, shard);
}

std::vector<std::int64_t> fit_plain_hash(const TableConfig& table, const Shard& shard,
                                         std::span<const Resident> residents) {
  std::vector<std::int64_t> rows;
  rows.reserve(residents.size());
  for (const Resident& resident : residents) {
    rows.push_back(hashed_local_row(resident.id, table.num_embeddings, shard.rows));
  }
  return rows;
}

}  // namespace shardsim::collision
