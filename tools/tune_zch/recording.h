#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/os/spool.h"
#include "shardsim/readers/sample_reader.h"

// A data file is parsed once, and each feature's ids are kept on disk for the many replays.
namespace shardsim::sim::tuning {

struct Options {
  std::vector<std::string> paths;
  ColumnOptions columns;
  std::vector<std::string> features;  ///< Empty: all but the time column.
  /// Left out: a column named "timestamp", if there is one. Empty: the file's order.
  std::optional<std::string> sort_by;
  std::optional<std::int64_t> slots;  ///< Rows of each table. Left out: sizes are swept too.
  std::int64_t batch_size = 128;      ///< Per rank.
  std::int32_t world_size = 1;
  std::int64_t embedding_dim = 64;  ///< For the memory and the scenario alone.
  /// Called on the caller's thread, with a line that says how far the work is.
  std::function<void(const std::function<std::string()>&)> on_progress = [](const auto&) {};
};

/// One feature's ids, as a list for each step of `train` with the same global batch.
class IdStream {
 public:
  /// Streams share a spool, so that any number of features takes one file.
  IdStream(std::string name, std::shared_ptr<Spool> spool)
      : feature(std::move(name)), spool_(std::move(spool)) {}

  void add_step(std::span<const std::int64_t> ids);
  void for_each_step(const std::function<void(std::int64_t step,
                                              const std::vector<std::int64_t>& ids)>& visit) const;

  /// The first 70% of the steps choose, and the rest confirm.
  [[nodiscard]] std::int64_t earlier_step_count() const { return (7 * step_count + 9) / 10; }

  std::string feature;
  std::int64_t step_count = 0;

 private:
  std::shared_ptr<Spool> spool_;
  std::vector<Range> blocks_;             ///< Positions in the spool.
  std::vector<std::int64_t> last_block_;  ///< Each step's number of ids, and then those.
};

/// What was read, and in which order.
struct Replayed {
  DataSummary summary;  ///< Its features are those that are tuned.
  std::int64_t sample_count = 0;
  std::int64_t step_count = 0;
  std::int64_t earlier_step_count = 0;
  std::string sorted_by;  ///< Empty if the file's order was kept, or was already that of its times.
  bool is_in_time_order = false;
  std::vector<std::string> warnings;
};

struct Recording {
  Replayed data;
  std::vector<IdStream> streams;
};

/// Throws InputError if the file cannot be read, lacks a feature or has no samples.
[[nodiscard]] Recording record_ids(const Options& options);

struct IdProfile {
  std::int64_t id_count = 0;
  std::int64_t distinct_count = 0;
  std::int64_t earlier_id_count = 0;
  std::int64_t earlier_distinct_count = 0;
  std::uint64_t largest_id = 0;  ///< Read as unsigned, as TorchRec routes it.
};

[[nodiscard]] IdProfile profile_of(const IdStream& stream);

}  // namespace shardsim::sim::tuning
