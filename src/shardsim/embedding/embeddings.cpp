#include "shardsim/embedding/embeddings.h"

#include <algorithm>

namespace shardsim {
namespace {

Range vector_in_block(const VectorBlock& block, std::int64_t vector) {
  const std::int64_t begin = block.offset + vector * block.stride;
  return {begin, begin + block.width};
}

}  // namespace

std::vector<Vectors> unpack(std::span<const float> values, const std::vector<VectorBlock>& blocks) {
  std::vector<Vectors> unpacked;
  unpacked.reserve(blocks.size());
  for (const VectorBlock& block : blocks) {
    Vectors& vectors = unpacked.emplace_back(Vectors{block.count, block.width, {}});
    vectors.values.reserve(block.count * block.width);
    for (std::int64_t vector = 0; vector < block.count; ++vector) {
      const auto part = part_of(values, vector_in_block(block, vector));
      vectors.values.insert(vectors.values.end(), part.begin(), part.end());
    }
  }
  return unpacked;
}

std::vector<float> pack(const std::vector<Vectors>& vectors,
                        const std::vector<VectorBlock>& blocks) {
  require_size("lookups to pack", count_of(vectors), count_of(blocks));
  std::int64_t size = 0;
  for (const VectorBlock& block : blocks) size += block.count * block.width;
  std::vector<float> values(size);
  for (std::size_t lookup = 0; lookup < blocks.size(); ++lookup) {
    const VectorBlock& block = blocks[lookup];
    const std::vector<float>& source = vectors[lookup].values;
    require_size("vectors to pack", count_of(source), block.count * block.width);
    for (std::int64_t vector = 0; vector < block.count; ++vector) {
      std::copy_n(source.begin() + vector * block.width, block.width,
                  part_of(std::span(values), vector_in_block(block, vector)).begin());
    }
  }
  return values;
}

}  // namespace shardsim
