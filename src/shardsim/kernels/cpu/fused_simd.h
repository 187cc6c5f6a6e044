#pragma once

#include <cstdint>

#include "shardsim/core/config.h"
#include "shardsim/kernels/row_accessor.h"

// The fused kernel's inner loops, each dispatched to the best SIMD target that the machine runs.
namespace shardsim::cpu {

/// One run, with its rows turned into slots. Ids count from the run's first.
struct SlotRun {
  const std::int64_t* slots = nullptr;
  const float* weights = nullptr;  ///< Null unless weighted.
  std::int64_t id_count = 0;
  /// One more than there are vectors, counting from any number. Null if each id is a vector.
  const std::int64_t* offsets = nullptr;
  std::int64_t vector_count = 0;
  std::int64_t vector_stride = 0;
};

/// What the sizes of a whole launch say about the caches. No result depends on it.
struct CacheUse {
  bool rows_are_near = false;   ///< The tables stay in cache, so rows need less prefetching.
  bool streams_output = false;  ///< The output would not stay in cache, so it goes past it.
};

/// One id's share of its row's gradient.
struct Occurrence {
  std::int64_t row = 0;
  std::uint32_t vector = 0;  ///< In SortedGradients::vectors.
  float weight = 1;
};

struct DistinctRow {
  std::int64_t slot = 0;
  std::int64_t end = 0;  ///< Of its occurrences, which begin where the previous row's end.
};

struct SortedGradients {
  DistinctRow* rows = nullptr;
  std::int64_t row_count = 0;
  const Occurrence* occurrences = nullptr;
  std::int64_t occurrence_count = 0;
  const float* const* vectors = nullptr;
  bool weighted = false;  ///< If not, every weight is 1.

  [[nodiscard]] std::int64_t row_at(std::int64_t i) const {
    return occurrences[rows[i].end - 1].row;
  }
};

/// An update, with what is the same for all its rows worked out.
struct FusedStep {
  OptimizerConfig optimizer;
  std::int64_t number = 1;
  float divisor = 1;
  /// 1 / divisor where that is exact, so that multiplying gives the same bits; otherwise 0.
  float exact_reciprocal = 0;
  float bias_correction1 = 1;
  float bias_correction2 = 1;
};

/// Floats of scratch memory per column that the loops below need.
inline constexpr std::int64_t kScratchRows = 3;

void simd_pool(const RowAccessor& store, const SlotRun& run, CacheUse cache, float* vectors);
void simd_weight_gradients(const RowAccessor& store, const SlotRun& run, const float* vectors,
                           float* scratch, float* result);
void simd_sum_gradients(const SortedGradients& gradients, std::int64_t width, float* sums);
void simd_update(const RowAccessor& store, const SortedGradients& gradients, const FusedStep& step,
                 float* scratch);
[[nodiscard]] const char* simd_target_name();

}  // namespace shardsim::cpu
