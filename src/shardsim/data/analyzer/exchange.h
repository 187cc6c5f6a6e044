#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/data/analyzer/indexed_dataset.h"
#include "shardsim/data/analyzer/record_sorter.h"

namespace shardsim::analysis {

/// The analyzer's collectives. Each blocks the host, and moves its data a batch at a time, so that
/// no rank ever holds all of it.
class Exchange {
 public:
  Exchange(Stream& stream, Communicator& world, std::int64_t batch_size)
      : stream_(stream), world_(world), batch_size_(batch_size) {}

  [[nodiscard]] bool is_first() const { return world_.rank() == 0; }

  void barrier(const char* label);
  /// Every rank's numbers, by rank. For a few of them.
  [[nodiscard]] std::vector<std::vector<std::int64_t>> gather(const char* label,
                                                              const std::vector<std::int64_t>& own);

  /// Appends the numbers of a rank's next record.
  using RecordSource = std::function<void(std::vector<std::int64_t>&)>;

  /// The ordered write: rank 0's `sink` gets every rank's records, whole, in the order of the
  /// ranks. Each record is `width` numbers.
  void send_in_order(const char* label, std::int64_t record_count, std::int64_t width,
                     const RecordSource& next, const BatchSink& sink);
  /// Every other rank's `sink` gets the records of rank 0, whose `record_count` alone matters.
  void broadcast(const char* label, std::int64_t record_count, std::int64_t width,
                 const RecordSource& next, const BatchSink& sink);

  /// The sample sort. `values` has a number for each of `samples`. Afterwards the ranks' `sorted`,
  /// taken in the order of the ranks, are all the records (value, sample, 0) in ascending order.
  void sample_sort(const Spool& values, Range samples, RecordSorter& sorted);

 private:
  [[nodiscard]] std::vector<RecordSorter::Record> choose_splitters(const Spool& values,
                                                                   Range samples);
  [[nodiscard]] std::vector<std::int64_t> send_to_each(
      const std::vector<std::vector<std::int64_t>>& outgoing);

  Stream& stream_;
  Communicator& world_;
  std::int64_t batch_size_;
};

}  // namespace shardsim::analysis
