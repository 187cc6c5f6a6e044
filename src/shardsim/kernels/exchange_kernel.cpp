#include "shardsim/kernels/exchange_kernel.h"

namespace shardsim {
namespace {

// Moves read a slice each of the same few tensors, so one region per tensor stands for them all.
void declare_read(Region region, Work& work) {
  const auto same = std::ranges::find(work.reads, region.allocation, &Region::allocation);
  if (same == work.reads.end()) return work.reads.push_back(region);
  const std::size_t end =
      std::max(same->offset_bytes + same->size_bytes, region.offset_bytes + region.size_bytes);
  same->offset_bytes = std::min(same->offset_bytes, region.offset_bytes);
  same->size_bytes = end - same->offset_bytes;
}

void declare_index(const Tensor<std::int64_t>& index, std::int64_t count, Work& work) {
  if (index.empty()) return;
  require_size("vector index", index.size(), count);
  declare_read(index.region(), work);
}

}  // namespace

Work declare_moves(const Tensor<float>& from, const Tensor<float>& to,
                   const std::vector<VectorMove>& moves) {
  Work work{.label = "move vectors", .reads = {from.region()}, .writes = {to.region()}};
  for (const VectorMove& move : moves) {
    declare_index(move.from.index, move.count, work);
    declare_index(move.to.index, move.count, work);
  }
  return work;
}

Work declare_divisions(const Tensor<float>& vectors, const std::vector<MeanDivision>& divisions) {
  Work work{.label = "divide by bag length", .writes = {vectors.region()}};
  for (const MeanDivision& mean : divisions) {
    declare_read(mean.lengths.region(), work);
    declare_index(mean.bag_of_vector, mean.count, work);
  }
  return work;
}

}  // namespace shardsim
