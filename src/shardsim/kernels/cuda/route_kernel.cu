#include <cstdint>
#include <limits>
#include <vector>

#include "shardsim/kernels/cuda/id_map.cuh"
#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/cuda/lookup/quad.cuh"
#include "shardsim/kernels/cuda/ranges.cuh"
#include "shardsim/kernels/route_kernel.h"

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
                                  Span<std::int64_t> kept, LateFault fault) {
  for (const std::int64_t bag : thread_items(offsets.size())) {
    const std::int64_t rank = ranks.load(bag);
    if (bag + 1 == offsets.size() && rank + 1 != kept.size()) {
      fault.report(nullptr, rank, kept.size() - 1);
    }
    const bool is_kept = bag + 1 == offsets.size() || ranks.load(bag + 1) > rank;
    if (is_kept && rank < kept.size()) kept.store(rank, offsets.load(bag));
  }
}

/// Prefix sums of the lengths, from 0 to the total.
void sum_lengths(Launcher& gpu, Span<const std::int32_t> lengths, Span<std::int64_t> offsets) {
  require_size("offsets", offsets.size(), lengths.size() + 1);
  gpu.launch("widen_lengths", widen_lengths, gpu.grid_for(offsets.size()), lengths, offsets);
  gpu.exclusive_sum(offsets, offsets);
}

/// For each bag and for the end, how many bags before it are kept: all but the empty ones within
/// the ascending ranges `skipping`. The result is scratch memory.
Span<const std::int64_t> rank_kept_bags(Launcher& gpu, Span<const std::int64_t> offsets,
                                        const std::vector<Range>& skipping) {
  const auto ranks = gpu.scratch<std::int64_t>(offsets.size());
  gpu.launch("mark_kept_bags", mark_kept_bags, gpu.grid_for(offsets.size()), offsets,
             gpu.upload(skipping), ranks);
  gpu.exclusive_sum(ranks, ranks);
  return ranks;
}

void refuse_kept_bags(const GpuFault& fault) {
  require_size("bags to answer", fault.numbers[0], fault.numbers[1]);
}

/// It is a ShapeError unless the kept bags' offsets, and the total, just fill `kept`.
void keep_offsets(Launcher& gpu, Span<const std::int64_t> offsets,
                  const std::vector<Range>& skipping, Span<std::int64_t> kept) {
  const auto ranks = rank_kept_bags(gpu, offsets, skipping);
  gpu.launch("copy_kept_offsets", copy_kept_offsets, gpu.grid_for(offsets.size()), offsets, ranks,
             kept, gpu.watch_later(refuse_kept_bags));
}

}  // namespace

namespace routing {
namespace {

// Routing gives a thread to each *item*, one id of one lookup, so that a long bag costs no more
// than many short ones. The items are checked, find their piece and count themselves into its
// lengths. A stable sort by piece, over the few bits that a piece's number has, then puts them in
// the order in which they are sent. Where no lookup is split by rows or deduplicated, they are in
// order already. Where the host knows that each piece gets its whole key, one launch copies them.

struct LookupView {
  RouteRule rule;
  std::int64_t first_held = 0;    ///< In `Tables::held`.
  std::int64_t first_piece = 0;   ///< In `Tables::pieces_of_lookups`.
  std::int64_t first_vector = 0;  ///< In the routed `vector_offsets`.
  Range bags;                     ///< In the batch.
  Range ids;
  std::int64_t row_count = 0;
  std::int64_t max_length = 0;
  std::int32_t row_shard_count = 1;
  std::int32_t block_count = 1;
  BoundsCheck bounds_check = BoundsCheck::Error;
  bool takes_any_id = false;
  bool truncates = false;
  bool sends_positions = false;
  bool weighted = false;
  bool keeps_order = false;  ///< Each bag goes to one row shard as it is.

  [[nodiscard]] __device__ bool has_row_for(std::int64_t id) const {
    return takes_any_id || (0 <= id && id < row_count);
  }
  [[nodiscard]] __device__ std::int64_t substitute_for(std::int64_t id) const {
    return bounds_check == BoundsCheck::Modulo ? bucket_of(id, 0, row_count) : 0;
  }
};

enum class Answers : std::uint8_t { PerBag, PerFilledBag, PerId };

struct PieceView {
  std::int64_t width = 0;
  std::int32_t next_block = 0;  ///< The piece with the same rows and the next columns, if any.
  Answers answers = Answers::PerBag;
};

struct Tables {
  Span<const LookupView> lookups;
  Span<const Range> items;  ///< By lookup.
  Span<const Range> held;
  Span<const std::int32_t> pieces_of_lookups;
  Span<const PieceView> pieces;
  Span<const Range> piece_bags;  ///< In the routed `lengths`.
};

struct Batch {
  Span<const std::int64_t> offsets;
  Span<const std::int64_t> ids;
  Span<const float> weights;
};

/// RoutedIds.
struct Routed {
  Span<std::int64_t> counts;
  Span<std::int32_t> lengths;
  Span<std::int64_t> ids;
  Span<float> weights;
  Span<std::int64_t> vector_offsets;
  Span<std::int64_t> filled_bags;
  Span<std::int64_t> replaced_ids;
  Span<std::int64_t> offsets;
};

/// By item.
struct Items {
  Span<std::int64_t> ids;   ///< Checked, and then as their owner gets them.
  Span<std::int64_t> bags;  ///< Within the key, or kCutOff.
  /// Empty, or the item of the id's first occurrence, which alone is sent.
  Span<const std::int64_t> firsts;
};

/// The items in the order in which they are sent, and each one's piece in the first column block.
/// Those that stay have the number of pieces. Without `items`, the order is their own.
struct Order {
  Span<std::uint64_t> pieces;
  Span<std::int64_t> items;
};

/// Where the bags and pieces start.
struct Starts {
  Span<const std::int64_t> ids_by_bag;
  Span<const std::int64_t> filled_by_bag;  ///< How many bags before it have ids.
  Span<std::int64_t> order_by_piece;
  Span<std::int64_t> vectors_by_piece;
};

inline constexpr std::int64_t kCutOff = -1;

/// A fault's key is kCount × its item + one of these, so the least is the one that a walk through
/// the batch would meet first.
enum Refusal : std::uint8_t { kLongBag, kBadId, kNoShard, kCount };

/// The host waits for `first` unless the batch's bounds have shown it to be legal.
struct RouteFault {
  FirstFault first;
  LateFault late;

  __device__ void report(std::int64_t key) const {
    first.least_key.empty() ? late.report(nullptr) : first.report(key);
  }
};

[[noreturn]] void refuse_changed_batch(const GpuFault& /*fault*/) {
  throw ShapeError("routing refused a batch that was legal when it left the host");
}

struct Passes {
  Tables tables;
  Batch batch;
  Routed routed;
  std::int64_t item_count = 0;
  std::vector<Range> deduplicated;  ///< Items.
  bool sorts = false;
  bool counts_filled_bags = false;
};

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
                          RouteFault fault) {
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
    } else if (!lookup.has_row_for(id)) {
      if (lookup.bounds_check == BoundsCheck::Error) fault.report(kCount * item + kBadId);
      if (lookup.bounds_check == BoundsCheck::Replace) routed.replaced_ids.atomic_add(index, 1);
      id = lookup.substitute_for(id);
    }
    items.ids.store(item, id);
    items.bags.store(item, bag);
  }
}

__global__ void find_pieces(Tables tables, Batch batch, Items items, Order order, Routed routed,
                            RouteFault fault) {
  for (const std::int64_t item : thread_items(items.ids.size())) {
    if (!order.items.empty()) order.items.store(item, item);
    order.pieces.store(item, tables.pieces.size());
    const std::int64_t bag = items.bags.load(item);
    if (bag == kCutOff || (!items.firsts.empty() && items.firsts.load(item) != item)) continue;
    const auto [lookup, index, in_key] = item_at(tables, item);
    const IdHome home = lookup.rule.route(items.ids.load(item),
                                          backend::reach(tables.held.data()) + lookup.first_held);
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

/// Launches them all. What it refuses is reported to `fault`, and is not sent.
void run_passes(Launcher& gpu, const Passes& passes, RouteFault fault) {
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

  const auto offsets =
      routed.offsets.empty() ? gpu.scratch<std::int64_t>(bag_count + 1) : routed.offsets;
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

struct WholePiece {
  LookupView lookup;
  std::int64_t lookup_index = 0;
  std::int64_t first_bag = 0;  ///< In the routed `lengths`.
  std::int64_t first_id = 0;
  bool answers_ids = false;
  bool counts_replaced = false;  ///< One piece of each lookup does.
};

__global__ void send_whole_keys(Span<const WholePiece> pieces, std::int64_t id_count, Batch batch,
                                Routed routed, LateFault fault) {
  for (const std::int64_t index : thread_items(pieces.size())) {
    const WholePiece& piece = pieces[index];
    const std::int64_t bags = piece.lookup.bags.size();
    const std::int64_t ids = piece.lookup.ids.size();
    routed.counts.store(PieceCounts::kSize * index, bags);
    routed.counts.store(PieceCounts::kSize * index + 1, ids);
    routed.counts.store(PieceCounts::kSize * index + 2, piece.answers_ids ? ids : bags);
    if (index == 0 && !routed.offsets.empty())
      routed.offsets.store(routed.lengths.size(), id_count);
  }
  for (const std::int64_t bag : thread_items(routed.lengths.size())) {
    const WholePiece& piece = pieces[quads::owner_of(bag, pieces, &WholePiece::first_bag)];
    const std::int64_t own = piece.lookup.bags.begin + bag - piece.first_bag;
    const std::int64_t first = batch.offsets.load(own);
    routed.lengths.store(bag, static_cast<std::int32_t>(batch.offsets.load(own + 1) - first));
    if (routed.offsets.empty()) continue;
    routed.offsets.store(bag, piece.first_id + first - piece.lookup.ids.begin);
  }
  for (const std::int64_t place : thread_items(id_count)) {
    const WholePiece& piece = pieces[quads::owner_of(place, pieces, &WholePiece::first_id)];
    const LookupView& lookup = piece.lookup;
    const std::int64_t at = lookup.ids.begin + place - piece.first_id;
    std::int64_t id = batch.ids.load(at);
    if (!lookup.has_row_for(id)) {
      if (lookup.bounds_check == BoundsCheck::Error) fault.report(nullptr);
      if (lookup.bounds_check == BoundsCheck::Replace && piece.counts_replaced) {
        routed.replaced_ids.atomic_add(piece.lookup_index, 1);
      }
      id = lookup.substitute_for(id);
    }
    routed.ids.store(place, id);
    if (routed.weights.empty()) continue;
    float weight = lookup.weighted ? batch.weights.load(at) : 1.0F;
    if (lookup.sends_positions) {
      const auto offsets = batch.offsets.part(lookup.bags.begin, lookup.bags.size() + 1);
      weight = static_cast<float>(at - offsets.load(count_below(offsets, at + 1) - 1));
    }
    routed.weights.store(place, weight);
  }
}

using Keys = std::vector<KeyedJaggedTensor::Key>;

// Tables, on the host.
struct RouteLayout {
  std::vector<LookupView> lookups;
  EndToEnd items;
  std::vector<Range> held;
  std::vector<std::int32_t> pieces_of_lookups;
  std::vector<PieceView> pieces;
  EndToEnd piece_bags;
  std::int64_t most_ids = 0;

  RouteLayout(const RouteTable& table, const Keys& keys) : pieces(table.piece_widths.size()) {
    std::vector<std::int64_t> bag_counts(pieces.size());
    for (std::size_t lookup = 0; lookup < keys.size(); ++lookup) {
      const LookupRoute& route = table.lookups[lookup];
      add_lookup(route, keys[lookup]);
      Answers answers = route.table.pooling == Pooling::None ? Answers::PerId : Answers::PerBag;
      if (route.skips_empty_bags(keys[lookup])) answers = Answers::PerFilledBag;
      for (std::size_t i = 0; i < route.pieces.size(); ++i) {
        const std::int32_t piece = route.pieces[i];
        const std::int32_t next = route.pieces[(i + route.row_shard_count) % route.pieces.size()];
        pieces.at(piece) = {table.piece_widths.at(piece), next, answers};
        bag_counts[piece] = keys[lookup].bags.size();
      }
    }
    for (const std::int64_t count : bag_counts) piece_bags.add(count);
  }

  void add_lookup(const LookupRoute& route, const KeyedJaggedTensor::Key& key) {
    const TableConfig& table = route.table;
    const auto& processor = table.feature_processor;
    SHARDSIM_ASSERT(!processor || !table.use_index_dedup);
    const auto block_count = static_cast<std::int32_t>(route.pieces.size()) / route.row_shard_count;
    lookups.push_back(
        {.rule = route.router.rule(),
         .first_held = count_of(held),
         .first_piece = count_of(pieces_of_lookups),
         .first_vector = most_ids,
         .bags = key.bags,
         .ids = key.ids,
         .row_count = table.num_embeddings,
         .max_length = processor ? processor->max_length : std::numeric_limits<std::int64_t>::max(),
         .row_shard_count = route.row_shard_count,
         .block_count = block_count,
         .bounds_check = table.bounds_check,
         .takes_any_id = table.managed_collision.has_value(),
         .truncates = processor && processor->truncate,
         .sends_positions = processor.has_value(),
         .weighted = table.weighted && !processor,
         .keeps_order = route.row_shard_count == 1 && !table.use_index_dedup});
    items.add(key.ids.size());
    // Equal blocks need no list.
    if (route.router.rule().block == 0) {
      held.insert(held.end(), route.router.held().begin(), route.router.held().end());
    }
    pieces_of_lookups.insert(pieces_of_lookups.end(), route.pieces.begin(), route.pieces.end());
    most_ids += key.ids.size() * block_count;
  }
};

struct RouteLaunch {
  std::shared_ptr<const RouteTable> table;
  Keys keys;
  std::int64_t step;
  Batch batch;
  Routed routed;

  void operator()(Launcher& gpu) const {
    const RouteLayout layout(*table, keys);
    require_size("routed lengths", routed.lengths.size(), layout.piece_bags.total());
    if (!routed.offsets.empty())
      require_size("routed offsets", routed.offsets.size(), routed.lengths.size() + 1);
    require_within("routed ids", {0, layout.most_ids}, routed.ids.size());
    if (routed.vector_offsets.empty() && routed.filled_bags.empty() &&
        holds_for_all(&LookupRoute::sends_whole)) {
      return send_whole(gpu, layout);
    }
    Passes passes;
    passes.tables = {gpu.upload(layout.lookups),  gpu.upload(layout.items.ranges()),
                     gpu.constant(layout.held),   gpu.constant(layout.pieces_of_lookups),
                     gpu.constant(layout.pieces), gpu.constant(layout.piece_bags.ranges())};
    passes.batch = batch;
    passes.routed = routed;
    passes.item_count = layout.items.total();
    passes.counts_filled_bags = !routed.filled_bags.empty();
    for (std::size_t lookup = 0; lookup < keys.size(); ++lookup) {
      const LookupRoute& route = table->lookups[lookup];
      if (route.table.use_index_dedup) passes.deduplicated.push_back(layout.items.ranges()[lookup]);
      passes.sorts |= !layout.lookups[lookup].keeps_order;
      passes.counts_filled_bags |= route.skips_empty_bags(keys[lookup]);
    }
    if (holds_for_all(&LookupRoute::surely_accepts)) {
      return run_passes(gpu, passes, {.late = gpu.watch_later(refuse_changed_batch)});
    }
    const FirstFault fault = gpu.watch();
    run_passes(gpu, passes, {.first = fault});
    if (const auto key = gpu.first(fault)) refuse(gpu, layout.items, *key);
  }

  [[nodiscard]] bool holds_for_all(bool (LookupRoute::*property)(const KeyedJaggedTensor::Key&)
                                       const) const {
    for (std::size_t lookup = 0; lookup < keys.size(); ++lookup) {
      if (!(table->lookups[lookup].*property)(keys[lookup])) return false;
    }
    return true;
  }

  void send_whole(Launcher& gpu, const RouteLayout& layout) const {
    std::vector<WholePiece> pieces(layout.pieces.size());
    for (std::int64_t lookup = 0; lookup < count_of(keys); ++lookup) {
      const std::vector<std::int32_t>& own = table->lookups[lookup].pieces;
      for (const std::int32_t piece : own) {
        pieces[piece] = {.lookup = layout.lookups[lookup],
                         .lookup_index = lookup,
                         .first_bag = layout.piece_bags.ranges()[piece].begin,
                         .answers_ids = layout.pieces[piece].answers == Answers::PerId,
                         .counts_replaced = piece == own.front()};
      }
    }
    EndToEnd ids;
    for (WholePiece& piece : pieces) piece.first_id = ids.add(piece.lookup.ids.size()).begin;
    gpu.fill_bytes(routed.replaced_ids, 0);
    gpu.launch("send_whole_keys", send_whole_keys,
               gpu.grid_for(std::max({ids.total(), routed.lengths.size(), count_of(pieces)})),
               gpu.upload(pieces), ids.total(), batch, routed,
               gpu.watch_later(refuse_changed_batch));
  }

  [[noreturn]] void refuse(Launcher& gpu, const EndToEnd& items, std::int64_t fault) const {
    SHARDSIM_ASSERT(fault % kCount != kNoShard);
    const std::int64_t item = fault / kCount;
    const std::int64_t lookup = items.index_of(item);
    const KeyedJaggedTensor::Key& key = keys[lookup];
    const std::int64_t at = key.ids.begin + item - items.ranges()[lookup].begin;
    const auto offsets = gpu.read(batch.offsets.part(key.bags.begin, key.bags.size() + 1));
    const auto after = std::upper_bound(offsets.begin(), offsets.end(), at);
    const BagPlace place{step, table->lookups[lookup], key,
                         key.bags.begin + (after - offsets.begin()) - 1};
    if (fault % kCount == kLongBag) refuse_long_bag(place, *after - at);
    refuse_id(place, gpu.read(batch.ids, at));
  }
};

class GpuRouteKernel final : public RouteKernel {
 public:
  void route(Stream& stream, std::shared_ptr<const RouteTable> table,
             const KeyedJaggedTensor& batch, Keys keys, const StepInfo& step,
             const RoutedIds& routed) const override {
    check_route_operands(*table, batch, keys, routed);
    enqueue(
        stream, route_work(batch, routed, step.step),
        RouteLaunch{
            std::move(table),
            std::move(keys),
            step.step,
            {span_of(batch.offsets()), span_of(batch.values()), span_of(batch.weights())},
            {span_of(routed.counts), span_of(routed.lengths), span_of(routed.ids),
             span_of(routed.weights), span_of(routed.vector_offsets), span_of(routed.filled_bags),
             span_of(routed.replaced_ids), span_of(routed.offsets)}});
  }

  Tensor<std::int64_t> offsets_of(Stream& stream,
                                  const Tensor<std::int32_t>& lengths) const override {
    Tensor<std::int64_t> offsets(stream, lengths.size() + 1, "offsets");
    enqueue(stream,
            {.label = "sum lengths", .reads = {lengths.region()}, .writes = {offsets.region()}},
            [from = span_of(lengths), to = span_of(offsets)](Launcher& gpu) {
              sum_lengths(gpu, from, to);
            });
    return offsets;
  }

  Tensor<std::int64_t> without_empty_bags(Stream& stream, const Tensor<std::int64_t>& offsets,
                                          std::vector<Range> skipping,
                                          std::int64_t kept_count) const override {
    SHARDSIM_ASSERT(!offsets.empty());
    Tensor<std::int64_t> kept(stream, kept_count + 1, "offsets of answered bags");
    enqueue(stream,
            {.label = "skip empty bags", .reads = {offsets.region()}, .writes = {kept.region()}},
            [from = span_of(offsets), skipping = std::move(skipping),
             to = span_of(kept)](Launcher& gpu) { keep_offsets(gpu, from, skipping, to); });
    return kept;
  }
};

}  // namespace
}  // namespace routing

std::shared_ptr<const RouteKernel> make_route_kernel() {
  return std::make_shared<routing::GpuRouteKernel>();
}

}  // namespace shardsim::SHARDSIM_GPU
