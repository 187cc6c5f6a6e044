#include "shardsim/kernels/cuda/route_passes.cuh"

#include "shardsim/kernels/cuda/bag_offsets.cuh"
#include "shardsim/kernels/cuda/first_occurrences.cuh"

namespace shardsim::SHARDSIM_GPU::routing {
namespace {

struct Item {
  LookupView lookup;
  std::int64_t lookup_index;
  std::int64_t in_key;
};

__device__ __forceinline__ Item item_at(const Tables& tables, std::int64_t item) {
  const std::int64_t index = range_index(tables.items, item);
  return {tables.lookups.load(index), index, item - tables.items.load(index).begin};
}

__global__ void check_ids(Tables tables, Batch batch, Items items, Routed routed,
                          FirstFault fault) {
  for (const std::int64_t item : thread_items(items.ids.size())) {
    const auto [lookup, index, in_key] = item_at(tables, item);
    const std::int64_t at = lookup.ids.begin + in_key;
    const auto offsets = batch.offsets.part(lookup.bags.begin, lookup.bags.size() + 1);
    std::int64_t bag = count_below(offsets, at + 1) - 1;
    std::int64_t id = batch.ids.load(at);
    if (bag < 0 || bag == lookup.bags.size()) {
      bag = kCutOff;
    } else if (const std::int64_t position = at - offsets.load(bag);
               position >= lookup.max_length) {
      if (!lookup.truncates) fault.report(kCount * (item - position) + kLongBag);
      bag = kCutOff;
    } else if (!lookup.takes_any_id && (id < 0 || id >= lookup.row_count)) {
      if (lookup.bounds_check == BoundsCheck::Modulo) {
        id = bucket_of(id, 0, lookup.row_count);
      } else if (lookup.bounds_check == BoundsCheck::Replace) {
        routed.replaced_ids.atomic_add(index, 1);
        id = 0;
      } else {
        fault.report(kCount * item + kBadId);
        id = 0;
      }
    }
    items.ids.store(item, id);
    items.bags.store(item, bag);
  }
}

__global__ void find_pieces(Tables tables, Batch batch, Items items, Order order, Routed routed,
                            FirstFault fault) {
  for (const std::int64_t item : thread_items(items.ids.size())) {
    if (!order.items.empty()) order.items.store(item, item);
    order.pieces.store(item, tables.pieces.size());
    const std::int64_t bag = items.bags.load(item);
    if (bag == kCutOff || (!items.firsts.empty() && items.firsts.load(item) != item)) continue;
    const auto [lookup, index, in_key] = item_at(tables, item);
    const IdHome home =
        lookup.rule.route(items.ids.load(item), tables.held.data() + lookup.first_held);
    if (home.row_shard < 0 || home.row_shard >= lookup.row_shard_count) {
      fault.report(kCount * item + kNoShard);
      continue;
    }
    items.ids.store(item, home.id);
    const std::int64_t first_piece = lookup.first_piece + home.row_shard;
    order.pieces.store(item, tables.pieces_of_lookups.load(first_piece));

    // A bag that stays whole is counted by its first id, which spares the others their atomics.
    std::int64_t counted = 1;
    if (lookup.keeps_order) {
      const std::int64_t at = lookup.ids.begin + in_key;
      if (batch.offsets.load(lookup.bags.begin + bag) != at) continue;
      counted = std::min(batch.offsets.load(lookup.bags.begin + bag + 1) - at, lookup.max_length);
    }
    for (std::int64_t block = 0; block < lookup.block_count; ++block) {
      const std::int32_t piece =
          tables.pieces_of_lookups.load(first_piece + block * lookup.row_shard_count);
      routed.lengths.atomic_add(tables.piece_bags.load(piece).begin + bag,
                                static_cast<std::int32_t>(counted));
    }
  }
}

__global__ void count_pieces(Tables tables, Order order, Starts starts, Routed routed) {
  for (const std::int64_t index : thread_items(tables.pieces.size())) {
    const PieceView piece = tables.pieces.load(index);
    const Range bags = tables.piece_bags.load(index);
    const std::int64_t ids = starts.ids_by_bag.load(bags.end) - starts.ids_by_bag.load(bags.begin);
    std::int64_t answers = piece.answers == Answers::PerId ? ids : bags.size();
    if (piece.answers == Answers::PerFilledBag) {
      answers = starts.filled_by_bag.load(bags.end) - starts.filled_by_bag.load(bags.begin);
    }
    routed.counts.store(PieceCounts::kSize * index, bags.size());
    routed.counts.store(PieceCounts::kSize * index + 1, ids);
    routed.counts.store(PieceCounts::kSize * index + 2, answers);
    starts.vectors_by_piece.store(index, ids * piece.width);
    if (order.items.empty()) continue;
    starts.order_by_piece.store(
        index, count_below<std::uint64_t>(order.pieces, static_cast<std::uint64_t>(index)));
  }
}

__global__ void send_ids(Tables tables, Batch batch, Items items, Order order, Starts starts,
                         Routed routed) {
  for (const std::int64_t place : thread_items(order.pieces.size())) {
    const auto first_piece = static_cast<std::int64_t>(order.pieces.load(place));
    if (first_piece == tables.pieces.size()) continue;
    const std::int64_t item = order.items.empty() ? place : order.items.load(place);
    const auto [lookup, index, in_key] = item_at(tables, item);
    const std::int64_t at = lookup.ids.begin + in_key;
    const std::int64_t bag = items.bags.load(item);
    const std::int64_t position = at - batch.offsets.load(lookup.bags.begin + bag);
    const std::int64_t first_bag = tables.piece_bags.load(first_piece).begin;
    const std::int64_t in_piece =
        order.items.empty()
            ? starts.ids_by_bag.load(first_bag + bag) - starts.ids_by_bag.load(first_bag) + position
            : place - starts.order_by_piece.load(first_piece);
    const std::int64_t id = items.ids.load(item);
    float weight = lookup.sends_positions ? static_cast<float>(position) : 1.0F;
    if (lookup.weighted && !routed.weights.empty()) weight = batch.weights.load(at);

    std::int64_t piece = first_piece;
    for (std::int64_t block = 0; block < lookup.block_count; ++block) {
      const std::int64_t start = starts.ids_by_bag.load(tables.piece_bags.load(piece).begin);
      routed.ids.store(start + in_piece, id);
      if (!routed.weights.empty()) routed.weights.store(start + in_piece, weight);
      const PieceView view = tables.pieces.load(piece);
      if (!routed.vector_offsets.empty()) {
        routed.vector_offsets.store(lookup.first_vector + block * lookup.ids.size() + in_key,
                                    starts.vectors_by_piece.load(piece) + in_piece * view.width);
      }
      piece = view.next_block;
    }
  }
}

__global__ void point_repeats_at_firsts(Tables tables, Items items, Routed routed) {
  for (const std::int64_t item : thread_items(items.firsts.size())) {
    const std::int64_t back = item - items.firsts.load(item);
    if (back == 0) continue;
    const auto [lookup, index, in_key] = item_at(tables, item);
    for (std::int64_t block = 0; block < lookup.block_count; ++block) {
      const std::int64_t own = lookup.first_vector + block * lookup.ids.size() + in_key;
      routed.vector_offsets.store(own, routed.vector_offsets.load(own - back));
    }
  }
}

__global__ void list_filled_bags(Tables tables, Starts starts, Routed routed) {
  for (const std::int64_t bag : thread_items(routed.lengths.size())) {
    if (routed.lengths.load(bag) == 0) continue;
    const std::int64_t first = tables.piece_bags.load(range_index(tables.piece_bags, bag)).begin;
    const std::int64_t rank = starts.filled_by_bag.load(bag) - starts.filled_by_bag.load(first);
    routed.filled_bags.store(starts.ids_by_bag.load(first) + rank, bag - first);
  }
}

}  // namespace

void run_passes(Launcher& gpu, const Passes& passes, FirstFault fault) {
  const auto& [tables, batch, routed, item_count, deduplicated, sorts, counts_filled_bags] = passes;
  const Grid by_item = gpu.grid_for(item_count);
  const std::int64_t piece_count = tables.pieces.size();
  const std::int64_t bag_count = routed.lengths.size();
  gpu.fill_bytes(routed.lengths, 0);
  gpu.fill_bytes(routed.replaced_ids, 0);

  Items items{gpu.scratch<std::int64_t>(item_count), gpu.scratch<std::int64_t>(item_count), {}};
  gpu.launch("check_ids", check_ids, by_item, tables, batch, items, routed, fault);
  if (!deduplicated.empty()) items.firsts = first_occurrences(gpu, items.ids, deduplicated);
  Order order{gpu.scratch<std::uint64_t>(item_count),
              gpu.scratch<std::int64_t>(sorts ? item_count : 0)};
  gpu.launch("find_pieces", find_pieces, by_item, tables, batch, items, order, routed, fault);
  if (sorts) {
    const Order sorted{gpu.scratch<std::uint64_t>(item_count),
                       gpu.scratch<std::int64_t>(item_count)};
    gpu.sort_pairs(order.pieces, sorted.pieces, order.items, sorted.items, bits_for(piece_count));
    order = sorted;
  }

  const auto offsets = gpu.scratch<std::int64_t>(bag_count + 1);
  sum_lengths(gpu, routed.lengths, offsets);
  Starts starts{
      offsets, {}, gpu.scratch<std::int64_t>(piece_count), gpu.scratch<std::int64_t>(piece_count)};
  if (counts_filled_bags) starts.filled_by_bag = rank_kept_bags(gpu, offsets, {{0, bag_count}});
  gpu.launch("count_pieces", count_pieces, gpu.grid_for(piece_count), tables, order, starts,
             routed);
  if (!routed.vector_offsets.empty()) {
    gpu.exclusive_sum(starts.vectors_by_piece, starts.vectors_by_piece);
  }

  gpu.launch("send_ids", send_ids, by_item, tables, batch, items, order, starts, routed);
  if (!deduplicated.empty() && !routed.vector_offsets.empty()) {
    gpu.launch("point_repeats_at_firsts", point_repeats_at_firsts, by_item, tables, items, routed);
  }
  if (!routed.filled_bags.empty()) {
    gpu.launch("list_filled_bags", list_filled_bags, gpu.grid_for(bag_count), tables, starts,
               routed);
  }
}

}  // namespace shardsim::SHARDSIM_GPU::routing
