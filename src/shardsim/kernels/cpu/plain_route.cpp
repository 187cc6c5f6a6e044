#include "shardsim/kernels/cpu/plain_route.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace shardsim::cpu {
namespace {

template <typename T>
std::span<T> of_key(std::span<T> values, const KeyedJaggedTensor::Key& key) {
  return values.subspan(key.ids.begin, key.ids.size());
}

std::span<std::int32_t> lengths_of(const PlainRoute& plain, std::size_t shard) {
  return plain.arrays.lengths.subspan(plain.cursors[plain.route.pieces[shard]].first_bag,
                                      plain.key.bags.size());
}

void find_row_shards(const LookupRoute& route, std::span<const std::int64_t> ids,
                     std::span<std::int32_t> shards) {
  const RouteRule& rule = route.router.rule();
  if (rule.kind != RouteRule::Kind::EvenRows || rule.block == 1 ||
      std::max(route.table.num_embeddings, rule.block) >
          std::numeric_limits<std::uint32_t>::max()) {
    std::ranges::transform(ids, shards.begin(),
                           [&](std::int64_t id) { return route.router.row_shard_of(id); });
    return;
  }
  // For 32-bit operands, a 64-bit reciprocal that is rounded up gives the exact quotient.
  __extension__ using Wide = unsigned __int128;
  const std::uint64_t reciprocal = std::numeric_limits<std::uint64_t>::max() / rule.block + 1;
  std::ranges::transform(ids, shards.begin(), [reciprocal](std::int64_t id) {
    return static_cast<std::int32_t>(Wide{reciprocal} * static_cast<std::uint64_t>(id) >> 64U);
  });
}

/// Of the first column block.
void count_lengths(const PlainRoute& plain, std::span<const std::int32_t> shards) {
  const std::int64_t* const offsets = &plain.arrays.batch_offsets[plain.key.bags.begin];
  const std::int64_t bag_count = plain.key.bags.size();
  const std::int32_t shard_count = plain.route.row_shard_count;
  if (shard_count == 1) {
    const std::span<std::int32_t> lengths = lengths_of(plain, 0);
    for (std::int64_t bag = 0; bag < bag_count; ++bag) {
      lengths[bag] = static_cast<std::int32_t>(offsets[bag + 1] - offsets[bag]);
    }
    return;
  }
  thread_local std::vector<std::int32_t*> scratch;
  scratch.resize(shard_count);
  std::int32_t** const lengths = scratch.data();
  for (std::int32_t shard = 0; shard < shard_count; ++shard) {
    lengths[shard] = lengths_of(plain, shard).data();
  }
  std::int64_t at = 0;
  for (std::int64_t bag = 0; bag < bag_count; ++bag) {
    for (const std::int64_t end = offsets[bag + 1] - plain.key.ids.begin; at < end; ++at) {
      const std::int32_t shard = shards[at];
      SHARDSIM_ASSERT(0 <= shard && shard < shard_count);
      ++lengths[shard][bag];
    }
  }
}

/// Distributes values to the pieces of the column block that starts at `first_shard`. `value_at` is
/// given an id's place in the key and its row shard.
template <typename T, typename ValueAt>
void distribute(const PlainRoute& plain, std::size_t first_shard,
                std::span<const std::int32_t> shards, std::span<T> routed, ValueAt value_at) {
  thread_local std::vector<T*> scratch;
  scratch.resize(plain.route.row_shard_count);
  T** const next = scratch.data();
  for (std::int32_t shard = 0; shard < plain.route.row_shard_count; ++shard) {
    next[shard] = routed.data() + plain.cursors[plain.route.pieces[first_shard + shard]].id;
  }
  for (std::size_t at = 0; at < shards.size(); ++at) {
    *next[shards[at]]++ = value_at(at, shards[at]);
  }
}

void list_filled_bags(std::span<const std::int32_t> lengths, std::span<std::int64_t> filled) {
  filled = filled.first(lengths.size() - std::ranges::count(lengths, 0));
  std::size_t count = 0;
  for (std::int64_t bag = 0; count < filled.size(); ++bag) {
    filled[count] = bag;
    count += lengths[bag] > 0 ? 1 : 0;
  }
}

}  // namespace

bool PlainRoute::applies() const {
  const TableConfig& table = route.table;
  if (!arrays.vector_offsets.empty() || table.feature_processor || table.use_index_dedup ||
      key.ids.size() == 0) {
    return false;
  }
  if (table.managed_collision) return true;
  // Only an id outside the table is negative, or leaves a negative distance to the last row.
  const auto last_row = static_cast<std::uint64_t>(table.num_embeddings - 1);
  std::uint64_t signs = 0;
  for (const std::int64_t id : of_key(arrays.batch_ids, key)) {
    signs |= static_cast<std::uint64_t>(id) | (last_row - static_cast<std::uint64_t>(id));
  }
  return signs >> 63U == 0;
}

void PlainRoute::count(std::span<std::int32_t> shards) const {
  const std::size_t shard_count = route.row_shard_count;
  if (shard_count > 1) find_row_shards(route, of_key(arrays.batch_ids, key), shards);
  count_lengths(*this, shards);
  for (std::size_t shard = 0; shard < shard_count; ++shard) {
    const std::span<const std::int32_t> lengths = lengths_of(*this, shard);
    PieceCounts sizes{.bags = key.bags.size(), .ids = key.ids.size()};
    if (shard_count > 1 || route.skips_empty_bags(key)) {
      sizes.ids = 0;
      for (const std::int32_t length : lengths) {
        sizes.ids += length;
        sizes.answers += length > 0 ? 1 : 0;
      }
    }
    if (!route.skips_empty_bags(key)) sizes.answers = sizes.bags;
    for (std::size_t same = shard; same < route.pieces.size(); same += shard_count) {
      sizes.write(arrays.counts, route.pieces[same]);
      if (same != shard) std::ranges::copy(lengths, lengths_of(*this, same).begin());
    }
  }
}

void PlainRoute::scatter(std::span<const std::int32_t> shards) const {
  const std::span<const std::int64_t> ids = of_key(arrays.batch_ids, key);
  std::span<const float> weights;
  if (!arrays.weights.empty() && route.table.weighted) weights = of_key(arrays.batch_weights, key);
  for (std::size_t first = 0; first < route.pieces.size(); first += route.row_shard_count) {
    if (route.row_shard_count == 1) {
      const std::int64_t first_id = cursors[route.pieces[first]].id;
      std::ranges::copy(ids, arrays.ids.begin() + first_id);
      if (!weights.empty()) std::ranges::copy(weights, arrays.weights.begin() + first_id);
      continue;
    }
    distribute(
        *this, first, shards, arrays.ids,
        [ids, held = route.router.held().data(), raw = route.table.managed_collision.has_value()](
            std::size_t at, std::int32_t shard) {
          return raw ? ids[at] : to_underlying(local_row_of(GlobalRow{ids[at]}, held[shard]));
        });
    if (weights.empty()) continue;
    distribute(*this, first, shards, arrays.weights,
               [weights](std::size_t at, std::int32_t /*shard*/) { return weights[at]; });
  }
  for (std::size_t shard = 0; shard < route.pieces.size(); ++shard) {
    const PieceCounts sizes = PieceCounts::read(arrays.counts, route.pieces[shard]);
    const std::int64_t first_id = cursors[route.pieces[shard]].id;
    if (!arrays.weights.empty() && !route.table.weighted) {
      std::ranges::fill(arrays.weights.subspan(first_id, sizes.ids), 1.0F);
    }
    if (!arrays.filled_bags.empty()) {
      list_filled_bags(lengths_of(*this, shard), arrays.filled_bags.subspan(first_id, sizes.ids));
    }
  }
}

}  // namespace shardsim::cpu
