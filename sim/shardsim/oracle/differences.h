#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string_view>

#include "shardsim/core/config.h"

namespace shardsim::sim::oracle {

/// A way in which another system means to differ from the library. docs/target-protocol.md defines
/// each. In the order of kDifferenceNames.
enum class Difference : std::uint8_t {
  MeanByReciprocal,
  DivisorEpsilon,
  MeanByWeightSum,
  GradientDividedFirst,
  DataParallelUpdatesAllRows,
  MchRoutingByRange,
  MchHistoryFirstBatch,
  EvictionFillsHalf,
  EvictionKeepsWeights,
  EvictionKeepsOptimizerState,
  Fp16StepRounded,
  BiasCorrectionInFp32,
  AdamByReciprocal,
  StepCountsEvaluations,
  MaxNormRoundsTwice,
};

inline constexpr std::array<std::string_view, 15> kDifferenceNames = {
    "mean_by_reciprocal",
    "divisor_epsilon",
    "mean_by_weight_sum",
    "gradient_divided_first",
    "data_parallel_updates_all_rows",
    "mch_routing_by_range",
    "mch_history_first_batch",
    "eviction_fills_half",
    "eviction_keeps_weights",
    "eviction_keeps_optimizer_state",
    "fp16_step_rounded",
    "bias_correction_in_fp32",
    "adam_by_reciprocal",
    "step_counts_evaluations",
    "max_norm_rounds_twice"};

/// Those that hold for one table.
class Differences {
 public:
  void add(Difference difference) { bits_.set(static_cast<std::size_t>(difference)); }
  [[nodiscard]] bool has(Difference difference) const {
    return bits_.test(static_cast<std::size_t>(difference));
  }

  /// Applies the differences that a config can express.
  void apply_to(TableConfig& table) const {
    auto& collision = table.managed_collision;
    if (!collision || collision->kind != CollisionKind::Mch) return;
    if (has(Difference::MchHistoryFirstBatch)) collision->history = CollisionHistory::FirstBatch;
    if (has(Difference::MchRoutingByRange) && collision->input_hash_size == 0) {
      collision->input_hash_size = INT64_MAX;
    }
  }

 private:
  std::bitset<kDifferenceNames.size()> bits_;
};

}  // namespace shardsim::sim::oracle
