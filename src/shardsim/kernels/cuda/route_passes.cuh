#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/cuda/ranges.cuh"
#include "shardsim/kernels/route_kernel.h"

// Routing gives a thread to each *item*, one id of one lookup, so that a long bag costs no more
// than many short ones. The items are checked, find their piece and count themselves into its
// lengths. A stable sort by piece, over the few bits that a piece's number has, then puts them in
// the order in which they are sent. Where no lookup is split by rows or deduplicated, they are in
// order already.
namespace shardsim::SHARDSIM_GPU::routing {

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

struct Passes {
  Tables tables;
  Batch batch;
  Routed routed;
  std::int64_t item_count = 0;
  std::vector<Range> deduplicated;  ///< Items.
  bool sorts = false;
  bool counts_filled_bags = false;
};

/// Launches them all. What it refuses is reported to `fault`, and is not sent.
void run_passes(Launcher& gpu, const Passes& passes, FirstFault fault);

}  // namespace shardsim::SHARDSIM_GPU::routing
