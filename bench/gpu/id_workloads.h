#pragma once

#include <numeric>

#include "shardsim/embedding/pool_shard.h"
#include "shardsim/embedding/remap_step.h"
#include "shardsim/plan/planner.h"
#include "workload.h"

// The kernels that route, weigh, remap and store by id.
namespace shardsim::gpu_bench {

inline EmbeddingsConfig one_row_wise_table(const Site& site) {
  return {.tables = {{.name = "item",
                      .num_embeddings = site.sizes.rows,
                      .embedding_dim = 4,
                      .sharding_type = ShardingType::RowWise}}};
}

inline Workload route_workload(const Site& site) {
  constexpr std::int32_t kRanks = 8;
  const EmbeddingsConfig config = one_row_wise_table(site);
  const Router router(config.tables[0], make_plan(config, {kRanks, kRanks}).tables[0]);
  std::vector<std::int32_t> pieces(kRanks);
  std::iota(pieces.begin(), pieces.end(), 0);
  const auto table = std::make_shared<RouteTable>(
      RouteTable{{{0, "item", config.tables[0], router, kRanks, pieces}},
                 std::vector<std::int64_t>(kRanks, 4)});
  const std::int64_t ids = site.sizes.id_count();
  const std::int64_t bags = ids / Sizes::kBagLength;
  const KeyedJaggedTensor batch =
      KeyedJaggedTensor::on_host({.keys = {"item"},
                                  .stride = bags,
                                  .stride_per_key = {bags},
                                  .lengths = std::vector<std::int32_t>(bags, Sizes::kBagLength),
                                  .values = draws<std::int64_t>(ids, site.sizes.rows),
                                  .inverse_indices = {{}}})
          .to(site.stream);
  const RoutedIds routed{.counts = {site.stream, PieceCounts::kSize * kRanks, "counts"},
                         .lengths = {site.stream, bags * kRanks, "lengths"},
                         .ids = {site.stream, ids, "ids"},
                         .replaced_ids = {site.stream, 1, "replaced ids"}};
  return {
      16 * ids + (8 + 4 * kRanks) * bags,
      [=] { site.parts.route_kernel->route(site.stream, table, batch, batch.keys(), {}, routed); },
      reader_of(site, routed.ids)};
}

inline Workload offsets_workload(const Site& site) {
  const auto lengths =
      upload(site.stream, draws<std::int32_t>(site.sizes.id_count(), 40), "lengths");
  const auto offsets = std::make_shared<Tensor<std::int64_t>>();
  return {12 * lengths.size(),
          [=] { *offsets = site.parts.route_kernel->offsets_of(site.stream, lengths); },
          [=] { return reader_of(site, *offsets)(); }};
}

inline Workload position_workload(const Site& site, bool backward) {
  const std::int64_t ids = site.sizes.id_count();
  const auto positions = upload(site.stream, draws<float>(ids, Sizes::kBagLength), "positions");
  const Tensor<float> by_position = some_floats(site, Sizes::kBagLength);
  const Tensor<float> by_id = some_floats(site, ids);
  const std::vector<PositionedIds> runs{{{0, ids}, {0, Sizes::kBagLength}}};
  const auto call = [=] {
    const PositionKernel& kernel = *site.parts.position_kernel;
    if (backward) return kernel.accumulate(site.stream, runs, positions, by_id, by_position);
    kernel.weigh(site.stream, runs, positions, by_position, by_id);
  };
  return {8 * ids, call, reader_of(site, backward ? by_position : by_id)};
}

inline Workload pool_workload(const Site& site, bool update) {
  const std::int64_t count = site.sizes.vector_count();
  const PoolShard<float> pool(site.stream, *site.parts.pool_kernel, 16 * count, Sizes::kWidth);
  const auto rows = upload(site.stream, draws<std::int64_t>(count, pool.row_count()), "rows");
  const Tensor<float> values = some_floats(site, count * Sizes::kWidth);
  if (!update) pool.update(site.stream, rows, values);
  const auto call = [=] {
    if (update) return pool.update(site.stream, rows, values);
    static_cast<void>(pool.lookup(site.stream, rows));
  };
  return {8 * values.size() + 8 * count, call,
          [=] { return reader_of(site, pool.lookup(site.stream, rows))(); }};
}

inline Workload remap_workload(const Site& site, ManagedCollisionConfig collision) {
  const auto config = std::make_shared<EmbeddingsConfig>(one_row_wise_table(site));
  config->tables[0].managed_collision = std::move(collision);
  const auto plan = std::make_shared<ShardingPlan>(make_plan(*config, {}));
  const TableShards shards{
      std::make_shared<TableShard>(site.stream, *config, *plan, 0, 0, site.parts)};
  const std::int64_t ids = site.sizes.id_count();
  const auto batch = std::make_shared<LocalBatch>(
      LocalBatch{.runs = {{.bags = {.ids = {0, ids}, .pooled = false}}},
                 .ids = upload(site.stream, draws<std::int64_t>(ids, site.sizes.rows / 2), "ids")});
  return {16 * ids,
          [site, config, plan, shards, batch, kernels = site.parts.make_remap_step(),
           step = StepInfo{}]() mutable {
            enqueue_remap(site.stream, *kernels, shards, step, *batch, {}, nullptr);
            step.clock = ++step.step;
          },
          [=] { return reader_of(site, batch->rows)(); }};
}

inline void add_id_workloads(std::vector<NamedWorkload>& workloads) {
  const auto mpzch = [](const Site& site) {
    return remap_workload(site, {CollisionKind::Mpzch, EvictionPolicy::None});
  };
  workloads.insert(
      workloads.end(),
      {{"check bounds and bucketize for 8 ranks", route_workload},
       {"offsets of lengths", offsets_workload},
       {"position weights", [](const Site& site) { return position_workload(site, false); }},
       {"position gradients", [](const Site& site) { return position_workload(site, true); }},
       {"pool lookup", [](const Site& site) { return pool_workload(site, false); }},
       {"pool update", [](const Site& site) { return pool_workload(site, true); }},
       {"remap, MCH with its eviction rounds",
        [](const Site& site) { return remap_workload(site, {}); }},
       {"remap, MPZCH", mpzch}});
}

}  // namespace shardsim::gpu_bench
