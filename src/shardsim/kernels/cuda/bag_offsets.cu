#include "shardsim/kernels/cuda/bag_offsets.cuh"

#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

__global__ void widen_lengths(Span<const std::int32_t> lengths, Span<std::int64_t> wide) {
  for (const std::int64_t bag : thread_items(wide.size())) {
    wide.store(bag, bag < lengths.size() ? lengths.load(bag) : 0);
  }
}

__global__ void mark_kept_bags(Span<const std::int64_t> offsets, Span<const Range> skipping,
                               Span<std::int64_t> marks) {
  for (const std::int64_t bag : thread_items(offsets.size())) {
    bool kept = bag + 1 < offsets.size();
    if (kept && offsets.load(bag) == offsets.load(bag + 1)) {
      const std::int64_t range = range_index(skipping, bag);
      kept = range == skipping.size() || !skipping.load(range).contains(bag);
    }
    marks.store(bag, kept ? 1 : 0);
  }
}

__global__ void copy_kept_offsets(Span<const std::int64_t> offsets, Span<const std::int64_t> ranks,
                                  Span<std::int64_t> kept) {
  for (const std::int64_t bag : thread_items(offsets.size())) {
    const std::int64_t rank = ranks.load(bag);
    const bool is_kept = bag + 1 == offsets.size() || ranks.load(bag + 1) > rank;
    if (is_kept && rank < kept.size()) kept.store(rank, offsets.load(bag));
  }
}

}  // namespace

void sum_lengths(Launcher& gpu, Span<const std::int32_t> lengths, Span<std::int64_t> offsets) {
  require_size("offsets", offsets.size(), lengths.size() + 1);
  gpu.launch("widen_lengths", widen_lengths, gpu.grid_for(offsets.size()), lengths, offsets);
  gpu.exclusive_sum(offsets, offsets);
}

Span<const std::int64_t> rank_kept_bags(Launcher& gpu, Span<const std::int64_t> offsets,
                                        const std::vector<Range>& skipping) {
  const auto ranks = gpu.scratch<std::int64_t>(offsets.size());
  gpu.launch("mark_kept_bags", mark_kept_bags, gpu.grid_for(offsets.size()), offsets,
             gpu.upload(skipping), ranks);
  gpu.exclusive_sum(ranks, ranks);
  return ranks;
}

void keep_offsets(Launcher& gpu, Span<const std::int64_t> offsets,
                  const std::vector<Range>& skipping, Span<std::int64_t> kept) {
  const auto ranks = rank_kept_bags(gpu, offsets, skipping);
  gpu.launch("copy_kept_offsets", copy_kept_offsets, gpu.grid_for(offsets.size()), offsets, ranks,
             kept);
  require_size("bags to answer", gpu.read(ranks, ranks.size() - 1), kept.size() - 1);
}

}  // namespace shardsim::SHARDSIM_GPU
