// The fused kernel's loops that read rows in the order of the batch.

#include "shardsim/kernels/cpu/fused_simd.h"
#include "shardsim/kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardsim/kernels/cpu/fused_forward_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "shardsim/kernels/cpu/fused_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardsim::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kIdsAhead = 32;
inline constexpr std::int64_t kIdsAheadInPass = 16;
inline constexpr std::int64_t kIdsJustAhead = 8;

enum class LookAhead : std::uint8_t {
  None,
  RowStart,
  /// With few registers a long row is summed in several passes, and each asks for its own lines.
  EachPass,
};
inline constexpr LookAhead kUsualLookAhead =
    kLanes<Wide> < kSumLanes ? LookAhead::EachPass : LookAhead::RowStart;

template <typename Weight, bool kIsWeighted, LookAhead kLookAhead>
struct TableTerms {
  static constexpr bool kWeighted = kIsWeighted;
  static constexpr std::int64_t kPerLine = kCacheLineBytes / sizeof(Weight);

  const Weight* table;
  std::int64_t width;
  const std::int64_t* slots;
  const float* weights;
  std::int64_t last;

  [[nodiscard]] bool present(std::int64_t i) const { return slots[i] != kNoRow; }
  [[nodiscard]] const Weight* vector(std::int64_t i) const { return table + slots[i] * width; }
  [[nodiscard]] float weight(std::int64_t i) const { return weights[i]; }
  template <std::int64_t kColumns>
  HWY_INLINE void look_ahead(std::int64_t i, std::int64_t column) const {
    if constexpr (kLookAhead == LookAhead::None) return;
    const bool is_long = width > 2 * kPerLine;
    if (kLookAhead == LookAhead::EachPass && is_long) {
      if (kColumns >= kPerLine) prefetch_columns(i + kIdsAheadInPass, {column, column + kColumns});
      return;
    }
    if (column != 0) return;
    const std::int64_t ahead = std::min(i + kIdsAhead, last);
    if (HWY_LIKELY(present(ahead))) prefetch_row(vector(ahead), width);
    // Widening fp16 fills the core's window, so it does not reach a row's later lines early enough.
    if (std::is_same_v<Weight, std::uint16_t> && is_long) {
      prefetch_columns(i + kIdsJustAhead, {2 * kPerLine, width});
    }
  }

  HWY_INLINE void prefetch_columns(std::int64_t i, Range columns) const {
    const std::int64_t ahead = std::min(i, last);
    if (HWY_UNLIKELY(!present(ahead))) return;
#pragma GCC unroll 8
    for (std::int64_t c = columns.begin; c < columns.end; c += kPerLine) {
      hwy::Prefetch(vector(ahead) + c);
    }
  }
};

HWY_INLINE Range ids_of(const std::int64_t* offsets, std::int64_t vector) {
  if (offsets == nullptr) return {vector, vector + 1};
  return {offsets[vector] - offsets[0], offsets[vector + 1] - offsets[0]};
}

HWY_INLINE bool has_whole_lines(const float* vectors, std::int64_t stride) {
  return (reinterpret_cast<std::uintptr_t>(vectors) | stride * sizeof(float)) % kCacheLineBytes ==
         0;
}

// `run` is a copy because vector stores may alias anything, which would force it to be reloaded.
template <std::int64_t kWidth, typename Weight, bool kWeighted,
          LookAhead kLookAhead = kUsualLookAhead>
HWY_NOINLINE void pool_as(const RowAccessor& store, SlotRun run, CacheUse cache, float* vectors) {
  constexpr std::int64_t kFloatsPerLine = kCacheLineBytes / sizeof(float);
  constexpr std::int64_t kOutputsAhead = kWidth == 0 ? 0 : 512 / kWidth;
  const TableTerms<Weight, kWeighted, kLookAhead> terms{store.weights_at<Weight>(0),
                                                        kWidth == 0 ? store.width : kWidth,
                                                        run.slots, run.weights, run.id_count - 1};
  for (std::int64_t i = 0; i < std::min(kIdsAhead, run.id_count); ++i) {
    if (kLookAhead != LookAhead::None && terms.present(i))
      prefetch_row(terms.vector(i), terms.width);
  }

  const bool streamed =
      kWidth != 0 && cache.streams_output && has_whole_lines(vectors, run.vector_stride);
  const std::int64_t prefetch_end = streamed ? 0 : run.vector_count - kOutputsAhead;
  const std::int64_t first_offset = run.offsets == nullptr ? 0 : run.offsets[0];
  Range ids;
  for (std::int64_t i = 0; i < run.vector_count; ++i) {
    float* vector = vectors + i * run.vector_stride;
    if (i < prefetch_end) {
#pragma GCC unroll 16
      for (std::int64_t c = 0; c < kWidth; c += kFloatsPerLine) {
        hwy::Prefetch(vector + kOutputsAhead * run.vector_stride + c);
      }
    }
    ids = {ids.end, run.offsets == nullptr ? i + 1 : run.offsets[i + 1] - first_offset};
    sum_terms<kWidth>(terms, ids, terms.width, {vector, streamed});
  }
  if (streamed) hwy::FlushStream();
}

template <typename Weight>
void pool_of(const RowAccessor& store, const SlotRun& run, CacheUse cache, float* vectors) {
  with_common_width(store.width, [&](auto width) HWY_ATTR {
    if (run.weights != nullptr) return pool_as<width, Weight, true>(store, run, cache, vectors);
    if constexpr (width != 0 && width * sizeof(Weight) <= kCacheLineBytes) {
      if (cache.rows_are_near) {
        return pool_as<width, Weight, false, LookAhead::None>(store, run, cache, vectors);
      }
    } else if constexpr (width * sizeof(Weight) > 2 * kCacheLineBytes &&
                         std::is_same_v<Weight, float>) {
      // With nothing to widen, prefetches of every line would only crowd the loads.
      if (cache.rows_are_near) {
        return pool_as<width, Weight, false, LookAhead::RowStart>(store, run, cache, vectors);
      }
    }
    pool_as<width, Weight, false>(store, run, cache, vectors);
  });
}

void pool(const RowAccessor& store, const SlotRun& run, CacheUse cache, float* vectors) {
  (store.fp16 ? pool_of<std::uint16_t> : pool_of<float>)(store, run, cache, vectors);
}

void weight_gradients(const RowAccessor& store, const SlotRun& run, const float* vectors,
                      float* scratch, float* result) {
  const std::int64_t width = store.width;
  for (std::int64_t vector = 0; vector < run.vector_count; ++vector) {
    const float* gradient = vectors + vector * run.vector_stride;
    const Range ids = ids_of(run.offsets, vector);
    for (std::int64_t i = ids.begin; i < ids.end; ++i) {
      const std::int64_t ahead = i + kIdsAhead;
      if (ahead < run.id_count && run.slots[ahead] != kNoRow) {
        prefetch_weights(store, run.slots[ahead], width);
      }
      const std::int64_t slot = run.slots[i];
      result[i] =
          slot == kNoRow ? 0 : dot(fp32_weights(store, slot, width, scratch), gradient, width);
    }
  }
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace shardsim::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardsim::cpu {

HWY_EXPORT(pool);
HWY_EXPORT(weight_gradients);
HWY_EXPORT(target_name);

void simd_pool(const RowAccessor& store, const SlotRun& run, CacheUse cache, float* vectors) {
  HWY_DYNAMIC_DISPATCH(pool)(store, run, cache, vectors);
}

void simd_weight_gradients(const RowAccessor& store, const SlotRun& run, const float* vectors,
                           float* scratch, float* result) {
  HWY_DYNAMIC_DISPATCH(weight_gradients)(store, run, vectors, scratch, result);
}

const char* simd_target_name() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace shardsim::cpu
#endif
