#include "shardsim/kernels/exchange_kernel.h"

namespace shardsim {
namespace {

// Moves read a slice each of the same few tensors, so each tensor is declared once, and whole.
void declare_read(Region region, Work& work) {
  if (region.allocation == nullptr ||
      std::ranges::count(work.reads, region.allocation, &Region::allocation) > 0)
    return;
  work.reads.push_back({region.allocation, 0, region.allocation->size_bytes()});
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
