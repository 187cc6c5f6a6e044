#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/oracle/collision.h"
#include "shardsim/oracle/differences.h"
#include "shardsim/oracle/geometry.h"
#include "shardsim/oracle/interval.h"
#include "shardsim/oracle/routed_feature.h"
#include "shardsim/oracle/shard_model.h"
#include "shardsim/scenario/batches/step_inputs.h"

namespace shardsim::sim::oracle {

/// What one step's lookup did with one table.
struct TableStep {
  std::vector<std::vector<RoutedFeature>> features;   ///< By feature, then by rank.
  std::vector<std::vector<std::int64_t>> reset_rows;  ///< By row shard; local and ascending.
  std::vector<RemapCounts> counts;                    ///< By row shard.
  bool admitting = false;                             ///< Whether new ids could get a row.
  std::int64_t trained_evictions = 0;

  /// Rows that a later lookup has reset get none of this step's gradients.
  void drop_rows_reset_by(const TableStep& later);
};

/// Names one shard of a TableModel.
struct ShardKey {
  std::int32_t replica = 0;
  std::int32_t block = 0;
  std::int32_t row_shard = 0;
};

/// One table in one process. It knows the shards only where they change the meaning: managed
/// collision per row shard, optimizer steps per column block, and rounding on the wire.
class TableModel {
 public:
  TableModel(const EmbeddingsConfig& config, const TableConfig& table, TableGeometry geometry,
             Replication replication, Differences differences = {});

  [[nodiscard]] const TableConfig& config() const { return table_; }
  [[nodiscard]] const TableGeometry& geometry() const { return geometry_; }
  [[nodiscard]] Differences differences() const { return differences_; }
  [[nodiscard]] bool differs_in(Difference difference) const {
    return differences_.has(difference);
  }
  [[nodiscard]] bool updates_all_rows() const;
  [[nodiscard]] std::int32_t block_count() const;
  [[nodiscard]] std::int32_t row_shard_count() const;
  [[nodiscard]] bool is_data_parallel() const;
  /// The copies of a data-parallel table never differ, so they count as one replica.
  [[nodiscard]] std::int32_t replica_count() const;
  [[nodiscard]] std::int32_t replica_of(Rank rank) const;
  [[nodiscard]] std::int32_t world_size() const { return replication_.world_size(); }

  [[nodiscard]] ShardModel& shard(ShardKey key);
  [[nodiscard]] const ShardModel& shard(ShardKey key) const;
  /// Null without managed collision.
  [[nodiscard]] const CollisionModel* collision(std::int32_t row_shard) const;
  [[nodiscard]] CollisionModel* collision(std::int32_t row_shard) {
    return collisions_.empty() ? nullptr : collisions_[row_shard].get();
  }
  /// Empty without a feature processor.
  [[nodiscard]] std::vector<float>& position_weights(std::int32_t feature) {
    return position_weights_[feature];
  }
  [[nodiscard]] const std::vector<float>& position_weights(std::int32_t feature) const {
    return position_weights_[feature];
  }
  [[nodiscard]] std::int64_t training_steps() const { return training_steps_; }
  void resume_after(std::int64_t training_steps) { training_steps_ = training_steps; }

  /// Routes a step's ids, remaps them, and resets the rows that change owner.
  [[nodiscard]] TableStep look_up(const StepInputs& step);
  /// The vectors that `rank` gets back, one after another.
  [[nodiscard]] std::vector<Interval> predict_vectors(const RoutedFeature& routed, Rank rank);
  /// An element of one of those vectors, or of its gradient, after the division that pooling makes.
  [[nodiscard]] Interval pooled(Interval sum, std::span<const SentId> ids) const;
  /// A gradient's element as its owner receives it.
  [[nodiscard]] Interval sent_backward(Interval gradient) const;

  /// Starts an update, and returns Adam's t.
  std::int64_t begin_update() { return ++training_steps_ + counted_evaluations_; }
  void note_trained(ShardKey key, std::int64_t row);
  /// How often the optimizer's limits have changed a value.
  std::int64_t clamped_gradient_count = 0;
  std::int64_t limited_norm_count = 0;

  /// What averaging the replicas makes of a shard of the first.
  [[nodiscard]] ShardPrediction predict_average(std::int32_t block, std::int32_t row_shard);
  /// The local rows that any replica has trained since they were last averaged, ascending.
  [[nodiscard]] std::vector<std::int64_t> unsynced_rows(std::int32_t row_shard) const;
  /// Gives those rows of every replica the first one's values.
  void finish_average();

 private:
  [[nodiscard]] std::size_t place_of(ShardKey key) const;
  [[nodiscard]] bool crosses_two_collectives() const;
  void remap(const StepInfo& info, std::int32_t row_shard, TableStep& step);
  void reset(const Admissions& admissions, std::int32_t row_shard, TableStep& step);
  void reset_row(ShardModel& shard, std::int64_t row) const;
  /// `scale` multiplies each term.
  void add_row(const SentId& sent, std::int32_t replica, std::vector<Sum>& sums,
               Interval scale = 1.0F);
  void add_partial_sums(std::vector<SentId> ids, std::int32_t replica, std::vector<Sum>& sums);

  TableConfig table_;
  QuantizedCommsConfig qcomms_;
  TableGeometry geometry_;
  Replication replication_;
  Differences differences_;
  Owners owners_;
  std::vector<std::string> features_;
  std::vector<ShardModel> shards_;
  std::vector<std::unique_ptr<CollisionModel>> collisions_;
  std::vector<std::vector<float>> position_weights_;
  std::vector<std::set<std::int64_t>> unsynced_rows_;
  std::int64_t training_steps_ = 0;
  std::int64_t counted_evaluations_ = 0;
};

}  // namespace shardsim::sim::oracle
