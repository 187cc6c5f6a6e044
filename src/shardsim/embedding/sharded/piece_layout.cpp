#include "shardsim/embedding/sharded/piece_layout.h"

#include <algorithm>

#include "shardsim/core/traits.h"
#include "shardsim/plan/replication.h"

namespace shardsim {
namespace {

void find_held_pieces(const TableShards& shards, PieceLayout& layout) {
  const auto first = std::ranges::lower_bound(layout.pieces, layout.rank, {}, &Piece::owner);
  const auto end = std::ranges::upper_bound(layout.pieces, layout.rank, {}, &Piece::owner);
  layout.held = {first - layout.pieces.begin(), end - layout.pieces.begin()};
  for (auto piece = first; piece != end; ++piece) {
    const auto store = std::ranges::find_if(shards, [&](const auto& shard) {
      return shard->table() == piece->table &&
             (layout.data_parallel || shard->shard() == piece->shard);
    });
    SHARDSIM_ASSERT(store != shards.end());
    layout.held_stores.push_back(static_cast<std::int32_t>(store - shards.begin()));
  }
}

void find_relay_partners(std::int32_t host_size, PieceLayout& layout) {
  std::vector<std::int32_t> held_of_block(layout.block_routes.size(), -1);
  for (std::int32_t held = 0; held < layout.held.size(); ++held) {
    const Piece& piece = layout.held_piece(held);
    if (piece.relay_count > 0) held_of_block[piece.block] = held;
  }
  for (const Piece& piece : layout.pieces) {
    if (held_of_block[piece.block] < 0) continue;
    SHARDSIM_ASSERT(piece.owner / host_size == layout.rank / host_size);
    layout.relay_partners.push_back(
        {piece.owner % host_size, held_of_block[piece.block], piece.row_shard});
  }
}

}  // namespace

PlannedModel::PlannedModel(EmbeddingsConfig given, ShardingPlan planned,
                           const std::vector<std::int32_t>& frozen_tables)
    : config(std::make_shared<const EmbeddingsConfig>(std::move(given))),
      plan(std::move(planned)),
      lookups(lookups_of(config->tables)) {
  require_size("tables of the plan", count_of(plan.tables), count_of(config->tables));
  sharding_groups.resize(plan.world.size);
  for (Rank rank = 0; rank < plan.world.size; ++rank) {
    if (sharding_groups[rank]) continue;
    const auto members = std::make_shared<const std::vector<Rank>>(
        sharding_group_of(config->replication, plan.world, WorldRank{rank}));
    for (const Rank member : *members) sharding_groups.at(member) = members;
  }
  auto names = std::make_shared<std::vector<std::string>>();
  for (std::int32_t table = 0; table < count_of(plan.tables); ++table) {
    names->push_back(config->tables[table].name);
    lists_[{std::ranges::count(frozen_tables, table) > 0,
            plan.tables[table].sharding_type == ShardingType::DataParallel,
            config->tables[table].pooling == Pooling::None}]
        .tables.push_back(table);
  }
  table_names = std::move(names);
  for (auto& [kind, lists] : lists_) {
    GroupPieces group{
        .tables = lists.tables, .pooled = !kind[2], .data_parallel = kind[1], .frozen = kind[0]};
    if (!group.data_parallel) group.rank_count = plan.group.size;
    auto routes = std::make_shared<RouteTable>();
    for (std::int32_t lookup = 0; lookup < count_of(lookups); ++lookup) {
      if (std::ranges::binary_search(lists.tables, lookups[lookup].table))
        add_pieces(lookup, group, lists, *routes);
    }
    std::ranges::stable_sort(lists.pieces, {}, &Piece::owner);
    for (std::int32_t index = 0; index < count_of(lists.pieces); ++index) {
      const Piece& piece = lists.pieces[index];
      routes->lookups[piece.route].pieces[piece.shard] = index;
      routes->piece_widths.push_back(piece.columns.size());
    }
    group.pieces = lists.pieces;
    group.block_routes = lists.block_routes;
    group.routes = std::move(routes);
    groups.push_back(std::move(group));
  }
}

void PlannedModel::add_pieces(std::int32_t lookup, GroupPieces& group, Lists& lists,
                              RouteTable& routes) const {
  const std::int32_t table = lookups[lookup].table;
  const TableConfig& own = config->tables[table];
  const TablePlan& cut = plan.tables[table];
  const auto route = static_cast<std::int32_t>(routes.lookups.size());
  const bool relays = group.pooled && splits_rows_within_host(cut.sharding_type);
  const std::int32_t row_shard_count = group.data_parallel ? 1 : cut.row_shard_count;
  const std::int32_t shard_count = cut.column_block_count() * row_shard_count;
  require_within("shards of the plan", {0, shard_count}, count_of(cut.shards));

  for (std::int32_t index = 0; index < shard_count; ++index) {
    const Shard& shard = cut.shards[index];
    if (index % row_shard_count == 0) lists.block_routes.push_back(route);
    lists.pieces.push_back({.owner = group.data_parallel ? 0 : shard.rank,
                            .lookup = lookup,
                            .table = table,
                            .route = route,
                            .shard = index,
                            .block = static_cast<std::int32_t>(lists.block_routes.size()) - 1,
                            .row_shard = index % row_shard_count,
                            .relay_count = relays ? row_shard_count : 0,
                            .columns = shard.columns});
  }
  routes.lookups.push_back({lookup, lookups[lookup].feature, own, Router(own, cut), row_shard_count,
                            std::vector<std::int32_t>(shard_count),
                            group.pooled && !relays && row_shard_count > 1});
  group.has_relays |= relays;
  group.has_weights |= own.weighted || own.feature_processor.has_value();
}

PieceLayout::PieceLayout(const RankModel& model, const GroupPieces& group,
                         const TableShards& shards)
    : GroupPieces(group), rank(data_parallel ? 0 : model.group_rank) {
  find_held_pieces(shards, *this);
  if (has_relays) find_relay_partners(model.plan.group.local_size, *this);
}

}  // namespace shardsim
