#pragma once

#include <set>

#include "lookup_workloads.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"

// A training step on one rank as a library user gets it: no choice of storage, kernel or plan.
namespace shardsim::gpu_bench {

inline Workload step_workload(const Site& site, const LookupShape& shape) {
  const std::int64_t row_count = shape.row_count(site.sizes);
  const std::int64_t bag_length = std::max<std::int64_t>(shape.bag_length, 1);
  EmbeddingsConfig config{.dyadic_weights = true};
  JaggedBatch ids;
  std::int64_t distinct_rows = 0;
  for (std::int64_t table = 0; table < shape.table_count(site.sizes); ++table) {
    config.tables.push_back({.name = "t" + std::to_string(table),
                             .num_embeddings = row_count,
                             .embedding_dim = shape.width,
                             .pooling = shape.bag_length > 0 ? Pooling::Sum : Pooling::None,
                             .optimizer = {.learning_rate = 0x1p-10F}});
    std::vector<std::vector<std::int64_t>> bags(shape.bag_count(site.sizes));
    std::set<std::int64_t> rows;
    for (std::int64_t i = 0; i < count_of(bags) * bag_length; ++i) {
      bags[i / bag_length].push_back(draw_row(Random(table).at(i), row_count, shape.exponent));
      rows.insert(bags[i / bag_length].back());
    }
    distinct_rows += count_of(rows);
    ids.add(config.tables.back().name, bags);
  }
  const std::shared_ptr<Communicator> world = make_single_rank_communicator();
  const auto tables = std::make_shared<ShardedEmbeddings>(config, *world, site.stream,
                                                          ShardingOptions{.parts = site.parts});
  const KeyedJaggedTensor batch = KeyedJaggedTensor::on_host(ids).to(site.stream);
  const Tensor<float> gradients = some_floats(site, count_of(ids.lengths) * shape.width);
  const auto outputs = std::make_shared<Tensor<float>>();
  const auto call = [site, world, tables, batch, gradients, outputs] {
    const auto context = tables->start_splits(site.stream, batch, {tables->update_count()});
    tables->distribute_ids(site.stream, *context);
    tables->lookup(site.stream, *context);
    *outputs = tables->distribute_output(site.stream, *context).values;
    tables->backward(site.stream, *context, gradients);
  };
  // Ids and vectors are moved once each way. A row is read for each id, and rewritten once.
  const std::int64_t rows_moved = count_of(ids.values) + 2 * distinct_rows;
  return {16 * count_of(ids.values) + 8 * gradients.size() + 4 * shape.width * rows_moved, call,
          [=] { return reader_of(site, *outputs)(); }, shape.as_json(site.sizes, "step")};
}

inline void add_step_workloads(std::vector<NamedWorkload>& workloads) {
  workloads.insert(workloads.end(),
                   {{"whole step", [](const Site& site) { return step_workload(site, {}); }},
                    {"published shape, whole step",
                     [](const Site& site) { return step_workload(site, kPublishedShape); }}});
}

}  // namespace shardsim::gpu_bench
