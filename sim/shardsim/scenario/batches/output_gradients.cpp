#include "shardsim/scenario/batches/output_gradients.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "shardsim/core/hash.h"
#include "shardsim/core/lookup.h"

namespace shardsim::sim {
namespace {

Vectors zero_vectors(std::int64_t count, std::int64_t width) {
  return {count, width, std::vector<float>(count * width)};
}

}  // namespace

OutputGradients::OutputGradients(const Scenario& scenario)
    : world_size_(scenario.world_size), exact_(scenario.arithmetic == Arithmetic::Exact) {
  std::map<std::string, std::size_t> keys;
  // Names rather than positions, so that dropping a table leaves the others' gradients alone.
  const Random random = Random(scenario.seed).at(Purpose::Gradients);
  for (const Lookup& lookup : lookups_of(scenario.embeddings.tables)) {
    const TableConfig& table = scenario.embeddings.tables[lookup.table];
    readers_.push_back({.key = keys.emplace(lookup.feature, keys.size()).first->second,
                        .pooling = table.pooling,
                        .width = table.embedding_dim,
                        .max_length = table.feature_processor
                                          ? table.feature_processor->max_length
                                          : std::numeric_limits<std::int64_t>::max(),
                        .random = random.at(hash_text(table.name)).at(hash_text(lookup.feature))});
  }
}

std::vector<Vectors> OutputGradients::draw(const JaggedBatch& batch,
                                           std::int64_t first_sample) const {
  std::vector<Bags> keys;
  std::span<const std::int32_t> rest = batch.lengths;
  for (std::size_t key = 0; key < batch.keys.size(); ++key) {
    keys.push_back({rest.first(batch.stride_per_key[key]), batch.inverse_indices[key], first_sample,
                    batch.stride});
    rest = rest.subspan(batch.stride_per_key[key]);
  }
  std::vector<Vectors> gradients;
  gradients.reserve(readers_.size());
  for (const Reader& reader : readers_) {
    const Bags& bags = keys[reader.key];
    gradients.push_back(reader.pooling == Pooling::None ? sequence(reader, bags)
                                                        : pooled(reader, bags));
  }
  return gradients;
}

Vectors OutputGradients::pooled(const Reader& reader, const Bags& bags) const {
  Vectors vectors = zero_vectors(bags.sample_count, reader.width);
  for (std::int64_t sample = 0; sample < bags.sample_count; ++sample) {
    const std::int64_t length = bags.lengths[bags.bag_of(sample)];
    const std::int64_t divisor = reader.pooling == Pooling::Mean
                                     ? std::clamp<std::int64_t>(length, 1, reader.max_length)
                                     : 1;
    add(reader.random.at(bags.first_sample + sample), divisor, vectors, sample);
  }
  return vectors;
}

// A shared bag takes the sum over its samples, so it does not matter which ranks get them.
Vectors OutputGradients::sequence(const Reader& reader, const Bags& bags) const {
  std::vector<std::int64_t> offsets = {0};
  for (const std::int64_t length : bags.lengths) {
    offsets.push_back(offsets.back() + std::min(length, reader.max_length));
  }
  Vectors vectors = zero_vectors(offsets.back(), reader.width);
  for (std::int64_t sample = 0; sample < bags.sample_count; ++sample) {
    const std::int64_t bag = bags.bag_of(sample);
    const Random of_sample = reader.random.at(bags.first_sample + sample);
    for (std::int64_t id = offsets[bag]; id < offsets[bag + 1]; ++id) {
      add(of_sample.at(id - offsets[bag]), 1, vectors, id);
    }
  }
  return vectors;
}

void OutputGradients::add(Random random, std::int64_t multiple, Vectors& vectors,
                          std::int64_t index) const {
  // Never 0, which would hide a lost update, and 0 on average, so that weights stay small.
  constexpr std::array kQuarters = {-1.0F, -0.75F, -0.5F, -0.25F, 0.25F, 0.5F, 0.75F, 1.0F};
  const auto scale = static_cast<float>(world_size_ * multiple);
  for (std::int64_t column = 0; column < vectors.width; ++column) {
    const Random draw = random.at(column);
    const float value =
        exact_ ? kQuarters[draw.below(kQuarters.size())] : static_cast<float>(2 * draw.unit() - 1);
    vectors.values[index * vectors.width + column] += scale * value;
  }
}

}  // namespace shardsim::sim
