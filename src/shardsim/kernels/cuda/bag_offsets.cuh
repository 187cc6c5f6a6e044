#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/cuda/launch.cuh"

namespace shardsim::SHARDSIM_GPU {

/// Prefix sums of the lengths, from 0 to the total.
void sum_lengths(Launcher& gpu, Span<const std::int32_t> lengths, Span<std::int64_t> offsets);

/// For each bag and for the end, how many bags before it are kept: all but the empty ones within
/// the ascending ranges `skipping`. The result is scratch memory.
[[nodiscard]] Span<const std::int64_t> rank_kept_bags(Launcher& gpu,
                                                      Span<const std::int64_t> offsets,
                                                      const std::vector<Range>& skipping);

/// Throws ShapeError unless the kept bags' offsets, and the total, just fill `kept`.
void keep_offsets(Launcher& gpu, Span<const std::int64_t> offsets,
                  const std::vector<Range>& skipping, Span<std::int64_t> kept);

}  // namespace shardsim::SHARDSIM_GPU
