#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "shardsim/kernels/row_store.h"

namespace shardsim {

/// The most recently used rows of a shard, which kernels work on while the rest stay behind.
///
/// A batch's rows come in two moves, so that the slow one can overlap the previous batch's update
/// without sharing any memory with it. `prefetch` decides what comes and goes, and reads what is
/// missing from the backing store; no update can be writing those rows, as they are not cached.
/// `install`, after that update, writes back what goes and puts the new rows in.
class RowCache {
 public:
  struct Swap {
    std::vector<std::int64_t> leaving;
    RowValues arriving;
  };

  /// Holds the table's `cache_load_factor` of the rows, or one batch's if those are more.
  RowCache(Stream& stream, const EmbeddingsConfig& config, TableConfig table, Range rows,
           Range columns);

  /// `rows` are distinct. Swaps are installed in the order in which they were made.
  [[nodiscard]] Swap prefetch(std::span<const std::int64_t> rows, const RowStore& backing);
  void install(const Swap& swap, RowStore& backing);

  [[nodiscard]] const std::shared_ptr<RowStore>& store() const { return store_; }
  /// What `prefetch` writes.
  [[nodiscard]] const StateToken& directory() const { return directory_; }
  /// Cached rows that the backing store has never held.
  [[nodiscard]] std::int64_t unbacked_row_count() const { return unbacked_row_count_; }

  /// Reads and writes the shard as a whole, each row where it now lives.
  [[nodiscard]] RowValues read(std::span<const std::int64_t> rows, const RowStore& backing) const;
  void write(const RowValues& values, RowStore& backing);

 private:
  std::shared_ptr<RowStore> store_;
  std::int64_t unbacked_row_count_ = 0;
  StateToken directory_;
  std::int64_t capacity_;
  std::list<std::int64_t> by_age_;  ///< Oldest first.
  std::unordered_map<std::int64_t, std::list<std::int64_t>::iterator> entries_;
};

}  // namespace shardsim
