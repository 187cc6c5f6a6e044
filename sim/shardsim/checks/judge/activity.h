#pragma once

#include <cstdint>
#include <string>
#include <unordered_set>
#include <vector>

#include "shardsim/checks/check_results.h"
#include "shardsim/checks/model_under_test.h"
#include "shardsim/checks/verdict.h"

namespace shardsim::sim::checks {

/// Follows what happens to each table's ids. It notes the events that checks await, and warns of
/// what was probably not meant.
class ActivityLog {
 public:
  ActivityLog(const ModelUnderTest& tested, CheckResults& results)
      : tested_(tested), results_(results), tables_(tested.table_count()) {}

  void add(const ModelledStep& step);
  /// Adds to what earlier launches have counted.
  void add_to(std::vector<TableSummary>& tables) const;
  [[nodiscard]] bool has_seen_ids() const;
  [[nodiscard]] std::vector<Warning> warnings() const;

 private:
  struct TableLog {
    TableActivity totals;
    /// Of the steps in which a new id could get a row.
    std::int64_t admitting_steps = 0;
    std::int64_t admissible_ids = 0;
    std::int64_t admissible_misses = 0;
    /// The first distinct ids, and how many of them each row shard owns. A hot id is not the
    /// routing's fault, so repeats do not count.
    std::unordered_set<std::int64_t> sample;
    std::vector<std::int64_t> sample_counts;
  };

  [[nodiscard]] std::string skew_of(std::int32_t table) const;
  [[nodiscard]] std::string misses_of(std::int32_t table) const;

  const ModelUnderTest& tested_;
  CheckResults& results_;
  std::vector<TableLog> tables_;
};

}  // namespace shardsim::sim::checks
