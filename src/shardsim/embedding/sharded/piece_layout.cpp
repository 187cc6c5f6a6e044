#include "shardsim/embedding/sharded/piece_layout.h"

#include <algorithm>

#include "shardsim/core/traits.h"

namespace shardsim {
namespace {

void add_pieces(const RankModel& model, std::int32_t lookup, PieceLayout& layout,
                RouteTable& routes) {
  const std::int32_t table = model.lookups[lookup].table;
  const TableConfig& config = model.config->tables[table];
  const TablePlan& plan = model.plan.tables[table];
  const auto route = static_cast<std::int32_t>(routes.lookups.size());
  const bool relays = layout.pooled && splits_rows_within_host(plan.sharding_type);
  const std::int32_t row_shard_count = layout.data_parallel ? 1 : plan.row_shard_count;
  const std::int32_t first_shard = layout.data_parallel ? model.world_rank : 0;
  const std::int32_t shard_count = plan.column_block_count() * row_shard_count;
  require_within("shards of the plan", {first_shard, first_shard + shard_count},
                 count_of(plan.shards));

  for (std::int32_t index = 0; index < shard_count; ++index) {
    const Shard& shard = plan.shards[first_shard + index];
    if (index % row_shard_count == 0) layout.block_routes.push_back(route);
    layout.pieces.push_back({.owner = layout.data_parallel ? 0 : shard.rank,
                             .lookup = lookup,
                             .table = table,
                             .route = route,
                             .shard = first_shard + index,
                             .block = static_cast<std::int32_t>(layout.block_routes.size()) - 1,
                             .row_shard = index % row_shard_count,
                             .relay_count = relays ? row_shard_count : 0,
                             .columns = shard.columns});
  }
  routes.lookups.push_back({lookup, model.lookups[lookup].feature, config, Router(config, plan),
                            row_shard_count, std::vector<std::int32_t>(shard_count),
                            layout.pooled && !relays && row_shard_count > 1});
  layout.has_relays |= relays;
  layout.has_weights |= config.weighted || config.feature_processor.has_value();
}

void find_held_pieces(const TableShards& shards, PieceLayout& layout) {
  const auto first = std::ranges::lower_bound(layout.pieces, layout.rank, {}, &Piece::owner);
  const auto end = std::ranges::upper_bound(layout.pieces, layout.rank, {}, &Piece::owner);
  layout.held = {first - layout.pieces.begin(), end - layout.pieces.begin()};
  for (auto piece = first; piece != end; ++piece) {
    const auto store = std::ranges::find_if(shards, [&](const auto& shard) {
      return shard->table() == piece->table && shard->shard() == piece->shard;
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

PieceLayout lay_out_pieces(const RankModel& model, const std::vector<std::int32_t>& tables,
                           const TableShards& shards) {
  PieceLayout layout{.pooled = model.config->tables[tables.front()].pooling != Pooling::None,
                     .data_parallel = model.is_data_parallel(tables.front())};
  if (!layout.data_parallel) {
    layout.rank = model.group_rank;
    layout.rank_count = model.plan.group.size;
  }
  auto routes = std::make_shared<RouteTable>();
  for (std::int32_t lookup = 0; lookup < count_of(model.lookups); ++lookup) {
    if (std::ranges::binary_search(tables, model.lookups[lookup].table)) {
      add_pieces(model, lookup, layout, *routes);
    }
  }
  std::ranges::stable_sort(layout.pieces, {}, &Piece::owner);
  for (std::int32_t index = 0; index < count_of(layout.pieces); ++index) {
    const Piece& piece = layout.pieces[index];
    routes->lookups[piece.route].pieces[layout.data_parallel ? 0 : piece.shard] = index;
    routes->piece_widths.push_back(piece.columns.size());
  }
  layout.routes = std::move(routes);
  find_held_pieces(shards, layout);
  find_relay_partners(model.plan.group.local_size, layout);
  return layout;
}

}  // namespace shardsim
