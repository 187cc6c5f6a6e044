#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/indexed_dataset.h"
#include "shardsim/os/atomic_file.h"
#include "shardsim/os/spool.h"

namespace shardsim::analysis {

using shardsim::StagedFiles;

/// Writes an indexed dataset of any length in bounded memory. Each call that adds elements is one
/// write, so add many items at a time. A value that the type cannot hold, which DeepSpeed would
/// wrap around, is an InputError.
class IndexedDatasetBuilder {
 public:
  /// The files are `prefix`.bin and `prefix`.idx once `staged` is committed.
  IndexedDatasetBuilder(StagedFiles& staged, std::string prefix, IntegerType type);

  void add_item(std::span<const std::int64_t> elements);
  /// `elements` has the items end to end.
  void add_items(std::span<const std::int64_t> elements, std::span<const std::int64_t> lengths);
  /// The items and the documents of another dataset of the same type.
  void add_dataset(const IndexedDataset& other);

  /// For items too long to hold: their elements and their lengths may come apart, in any order, as
  /// long as they add up in the end.
  void add_elements(std::span<const std::int64_t> elements);
  void add_lengths(std::span<const std::int64_t> lengths);
  void add_length(std::int64_t length, std::int64_t item_count = 1);

  /// Ends the document, writes the index and syncs both files. Call it once.
  void finalize();
  void end_document() { documents_.push_back(item_count_); }

 private:
  /// Writes to the index what `value_for` makes of each item's length, in their order.
  template <typename T>
  void write_for_each_item(const auto& value_for);

  std::string prefix_;
  IntegerType type_;
  FileWriter& data_;
  FileWriter& index_;
  Spool lengths_;  ///< Pairs of a length and how many items in a row have it.
  std::vector<std::int64_t> last_lengths_;  ///< Too few yet for a block of the spool.
  std::vector<std::int64_t> documents_ = {0};
  std::int64_t item_count_ = 0;
  std::int64_t unlisted_elements_ = 0;
  std::string bytes_;
};

}  // namespace shardsim::analysis
