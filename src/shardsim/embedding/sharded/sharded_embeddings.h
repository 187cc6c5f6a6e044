#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/core/config.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/observer.h"
#include "shardsim/device/keyed_jagged_tensor.h"
#include "shardsim/embedding/embeddings.h"
#include "shardsim/embedding/gpu_fit.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/embedding/table_shard.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

struct BatchContext;
class PlannedModel;
class PositionWeights;

struct ShardingOptions {
  std::int32_t local_world_size = 0;  ///< Ranks per host; 0: all on one.
  Parts parts;                        ///< They must be the stream's device's; see `parts_for`.
  Observer* observer = nullptr;       ///< Must outlive the work on every stream.
  std::optional<ShardingPlan> plan;   ///< Left out: each rank calls `make_plan`.
  /// Positions in the config. Every step is an evaluation to these tables, so no gradient is sent.
  std::vector<std::int32_t> frozen_tables;
  GpuUse gpu_use;
};

/// All that does not depend on the rank. Throws ConfigError for an illegal config.
[[nodiscard]] std::shared_ptr<const PlannedModel> plan_model(EmbeddingsConfig config,
                                                             const Communicator& ranks,
                                                             const ShardingOptions& options);

/// One rank's part of a model's embedding tables, pooled and sequence alike, under any mix of
/// sharding types. All ranks make the same calls in the same order.
///
/// A step is five phases, each enqueued on a stream, which share the batch's context:
///
///     start_splits → distribute_ids → lookup → distribute_output → backward
///
/// The first two read nothing that is trained, so they can run ahead on a stream of their own; the
/// caller makes the next phase's stream wait for it. The rest belong on the constructor's stream.
/// A context must not outlive its embeddings.
class ShardedEmbeddings {
 public:
  /// Plans, and makes this rank's shards on `stream`. Throws ConfigError for an illegal config, and
  /// EnvironmentError if they do not fit the stream's GPU.
  ShardedEmbeddings(EmbeddingsConfig config, Communicator& world, Stream& stream,
                    const ShardingOptions& options = {});
  /// The same, with a plan that the ranks of one process may share.
  ShardedEmbeddings(std::shared_ptr<const PlannedModel> planned, Communicator& world,
                    Stream& stream, const ShardingOptions& options);
  ~ShardedEmbeddings();

  /// Checks and routes the batch, and tells the owners what is coming. A bad id or an overlong bag
  /// is an InputError from the stream, ahead of any collective.
  [[nodiscard]] std::shared_ptr<BatchContext> start_splits(Stream& stream, KeyedJaggedTensor batch,
                                                           const StepInfo& step);
  /// Blocks the host until the splits are in, then sends the ids.
  void distribute_ids(Stream& stream, BatchContext& context);
  /// Optional, once caches are enabled: loads the rows that they lack. It must follow the lookup of
  /// the batch before, and may overlap its backward unless that averages 2D replicas.
  void prefetch(Stream& stream, BatchContext& context);
  /// Remaps, evicts, and looks up the ids that came to this rank.
  void lookup(Stream& stream, BatchContext& context);
  [[nodiscard]] Embeddings distribute_output(Stream& stream, BatchContext& context);
  /// Ends a training step. Rows move by the mean over ranks of each rank's gradient, which is laid
  /// out like the outputs. 2D replicas are averaged here when it is their turn.
  void backward(Stream& stream, BatchContext& context, const Tensor<float>& gradients);
  /// Ends an evaluation step.
  void finish_evaluation(Stream& stream, BatchContext& context);

  /// Puts a row cache in front of each "fused_uvm_caching" table or, if there is none, of every
  /// table. Data-parallel and managed-collision tables get none, since their rows are not known
  /// ahead. From then on each step must end before the next lookup.
  void enable_row_caches(Stream& stream);

  /// Shows the observer all the state, as StateMoment::Initial or Final.
  void report_state(Stream& stream, StateMoment moment, std::int64_t step);

  [[nodiscard]] const EmbeddingsConfig& config() const;
  [[nodiscard]] const ShardingPlan& plan() const;
  [[nodiscard]] const std::vector<Lookup>& lookups() const;
  /// By table, and then by position in the table's list of shards.
  [[nodiscard]] const TableShards& held_shards() const;
  [[nodiscard]] const PositionWeights& position_weights() const;
  /// Training steps so far.
  [[nodiscard]] std::int64_t update_count() const;
  /// For loading a checkpoint.
  void set_update_count(std::int64_t count);
  [[nodiscard]] const Parts& parts() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardsim
