#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardsim/kernels/lookup_kernel.h"

namespace shardsim {

struct RandomBatch {
  std::vector<BagRun> runs;
  std::vector<std::int64_t> offsets{0};
  std::vector<std::int64_t> rows;
  std::vector<float> weights;
  std::vector<float> gradients;
};

inline float signed_unit(Random random) { return static_cast<float>(2 * random.unit() - 1); }

inline void add_random_run(Random random, std::int32_t store, const TableConfig& table,
                           std::int64_t bag_count, RandomBatch& batch) {
  const std::int64_t first_bag = count_of(batch.offsets) - 1;
  const std::int64_t first_id = count_of(batch.rows);
  for (std::int64_t bag = 0; bag < bag_count; ++bag) {
    for (std::int64_t i = random.at(0).at(bag).below(6); i > 0; --i) {
      const Random id = random.at(1).at(batch.rows.size());
      // Half the ids share a few rows, so that the order of a row's sum matters.
      const Random row = id.at(0).below(2) == 0 ? Random(id.at(1).below(3)) : id.at(2);
      batch.rows.push_back(id.at(3).below(10) == 0 ? kNoRow : row.below(table.num_embeddings));
      batch.weights.push_back(signed_unit(id.at(4)));
    }
    batch.offsets.push_back(count_of(batch.rows));
  }
  const BagRun run{.store = store,
                   .bags = {first_bag, first_bag + bag_count},
                   .ids = {first_id, count_of(batch.rows)},
                   .pooled = random.at(2).below(3) != 0,
                   .weighted = random.at(3).below(3) == 0,
                   .vector_offset = count_of(batch.gradients),
                   .vector_stride = table.embedding_dim + random.at(4).below(2)};
  for (std::int64_t i = 0; i < run.vector_count() * run.vector_stride; ++i) {
    batch.gradients.push_back(signed_unit(random.at(5).at(i)));
  }
  batch.runs.push_back(run);
}

/// The runs take the tables in turn.
inline RandomBatch random_batch(Random random, const std::vector<TableConfig>& tables,
                                std::int64_t most_bags) {
  RandomBatch batch;
  for (std::size_t run = 0; run < 3 * tables.size(); ++run) {
    const auto store = static_cast<std::int32_t>(run % tables.size());
    add_random_run(random.at(run), store, tables[store], random.at(run).below(most_bags + 1),
                   batch);
  }
  return batch;
}

using KernelResults = std::map<std::string, std::vector<float>>;

/// All that the kernel computes when it trains on `source` for two steps.
inline KernelResults train_twice(Stream& stream, const LookupKernel& kernel,
                                 std::vector<TableConfig> tables, RowStorage storage,
                                 const RandomBatch& source, float divisor) {
  LookupBatch batch{.runs = source.runs,
                    .offsets = upload(stream, source.offsets, "offsets"),
                    .rows = upload(stream, source.rows, "rows"),
                    .weights = upload(stream, source.weights, "weights")};
  std::vector<UpdateStep> steps;
  std::vector<RowGradients> sums;
  for (TableConfig& table : tables) {
    table.storage = storage;
    batch.stores.push_back(std::make_shared<RowStore>(stream, EmbeddingsConfig{}, table,
                                                      Range{0, table.num_embeddings},
                                                      Range{0, table.embedding_dim}));
    steps.push_back({table.optimizer, 1, divisor});
    const std::int64_t room = std::min(table.num_embeddings, count_of(source.rows));
    sums.push_back({{stream, room, "rows"}, {stream, room * table.embedding_dim, "sums"}});
  }
  const Tensor<float> gradients = upload(stream, source.gradients, "gradients");
  const Tensor<float> output = upload(stream, source.gradients, "output");
  const Tensor<float> weight_gradients = upload(stream, source.weights, "weight gradients");
  kernel.weight_gradients(stream, batch, gradients, weight_gradients);
  kernel.forward(stream, batch, output);
  kernel.row_gradients(stream, batch, gradients, sums);
  kernel.backward_update(stream, batch, gradients, steps);
  for (UpdateStep& step : steps) ++step.number;
  kernel.backward_update(stream, batch, output, steps);

  KernelResults results{{"output", download(stream, output)},
                        {"weight gradients", download(stream, weight_gradients)}};
  for (std::size_t i = 0; i < tables.size(); ++i) {
    std::vector<std::int64_t> rows = download(stream, sums[i].rows);
    std::erase(rows, kNoRow);
    const RowValues values = batch.stores[i]->read(rows);
    const std::string number = std::to_string(i);
    results["row gradients " + number] = download(stream, sums[i].vectors);
    results["weights " + number] = values.weights;
    results["momentum1 " + number] = values.momentum1;
    results["exp_avg_sq " + number] = values.exp_avg_sq;
  }
  return results;
}

}  // namespace shardsim
