#pragma once

#include "shardsim/core/observer.h"
#include "shardsim/embedding/sharded/rank_model.h"
#include "shardsim/embedding/table_shard.h"

namespace shardsim {

/// The global sizes and shard lists of this rank's own plan, beside the sizes of the storage that
/// it really made.
[[nodiscard]] LayoutPublished describe_layout(const RankModel& model, const TableShards& held);

}  // namespace shardsim
