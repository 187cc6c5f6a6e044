#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/embedding/local_batch.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/embedding/table_shard.h"

namespace shardsim {

/// Shards on one device that are looked up and trained together, in one launch per kernel. It knows
/// nothing of ranks.
class TableBatch {
 public:
  /// What to note about the rows that an update trains.
  struct Tracking {
    bool for_reports = false;
    bool for_replica_sync = false;
  };

  TableBatch(std::shared_ptr<const EmbeddingsConfig> config, TableShards shards, const Parts& parts,
             Tracking tracking, bool frozen = false);

  [[nodiscard]] const TableShards& shards() const { return shards_; }
  /// Its remaps admit no id, and the caller leaves out its backward pass.
  [[nodiscard]] bool frozen() const { return frozen_; }

  /// Training batches that have been looked up and whose update has not been enqueued.
  [[nodiscard]] std::vector<const LocalBatch*> awaiting_backward();

  /// Remaps the batch's ids, and resets the rows that change owner.
  void remap(Stream& stream, const StepInfo& step, const std::shared_ptr<LocalBatch>& batch,
             const std::shared_ptr<std::vector<Eviction>>& evictions);
  void forward(Stream& stream, const LocalBatch& batch, const Tensor<float>& output) const;
  /// The `number`-th update, from 1. Each row's summed gradient is divided by `divisor`.
  void update(Stream& stream, const LocalBatch& batch, const Tensor<float>& gradients,
              std::int64_t number, std::int32_t divisor) const;
  /// `results` has one entry per shard.
  void row_gradients(Stream& stream, const LocalBatch& batch, const Tensor<float>& gradients,
                     const std::vector<RowGradients>& results) const;
  /// The gradient of the weight of each id whose table has a feature processor.
  [[nodiscard]] Tensor<float> weight_gradients(Stream& stream, const LocalBatch& batch,
                                               const Tensor<float>& gradients) const;

 private:
  /// The shards that one kernel serves.
  struct KernelShare {
    std::shared_ptr<const LookupKernel> kernel;
    std::vector<std::int32_t> shards;
    std::vector<std::int32_t> store_of_shard;  ///< -1 for the other kernel's.
  };

  [[nodiscard]] const TableConfig& table_of(std::int32_t shard) const {
    return config_->tables[shards_[shard]->table()];
  }
  [[nodiscard]] LookupBatch select(const KernelShare& share, const LocalBatch& batch) const;
  void note_trained_rows(Stream& stream, const LocalBatch& batch) const;

  std::shared_ptr<const EmbeddingsConfig> config_;
  TableShards shards_;
  Tracking tracking_;
  bool frozen_;
  std::shared_ptr<RemapStep> remap_step_;
  std::vector<KernelShare> shares_;
  std::vector<std::weak_ptr<LocalBatch>> looked_up_;
};

}  // namespace shardsim
