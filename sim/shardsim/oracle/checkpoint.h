#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "shardsim/oracle/table_model.h"
#include "shardsim/os/file_system.h"

namespace shardsim::sim::oracle {

/// A table's whole state, by global row, and the shards that it was in.
struct SavedTable {
  /// Rows of one column block, as RowShape says. Any other row has its initial weights.
  using Block = std::map<std::int64_t, std::vector<float>>;

  std::vector<Range> row_shards;  ///< Without the empty ones.
  std::vector<Range> column_blocks;
  std::vector<std::int64_t> slot_counts;
  /// input_hash_size; then MPZCH's buckets, max_probe and reserved percent.
  std::array<std::int64_t, 4> addressing{};

  std::vector<std::vector<Block>> replicas;
  std::set<std::int64_t> unsynced_rows;
  std::vector<CollisionState> collisions;  ///< By row shard, but with global rows.
  std::vector<std::vector<float>> position_weights;
  std::int64_t training_steps = 0;
};

/// In the config's order.
using SavedState = std::vector<SavedTable>;

[[nodiscard]] SavedTable saved_table_of(const TableModel& model);

/// Gives a fresh model the saved state, converted to its own shards as the manual says. Returns how
/// many residents found no slot.
std::int64_t restore(const SavedTable& saved, TableModel& model);

/// A plain reading of a checkpoint of this model, whose checksums are known to be right. Throws
/// InputError where it is not as the manual describes.
[[nodiscard]] SavedState read_saved_state(FileSystem& files, const std::string& directory,
                                          const EmbeddingsConfig& config);

}  // namespace shardsim::sim::oracle
