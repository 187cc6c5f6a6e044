#pragma once

#include <cstdint>
#include <utility>

namespace shardsim {

/// The sizes at which the library changes path. None changes an exact result, so the fuzzer lowers
/// them, and its small cases run the code that only large jobs would.
struct Tuning {
  std::int32_t threads = 0;  ///< How many a CPU kernel's work is cut for. 0: the machine's.
  /// In cache lines read and written, which take a nanosecond each at the least.
  std::int64_t least_cost_per_thread = 8192;
  std::int64_t insertion_sort_ids = 32;  ///< More are sorted by radix.
  /// The write positions of 2,048 digits stay in the cache.
  std::int32_t radix_digit_bits = 11;
  /// About a second-level cache. Rows of larger tables are prefetched further ahead.
  std::int64_t near_table_bytes = std::int64_t{1} << 20U;
  /// About one core's share of a third-level cache. Larger outputs bypass it.
  std::int64_t cached_output_bytes = std::int64_t{4} << 20U;
  /// Rows that 2D replicas or observers have yet to take may repeat this often before they are
  /// sorted.
  std::int64_t repeated_rows = std::int64_t{1} << 16U;
  /// In a larger group, a shard is sent no bags by a rank that has no ids for it. All ranks must
  /// agree on this.
  std::int32_t dense_exchange_ranks = 16;

  std::int64_t mch_sample_size = 256;  ///< Residents from which MCH estimates a cutoff.
  /// Standard deviations by which that cutoff errs high, so that it seldom takes a second try.
  std::int64_t mch_cutoff_margin = 2;
  /// Fewer residents are read sooner than a watch list is kept.
  std::int64_t mch_watched_residents = 4096;
  std::int64_t mch_longest_watch = 4096;  ///< In steps.
  std::int64_t mch_cached_ages = std::int64_t{1} << 16U;
  std::int64_t mch_insertion_sort_ids = 16;
  std::int64_t mch_matched_ids = 128;  ///< Looked up together. It cannot be raised.

  /// A GPU sums a row's gradients in chunks of 2 to this power, in the batch's order from the row's
  /// first, and then adds the chunks in order. Inexact sums depend on it.
  std::int32_t gpu_chunk_bits = 8;
  /// A GPU sorts the ids of several tables together while those have at most this many rows.
  std::int64_t gpu_sorted_rows = INT64_MAX;
  /// Rows go between the host and a GPU in parts, since it need not have room for a table twice.
  std::int64_t gpu_part_floats = std::int64_t{4} << 20U;
  /// A larger download goes through pageable memory, and blocks its stream.
  std::int64_t gpu_pinned_bytes = std::int64_t{16} << 20U;

  friend bool operator==(const Tuning&, const Tuning&) = default;
};

/// While it lives, the calling thread's work goes by `values`, which must outlive it.
class ScopedTuning {
 public:
  explicit ScopedTuning(const Tuning& values) : outer_(std::exchange(current_, &values)) {}
  ScopedTuning(const ScopedTuning&) = delete;
  ScopedTuning& operator=(const ScopedTuning&) = delete;
  ~ScopedTuning() { current_ = outer_; }

  [[nodiscard]] static const Tuning& current() { return *current_; }

 private:
  static constexpr Tuning kDefaults{};
  static constinit inline thread_local const Tuning* current_ = &kDefaults;
  const Tuning* outer_;
};

[[nodiscard]] inline const Tuning& tuning() { return ScopedTuning::current(); }

}  // namespace shardsim
