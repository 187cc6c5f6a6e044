#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/observer.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

/// Raw ids of one feature, and room for their local rows.
struct RemapRun {
  std::int32_t feature_index = 0;  ///< Among the table's features.
  std::span<const std::int64_t> ids;
  std::span<std::int64_t> rows;
  /// If given, the run has only first occurrences, and this says how often each id occurred. The
  /// outcome is the same. CollisionHistory::FirstBatch, which needs their order, cannot take it.
  std::span<const std::int64_t> repeats;

  [[nodiscard]] std::int64_t occurrences(std::int64_t i) const {
    return repeats.empty() ? 1 : repeats[i];
  }
};

/// An id has come to `row` or, if that is kNoRow, has left.
struct ResidentChange {
  std::int64_t id = 0;
  std::int64_t row = 0;
};

struct ResidentChanges {
  bool from_scratch = false;            ///< They start from no residents.
  std::vector<ResidentChange> changes;  ///< In order.
};

/// An id that MCH has seen since its last eviction round.
struct PendingId {
  std::int64_t id = 0;
  std::int64_t count = 0;
  std::int64_t time = 0;  ///< The last step that saw it.

  friend bool operator==(const PendingId&, const PendingId&) = default;
};

/// All that a remapper remembers. MPZCH and plain hashing have only residents.
struct RemapperState {
  std::vector<Resident> residents;  ///< By ascending id.
  std::int64_t step_count = 0;
  std::vector<PendingId> history;  ///< By ascending id.
  /// The cap of CollisionHistory::FirstBatch; -1 until a training step fixes it, or without a cap.
  std::int64_t history_capacity = -1;

  friend bool operator==(const RemapperState&, const RemapperState&) = default;
};

/// Managed collision for one shard: it maps raw 64-bit ids to local rows. Its memory follows the
/// residents, not the size of the shard. Calls are made from work on the lookup's stream.
class Remapper {
 public:
  virtual ~Remapper() = default;

  /// One step. Runs come feature by feature, and within a feature by ascending source rank.
  /// Read-only features are looked up after everything that the step admits. Returns the rows that
  /// the caller must reset before the lookup. An evaluation step changes nothing.
  [[nodiscard]] virtual std::vector<std::int64_t> remap(const StepInfo& step,
                                                        std::span<const RemapRun> runs) = 0;

  /// What has changed since the last call, for a device that keeps a copy of who is where. The
  /// first call, and the first after `import_state`, start from scratch.
  [[nodiscard]] virtual ResidentChanges take_changes() = 0;

  /// Of the latest call of `remap`. They are no part of the state.
  [[nodiscard]] virtual RemapCounts last_counts() const = 0;

  [[nodiscard]] virtual std::int64_t slot_count() const = 0;
  /// MCH's training steps so far; 0 for the other kinds.
  [[nodiscard]] virtual std::int64_t step_count() const = 0;
  /// By ascending id.
  [[nodiscard]] virtual std::vector<Resident> residents() const = 0;

  [[nodiscard]] virtual RemapperState export_state() const = 0;
  /// Replaces the state, so that this remapper goes on exactly as the exporter would. The residents
  /// must come from a shard of the same geometry or from fit_residents. A state that this shard
  /// could not be in is an InputError, and changes nothing.
  virtual void import_state(const RemapperState& state) = 0;
};

/// MCH, MPZCH or plain hashing, as the table's config says.
///
/// MCH keeps the last of its slots free. A miss reads fallback row
/// slots + hash_id(id, kFallbackHashSeed) mod (rows − slots) or, without fallback rows, that slot.
/// Every 64-bit pattern is a legal id under every kind.
[[nodiscard]] std::unique_ptr<Remapper> make_remapper(std::uint64_t seed, const TableConfig& table,
                                                      const TablePlan& plan, const Shard& shard);

struct ResidentMove {
  std::int64_t id = 0;
  std::int64_t old_row = 0;  ///< Global, as given.
  std::int64_t new_row = 0;  ///< Local.

  friend bool operator==(const ResidentMove&, const ResidentMove&) = default;
};

/// Each list is by ascending id.
struct FittedResidents {
  std::vector<Resident> residents;  ///< For RemapperState.
  std::vector<ResidentMove> moves;  ///< One for each of `residents`.
  std::vector<Resident> dropped;    ///< As given.
};

/// Finds rows in `shard` for the residents of another plan that the Router now sends to it. Their
/// `row` must be the old GLOBAL row. Where the shard's slots have not changed, nobody moves.
///
/// If they do not all fit, MCH keeps the best by its policy's score at `step_count`, and of equals
/// the smaller id. MPZCH inserts them afresh, latest expiry first, and drops an id whose window is
/// full. Under plain hashing nobody moves. An id that is given twice is an InputError.
[[nodiscard]] FittedResidents fit_residents(const TableConfig& table, const TablePlan& plan,
                                            const Shard& shard, std::vector<Resident> residents,
                                            std::int64_t step_count);

}  // namespace shardsim
