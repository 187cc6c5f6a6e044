#include "shardsim/plan/constraints.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/plan/table_cut.h"

namespace shardsim::planning {
namespace {

/// Every rank holds the whole shard list.
constexpr std::int64_t kMaxShardsPerTable = std::int64_t{1} << 22;

using Objection = std::optional<ConfigError>;

/// The sum of the sizes, which must fit in 64 bits.
std::int64_t checked_total(const ConfigSection& section, std::string_view key,
                           const std::vector<std::int64_t>& sizes, std::int64_t least) {
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) {
    if (size < least) {
      throw section.error(key, fmt::format("{} has the entry {}", key, size),
                          fmt::format("Make each entry {} or more.", least));
    }
    if (__builtin_add_overflow(total, size, &total)) {
      throw section.error(key, fmt::format("{} adds up to 2^63 or more", key),
                          "Use smaller entries.");
    }
  }
  return total;
}

void require_tiling(const ConfigSection& section, std::string_view key,
                    const std::vector<std::int64_t>& sizes, std::int64_t least,
                    std::string_view whole_key, std::int64_t whole) {
  const std::int64_t total = checked_total(section, key, sizes, least);
  if (sizes.empty() || total == whole) return;
  throw section.error(key,
                      fmt::format("{} adds up to {}, but {} is {}", key, total, whole_key, whole),
                      fmt::format("Make the entries add up to {}.", whole));
}

void validate_sizes(const ConfigSection& section, const TableConfig& table) {
  section.require_at_least("min_partition", table.min_partition, 0);
  require_tiling(section, "row_sizes", table.row_sizes, 0, "num_embeddings", table.num_embeddings);
  require_tiling(section, "column_sizes", table.column_sizes, 1, "embedding_dim",
                 table.embedding_dim);
  if (checked_total(section, "row_capacities", table.row_capacities, 0) == 0 &&
      !table.row_capacities.empty()) {
    throw section.error("row_capacities", "every entry of row_capacities is 0",
                        "Give at least one shard some capacity.");
  }
  if (!table.row_sizes.empty() && !table.row_capacities.empty()) {
    throw section.error("row_capacities", "row_sizes and row_capacities both set the row shards",
                        "Remove one of them.");
  }
  if (!table.column_sizes.empty() && table.min_partition > 0) {
    throw section.error("min_partition", "column_sizes and min_partition both set the blocks",
                        "Remove one of them.");
  }
}

void validate_bucket_alignment(const ConfigSection& section, const TableConfig& table) {
  const auto& collision = table.managed_collision;
  if (table.row_sizes.empty() || !collision || collision->kind != CollisionKind::Mpzch) return;
  const std::int64_t row_count = table.num_embeddings;
  const std::int64_t buckets =
      bucket_count_of(table, static_cast<std::int32_t>(table.row_sizes.size()));
  std::int64_t end = 0;
  for (const std::int64_t size : table.row_sizes) {
    end += size;
    const std::int64_t next = first_bucket_from(end, row_count, buckets);
    if (share_of(row_count, next, buckets) == end) continue;
    throw section.error(
        "row_sizes",
        fmt::format("row_sizes ends a shard at row {}, inside one of the {} MPZCH buckets", end,
                    buckets),
        fmt::format("End it at row {} or {}, change total_num_buckets, or use row_capacities.",
                    share_of(row_count, next - 1, buckets), share_of(row_count, next, buckets)));
  }
}

void validate_rank_range(const ConfigSection& section, const TableConfig& table, World world,
                         World group) {
  if (table.sharding_type == ShardingType::DataParallel) {
    // TorchRec's plans list every rank for such a table.
    const std::int64_t count = count_of(table.ranks);
    bool lists_all = count == 0 || count == world.size || count == group.size;
    for (Rank rank = 0; rank < count; ++rank) lists_all = lists_all && table.ranks[rank] == rank;
    if (lists_all) return;
    throw section.error("ranks", "ranks lists only some ranks, but data_parallel copies to all",
                        "Remove ranks, or choose another sharding_type.");
  }
  for (const Rank rank : table.ranks) {
    if (rank >= 0 && rank < group.size) continue;
    throw section.error(
        "ranks",
        fmt::format("ranks lists rank {}, but the {} has {} rank{}", rank,
                    group.size == world.size ? "world" : "sharding group", group.size,
                    group.size == 1 ? "" : "s"),
        fmt::format("Use ranks from 0 to {}, or remove ranks to have the shards placed for you.",
                    group.size - 1));
  }
}

void validate_named_types(const ConfigSection& section, const TableConfig& table) {
  const auto& types = table.sharding_types;
  for (auto type = types.begin(); type != types.end(); ++type) {
    if (std::find(types.begin(), type, *type) == type) continue;
    throw section.error("sharding_types",
                        fmt::format("sharding_types lists {} twice", name_of(*type)),
                        "List each type once.");
  }
  if (table.sharding_type && !types.empty() &&
      std::ranges::find(types, *table.sharding_type) == types.end()) {
    throw section.error(
        "sharding_type",
        fmt::format("sharding_type {} is not among sharding_types", name_of(*table.sharding_type)),
        "Keep sharding_type to fix the type, or sharding_types to let the planner choose.");
  }
}

/// As in "a, b or c".
std::string types_that(bool (*holds)(ShardingType)) {
  std::vector<std::string> names;
  for (const ShardingType type : values_of<ShardingType>()) {
    if (holds(type)) names.emplace_back(name_of(type));
  }
  return joined(std::span(names).first(names.size() - 1), ", ") + " or " + names.back();
}

/// Says why one type cannot honour a table's keys.
class TypeReview {
 public:
  TypeReview(const ConfigSection& section, const TableConfig& table, ShardingType type, World group)
      : section_(section), table_(table), type_(type), group_(group) {}

  [[nodiscard]] Objection objection() const {
    if (Objection found = to_keys()) return found;
    if (Objection found = to_shard_count()) return found;
    if (table_.ranks.empty() || type_ == ShardingType::DataParallel) return std::nullopt;
    const RankList list = rank_list_of(table_, type_, group_);
    if (Objection found = to_rank_count(list)) return found;
    if (Objection found = to_runs(list)) return found;
    return to_block_count(count_of(list.ranks) / list.row_shard_count);
  }

 private:
  [[nodiscard]] std::string_view row_key() const {
    return table_.row_sizes.empty() ? "row_capacities" : "row_sizes";
  }

  [[nodiscard]] std::int64_t sized_row_shards() const {
    return std::max(count_of(table_.row_sizes), count_of(table_.row_capacities));
  }

  [[nodiscard]] ConfigError unused(std::string_view key, std::string_view users) const {
    return section_.error(key, fmt::format("{} does nothing under {}", key, name_of(type_)),
                          fmt::format("Remove it, or use {}.", users));
  }

  [[nodiscard]] Objection to_keys() const {
    if (type_ == ShardingType::DataParallel && table_.managed_collision) {
      return section_.error(
          table_.sharding_type ? "sharding_type" : "sharding_types",
          "managed collision cannot be data_parallel: each copy would give a row to a different id",
          "Use any other sharding type, such as row_wise.");
    }
    if (type_ == ShardingType::DataParallel && !table_.sharding_type && !table_.ranks.empty()) {
      return unused("ranks", "another sharding type");
    }
    if (sized_row_shards() > 0 && !splits_rows(type_)) {
      return unused(row_key(), types_that(splits_rows));
    }
    if (!table_.column_sizes.empty() && !splits_columns(type_)) {
      return unused("column_sizes", types_that(splits_columns));
    }
    return std::nullopt;
  }

  [[nodiscard]] Objection to_shard_count() const {
    const bool within_host = splits_rows_within_host(type_);
    const std::int32_t room = within_host ? group_.local_size : group_.size;
    if (sized_row_shards() > room) {
      return section_.error(
          row_key(),
          fmt::format("{} has {} entries, but {} has {} ranks{} to put them on", row_key(),
                      sized_row_shards(), name_of(type_), room, within_host ? " of one host" : ""),
          fmt::format("Give at most {} entries.", room));
    }
    if (!splits_rows(type_) || !splits_columns(type_)) return std::nullopt;
    const std::int64_t blocks =
        std::max({count_of(table_.column_sizes), table_.embedding_dim / min_partition_of(table_),
                  count_of(table_.ranks) / room});
    if (blocks * room <= kMaxShardsPerTable) return std::nullopt;
    return section_.error(
        "min_partition",
        fmt::format("up to {} column blocks on hosts of {} ranks are more than {} shards", blocks,
                    room, kMaxShardsPerTable),
        "Use wider blocks.");
  }

  [[nodiscard]] Objection to_rank_count(const RankList& list) const {
    const std::int64_t count = count_of(list.ranks);
    if (splits_columns(type_) ? count % list.row_shard_count == 0 : count == list.row_shard_count) {
      return std::nullopt;
    }
    if (type_ == ShardingType::TableWise) {
      return section_.error("ranks", fmt::format("ranks lists {} ranks for table_wise", count),
                            "List one rank, or use row_wise or column_wise to spread the table.");
    }
    return section_.error(
        "ranks",
        fmt::format("ranks has {} entries for {} row shards{}", count, list.row_shard_count,
                    splits_columns(type_) ? " in each column block" : ""),
        "List one rank for each shard.");
  }

  [[nodiscard]] Objection to_runs(const RankList& list) const {
    if (traits_of(type_).columns == Spread::WithinHost) return to_hosts(list.ranks);
    if (!splits_rows(type_)) return std::nullopt;
    for (auto first = list.ranks.begin(); first != list.ranks.end();
         first += list.row_shard_count) {
      std::vector<Rank> run(first, first + list.row_shard_count);
      if (splits_rows_within_host(type_)) {
        if (Objection found = to_hosts(run)) return found;
      }
      std::ranges::sort(run);
      if (const auto twice = std::ranges::adjacent_find(run); twice != run.end()) {
        return section_.error(
            "ranks", fmt::format("ranks gives rank {} two row shards of one block", *twice),
            "List a different rank for each row shard.");
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Objection to_hosts(std::span<const Rank> ranks) const {
    const Rank host_begin = ranks.front() / group_.local_size * group_.local_size;
    const Range host{host_begin, host_begin + group_.local_size};
    for (const Rank rank : ranks) {
      if (host.contains(rank)) continue;
      return section_.error(
          "ranks",
          fmt::format("{} needs ranks {} and {} on one host, but a host has {} ranks",
                      name_of(type_), ranks.front(), rank, group_.local_size),
          fmt::format("Use ranks of one host, such as {} to {}, or change local_world_size.",
                      host.begin, host.end - 1));
    }
    return std::nullopt;
  }

  [[nodiscard]] Objection to_block_count(std::int64_t places) const {
    if (!splits_columns(type_) || table_.min_partition > 0) return std::nullopt;
    const std::string_view place =
        traits_of(type_).columns == Spread::OverHosts ? "hosts" : "ranks";
    if (!table_.column_sizes.empty()) {
      if (places <= count_of(table_.column_sizes)) return std::nullopt;
      return section_.error("ranks",
                            fmt::format("ranks lists {} {} for the {} blocks of column_sizes",
                                        places, place, table_.column_sizes.size()),
                            fmt::format("List no more {} than blocks.", place));
    }
    if (table_.embedding_dim % places == 0) return std::nullopt;
    return section_.error(
        "ranks",
        fmt::format("embedding_dim {} does not divide among the {} {} that ranks lists",
                    table_.embedding_dim, places, place),
        "Give column_sizes for uneven blocks, or min_partition for equal ones dealt in turn.");
  }

  const ConfigSection& section_;
  const TableConfig& table_;
  ShardingType type_;
  World group_;
};

/// The planner prefers the earlier of two types that it rates alike.
std::vector<ShardingType> candidate_types(const TableConfig& table) {
  if (table.sharding_type) return {*table.sharding_type};
  if (!table.sharding_types.empty()) return table.sharding_types;
  std::vector<ShardingType> types = values_of<ShardingType>();
  std::erase(types, ShardingType::DataParallel);
  types.push_back(ShardingType::DataParallel);
  return types;
}

/// The type whose objection best explains why there is none for a table that names no type.
ShardingType likeliest_type(const TableConfig& table) {
  const bool sized_rows = !table.row_sizes.empty() || !table.row_capacities.empty();
  if (!sized_rows) return ShardingType::ColumnWise;
  return table.column_sizes.empty() ? ShardingType::RowWise : ShardingType::GridShard;
}

}  // namespace

ConfigSection ConfigSection::within(std::string_view prefix) const {
  ConfigSection section = *this;
  section.prefix_ = prefix;
  return section;
}

ConfigError ConfigSection::error(std::string_view key, const std::string& cause,
                                 std::string remedy) const {
  if (table_ == nullptr) return {fmt::format("{}{}", prefix_, key), cause, std::move(remedy)};
  return {fmt::format("tables[{}].{}{}", index_, prefix_, key),
          fmt::format("table {:?}: {}", table_->name, cause), std::move(remedy)};
}

void ConfigSection::require_at_least(std::string_view key, std::int64_t value,
                                     std::int64_t least) const {
  if (value >= least) return;
  throw error(key, fmt::format("{}{} is {}, which is too small", prefix_, key, value),
              fmt::format("Use {} or more.", least));
}

void ConfigSection::require_between(std::string_view key, std::int64_t value, std::int64_t least,
                                    std::int64_t most) const {
  if (least <= value && value <= most) return;
  throw error(key, fmt::format("{}{} is {}, which is out of range", prefix_, key, value),
              fmt::format("Use a value from {} to {}.", least, most));
}

void ConfigSection::require_number(std::string_view key, double value, bool legal,
                                   std::string_view expected) const {
  if (legal && std::isfinite(value)) return;
  throw error(key, fmt::format("{}{} is {:g}", prefix_, key, value),
              fmt::format("Use {}.", expected));
}

void ConfigSection::require_positive(std::string_view key, double value) const {
  require_number(key, value, value > 0, "a finite number above 0");
}

void ConfigSection::require_not_negative(std::string_view key, double value) const {
  require_number(key, value, value >= 0, "a finite number that is 0 or more");
}

void ConfigSection::require_distinct_names(std::string_view key,
                                           const std::vector<std::string>& names) const {
  if (std::ranges::any_of(names, &std::string::empty)) {
    throw error(key, fmt::format("{} has an empty name", key), "Name every feature.");
  }
  const std::int64_t repeat = find_repeat(names, [](std::string_view name) { return name; });
  if (repeat < 0) return;
  throw error(key, fmt::format("{} lists {:?} twice", key, names[repeat]),
              "List each feature once.");
}

void validate_sharding_keys(const ConfigSection& section, const TableConfig& table, World world,
                            World group) {
  validate_named_types(section, table);
  validate_sizes(section, table);
  validate_rank_range(section, table, world, group);
  static_cast<void>(allowed_types(section, table, group));  // Throws if none is.
  validate_bucket_alignment(section, table);
}

std::vector<ShardingType> allowed_types(const ConfigSection& section, const TableConfig& table,
                                        World group) {
  std::vector<ShardingType> types = candidate_types(table);
  const bool named = table.sharding_type || !table.sharding_types.empty();
  const ShardingType explained = named ? types.front() : likeliest_type(table);
  std::erase_if(types, [&](ShardingType type) {
    return TypeReview(section, table, type, group).objection().has_value();
  });
  if (types.empty()) throw ConfigError(*TypeReview(section, table, explained, group).objection());
  return types;
}

}  // namespace shardsim::planning
