#include "shardsim/scenario/batches/key_shuffle.h"

#include <algorithm>
#include <numeric>

namespace shardsim::sim {
namespace {

template <typename T>
void append_range(std::vector<T>& to, const std::vector<T>& from, Range range) {
  to.insert(to.end(), from.begin() + range.begin, from.begin() + range.end);
}

}  // namespace

JaggedBatch with_shuffled_keys(const JaggedBatch& batch, Random random) {
  const std::int64_t count = count_of(batch.keys);
  if (count == 0) return batch;
  std::vector<std::int64_t> first_bags = {0};
  std::vector<std::int64_t> first_ids = {0};
  for (const std::int64_t stride : batch.stride_per_key) {
    const auto lengths = batch.lengths.begin() + first_bags.back();
    first_ids.push_back(std::accumulate(lengths, lengths + stride, first_ids.back()));
    first_bags.push_back(first_bags.back() + stride);
  }
  std::string unread = "unread";
  while (std::ranges::count(batch.keys, unread) > 0) unread += '_';

  std::vector<std::int64_t> order(count + 1);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t key) { return random.at(key).bits(); });
  JaggedBatch shuffled{.stride = batch.stride};
  for (const std::int64_t place : order) {
    const std::int64_t key = place % count;
    const Range ids{first_ids[key], first_ids[key + 1]};
    shuffled.keys.push_back(place == count ? unread : batch.keys[key]);
    shuffled.stride_per_key.push_back(batch.stride_per_key[key]);
    shuffled.inverse_indices.push_back(batch.inverse_indices[key]);
    append_range(shuffled.lengths, batch.lengths, {first_bags[key], first_bags[key + 1]});
    append_range(shuffled.values, batch.values, ids);
    if (!batch.weights.empty()) append_range(shuffled.weights, batch.weights, ids);
  }
  return shuffled;
}

}  // namespace shardsim::sim
