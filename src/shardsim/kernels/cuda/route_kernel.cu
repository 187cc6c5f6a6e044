#include <limits>

#include "shardsim/kernels/cuda/bag_offsets.cuh"
#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/route_passes.cuh"
#include "shardsim/kernels/route_checks.h"

namespace shardsim::SHARDSIM_GPU {
namespace routing {
namespace {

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
    require_within("routed ids", {0, layout.most_ids}, routed.ids.size());
    Passes passes;
    passes.tables = {gpu.upload(layout.lookups), gpu.upload(layout.items.ranges()),
                     gpu.upload(layout.held),    gpu.upload(layout.pieces_of_lookups),
                     gpu.upload(layout.pieces),  gpu.upload(layout.piece_bags.ranges())};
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
    const FirstFault fault = gpu.watch();
    run_passes(gpu, passes, fault);
    if (const auto key = gpu.first(fault)) refuse(gpu, layout.items, *key);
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
        RouteLaunch{std::move(table),
                    std::move(keys),
                    step.step,
                    {span_of(batch.offsets()), span_of(batch.values()), span_of(batch.weights())},
                    {span_of(routed.counts), span_of(routed.lengths), span_of(routed.ids),
                     span_of(routed.weights), span_of(routed.vector_offsets),
                     span_of(routed.filled_bags), span_of(routed.replaced_ids)}});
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
