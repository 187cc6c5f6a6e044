#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "shardsim/embedding/embeddings.h"
#include "shardsim/embedding/prefetch_step.h"
#include "shardsim/embedding/sharded/data_parallel_update.h"
#include "shardsim/embedding/sharded/input_dist.h"
#include "shardsim/embedding/sharded/output_dist.h"
#include "shardsim/embedding/table_batch.h"

namespace shardsim {

/// Tables that share their collectives, and this rank's shards of them.
struct TableGroup {
  PieceLayout layout;
  TableBatch tables;
};

/// One batch's progress through one group.
struct GroupContext {
  TableGroup* group = nullptr;
  InputDist input;
  std::optional<DataParallelUpdate> data_parallel_update;
  std::shared_ptr<LocalBatch> local;
  std::optional<VectorExchange> exchange;
  std::optional<PrefetchStep> prefetch;
  Tensor<float> partial_outputs;
};

enum class Phase : std::uint8_t { Splits, Ids, Lookup, Output, End };

/// What the phases of one batch hand on to each other.
struct BatchContext {
  StepInfo step;
  Phase done = Phase::Splits;
  Stream* last_stream = nullptr;
  bool prefetched = false;
  KeyedJaggedTensor batch;
  std::vector<VectorBlock> blocks;
  std::vector<GroupContext> groups;
};

}  // namespace shardsim
