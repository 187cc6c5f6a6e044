#include "shardsim/oracle/routed_feature.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace shardsim::sim::oracle {
namespace {

/// One key's part of a batch.
struct KeyView {
  std::span<const std::int32_t> lengths;
  std::int64_t first_id = 0;
  std::span<const std::int64_t> inverse;
};

KeyView view_of_key(const JaggedBatch& batch, std::int64_t key) {
  const auto strides = batch.stride_per_key.begin();
  const std::int64_t first_bag = std::accumulate(strides, strides + key, std::int64_t{0});
  const auto lengths = batch.lengths.begin();
  KeyView view{.lengths = std::span(batch.lengths).subspan(first_bag, strides[key]),
               .first_id = std::accumulate(lengths, lengths + first_bag, std::int64_t{0})};
  if (key < count_of(batch.inverse_indices)) view.inverse = batch.inverse_indices[key];
  return view;
}

std::int32_t kept_length(std::int32_t length, const TableConfig& table, RoutedFeature& routed) {
  const auto& processor = table.feature_processor;
  if (!processor || length <= processor->max_length) return length;
  if (!processor->truncate) {
    routed.refusal = "a bag of " + std::to_string(length) + " ids is longer than max_length " +
                     std::to_string(processor->max_length);
  }
  ++routed.truncated_count;
  return static_cast<std::int32_t>(processor->max_length);
}

/// Keeps the id, and returns it as it is routed.
std::int64_t keep_id(std::int64_t id, const TableConfig& table, RoutedFeature& routed) {
  const std::int64_t row_count = table.num_embeddings;
  if (!table.managed_collision && table.bounds_check == BoundsCheck::Modulo) {
    id = static_cast<std::int64_t>(static_cast<std::uint64_t>(id) %
                                   static_cast<std::uint64_t>(row_count));
  }
  routed.kept_ids.push_back(id);
  if (table.managed_collision || (0 <= id && id < row_count)) return id;
  if (table.bounds_check == BoundsCheck::Error) {
    routed.refusal = "id " + std::to_string(id) + " is outside the table's " +
                     std::to_string(row_count) + " rows";
  }
  ++routed.replaced_count;
  return 0;
}

void collect_ids(const JaggedBatch& batch, const KeyView& key, const TableConfig& table,
                 RoutedFeature& routed) {
  const bool weighted = table.weighted && routed.pooled && !batch.weights.empty();
  std::unordered_map<std::int64_t, std::int64_t> first_places;
  const std::int64_t id_count =
      std::reduce(key.lengths.begin(), key.lengths.end(), std::int64_t{0});
  routed.kept_ids.reserve(id_count);
  routed.sent.reserve(id_count);
  routed.kept_bags.reserve(key.lengths.size() + 1);
  std::int64_t bag_begin = key.first_id;
  for (std::int32_t bag = 0; bag < count_of(key.lengths); ++bag) {
    const std::int32_t length = kept_length(key.lengths[bag], table, routed);
    for (std::int32_t position = 0; position < length; ++position) {
      const std::int64_t id = keep_id(batch.values[bag_begin + position], table, routed);
      std::int64_t place = count_of(routed.sent);
      if (!routed.pooled) {
        if (table.use_index_dedup) place = first_places.try_emplace(id, place).first->second;
        routed.vector_of.push_back(place);
      }
      if (place < count_of(routed.sent)) continue;
      const float weight = weighted ? batch.weights[bag_begin + position] : 1.0F;
      routed.sent.push_back({.id = id, .bag = bag, .position = position, .weight = weight});
    }
    routed.kept_bags.push_back(count_of(routed.kept_ids));
    bag_begin += key.lengths[bag];
  }
}

void assign_owners(const TableGeometry& geometry, const Owners& owners, bool is_remapped,
                   RoutedFeature& routed) {
  routed.shard_begin.assign(geometry.row_shards.size() + 1, 0);
  for (SentId& sent : routed.sent) {
    sent.row_shard = owners.row_shard_of(sent.id);
    sent.row = is_remapped ? kNoRow : sent.id - geometry.row_shards[sent.row_shard].begin;
    ++routed.shard_begin[sent.row_shard + 1];
  }
  std::partial_sum(routed.shard_begin.begin(), routed.shard_begin.end(),
                   routed.shard_begin.begin());
  std::vector<std::int32_t> next = routed.shard_begin;
  routed.by_shard.resize(routed.sent.size());
  for (std::int32_t place = 0; place < count_of(routed.sent); ++place) {
    routed.by_shard[next[routed.sent[place].row_shard]++] = place;
  }
}

}  // namespace

RoutedFeature route_feature(const JaggedBatch& batch, const std::string& feature,
                            const TableConfig& table, const TableGeometry& geometry,
                            const Owners& owners) {
  RoutedFeature routed{.pooled = table.pooling != Pooling::None, .kept_bags = {0}};
  const std::int64_t key = std::ranges::find(batch.keys, feature) - batch.keys.begin();
  if (key == count_of(batch.keys)) {
    routed.refusal = "the batch lacks the feature";
  } else {
    const KeyView view = view_of_key(batch, key);
    collect_ids(batch, view, table, routed);
    if (routed.pooled) {
      // A batch without samples has no outputs, whatever bags it carries.
      routed.vector_of.assign(view.inverse.begin(), view.inverse.end());
      if (view.inverse.empty()) {
        routed.vector_of.resize(std::min(batch.stride, routed.bag_count()));
        std::iota(routed.vector_of.begin(), routed.vector_of.end(), 0);
      }
    }
  }
  assign_owners(geometry, owners, table.managed_collision.has_value(), routed);
  return routed;
}

}  // namespace shardsim::sim::oracle
