#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "shardsim/collision/collision_index.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/observer.h"

namespace shardsim {
class ShardedEmbeddings;
}

namespace shardsim::sim {

/// Counts the ids that come to one rank, and what its remappers do with them. Lookups are observed
/// on the main stream, so the host may start and stop it while that is idle.
class TrainingMonitor final : public Observer {
 public:
  /// It copies what it needs, since a rank that throws drops its embeddings before its stream.
  void start(const ShardedEmbeddings& embeddings);
  /// Returns the distinct (table, id) pairs since the start.
  [[nodiscard]] std::int64_t stop();

  /// By table, for a step whose lookup has run. The column blocks of a table remap alike, so only
  /// the first is counted.
  [[nodiscard]] std::vector<RemapCounts> take_remap_counts(std::int64_t step);

  [[nodiscard]] bool wants(ObservationKind kind) const override {
    return kind == ObservationKind::Lookup;
  }
  void observe(Observation observation) override;

 private:
  struct TableIds {
    std::vector<std::int64_t> shard_offsets;  ///< From an id as it arrives to the table's own.
    std::int32_t row_shard_count = 0;
    collision::PositionIndex seen;
  };

  std::vector<Lookup> lookups_;
  std::vector<TableIds> tables_;
  std::mutex counts_mutex_;
  std::map<std::int64_t, std::vector<RemapCounts>> counts_by_step_;
};

}  // namespace shardsim::sim
