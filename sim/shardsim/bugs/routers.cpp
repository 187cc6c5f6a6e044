// Faulty route kernels.
#include <algorithm>
#include <limits>
#include <utility>

#include "shardsim/bugs/faults.h"
#include "shardsim/core/lookup.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::sim::faults {
namespace {

using Key = KeyedJaggedTensor::Key;

// Selecting the collision tables' features is skipped if they are the batch's first ones in order,
// whether or not others follow.
void skip_selecting_leading_features(RankParts& parts) {
  wrap_router(parts, [note_run = parts.note_run](RouteCall& call) {
    std::vector<Key> wanted;
    std::vector<Key> others;
    for (std::size_t route = 0; route < call.keys.size(); ++route) {
      const bool is_managed = call.table->lookups[route].table.managed_collision.has_value();
      (is_managed ? wanted : others).push_back(call.keys[route]);
    }
    if (!wanted.empty()) note_run();
    const std::vector<Key>& given = call.batch.keys();
    const auto first_difference = std::ranges::mismatch(wanted, given, {}, &Key::name, &Key::name);
    if (!wanted.empty() && first_difference.in1 == wanted.end() && wanted.size() < given.size()) {
      call.keys = given;
      call.keys.insert(call.keys.end(), others.begin(), others.end());
    }
    call.forward();
  });
}

// Pooled and sequence tables are two modules. Each lets go of the batch's storage once it has made
// its own routed copy.
void release_batch_after_first_module(RankParts& parts) {
  if (parts.pipeline == PipelineType::None) return;
  wrap_router(parts, [step = std::int64_t{-1}, first_pools = false,
                      note_run = parts.note_run](RouteCall& call) mutable {
    note_run();
    const bool pools = call.table->lookups.front().table.pooling != Pooling::None;
    if (std::exchange(step, call.step.step) != call.step.step) first_pools = pools;
    if (pools != first_pools) call.batch = {};
    call.forward();
  });
}

// A mean over row shards needs a divisor for each bag, which for a sum is 1.
void write_divisors_into_lengths(RankParts& parts) {
  wrap_router(parts, [note_run = parts.note_run](RouteCall& call) {
    const std::vector<LookupRoute>& routes = call.table->lookups;
    const bool needs_divisors = std::ranges::any_of(routes, [&](const LookupRoute& route) {
      if (route.table.pooling != Pooling::Mean) return false;
      note_run();
      return route.row_shard_count > 1;
    });
    for (std::size_t route = 0; needs_divisors && route < routes.size(); ++route) {
      if (routes[route].table.pooling != Pooling::Sum) continue;
      const Tensor<std::int32_t> divisors = call.batch.lengths().slice(call.keys[route].bags);
      enqueue_on_host(
          call.stream, {.label = "make mean divisors", .writes = {divisors.region()}},
          [to = divisors.span()](HostAccess& host) { std::ranges::fill(host.modify(to), 1); });
    }
    call.forward();
  });
}

void size_permuted_ids_from_input(RankParts& parts) {
  wrap_router(parts, [note_run = parts.note_run](RouteCall& call) {
    const std::int64_t room = call.batch.values().size();
    if (is_variable(call.batch)) note_run();
    if (is_variable(call.batch) && room < call.routed.ids.size()) {
      call.routed.ids = call.routed.ids.slice({0, room});
    }
    call.forward();
  });
}

void narrow_uneven_boundaries(RankParts& parts) {
  const std::vector<Lookup> lookups = lookups_of(parts.config.tables);
  wrap_router(parts, [lookups, plan = plan_of(parts), note_run = parts.note_run](RouteCall& call) {
    auto table = std::make_shared<RouteTable>(*call.table);
    for (LookupRoute& route : table->lookups) {
      const bool is_uneven = !route.table.row_sizes.empty() || !route.table.row_capacities.empty();
      if (!is_uneven || route.table.managed_collision) continue;
      note_run();
      TablePlan narrowed = plan.tables[lookups[route.lookup].table];
      for (Shard& shard : narrowed.shards) {
        shard.rows = {static_cast<std::int32_t>(shard.rows.begin),
                      static_cast<std::int32_t>(shard.rows.end)};
      }
      route.router = Router(route.table, narrowed);
    }
    call.table = std::move(table);
    call.forward();
  });
}

// The original counted each id in the slot of its rank, wherever that lay.
void count_ids_by_rank(const RouteCall& call, std::size_t lookup) {
  const LookupRoute& route = call.table->lookups[lookup];
  const Tensor<std::int64_t> ids = call.batch.values().slice(call.keys[lookup].ids);
  const std::int64_t block = divide_rounding_up(route.table.num_embeddings, route.row_shard_count);
  enqueue_on_host(call.stream, {.label = "count ids by rank", .reads = {ids.region()}},
                  [block, ids = ids.span(), rank_count = route.row_shard_count](HostAccess& host) {
                    for (const std::int64_t id : host.read(ids)) {
                      const std::int64_t rank =
                          id < 0 ? -1 : std::min<std::int64_t>(id / block, INT32_MAX);
                      require_within("id counts by rank", {rank, rank + 1}, rank_count);
                    }
                  });
}

void divide_ids_without_range_check(RankParts& parts) {
  wrap_router(parts, [note_run = parts.note_run](RouteCall& call) {
    auto table = std::make_shared<RouteTable>(*call.table);
    for (std::size_t lookup = 0; lookup < table->lookups.size(); ++lookup) {
      TableConfig& config = table->lookups[lookup].table;
      const bool divides = table->lookups[lookup].row_shard_count > 1 && config.row_sizes.empty() &&
                           config.row_capacities.empty() && !config.managed_collision;
      if (config.bounds_check != BoundsCheck::Replace) continue;
      note_run();
      if (!divides) continue;
      count_ids_by_rank(call, lookup);
      config.num_embeddings = std::numeric_limits<std::int64_t>::max();
    }
    call.table = std::move(table);
    call.forward();
  });
}

void renumber_positions(const RouteTable& table, std::span<const std::int64_t> counts,
                        std::span<const std::int32_t> lengths, std::span<float> weights) {
  std::vector<bool> has_positions(table.piece_widths.size());
  for (const LookupRoute& route : table.lookups) {
    for (const std::int32_t piece : route.pieces) {
      has_positions[piece] = route.table.feature_processor.has_value();
    }
  }
  Range bags;
  Range ids;
  for (std::int64_t piece = 0; piece < count_of(has_positions); ++piece) {
    bags = {bags.end, bags.end + PieceCounts::read(counts, piece).bags};
    for (const std::int32_t length : part_of(lengths, bags)) {
      ids = {ids.end, ids.end + length};
      if (!has_positions[piece]) continue;
      float position = 0;
      for (float& weight : part_of(weights, ids)) weight = position++;
    }
  }
}

void count_positions_after_splitting(RankParts& parts) {
  wrap_router(parts, [note_run = parts.note_run](RouteCall& call) {
    call.forward();
    for (const LookupRoute& route : call.table->lookups) {
      if (route.table.feature_processor) note_run();
    }
    const RoutedIds& routed = call.routed;
    enqueue_on_host(
        call.stream,
        {.label = "count positions",
         .reads = {routed.counts.region(), routed.lengths.region()},
         .writes = {routed.weights.region()}},
        [table = call.table, counts = routed.counts.span(), lengths = routed.lengths.span(),
         weights = routed.weights.span()](HostAccess& host) {
          renumber_positions(*table, host.read(counts), host.read(lengths), host.modify(weights));
        });
  });
}

}  // namespace

std::vector<Fault> router_faults() {
  return {{"mch-trailing-extra-feature-kept", skip_selecting_leading_features},
          {"pipeline-frees-batch-another-module-needs", release_batch_after_first_module},
          {"mean-divisor-overwrites-input-lengths", write_divisors_into_lengths},
          {"vbe-permute-sized-from-input", size_permuted_ids_from_input},
          {"uneven-boundaries-typed-like-lengths", narrow_uneven_boundaries},
          {"bucketize-id-past-table-has-no-rank", divide_ids_without_range_check},
          {"fp-positions-counted-after-row-split", count_positions_after_splitting}};
}

}  // namespace shardsim::sim::faults
