#include "shardsim/fuzz/generate/rank_list_generator.h"

#include <algorithm>

namespace shardsim::sim {
namespace {

void list_grid_ranks(Choices& choices, World group, TableConfig& table) {
  const std::int64_t sized = std::max(count_of(table.row_sizes), count_of(table.row_capacities));
  const std::int64_t height = sized > 0 ? sized : choices.between(1, group.local_size);
  const bool lists_hosts = choices.one_in(2);
  const std::int64_t first_host = choices.between(0, group.host_count() - 1);
  const std::int64_t most_hosts =
      std::min<std::int64_t>(group.host_count(), count_of(table.column_sizes));
  for (std::int64_t left = choices.between(1, most_hosts); left > 0; --left) {
    const std::int64_t first = (first_host + left) % group.host_count() * group.local_size;
    const std::int64_t turn = lists_hosts ? 0 : choices.between(0, group.local_size - 1);
    for (std::int64_t shard = 0; shard < (lists_hosts ? 1 : height); ++shard) {
      table.ranks.push_back(static_cast<Rank>(first + (turn + shard) % group.local_size));
    }
  }
}

}  // namespace

void vary_rank_list(Choices& choices, World group, TableConfig& table) {
  if (table.sharding_type == ShardingType::GridShard) {
    if (!choices.one_in(4)) list_grid_ranks(choices, group, table);
    return;
  }
  if (table.ranks.empty() || !choices.one_in(2)) return;
  if (table.sharding_type == ShardingType::TableRowWise && choices.one_in(2)) {
    table.ranks = {table.ranks.front() - table.ranks.front() % group.local_size};
  } else if (!table.column_sizes.empty() && table.embedding_dim % count_of(table.ranks) == 0 &&
             choices.one_in(2)) {
    table.column_sizes.clear();
  } else {
    table.ranks.clear();
  }
}

}  // namespace shardsim::sim
