#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/embedding/sharded/input_dist.h"
#include "shardsim/embedding/table_batch.h"

namespace shardsim {

/// Trains the copies of data-parallel tables alike. Each rank sums the gradients of its own batch
/// into (row, vector) lists, and every rank applies all the lists in rank order. Only touched rows
/// travel, and only they are updated.
class DataParallelUpdate {
 public:
  /// Enqueues the exchange of the lists' sizes, so that backward does not have to wait for it.
  DataParallelUpdate(Stream& stream, Communicator& world, const RankModel& model,
                     const PieceLayout& layout, const InputDist& input, const TableBatch& tables,
                     const StepInfo& step);

  /// Blocks the host until the sizes are in.
  void finish_sizes() {
    if (sizes_download_) all_sizes_ = sizes_download_->take();
  }

  void apply(Stream& stream, Communicator& world, const TableBatch& tables, const LocalBatch& local,
             const Tensor<float>& gradients, std::int64_t update_number) const;

 private:
  const RankModel* model_;
  StepInfo step_;
  std::optional<Download<std::int64_t>> sizes_download_;
  std::vector<std::int64_t> all_sizes_;  ///< Room for rows, by rank and then by table.
};

}  // namespace shardsim
