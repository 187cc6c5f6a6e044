#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checks/layouts.h"
#include "shardsim/checks/ledger.h"
#include "shardsim/checks/row_comparison.h"
#include "shardsim/checks/subject.h"
#include "shardsim/core/observer.h"
#include "shardsim/runtime/simulation.h"

// The checks, under the name of the file that holds each. Those of shape-invariants come first in
// every phase, and the others index only observations that they have passed.
namespace shardsim::sim::checks {

/// One rank's part of one step.
struct RankStep {
  const Subject& subject;
  const ModelledStep& step;
  Rank rank;

  [[nodiscard]] Site site(std::int32_t lookup = -1) const {
    return {.step = step.number(), .rank = rank, .lookup = lookup};
  }
  /// The rank's own bags.
  [[nodiscard]] const oracle::RoutedFeature& feature(std::int32_t lookup) const {
    return step.feature(subject.lookups[lookup], rank);
  }
};

/// What is wrong with an observation's shape.
struct Malformed {
  std::string message;  ///< Follows "rank 3 ".
  std::int32_t table = -1;
  std::int32_t lookup = -1;
};

// global_size_agreement, exact_cover. Both skip a rank that has not published.
void check_global_size_agreement(const Subject& subject, const Layouts& layouts, Ledger& ledger);
void check_exact_cover(const Subject& subject, const Layouts& layouts, Ledger& ledger);

// shape_invariants. Each says whether the observation is safe to index.
[[nodiscard]] bool check_batch_shape(const RankStep& at, const BatchReceived& received,
                                     Ledger& ledger);
[[nodiscard]] bool check_arrival_shape(const RankStep& at, const Arrivals& arrivals,
                                       Ledger& ledger);
[[nodiscard]] bool check_vector_shapes(const RankStep& at, const std::vector<Vectors>& vectors,
                                       std::string_view what, Ledger& ledger);
[[nodiscard]] std::optional<Malformed> malformed_rows(const oracle::ShardModel& shard,
                                                      const RowValues& values);
/// Requires the report's shards in ascending order; they then match the rank's holdings.
[[nodiscard]] std::optional<Malformed> malformed_state(const Subject& subject, Rank rank,
                                                       const StateReported& state);

// exactly_once
void check_batch_identity(const RankStep& at, const BatchReceived& received, Ledger& ledger);
void check_gradient_identity(const RankStep& at, const GradientReceived& received, Ledger& ledger);

// lossless_integers. Says whether `observed` is `expected` narrowed, which is then a finding.
bool check_narrowing(const Site& site, std::int64_t expected, std::int64_t observed,
                     Ledger& ledger);
/// For an id of a table without managed collision that did not arrive as it should.
void check_wide_routing(const Subject& subject, const Site& site, Ledger& ledger);

// id_routing
void check_replaced_ids(const RankStep& at, const BatchReceived& received, Ledger& ledger);
void check_id_routing(const RankStep& at, std::span<const Arrivals> exchanges, Ledger& ledger);
/// For a subject that shows only the global rows that a rank's own ids were given.
void check_remapped_ids(const RankStep& at, std::int32_t lookup, std::span<const std::int64_t> rows,
                        Ledger& ledger);

// reference_forward
void check_reference_forward(const Site& site, const oracle::RoutedFeature& routed,
                             oracle::TableModel& model, const Vectors& output, Ledger& ledger);

// reference_update. The first two give the model what they have verified.
void verify_changed_rows(const Site& site, const oracle::ShardPrediction& prediction,
                         const RowValues& observed, bool fp16, oracle::ShardModel& shard,
                         Ledger& ledger);
void verify_position_weights(const Site& site, std::span<const oracle::Interval> expected,
                             const std::vector<float>& observed, std::vector<float>& weights,
                             Ledger& ledger);
void report_stray_update(const Site& site, const RowDifference& difference, Ledger& ledger);

// read_only
void report_evaluation_write(const Site& site, std::string_view change, Ledger& ledger);

// eviction_reset
void check_evictions(const RankStep& at, std::span<const Eviction> evictions, Ledger& ledger);
/// How a shard's residents differ from the oracle's, if they do. It follows "rank 3 ".
[[nodiscard]] std::optional<std::string> collision_difference(const Site& site,
                                                              const oracle::CollisionModel& model,
                                                              const ShardState& state,
                                                              Ledger& ledger);
void check_stray_reset(const Site& site, const RowDifference& difference, Ledger& ledger);

// replica_agreement. The model holds what `site.peer` reported.
void check_replica(const Site& site, const oracle::ShardModel& shard, const ShardState& state,
                   std::span<const std::int64_t> changed_rows, Ledger& ledger);
void check_replicated_positions(const Site& site, const std::vector<float>& first,
                                const std::vector<float>& observed, Ledger& ledger);

// fused_kernel_parity
void check_output_parity(const RankStep& at, const OutputProduced& output,
                         const OutputProduced& twin, Ledger& ledger);
[[nodiscard]] bool are_identical(const StateReported& state, const StateReported& twin);
/// The model holds what `state` reported. A null twin is an identical one.
void check_state_parity(const Subject& subject, const Site& site, const StateReported& state,
                        const StateReported* twin, Ledger& ledger);

// runtime_checks
[[nodiscard]] Check check_broken_by(const RuntimeFailure& failure);
void check_runtime(const RuntimeReport& runtime, Ledger& ledger);

}  // namespace shardsim::sim::checks
