#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"
#include "shardsim/core/observer.h"

namespace shardsim::sim::oracle {

/// An id of a feature that may change who is resident.
struct WrittenId {
  std::int64_t id = 0;
  std::int32_t feature_index = 0;
};

/// What one training step did to a collision table.
struct Admissions {
  bool open = false;                       ///< Whether new ids could get a row in this step.
  std::vector<std::int64_t> reset_rows;    ///< Ascending.
  std::vector<std::int64_t> evicted_rows;  ///< Those of them that were taken from a resident.
};

/// All that a collision table remembers. Only MCH has more than residents.
struct CollisionState {
  std::vector<Resident> residents;
  std::int64_t step_count = 0;
  std::vector<Resident> history;
  std::int64_t history_capacity = -1;  ///< -1 until a step has fixed one.
};

/// One row shard's managed collision. A step admits first and looks its ids up afterwards; no id
/// can lose, within a step, a row that it was given in that step.
class CollisionModel {
 public:
  virtual ~CollisionModel() = default;

  [[nodiscard]] virtual Admissions train(std::span<const WrittenId> ids, std::int64_t clock) = 0;
  /// The local row that an id without one of its own reads, or kNoRow.
  [[nodiscard]] virtual std::int64_t fallback_row(std::int64_t id) const = 0;
  /// Rows that are neither a resident's nor count as empty slots.
  [[nodiscard]] virtual std::int64_t spare_row_count() const { return 0; }
  /// MCH's t.
  [[nodiscard]] virtual std::int64_t step_count() const = 0;

  [[nodiscard]] virtual CollisionState state() const = 0;
  /// Requires a fresh model, as does `fit`.
  virtual void restore(const CollisionState& state) = 0;
  /// The local row of each id that finds a slot. They arrive by ascending id, with their old global
  /// rows.
  [[nodiscard]] virtual std::map<std::int64_t, std::int64_t> fit(
      const CollisionState& arriving) = 0;

  [[nodiscard]] const std::map<std::int64_t, Resident>& residents() const { return residents_; }
  /// The local row that the id owns, or kNoRow.
  [[nodiscard]] std::int64_t own_row(std::int64_t id) const {
    const auto found = residents_.find(id);
    return found == residents_.end() ? kNoRow : found->second.row;
  }

 protected:
  [[nodiscard]] static std::vector<Resident> listed(const std::map<std::int64_t, Resident>& by_id) {
    std::vector<Resident> list;
    list.reserve(by_id.size());
    for (const auto& entry : by_id) list.push_back(entry.second);
    return list;
  }

  std::map<std::int64_t, Resident> residents_;
};

/// A shard of `row_count` rows, of which the first `slot_count` are ZCH slots.
[[nodiscard]] std::unique_ptr<CollisionModel> make_mch_model(const ManagedCollisionConfig& config,
                                                             std::uint64_t seed,
                                                             std::int64_t slot_count,
                                                             std::int64_t row_count);

/// The shard that starts at `first_row` of a table of `row_count` rows in `bucket_count` buckets.
[[nodiscard]] std::unique_ptr<CollisionModel> make_mpzch_model(const ManagedCollisionConfig& config,
                                                               std::uint64_t seed,
                                                               std::int64_t first_row,
                                                               std::int64_t row_count,
                                                               std::int64_t bucket_count);

/// The shard that starts at `first_row` of a table of `row_count` rows.
[[nodiscard]] std::unique_ptr<CollisionModel> make_plain_hash_model(std::int64_t first_row,
                                                                    std::int64_t row_count);

/// The XOR of the halves of MurmurHash3 x64-128, with seed 0, of the id and eight zero bytes.
[[nodiscard]] std::uint64_t probe_hash(std::int64_t id);

}  // namespace shardsim::sim::oracle
