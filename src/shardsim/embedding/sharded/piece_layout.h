#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/config.h"
#include "shardsim/core/lookup.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/embedding/table_shard.h"
#include "shardsim/kernels/route_kernel.h"
#include "shardsim/plan/plan.h"

// All seven sharding types run through one scheme. A *piece* is the part of a lookup that one shard
// serves. Every rank sends each piece's owner its bags, cut down to the ids of that shard; the
// owner answers with a vector per bag (or per id); and the sender adds the answers into the piece's
// columns of its output. Table-wise is one piece, column-wise several side by side, row-wise
// several that add up (each answering only the bags that it has ids of), and data-parallel a piece
// whose owner is the sender itself.
//
// Where the row shards of a block share a host (table-row-wise and grid), they add their answers up
// within the host first, so that one vector crosses the network instead of one per shard. The shard
// that does this for a given sender is that sender's *relay*.
namespace shardsim {

struct Piece {
  Rank owner = 0;
  std::int32_t lookup = 0;
  std::int32_t table = 0;
  std::int32_t route = 0;  ///< The lookup's position in the route table.
  std::int32_t shard = 0;  ///< The position in the table's list of shards; 0 if data-parallel.
  std::int32_t block = 0;  ///< Numbers the (lookup, column block) pairs of the layout.
  std::int32_t row_shard = 0;
  std::int32_t relay_count = 0;  ///< The block's row shards if they relay, and otherwise 0.
  Range columns;

  /// Whether this piece's owner is one that answers `sender` across the whole group.
  [[nodiscard]] bool answers(Rank sender) const {
    return relay_count == 0 || sender % relay_count == row_shard;
  }
};

/// A row shard, possibly this rank's own, of a block that this rank relays for.
struct RelayPartner {
  Rank host_rank = 0;
  std::int32_t held = 0;  ///< This rank's piece of the block, among its held ones.
  std::int32_t row_shard = 0;
};

/// The pieces of tables that share their collectives. The tables agree in being pooled or not,
/// data-parallel or not, and frozen or not.
struct GroupPieces {
  std::span<const std::int32_t> tables;  ///< Ascending.
  bool pooled = true;
  bool data_parallel = false;
  bool frozen = false;
  bool has_weights = false;
  bool has_relays = false;
  std::int32_t rank_count = 1;
  std::span<const Piece> pieces;               ///< By owner, then by lookup and shard.
  std::span<const std::int32_t> block_routes;  ///< For each block, its lookup's route.
  std::shared_ptr<const RouteTable> routes;
};

/// What every rank works out alike from the config. It takes no rank, so the ranks of one process
/// can share it.
class PlannedModel {
 public:
  /// Every step is an evaluation to `frozen_tables`, which are positions in the config.
  PlannedModel(EmbeddingsConfig given, ShardingPlan planned,
               const std::vector<std::int32_t>& frozen_tables);
  PlannedModel(const PlannedModel&) = delete;
  PlannedModel& operator=(const PlannedModel&) = delete;

  std::shared_ptr<const EmbeddingsConfig> config;
  ShardingPlan plan;
  std::vector<Lookup> lookups;
  std::shared_ptr<const std::vector<std::string>> table_names;
  std::vector<GroupPieces> groups;
  /// By world rank, the world ranks of its sharding group.
  std::vector<std::shared_ptr<const std::vector<Rank>>> sharding_groups;

 private:
  /// What a group's spans are of.
  struct Lists {
    std::vector<std::int32_t> tables;
    std::vector<Piece> pieces;
    std::vector<std::int32_t> block_routes;
  };

  void add_pieces(std::int32_t lookup, GroupPieces& group, Lists& lists, RouteTable& routes) const;

  std::map<std::array<bool, 3>, Lists> lists_;
};

/// The model as one rank sees it: what every phase reads and none changes.
struct RankModel {
  std::shared_ptr<const PlannedModel> planned;
  std::shared_ptr<const EmbeddingsConfig> config = planned->config;
  const ShardingPlan& plan = planned->plan;
  const std::vector<Lookup>& lookups = planned->lookups;
  Parts parts;
  Rank world_rank = 0;
  const std::vector<Rank>& sharding_group = *planned->sharding_groups[world_rank];
  Rank group_rank = 0;

  [[nodiscard]] bool is_data_parallel(std::int32_t table) const {
    return plan.tables[table].sharding_type == ShardingType::DataParallel;
  }
  /// The number by which this rank goes in the table's plan.
  [[nodiscard]] Rank rank_in(std::int32_t table) const {
    return is_data_parallel(table) ? world_rank : group_rank;
  }
  [[nodiscard]] CollectiveName collective(const char* label, const StepInfo& step) const {
    return {label, step.step, planned->table_names};
  }
};

/// A group's pieces, and this rank's part in them.
struct PieceLayout : GroupPieces {
  /// `shards` are those of the group's tables that this rank holds.
  PieceLayout(const RankModel& model, const GroupPieces& group, const TableShards& shards);

  Rank rank = 0;
  Range held;                                ///< This rank's pieces.
  std::vector<std::int32_t> held_stores;     ///< For each, its position among the rank's shards.
  std::vector<RelayPartner> relay_partners;  ///< By rank in the host.

  [[nodiscard]] const Piece& held_piece(std::int64_t index) const {
    return pieces[held.begin + index];
  }
};

}  // namespace shardsim
