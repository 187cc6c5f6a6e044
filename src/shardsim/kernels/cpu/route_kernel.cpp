#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "shardsim/kernels/route_kernel.h"

namespace shardsim {
namespace {

/// The memory of one call of RouteKernel::route.
struct RouteArrays {
  std::span<const std::int64_t> batch_offsets;
  std::span<const std::int64_t> batch_ids;
  std::span<const float> batch_weights;
  std::span<std::int64_t> counts;
  std::span<std::int32_t> lengths;
  std::span<std::int64_t> ids;
  std::span<float> weights;
  std::span<std::int64_t> vector_offsets;
  std::span<std::int64_t> filled_bags;
  std::span<std::int64_t> replaced_ids;
};

/// Where a piece's next values go in the routed arrays.
struct PieceCursor {
  std::int64_t first_bag = 0;
  std::int64_t id = 0;
  std::int64_t vector = 0;
  std::int64_t filled_bag = 0;
};

/// Routes the usual lookup, one that is pooled and sends every id as it is, in loops that decide
/// nothing id by id.
struct PlainRoute {
  const RouteArrays& arrays;
  const LookupRoute& route;
  const KeyedJaggedTensor::Key& key;
  std::span<const PieceCursor> cursors;  ///< By piece.

  [[nodiscard]] bool applies() const;
  /// Writes the pieces' counts, and their lengths over zeros. Of the cursors it reads `first_bag`.
  /// `shards` has room for the row shard of each id, unless there is only one.
  void count(std::span<std::int32_t> shards) const;
  /// Writes the rest, given what `count` left in `shards`.
  void scatter(std::span<const std::int32_t> shards) const;
};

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
    if (!route.skips_empty_bags(key)) {
      sizes.answers = route.table.pooling == Pooling::None ? sizes.ids : sizes.bags;
    }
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

// A counting sort in two passes. The first finds each id's home and counts the pieces; the second
// writes each id at its piece's cursor. Both walk the bags in order, so order within a bag is kept.
struct RoutePasses : RouteArrays {
  static constexpr std::int32_t kNotSent = -1;

  std::shared_ptr<const RouteTable> table;
  std::vector<KeyedJaggedTensor::Key> keys;
  std::int64_t step = 0;

  // For an id that is not sent, `id` is where its first occurrence stands in the key, or -1 if it
  // was cut off.
  using Homes = std::vector<IdHome>;

  using Cursor = PieceCursor;

  /// What the first pass found out about a lookup.
  struct Found {
    bool is_plain = false;
    std::vector<std::int32_t> plain_shards;
    Homes homes;
  };

  void operator()() const {
    // Work never yields, so all the ranks and streams on one thread can share these.
    thread_local std::vector<Found> by_lookup;
    thread_local std::vector<Cursor> cursors;
    if (by_lookup.size() < keys.size()) by_lookup.resize(keys.size());
    place_bags(cursors);
    std::ranges::fill(lengths, 0);
    std::ranges::fill(replaced_ids, 0);
    for (std::size_t lookup = 0; lookup < keys.size(); ++lookup) {
      const PlainRoute plain{*this, table->lookups[lookup], keys[lookup], cursors};
      Found& found = by_lookup[lookup];
      found.is_plain = plain.applies();
      if (found.is_plain) {
        if (plain.route.row_shard_count > 1) found.plain_shards.resize(plain.key.ids.size());
        plain.count(found.plain_shards);
      } else {
        find_homes(lookup, found.homes);
        count(lookup, found.homes);
      }
    }
    place_ids(cursors);
    std::int64_t first_vector = 0;
    for (std::size_t lookup = 0; lookup < keys.size(); ++lookup) {
      const LookupRoute& route = table->lookups[lookup];
      const Found& found = by_lookup[lookup];
      if (found.is_plain) {
        PlainRoute{*this, route, keys[lookup], cursors}.scatter(found.plain_shards);
        continue;
      }
      for (std::size_t first = 0; first < route.pieces.size(); first += route.row_shard_count) {
        scatter(lookup, found.homes, &route.pieces[first], cursors, first_vector);
        first_vector += keys[lookup].ids.size();
      }
    }
  }

  [[nodiscard]] Range ids_of(std::int64_t bag) const {
    return {batch_offsets[bag], batch_offsets[bag + 1]};
  }

  [[nodiscard]] BagPlace place(std::size_t lookup, std::int64_t bag) const {
    return {step, table->lookups[lookup], keys[lookup], bag};
  }

  [[nodiscard]] std::int64_t kept_length(std::size_t lookup, std::int64_t bag) const {
    const auto& processor = table->lookups[lookup].table.feature_processor;
    const std::int64_t length = ids_of(bag).size();
    if (!processor || length <= processor->max_length) return length;
    if (processor->truncate) return processor->max_length;
    refuse_long_bag(place(lookup, bag), length);
  }

  [[nodiscard]] std::int64_t checked_id(std::size_t lookup, std::int64_t bag,
                                        std::int64_t id) const {
    const TableConfig& config = table->lookups[lookup].table;
    if (config.managed_collision || Range{0, config.num_embeddings}.contains(id)) return id;
    if (config.bounds_check == BoundsCheck::Modulo) {
      return static_cast<std::int64_t>(static_cast<std::uint64_t>(id) %
                                       static_cast<std::uint64_t>(config.num_embeddings));
    }
    if (config.bounds_check == BoundsCheck::Replace) {
      ++replaced_ids[lookup];
      return 0;
    }
    refuse_id(place(lookup, bag), id);
  }

  void find_homes(std::size_t lookup, Homes& homes) const {
    const LookupRoute& route = table->lookups[lookup];
    const KeyedJaggedTensor::Key& key = keys[lookup];
    homes.assign(key.ids.size(), IdHome{kNotSent, -1});
    std::unordered_map<std::int64_t, std::int64_t> first_seen;
    for (std::int64_t bag = key.bags.begin; bag < key.bags.end; ++bag) {
      const std::int64_t end = ids_of(bag).begin + kept_length(lookup, bag);
      for (std::int64_t at = ids_of(bag).begin; at < end; ++at) {
        const std::int64_t id = checked_id(lookup, bag, batch_ids[at]);
        IdHome& home = homes[at - key.ids.begin];
        if (route.table.use_index_dedup) {
          const auto seen = first_seen.try_emplace(id, at - key.ids.begin);
          home.id = seen.first->second;
          if (!seen.second) continue;
        }
        home = route.router.route(id);
        SHARDSIM_ASSERT(0 <= home.row_shard && home.row_shard < route.row_shard_count);
      }
    }
  }

  void count(std::size_t lookup, const Homes& homes) const {
    const LookupRoute& route = table->lookups[lookup];
    const KeyedJaggedTensor::Key& key = keys[lookup];
    std::vector<PieceCounts> by_shard(route.row_shard_count, {.bags = key.bags.size()});
    std::vector<std::int64_t> last_bags(route.row_shard_count, -1);
    for (std::int64_t bag = key.bags.begin; bag < key.bags.end; ++bag) {
      for (std::int64_t at = ids_of(bag).begin; at < ids_of(bag).end; ++at) {
        const std::int32_t shard = homes[at - key.ids.begin].row_shard;
        if (shard == kNotSent) continue;
        ++by_shard[shard].ids;
        if (std::exchange(last_bags[shard], bag) != bag) ++by_shard[shard].answers;
      }
    }
    for (std::size_t shard = 0; shard < route.pieces.size(); ++shard) {
      PieceCounts piece = by_shard[shard % by_shard.size()];
      if (!route.skips_empty_bags(key)) {
        piece.answers = route.table.pooling == Pooling::None ? piece.ids : piece.bags;
      }
      piece.write(counts, route.pieces[shard]);
    }
  }

  void place_bags(std::vector<Cursor>& cursors) const {
    cursors.assign(table->piece_widths.size(), {});
    for (std::size_t lookup = 0; lookup < keys.size(); ++lookup) {
      for (const std::int32_t piece : table->lookups[lookup].pieces) {
        cursors[piece].first_bag = keys[lookup].bags.size();
      }
    }
    std::int64_t bag_count = 0;
    for (Cursor& cursor : cursors) bag_count += std::exchange(cursor.first_bag, bag_count);
    require_size("routed lengths", count_of(lengths), bag_count);
  }

  void place_ids(std::vector<Cursor>& cursors) const {
    std::int64_t id = 0;
    std::int64_t vector = 0;
    for (std::int64_t piece = 0; piece < count_of(cursors); ++piece) {
      cursors[piece] = {cursors[piece].first_bag, id, vector, id};
      const std::int64_t id_count = PieceCounts::read(counts, piece).ids;
      id += id_count;
      vector += id_count * table->piece_widths[piece];
    }
    require_within("routed ids", {0, id}, count_of(ids));
  }

  // Sends a lookup's ids to the `pieces` of one column block.
  void scatter(std::size_t lookup, const Homes& homes, const std::int32_t* pieces,
               std::vector<Cursor>& cursors, std::int64_t first_vector) const {
    const TableConfig& config = table->lookups[lookup].table;
    const KeyedJaggedTensor::Key& key = keys[lookup];
    const bool positions = config.feature_processor.has_value();
    for (std::int64_t bag = key.bags.begin; bag < key.bags.end; ++bag) {
      const Range bag_ids = ids_of(bag);
      for (std::int64_t at = bag_ids.begin; at < bag_ids.end; ++at) {
        const std::int64_t in_key = at - key.ids.begin;
        const IdHome home = homes[in_key];
        if (home.row_shard == kNotSent) {
          if (vector_offsets.empty()) continue;
          vector_offsets[first_vector + in_key] = vector_offsets[first_vector + home.id];
          continue;
        }
        const std::int32_t piece = pieces[home.row_shard];
        Cursor& cursor = cursors[piece];
        if (++lengths[cursor.first_bag + bag - key.bags.begin] == 1 && !filled_bags.empty()) {
          filled_bags[cursor.filled_bag++] = bag - key.bags.begin;
        }
        if (positions) {
          weights[cursor.id] = static_cast<float>(at - bag_ids.begin);
        } else if (!weights.empty()) {
          weights[cursor.id] = config.weighted ? batch_weights[at] : 1.0F;
        }
        if (!vector_offsets.empty()) vector_offsets[first_vector + in_key] = cursor.vector;
        ids[cursor.id++] = home.id;
        cursor.vector += table->piece_widths[piece];
      }
    }
  }
};

void copy_kept_offsets(std::span<const std::int64_t> offsets, const std::vector<Range>& skipping,
                       std::span<std::int64_t> kept) {
  const std::int64_t bag_count = count_of(offsets) - 1;
  const std::int64_t last = count_of(kept) - 1;
  std::int64_t count = 0;
  std::int64_t bag = 0;
  // Every bag is written and only some are counted, which spares a branch on each.
  const auto copy_until = [&](std::int64_t end, bool keeps_empty) {
    for (end = std::min(end, bag_count); bag < end; ++bag) {
      kept[std::min(count, last)] = offsets[bag];
      count += std::int64_t{keeps_empty} | std::int64_t{offsets[bag] != offsets[bag + 1]};
    }
  };
  for (const Range range : skipping) {
    copy_until(range.begin, true);
    copy_until(range.end, false);
  }
  copy_until(bag_count, true);
  require_size("bags to answer", count, count_of(kept) - 1);
  kept.back() = offsets.back();
}

class CpuRouteKernel final : public RouteKernel {
 public:
  void route(Stream& stream, std::shared_ptr<const RouteTable> table,
             const KeyedJaggedTensor& batch, std::vector<KeyedJaggedTensor::Key> keys,
             const StepInfo& step, const RoutedIds& routed) const override {
    check_route_operands(*table, batch, keys, routed);
    Work work = route_work(batch, routed, step.step);
    work.run = RoutePasses{
        {batch.offsets().span(), batch.values().span(), batch.weights().span(),
         routed.counts.span(), routed.lengths.span(), routed.ids.span(), routed.weights.span(),
         routed.vector_offsets.span(), routed.filled_bags.span(), routed.replaced_ids.span()},
        std::move(table),
        std::move(keys),
        step.step};
    stream.enqueue(std::move(work));
  }

  Tensor<std::int64_t> offsets_of(Stream& stream,
                                  const Tensor<std::int32_t>& lengths) const override {
    Tensor<std::int64_t> offsets(stream, lengths.size() + 1, "offsets");
    stream.enqueue({.label = "sum lengths",
                    .reads = {lengths.region()},
                    .writes = {offsets.region()},
                    .run = [from = lengths.span(), to = offsets.span()] {
                      to[0] = 0;
                      for (std::size_t i = 0; i < from.size(); ++i) to[i + 1] = to[i] + from[i];
                    }});
    return offsets;
  }

  Tensor<std::int64_t> without_empty_bags(Stream& stream, const Tensor<std::int64_t>& offsets,
                                          std::vector<Range> skipping,
                                          std::int64_t kept_count) const override {
    SHARDSIM_ASSERT(!offsets.empty());
    Tensor<std::int64_t> kept(stream, kept_count + 1, "offsets of answered bags");
    stream.enqueue({.label = "skip empty bags",
                    .reads = {offsets.region()},
                    .writes = {kept.region()},
                    .run = [from = offsets.span(), skipping = std::move(skipping),
                            to = kept.span()] { copy_kept_offsets(from, skipping, to); }});
    return kept;
  }
};

}  // namespace

std::shared_ptr<const RouteKernel> make_cpu_route_kernel() {
  return std::make_shared<CpuRouteKernel>();
}

}  // namespace shardsim
