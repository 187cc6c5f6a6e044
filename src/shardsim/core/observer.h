#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"
#include "shardsim/core/jagged_batch.h"

// What a rank reports at the boundaries of its phases. Observations are plain values copied from
// the real buffers, so the same checks can judge fibers, processes and other libraries.
//
// Ranks are numbered in the whole world. `table` and `lookup` count in the config's order. `shard`
// is a position in the shard list of the table's "weight" tensor.
namespace shardsim {

/// A rectangle of a two-dimensional tensor, as (row, column).
struct Tile {
  Rank rank = 0;
  std::array<std::int64_t, 2> offsets{};
  std::array<std::int64_t, 2> sizes{};

  friend bool operator==(const Tile&, const Tile&) = default;
};

struct HeldTile {
  std::int32_t shard = 0;
  std::array<std::int64_t, 2> sizes{};  ///< Of the storage that the rank really made.
};

/// One rank's belief about a sharded tensor.
///
/// "weight" is rows × columns, with shards listed column block by column block and by ascending row
/// within a block; a data-parallel table lists a whole copy for each rank of the world. The other
/// tensors list their shards in the same order. "momentum1" and "exp_avg_sq" are shaped like the
/// weights or, if they hold one value per row, (blocks × rows) × 1 with block j starting at
/// j × rows. "zch_slots" (MCH's ZCH slots; all rows for other kinds) and "buckets" (MPZCH) are
/// stacked likewise.
struct TensorLayout {
  std::int32_t table = 0;
  std::string name;
  ShardingType sharding_type = ShardingType::RowWise;
  std::array<std::int64_t, 2> global_size{};
  std::vector<Tile> shards;
  std::vector<HeldTile> held;
};

/// Sent once, before any collective.
struct LayoutPublished {
  /// The ranks that share one replica of the sharded tables with this one, ascending. Without 2D
  /// parallel, that is all of them.
  std::vector<Rank> sharding_group;
  std::vector<TensorLayout> tensors;
};

/// The batch as it stood on the device once it had been routed.
struct BatchReceived {
  StepInfo info;
  JaggedBatch batch;
  std::vector<std::int64_t> offsets;       ///< One per bag, and the total.
  std::vector<std::int64_t> replaced_ids;  ///< Per lookup, under BoundsCheck::Replace.
};

/// The part of one source rank's bags of one lookup that belongs to one shard.
struct ArrivedRun {
  Rank source = 0;
  std::int32_t lookup = 0;
  std::int32_t shard = 0;
  Range bags;  ///< In `lengths`: all the source's bags of the feature, some now empty.
  Range ids;   ///< In `ids`, `weights` and `rows`.
};

/// The ids that one exchange brought to this rank, in their order within each bag, and the rows
/// that they were looked up at. There is a run for every held shard, lookup and source, though one
/// without ids may be left out. The sources are the sharding group, or for a data-parallel table
/// the rank itself.
struct Arrivals {
  std::vector<ArrivedRun> runs;
  std::vector<std::int32_t> lengths;
  std::vector<std::int64_t> offsets;  ///< One per bag, and the total.
  std::vector<std::int64_t> ids;      ///< Local rows, or raw ids under managed collision.
  /// One per id, or none if no table of the exchange needs them. They are the batch's weights for a
  /// weighted table, positions in the bag under a feature processor, and otherwise meaningless.
  std::vector<float> weights;
  std::vector<std::int64_t> rows;  ///< Local rows after managed collision; kNoRow if dropped.
};

/// Some rows of one shard, as wide as the shard. A state that the optimizer lacks is empty, and one
/// that it keeps per row has one value per row.
struct RowValues {
  std::vector<std::int64_t> rows;  ///< Local, distinct, in any order.
  std::vector<float> weights;
  std::vector<float> momentum1;
  std::vector<float> exp_avg_sq;
};

/// What became of the ids that a remapper was given. The first three follow TorchRec's ZCH
/// benchmark.
struct RemapCounts {
  std::int64_t ids = 0;          ///< With repeats, as are `hits` and `misses`.
  std::int64_t hits = 0;         ///< Ids that owned their row before the step.
  std::int64_t inserts = 0;      ///< Empty slots that were filled.
  std::int64_t evictions = 0;    ///< Slots that passed from one id to another.
  std::int64_t misses = 0;       ///< Ids that read a row which is not their own, or none.
  std::int64_t empty_slots = 0;  ///< After the step.

  /// Besides the misses, this takes in ids that evict another, and repeats of an id just admitted.
  [[nodiscard]] std::int64_t collisions() const { return ids - hits - inserts; }

  /// Adds another shard's counts of the same step.
  RemapCounts& operator+=(const RemapCounts& other) {
    ids += other.ids;
    hits += other.hits;
    inserts += other.inserts;
    evictions += other.evictions;
    misses += other.misses;
    empty_slots += other.empty_slots;
    return *this;
  }

  friend bool operator==(const RemapCounts&, const RemapCounts&) = default;
};

/// The rows that a shard reset for new owners, as they stood just after the reset.
struct Eviction {
  std::int32_t table = 0;
  std::int32_t shard = 0;
  RowValues reset;
  RemapCounts counts;
};

/// The lookup phase: remap, eviction and the lookup itself.
struct LookupDone {
  std::int64_t step = 0;
  std::vector<Arrivals> exchanges;
  std::vector<Eviction> evictions;  ///< One for each held shard under managed collision.
};

/// A row-major matrix: one vector per sample, or per id for a sequence lookup.
struct Vectors {
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::vector<float> values;

  friend bool operator==(const Vectors&, const Vectors&) = default;
};

struct OutputProduced {
  std::int64_t step = 0;
  std::vector<Vectors> outputs;  ///< Per lookup.
};

struct GradientReceived {
  std::int64_t step = 0;
  std::vector<Vectors> gradients;  ///< Per lookup, shaped like the outputs.
};

/// An id that owns a row.
struct Resident {
  std::int64_t id = 0;
  std::int64_t row = 0;    ///< Local.
  std::int64_t count = 0;  ///< MCH: occurrences, under every policy. Otherwise 0.
  std::int64_t time = 0;   ///< MCH: last step seen, under every policy. MPZCH: expiry, or 0.

  friend bool operator==(const Resident&, const Resident&) = default;
};

struct ShardState {
  std::int32_t table = 0;
  std::int32_t shard = 0;
  /// A complete report has every row that the storage holds (any other still has its initial
  /// weights) and every resident. Any other has just the rows that the step trained or averaged.
  /// Shards report completely as often as the steps' own work pays for, so small ones always do.
  bool complete = false;
  RowValues values;
  std::int64_t optimizer_steps = 0;  ///< Training steps so far, with or without ids: Adam's t.
  std::int64_t collision_steps = 0;  ///< MCH's t; 0 for other tables.
  std::vector<Resident> residents;   ///< By ascending id.
};

/// Why state is reported. A step ends with `Updated` or `Evaluated`, and `Synced` follows `Updated`
/// when 2D replicas are averaged. The others are `Initial` and `Final`, which the caller asks for.
/// `Initial`, `Evaluated` and `Final` reports are complete.
enum class StateMoment : std::uint8_t { Initial, Updated, Synced, Evaluated, Final };

struct StateReported {
  std::int64_t step = 0;
  StateMoment moment = StateMoment::Initial;
  std::vector<ShardState> shards;                    ///< Every held shard.
  std::vector<std::vector<float>> position_weights;  ///< Per lookup; empty without a processor.
};

/// Sent once by each rank, when it has made its shard of a pool.
struct PoolPublished {
  std::string pool;
  std::vector<Range> shards;  ///< Of one copy. Rank r holds shard r mod their number.
  std::int64_t held_row_count = 0;
  DeviceId shard_device;  ///< Where the rows really are.
  DeviceId rank_device;
};

/// What one rank gave to an update of a pool, or got from a lookup.
struct PoolCalled {
  std::string pool;
  std::int64_t call = 0;  ///< Counts the pool's updates and lookups together.
  bool is_update = false;
  std::vector<std::int64_t> ids;
  std::vector<float> values;  ///< Of a tensor pool.
  JaggedBatch bags;           ///< Of a KJT pool.
};

using Observation = std::variant<LayoutPublished, BatchReceived, LookupDone, OutputProduced,
                                 GradientReceived, StateReported, PoolPublished, PoolCalled>;

/// The alternatives of Observation, in their order.
enum class ObservationKind : std::uint8_t { Layout, Batch, Lookup, Output, Gradient, State };

/// Receives one rank's observations. Each is made in stream order on the stream of its phase, with
/// no wait added, so calls can come from several threads and a later step's can come first.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void observe(Observation observation) = 0;
  /// A kind that is not wanted is never made, and costs nothing. The answer must not change.
  [[nodiscard]] virtual bool wants(ObservationKind /*kind*/) const { return true; }
};

}  // namespace shardsim
