#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/data/analyzer/indexed_dataset.h"
#include "shardsim/os/external_sort.h"

namespace shardsim::analysis {

/// The analyzer's collectives. Each blocks the host, and moves its data a batch at a time, so that
/// no rank ever holds all of it.
class Exchange {
 public:
  Exchange(Stream& stream, Communicator& world, std::int64_t batch_size)
      : stream_(stream), world_(world), batch_size_(batch_size) {}

  [[nodiscard]] bool is_first() const { return world_.rank() == 0; }
  [[nodiscard]] bool is_alone() const { return world_.size() == 1; }

  void barrier(const char* label);
  /// Every rank's numbers, by rank. For a few of them.
  [[nodiscard]] std::vector<std::vector<std::int64_t>> gather(const char* label,
                                                              const std::vector<std::int64_t>& own);

  [[nodiscard]] std::vector<std::string> gather_text(const char* label, const std::string& own);

  /// Gives the numbers of a rank's next records, as many as it is asked for.
  using RecordSource = std::function<std::vector<std::int64_t>(std::int64_t)>;

  /// The ordered write: rank 0's `sink` gets every rank's records, whole, in the order of the
  /// ranks. Each record is `width` numbers.
  void send_in_order(const char* label, std::int64_t record_count, std::int64_t width,
                     const RecordSource& next, const BatchSink& sink);
  /// Every other rank's `sink` gets the records of rank 0, whose `record_count` alone matters.
  void broadcast(const char* label, std::int64_t record_count, std::int64_t width,
                 const RecordSource& next, const BatchSink& sink);

  /// The sample sort. `values` has a number for each of `samples`. Afterwards what the ranks take
  /// from their `sorted` with `take_sorted`, in the order of the ranks, is all the pairs of a value
  /// and its sample in ascending order.
  void sample_sort(const Spool& values, Range samples, RecordSorter& sorted);
  [[nodiscard]] std::vector<std::int64_t> take_sorted(RecordSorter& sorted,
                                                      std::int64_t count) const;

 private:
  /// A value and its sample.
  using Splitter = std::pair<std::int64_t, std::int64_t>;

  [[nodiscard]] int rank_bits() const;
  [[nodiscard]] std::vector<Splitter> choose_splitters(const Spool& values, Range samples);
  [[nodiscard]] std::vector<std::int64_t> send_to_each(
      const std::vector<std::vector<std::int64_t>>& outgoing);

  Stream& stream_;
  Communicator& world_;
  std::int64_t batch_size_;
};

}  // namespace shardsim::analysis
