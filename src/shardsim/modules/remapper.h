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

  [[nodiscard]] virtual std::int64_t slot_count() const = 0;
  /// MCH's training steps so far; 0 for MPZCH.
  [[nodiscard]] virtual std::int64_t step_count() const = 0;
  /// By ascending id.
  [[nodiscard]] virtual std::vector<Resident> residents() const = 0;
};

/// MCH or MPZCH, as the table's config says.
///
/// MCH keeps the last of its slots free. A miss reads fallback row
/// slots + hash_id(id, kFallbackHashSeed) mod (rows − slots) or, without fallback rows, that slot.
/// Every 64-bit pattern is a legal id under both kinds.
[[nodiscard]] std::unique_ptr<Remapper> make_remapper(std::uint64_t seed, const TableConfig& table,
                                                      const TablePlan& plan, const Shard& shard);

}  // namespace shardsim
