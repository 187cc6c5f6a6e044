#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/core/observer.h"
#include "shardsim/oracle/shard_model.h"

// Reported rows against the oracle's, bit for bit. All of it requires well-formed reports.
namespace shardsim::sim::checks {

struct RowDifference {
  std::string element;            ///< Such as "weight of row 7, column 3".
  std::optional<float> observed;  ///< Nothing if the report lacks a row that it must have.
  float expected = 0;
  bool looks_reset = false;  ///< The whole row has its initial values.
  std::optional<Element> place;

  /// "reports 0.5 as the weight of row 7, column 3", or that it reports none.
  [[nodiscard]] std::string observation() const;
};

[[nodiscard]] std::int64_t value_count(const RowValues& values);

/// Copies the `index`-th reported row into the oracle's layout.
void gather_row(const RowValues& values, std::int64_t index, oracle::RowShape shape,
                std::vector<float>& row);

/// The `index`-th value of a local row, by its global row and column.
[[nodiscard]] Element element_at(const oracle::ShardModel& shard, std::int64_t row,
                                 std::int64_t index, oracle::Interval expected = {});
/// The same in words.
[[nodiscard]] std::string name_element(const oracle::ShardModel& shard, std::int64_t row,
                                       std::int64_t index);

/// Compares every reported row. The report must have `required_rows` (ascending), and a complete
/// one must have every row that has left its initial values.
[[nodiscard]] std::optional<RowDifference> first_difference(
    const oracle::ShardModel& shard, const RowValues& values, bool complete,
    std::span<const std::int64_t> required_rows);

/// Makes the model agree with a report that it differs from, so that the copies of a wrong shard
/// are not each blamed for it.
void adopt_report(const ShardState& state, oracle::ShardModel& shard);

/// The first place at which two lists of one length differ in their bits.
[[nodiscard]] std::optional<std::int64_t> first_differing_bits(std::span<const float> a,
                                                               std::span<const float> b);

}  // namespace shardsim::sim::checks
