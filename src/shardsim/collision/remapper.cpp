#include "shardsim/collision/remapper.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/collision/collision.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/random.h"

namespace shardsim {
namespace collision {

double admission_draw(std::uint64_t seed, std::int64_t time, std::int64_t id) {
  return Random(seed).at(Purpose::Admission).at(time).at(id).unit();
}

WriteAccess::WriteAccess(const TableConfig& table) {
  for (const std::string& feature : features_of(table)) {
    const bool listed =
        table.managed_collision &&
        std::ranges::count(table.managed_collision->read_only_features, feature) > 0;
    writable_.push_back(!listed && !feature.ends_with("_readonly"));
  }
}

void WriteAccess::check(std::span<const RemapRun> runs) const {
  for (const RemapRun& run : runs) {
    require_size("rows of a remap", count_of(run.rows), count_of(run.ids));
    if (!run.repeats.empty()) require_size("repeats", count_of(run.repeats), count_of(run.ids));
    if (run.feature_index >= 0 && run.feature_index < count_of(writable_)) continue;
    throw ShapeError(
        fmt::format("a remap names feature {} of {}", run.feature_index, writable_.size()));
  }
}

ResidentChanges ChangeLog::take(const Remapper& remapper) {
  if (std::exchange(is_read_, true)) return {false, std::exchange(changes_, {})};
  ResidentChanges all{.from_scratch = true};
  for (const Resident& resident : remapper.residents()) {
    all.changes.push_back({resident.id, resident.row});
  }
  return all;
}

InputError bad_state(const std::string& table, const std::string& cause) {
  return {fmt::format("the collision state of table {:?} is impossible: {}", table, cause),
          "Load state that was saved from this table, with the same managed_collision settings."};
}

}  // namespace collision

std::unique_ptr<Remapper> make_remapper(std::uint64_t seed, const TableConfig& table,
                                        const TablePlan& plan, const Shard& shard) {
  SHARDSIM_ASSERT(table.managed_collision.has_value());
  const CollisionKind kind = table.managed_collision->kind;
  if (kind == CollisionKind::Mch) return collision::make_mch(seed, table, shard);
  if (kind == CollisionKind::Hash) return collision::make_plain_hash(table, shard);
  return collision::make_mpzch(seed, table, plan, shard);
}

FittedResidents fit_residents(const TableConfig& table, const TablePlan& plan, const Shard& shard,
                              std::vector<Resident> residents, std::int64_t step_count) {
  SHARDSIM_ASSERT(table.managed_collision.has_value());
  std::ranges::sort(residents, {}, &Resident::id);
  if (const auto twice = std::ranges::adjacent_find(residents, {}, &Resident::id);
      twice != residents.end()) {
    throw collision::bad_state(table.name, fmt::format("id {} is resident twice", twice->id));
  }
  const std::vector<std::int64_t> rows = [&] {
    const CollisionKind kind = table.managed_collision->kind;
    if (kind == CollisionKind::Mch) return collision::fit_mch(table, shard, residents, step_count);
    if (kind == CollisionKind::Hash) return collision::fit_plain_hash(table, shard, residents);
    return collision::fit_mpzch(table, plan, shard, residents);
  }();

  FittedResidents fitted;
  for (std::size_t i = 0; i < residents.size(); ++i) {
    const Resident& old = residents[i];
    if (rows[i] == kNoRow) {
      fitted.dropped.push_back(old);
    } else {
      fitted.residents.push_back({old.id, rows[i], old.count, old.time});
      fitted.moves.push_back({old.id, old.row, rows[i]});
    }
  }
  return fitted;
}

}  // namespace shardsim
