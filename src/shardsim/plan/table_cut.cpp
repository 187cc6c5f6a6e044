#include "shardsim/plan/table_cut.h"

#include <algorithm>
#include <numeric>

#include "shardsim/core/error.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::planning {
namespace {

constexpr std::int64_t kDefaultMinPartition = 128;

bool is_mpzch(const TableConfig& table) {
  return table.managed_collision && table.managed_collision->kind == CollisionKind::Mpzch;
}

void append_consecutive(std::vector<Rank>& ranks, Rank first, std::int32_t count) {
  const auto old_size = count_of(ranks);
  ranks.resize(old_size + count);
  std::iota(ranks.begin() + old_size, ranks.end(), first);
}

/// A host's first rank stands for the host, but only where the table names its type: otherwise
/// `ranks = [0]` must mean rank 0 alone.
bool lists_hosts(const TableConfig& table, ShardingType type, World group) {
  if (!table.sharding_type && table.sharding_types.empty()) return false;
  if (!splits_columns(type) && table.ranks.size() != 1) return false;
  return std::ranges::all_of(table.ranks, [&](Rank rank) { return rank % group.local_size == 0; });
}

/// The length of a grid's first block: up to a rank of another host, or the first rank again.
std::int32_t first_run_length(const std::vector<Rank>& ranks, World group) {
  const auto end = std::find_if(ranks.begin() + 1, ranks.end(), [&](Rank rank) {
    return rank / group.local_size != ranks.front() / group.local_size || rank == ranks.front();
  });
  return std::min(static_cast<std::int32_t>(end - ranks.begin()), group.local_size);
}

std::vector<Range> ranges_of_sizes(const std::vector<std::int64_t>& sizes) {
  std::vector<Range> ranges;
  ranges.reserve(sizes.size());
  std::int64_t begin = 0;
  for (const std::int64_t size : sizes) {
    ranges.push_back({begin, begin + size});
    begin += size;
  }
  return ranges;
}

std::int64_t sum_of(const std::vector<std::int64_t>& values) {
  return std::accumulate(values.begin(), values.end(), std::int64_t{0});
}

/// Each share is rounded down, and the last shard with any capacity takes what that leaves.
std::vector<Range> rows_by_capacity(std::int64_t row_count, std::vector<std::int64_t> capacities) {
  const std::int64_t total = sum_of(capacities);
  const auto last = std::find_if(capacities.rbegin(), capacities.rend(),
                                 [](std::int64_t capacity) { return capacity > 0; });
  for (std::int64_t& size : capacities) size = share_of(row_count, size, total);
  *last += row_count - sum_of(capacities);
  return ranges_of_sizes(capacities);
}

std::vector<Range> split_buckets(const TableConfig& table, std::int32_t shard_count) {
  const std::int64_t bucket_count = bucket_count_of(table, shard_count);
  if (!table.row_sizes.empty()) {
    std::vector<Range> ranges = ranges_of_sizes(table.row_sizes);
    for (Range& range : ranges) {
      range = {first_bucket_from(range.begin, table.num_embeddings, bucket_count),
               first_bucket_from(range.end, table.num_embeddings, bucket_count)};
    }
    return ranges;
  }
  if (!table.row_capacities.empty()) {
    // Buckets are few, so the boundaries are rounded: rounded shares would pile up on one shard.
    std::vector<Range> ranges = ranges_of_sizes(table.row_capacities);
    const std::int64_t total = ranges.back().end;
    for (Range& range : ranges) {
      range = {share_of(bucket_count, range.begin, total),
               share_of(bucket_count, range.end, total)};
    }
    return ranges;
  }
  std::vector<std::int64_t> sizes(shard_count, bucket_count / shard_count);
  for (std::int64_t p = 0; p < bucket_count % shard_count; ++p) ++sizes[p];
  return ranges_of_sizes(sizes);
}

void cut_rows(const TableConfig& table, std::int32_t shard_count, const SplitRule& rule,
              TableCut& cut) {
  const std::int64_t row_count = table.num_embeddings;
  if (is_mpzch(table)) {
    cut.buckets = split_buckets(table, shard_count);
    const std::int64_t bucket_count = cut.buckets.back().end;
    for (const Range& buckets : cut.buckets) {
      cut.rows.push_back({share_of(row_count, buckets.begin, bucket_count),
                          share_of(row_count, buckets.end, bucket_count)});
    }
  } else if (!splits_rows(cut.type)) {
    cut.rows = {{0, row_count}};
  } else if (!table.row_sizes.empty()) {
    cut.rows = ranges_of_sizes(table.row_sizes);
  } else if (!table.row_capacities.empty()) {
    cut.rows = rows_by_capacity(row_count, table.row_capacities);
  } else {
    cut.rows = rule.split_rows(row_count, shard_count);
  }
}

std::vector<Range> cut_columns(const TableConfig& table, ShardingType type, const RankList& list,
                               std::int64_t min_partition, const SplitRule& rule) {
  if (!splits_columns(type)) return {{0, table.embedding_dim}};
  if (!table.column_sizes.empty()) return ranges_of_sizes(table.column_sizes);
  if (table.min_partition == 0 && !table.ranks.empty()) {
    const std::int64_t count = count_of(list.ranks) / list.row_shard_count;
    return ranges_of_sizes(std::vector<std::int64_t>(count, table.embedding_dim / count));
  }
  return rule.split_columns(table.embedding_dim, min_partition);
}

}  // namespace

RankList rank_list_of(const TableConfig& table, ShardingType type, World group) {
  if (!splits_rows(type)) return {1, table.ranks};
  const auto sized =
      static_cast<std::int32_t>(std::max(table.row_sizes.size(), table.row_capacities.size()));
  const bool within_host = splits_rows_within_host(type);
  const std::int32_t span = within_host ? group.local_size : group.size;
  RankList list{.row_shard_count = sized > 0 ? sized : span};

  if (table.ranks.empty()) {
    if (!within_host) append_consecutive(list.ranks, 0, list.row_shard_count);
  } else if (within_host && lists_hosts(table, type, group)) {
    for (const Rank first : table.ranks)
      append_consecutive(list.ranks, first, list.row_shard_count);
  } else {
    list.ranks = table.ranks;
    if (sized == 0) {
      list.row_shard_count = traits_of(type).columns == Spread::OverHosts
                                 ? first_run_length(table.ranks, group)
                                 : static_cast<std::int32_t>(table.ranks.size());
    }
  }
  return list;
}

std::int64_t bucket_count_of(const TableConfig& table, std::int32_t row_shard_count) {
  const std::int64_t given = table.managed_collision->total_num_buckets;
  return given > 0 ? given : std::min<std::int64_t>(row_shard_count, table.num_embeddings);
}

std::int64_t first_bucket_from(std::int64_t row, std::int64_t row_count,
                               std::int64_t bucket_count) {
  // ceil(bucket_count × row / row_count), counted from the table's end.
  return bucket_count - share_of(bucket_count, row_count - row, row_count);
}

std::int64_t min_partition_of(const TableConfig& table) {
  return table.min_partition > 0 ? table.min_partition : kDefaultMinPartition;
}

TableCut cut_table(const TableConfig& table, ShardingType type, std::int64_t min_partition,
                   World group, const SplitRule& rule) {
  RankList list = rank_list_of(table, type, group);
  TableCut cut{.type = type};
  cut_rows(table, list.row_shard_count, rule, cut);
  cut.columns = cut_columns(table, type, list, min_partition, rule);
  // A rule's sizes are taken as they come, but a table with no shard at all cannot be described.
  SHARDSIM_ASSERT(!cut.rows.empty() && !cut.columns.empty());
  if (type == ShardingType::DataParallel) {
    append_consecutive(cut.ranks, 0, group.size);
  } else {
    cut.ranks = std::move(list.ranks);
  }
  return cut;
}

TablePlan place_cut(const TableConfig& table, const TableCut& cut, std::span<const Rank> ranks,
                    World world, const SplitRule& rule) {
  TablePlan plan{.sharding_type = cut.type,
                 .row_count = table.num_embeddings,
                 .column_count = table.embedding_dim,
                 .row_shard_count = static_cast<std::int32_t>(cut.rows.size())};
  if (cut.type == ShardingType::DataParallel) {
    plan.shards.reserve(world.size);
    for (Rank rank = 0; rank < world.size; ++rank) {
      plan.shards.push_back({.rank = rank, .rows = cut.rows[0], .columns = cut.columns[0]});
    }
    return plan;
  }

  SlotSplit split;
  if (is_mpzch(table)) {
    split = {table.num_embeddings, cut.rows};
    plan.bucket_count = cut.buckets.back().end;
  } else if (table.managed_collision) {
    split = rule.split_slots(table.num_embeddings - table.managed_collision->mch_size,
                             table.num_embeddings, cut.rows);
  }
  plan.zch_size = split.zch_size;

  plan.shards.reserve(cut.rows.size() * cut.columns.size());
  std::size_t turn = 0;
  for (const Range& columns : cut.columns) {
    for (std::size_t p = 0; p < cut.rows.size(); ++p) {
      plan.shards.push_back({.rank = ranks[turn],
                             .rows = cut.rows[p],
                             .columns = columns,
                             .zch_slots = p < split.slots.size() ? split.slots[p] : Range{},
                             .buckets = p < cut.buckets.size() ? cut.buckets[p] : Range{}});
      if (++turn == ranks.size()) turn = 0;
    }
  }
  return plan;
}

}  // namespace shardsim::planning
