#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/collision/miss_rule.h"
#include "shardsim/collision/remapper.h"
#include "shardsim/core/error.h"

// The kinds of remapper, and what they share.
namespace shardsim::collision {

[[nodiscard]] std::unique_ptr<Remapper> make_mch(std::uint64_t seed, const TableConfig& table,
                                                 const Shard& shard);
[[nodiscard]] std::unique_ptr<Remapper> make_mpzch(std::uint64_t seed, const TableConfig& table,
                                                   const TablePlan& plan, const Shard& shard);
[[nodiscard]] std::unique_ptr<Remapper> make_plain_hash(const TableConfig& table,
                                                        const Shard& shard);

/// The new local row of each resident, or kNoRow. Residents are as fit_residents takes them, and by
/// ascending id.
[[nodiscard]] std::vector<std::int64_t> fit_mch(const TableConfig& table, const Shard& shard,
                                                std::span<const Resident> residents,
                                                std::int64_t step_count);
[[nodiscard]] std::vector<std::int64_t> fit_mpzch(const TableConfig& table, const TablePlan& plan,
                                                  const Shard& shard,
                                                  std::span<const Resident> residents);
[[nodiscard]] std::vector<std::int64_t> fit_plain_hash(const TableConfig& table, const Shard& shard,
                                                       std::span<const Resident> residents);

/// The admission draw of ManagedCollisionConfig.
[[nodiscard]] double admission_draw(std::uint64_t seed, std::int64_t time, std::int64_t id);

/// Which of a step's runs may change who is resident.
class WriteAccess {
 public:
  explicit WriteAccess(const TableConfig& table);

  /// Throws ShapeError unless every run names a feature and has room for its rows.
  void check(std::span<const RemapRun> runs) const;
  [[nodiscard]] bool allows(const StepInfo& step, const RemapRun& run) const {
    return step.training && writable_[run.feature_index];
  }

 private:
  std::vector<bool> writable_;
};

/// What `take_changes` gives. It notes nothing until that is first called.
class ChangeLog {
 public:
  void note(std::int64_t id, std::int64_t row) {
    if (is_read_) changes_.push_back({id, row});
  }
  [[nodiscard]] ResidentChanges take(const Remapper& remapper);

 private:
  bool is_read_ = false;
  std::vector<ResidentChange> changes_;
};

/// The error for a state that cannot be imported.
[[nodiscard]] InputError bad_state(const std::string& table, const std::string& cause);

}  // namespace shardsim::collision
