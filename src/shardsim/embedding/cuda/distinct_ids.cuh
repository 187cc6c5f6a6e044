#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/embedding/remap_step.h"
#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {

/// A RemapRun, for kernels.
struct RemapRunView {
  Span<const std::int64_t> ids;
  Span<std::int64_t> rows;
  std::int64_t shard = 0;
};

/// The runs of all shards, end to end.
struct RemapRuns {
  Span<const RemapRunView> runs;
  Span<const Range> items;
  std::int64_t item_count = 0;
};

/// What each shard's remapper must see of a step, brought to the host: a run for each feature, with
/// its distinct ids in the order of their first occurrence, and how often each occurred.
class DistinctIds {
 public:
  /// No runs at all.
  explicit DistinctIds(std::size_t shard_count) : runs_(shard_count) {}
  /// Waits for the GPU.
  DistinctIds(Launcher& gpu, const std::vector<ShardRemap>& remaps, const RemapRuns& all);
  DistinctIds(const DistinctIds&) = delete;
  DistinctIds& operator=(const DistinctIds&) = delete;

  [[nodiscard]] std::span<const RemapRun> runs_of(std::size_t shard) const { return runs_[shard]; }

 private:
  std::vector<std::int64_t> ids_;
  std::vector<std::int64_t> repeats_;
  std::vector<std::int64_t> rows_;
  std::vector<std::vector<RemapRun>> runs_;
};

}  // namespace shardsim::SHARDSIM_GPU
