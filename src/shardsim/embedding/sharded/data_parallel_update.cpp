#include "shardsim/embedding/sharded/data_parallel_update.h"

#include <algorithm>

namespace shardsim {

DataParallelUpdate::DataParallelUpdate(Stream& stream, Communicator& world, const RankModel& model,
                                       const PieceLayout& layout, const InputDist& input,
                                       const TableBatch& tables, const StepInfo& step)
    : model_(&model), step_(step) {
  // The number of distinct rows is known only on the device, so the lists are sized by a bound.
  std::vector<std::int64_t> sizes(tables.shards().size());
  for (std::int64_t held = 0; held < layout.held.size(); ++held) {
    const std::int32_t store = layout.held_stores[held];
    sizes[store] = std::min(sizes[store] + input.keys()[layout.held_piece(held).route].ids.size(),
                            tables.shards()[store]->store().row_count());
  }
  if (world.size() == 1 && input.is_whole()) {
    all_sizes_ = std::move(sizes);
    return;
  }
  const CollectiveName name = model.collective("data-parallel sizes", step);
  sizes_download_.emplace(stream,
                          all_gather(stream, world, name, upload(stream, sizes, name.label)));
}

void DataParallelUpdate::apply(Stream& stream, Communicator& world, const TableBatch& tables,
                               const LocalBatch& local, const Tensor<float>& gradients,
                               std::int64_t update_number) const {
  const std::int64_t store_count = count_of(tables.shards());
  LocalBatch lists;
  std::vector<std::int64_t> row_counts(world.size());
  std::vector<std::int64_t> float_counts(world.size());
  Range rows;
  std::int64_t vector_offset = 0;
  for (Rank rank = 0; rank < world.size(); ++rank) {
    for (std::int32_t store = 0; store < store_count; ++store) {
      const std::int64_t width = tables.shards()[store]->store().width();
      rows = {rows.end, rows.end + all_sizes_[rank * store_count + store]};
      lists.runs.push_back({.bags = {.store = store,
                                     .ids = rows,
                                     .pooled = false,
                                     .vector_offset = vector_offset,
                                     .vector_stride = width}});
      vector_offset += rows.size() * width;
      row_counts[rank] += rows.size();
      float_counts[rank] += rows.size() * width;
    }
  }

  const RowGradients own{{stream, row_counts[world.rank()], "gradient rows"},
                         {stream, float_counts[world.rank()], "row gradients"}};
  std::vector<RowGradients> own_by_store;
  Range own_rows;
  Range own_floats;
  for (std::int64_t store = 0; store < store_count; ++store) {
    const BagRun& run = lists.runs[world.rank() * store_count + store].bags;
    own_rows = {own_rows.end, own_rows.end + run.ids.size()};
    own_floats = {own_floats.end, own_floats.end + run.ids.size() * run.vector_stride};
    own_by_store.push_back({own.rows.slice(own_rows), own.vectors.slice(own_floats)});
  }
  tables.row_gradients(stream, local, gradients, own_by_store);

  lists.rows = all_gather(stream, world, model_->collective("data-parallel rows", step_), own.rows,
                          row_counts);
  const Tensor<float> vectors =
      all_gather(stream, world, model_->collective("data-parallel gradients", step_), own.vectors,
                 float_counts);
  tables.update(stream, lists, vectors, update_number, world.size());
}

}  // namespace shardsim
