#pragma once

#include <memory>
#include <vector>

#include "shardsim/core/observer.h"
#include "shardsim/embedding/position_weights.h"
#include "shardsim/embedding/sharded/batch_context.h"
#include "shardsim/embedding/sharded/piece_layout.h"
#include "shardsim/embedding/table_shard.h"

namespace shardsim {

/// Copies buffers into observations, as work on the stream that has just used them, so that
/// observing adds no ordering. Without an observer it does nothing.
class Reporter {
 public:
  explicit Reporter(Observer* observer) : observer_(observer) {}

  [[nodiscard]] bool wants(ObservationKind kind) const {
    return observer_ != nullptr && observer_->wants(kind);
  }

  void batch_received(Stream& stream, const BatchContext& context) const;
  void lookup_done(Stream& stream, const BatchContext& context,
                   std::shared_ptr<std::vector<Eviction>> evictions) const;
  void output_produced(Stream& stream, const BatchContext& context,
                       const Tensor<float>& outputs) const;
  void gradient_received(Stream& stream, const BatchContext& context,
                         const Tensor<float>& gradients) const;
  void state(Stream& stream, std::int64_t step, StateMoment moment, const TableShards& shards,
             const PositionWeights& position_weights, std::int64_t optimizer_steps) const;

 private:
  template <typename Make>
  void report(Stream& stream, std::int64_t step, std::vector<Region>&& reads, Make make) const;

  Observer* observer_;
};

/// The global sizes and shard lists of this rank's own plan, beside the sizes of the storage that
/// it really made.
[[nodiscard]] LayoutPublished describe_layout(const RankModel& model, const TableShards& held);

}  // namespace shardsim
