#include "shardsim/embedding/gpu_fit.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <vector>

#include "shardsim/core/text.h"
#include "shardsim/kernels/row_store.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/plan/replication.h"

namespace shardsim {

std::int64_t flat_limit_on_gpu(const EmbeddingsConfig& config, const ShardingPlan& plan,
                               Range ranks, Gpu& gpu, const GpuUse& use) {
  std::vector<std::int64_t> holder_counts(plan.group.size);
  for (auto rank = static_cast<Rank>(ranks.begin); rank < ranks.end; ++rank) {
    ++holder_counts[to_underlying(
        rank_in_sharding_group(config.replication, plan.world, WorldRank{rank}))];
  }
  std::vector<std::int64_t> needed_by_table(config.tables.size());
  std::int64_t needed = 0;
  std::map<std::int64_t, std::int64_t> optional_by_size;
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    const TableConfig& table = config.tables[index];
    const bool is_everywhere = plan.tables[index].sharding_type == ShardingType::DataParallel;
    for (const Shard& shard : plan.tables[index].shards) {
      const std::int64_t holders =
          is_everywhere ? (ranks.contains(shard.rank) ? 1 : 0) : holder_counts.at(shard.rank);
      if (holders == 0 || table.storage == RowStorage::Sparse) continue;
      const std::int64_t size =
          saturating_multiply(shard.rows.size(), bytes_per_stored_row(table, shard.columns.size()));
      const std::int64_t bytes = saturating_multiply(size, holders * use.copy_count);
      if (table.storage == RowStorage::Auto && use.decides_storage) {
        optional_by_size[size] = saturating_add(optional_by_size[size], bytes);
      } else if (table.storage == RowStorage::Flat || size <= config.flat_shard_limit_bytes) {
        needed_by_table[index] = saturating_add(needed_by_table[index], bytes);
        needed = saturating_add(needed, bytes);
      }
    }
  }

  const auto free = static_cast<std::int64_t>(gpu.free_bytes());
  if (needed > free) {
    const auto largest = std::ranges::max_element(needed_by_table);
    throw EnvironmentError(fmt::format(
        "the flat tables take {} of the GPU ({}), which has {} free and so is {} short\n  "
        "The largest is {:?}, with {}{}. Set its storage = \"sparse\", which holds only the rows "
        "that are used, or spread it over more GPUs with --backend nccl or mpi.",
        as_bytes(needed), gpu.name(), as_bytes(free), as_bytes(needed - free),
        config.tables[largest - needed_by_table.begin()].name, as_bytes(*largest),
        use.copy_count > 1 ? ", half of it for the copy that the unfused kernel trains" : ""));
  }
  if (!use.decides_storage) return config.flat_shard_limit_bytes;

  // An eighth is left for batches, dense layers and the rows of sparse shards.
  std::int64_t room = (free - free / 8) / use.process_count - needed;
  std::int64_t limit = 0;
  for (const auto& [size, bytes] : optional_by_size) {
    if (bytes > room) break;
    room -= bytes;
    limit = size;
  }
  return limit;
}

}  // namespace shardsim
