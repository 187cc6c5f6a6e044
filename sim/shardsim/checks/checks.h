#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checks/check_results.h"
#include "shardsim/checks/layouts.h"
#include "shardsim/checks/model_under_test.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/core/observer.h"
#include "shardsim/oracle/shard_model.h"

// The parts of checks that the phases and other checks call by name, under the file that holds
// each. Those of shape-invariants come first in every phase, and the others index only observations
// that they have passed.
namespace shardsim::sim::checks {

// Reported rows against the oracle's, bit for bit. All of it requires well-formed reports.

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

/// One rank's part of one step.
struct RankStep {
  ModelUnderTest& tested;
  const ModelledStep& step;
  Rank rank;

  [[nodiscard]] Site site(std::int32_t lookup = -1) const {
    return {.step = step.number(), .rank = rank, .lookup = lookup};
  }
  /// The rank's own bags.
  [[nodiscard]] const oracle::RoutedFeature& feature(std::int32_t lookup) const {
    return step.feature(tested.lookups[lookup], rank);
  }
};

/// What is wrong with an observation's shape.
struct Malformed {
  std::string message;  ///< Follows "rank 3 ".
  std::int32_t table = -1;
  std::int32_t lookup = -1;
};

// preflight. Says whether the batch is legal.
[[nodiscard]] bool check_preflight(const RankStep& at, bool was_accepted, CheckResults& results);

// shape_invariants. Each says whether the observation is safe to index.
[[nodiscard]] bool check_batch_shape(const RankStep& at, const BatchReceived& received,
                                     CheckResults& results);
[[nodiscard]] bool check_arrival_shape(const RankStep& at, const Arrivals& arrivals,
                                       CheckResults& results);
[[nodiscard]] bool check_vector_shapes(const RankStep& at, const std::vector<Vectors>& vectors,
                                       std::string_view what, CheckResults& results);
[[nodiscard]] std::optional<Malformed> malformed_rows(const oracle::ShardModel& shard,
                                                      const RowValues& values);
/// Requires the report's shards in ascending order; they then match the rank's holdings.
[[nodiscard]] std::optional<Malformed> malformed_state(const ModelUnderTest& tested, Rank rank,
                                                       const StateReported& state);

// exactly_once
void check_batch_identity(const RankStep& at, const BatchReceived& received, CheckResults& results);
void check_gradient_identity(const RankStep& at, const GradientReceived& received,
                             CheckResults& results);

// lossless_integers. Says whether `observed` is `expected` narrowed, which is then a finding.
bool check_narrowing(const Site& site, std::int64_t expected, std::int64_t observed,
                     CheckResults& results);
/// For an id of a table without managed collision that did not arrive as it should.
void check_wide_routing(const ModelUnderTest& tested, const Site& site, CheckResults& results);

// id_routing
void check_replaced_ids(const RankStep& at, const BatchReceived& received, CheckResults& results);
void check_id_routing(const RankStep& at, std::span<const Arrivals> exchanges,
                      CheckResults& results);
/// For a target that shows only the global rows that a rank's own ids were given.
void check_remapped_ids(const RankStep& at, std::int32_t lookup, std::span<const std::int64_t> rows,
                        CheckResults& results);

// reference_update. Both give the oracle what they have verified.
/// Returns the first difference in a row that should not have changed, which it has reported.
[[nodiscard]] std::optional<RowDifference> check_updated_rows(
    const Site& site, const oracle::TableModel& model, const oracle::ShardPrediction& prediction,
    const ShardState& state, oracle::ShardModel& shard, CheckResults& results);
void verify_position_weights(const Site& site, std::span<const oracle::Interval> expected,
                             const std::vector<float>& observed, std::vector<float>& weights,
                             CheckResults& results);

// read_only, on the state after an evaluation step.
/// Returns the first difference, which it has reported. Only a shard's first copy is counted.
std::optional<RowDifference> check_rows_unchanged(const Site& site, const oracle::ShardModel& shard,
                                                  const ShardState& state, bool is_first_copy,
                                                  CheckResults& results);
void report_evaluation_write(const Site& site, std::string_view change, CheckResults& results);
/// Whether a step that should only have evaluated could have trained without changing anything.
[[nodiscard]] bool hides_updates(const ModelUnderTest& tested, const CheckResults& results);

// eviction_reset
void check_evictions(const RankStep& at, std::span<const Eviction> evictions,
                     CheckResults& results);
/// How a shard's residents differ from the oracle's, if they do. It follows "rank 3 ".
[[nodiscard]] std::optional<std::string> collision_difference(const Site& site,
                                                              const oracle::CollisionModel& model,
                                                              const ShardState& state,
                                                              CheckResults& results);
void check_stray_reset(const Site& site, const RowDifference& difference, CheckResults& results);

// replica_agreement. The model holds what `site.peer` reported.
void check_replica(const Site& site, const oracle::ShardModel& shard, const ShardState& state,
                   std::span<const std::int64_t> changed_rows, CheckResults& results);
void check_replicated_positions(const Site& site, const std::vector<float>& first,
                                const std::vector<float>& observed, CheckResults& results);

// fused_kernel_parity
[[nodiscard]] bool are_identical(const StateReported& state, const StateReported& unfused);

}  // namespace shardsim::sim::checks
