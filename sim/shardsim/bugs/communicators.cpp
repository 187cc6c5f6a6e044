// Faulty exchanges.
#include <algorithm>
#include <set>
#include <utility>

#include "shardsim/bugs/faults.h"
#include "shardsim/plan/replication.h"

namespace shardsim::sim::faults {
namespace {

/// In the steps whose pooled batch `lacks_sizes`, the output exchange is set up without the sizes
/// of the features, so the rank expects nothing from anyone.
void receive_outputs_without_sizes(RankParts& parts,
                                   std::function<bool(const RouteCall&)> lacks_sizes) {
  const ShardingPlan plan = plan_of(parts);
  bool has_exchange = false;
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    has_exchange |= plan.tables[table].sharding_type != ShardingType::DataParallel &&
                    parts.config.tables[table].pooling != Pooling::None;
  }
  if (!has_exchange) return;
  const auto steps = std::make_shared<std::set<std::int64_t>>();
  wrap_router(parts, [steps, lacks_sizes = std::move(lacks_sizes)](RouteCall& call) {
    const bool pools = call.table->lookups.front().table.pooling != Pooling::None;
    if (pools && lacks_sizes(call)) steps->insert(call.step.step);
    call.forward();
  });
  // The pooled tables' exchange is the first of its step.
  wrap_communicators(parts, [steps](Communicator& group, Stream& stream, Collective collective) {
    if (collective.label == std::string_view("outputs") && steps->erase(collective.step) > 0) {
      collective.receive_segments.clear();
      collective.receive.size_bytes = 0;
    }
    group.enqueue(stream, std::move(collective));
  });
}

// Batch sizes travel with the ids, so a rank that owns no table-row-wise shard is sent none.
void index_sizes_that_never_came(RankParts& parts) {
  const ShardingPlan plan = plan_of(parts);
  const Rank rank = parts.world->rank();
  const std::vector<Rank> group =
      sharding_group_of(parts.config.replication, plan.world, WorldRank{rank});
  std::set<Rank> owners;
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    if (plan.tables[table].sharding_type != ShardingType::TableRowWise) continue;
    if (parts.config.tables[table].pooling == Pooling::None) continue;
    for (const Shard& shard : plan.tables[table].shards) owners.insert(group[shard.rank]);
  }
  if (owners.empty()) return;
  receive_outputs_without_sizes(
      parts, [is_owner = owners.contains(rank), note_run = parts.note_run](const RouteCall& call) {
        if (!is_variable(call.batch)) return false;
        note_run();
        return !is_owner;
      });
}

// The first batch decides which kind of exchange is built, but each batch how it is called.
void infer_variable_batch_from_sizes(RankParts& parts) {
  const auto lacks_sizes = [built_variable = std::optional<bool>(),
                            note_run = parts.note_run](const RouteCall& call) mutable {
    if (is_variable(call.batch)) note_run();
    std::set<std::int64_t> sizes;
    for (const auto& key : call.batch.keys()) sizes.insert(key.bags.size());
    if (!built_variable) built_variable = sizes.size() > 1;
    return *built_variable && sizes.size() == 1;
  };
  receive_outputs_without_sizes(parts, lacks_sizes);
}

void return_splits_on_single_rank(RankParts& parts) {
  wrap_communicators(parts, [note_run = parts.note_run](Communicator& group, Stream& stream,
                                                        Collective collective) {
    const bool has_pool_ids = collective.label == std::string_view("pool ids");
    if (has_pool_ids) note_run();
    if (group.size() > 1 || !has_pool_ids) return group.enqueue(stream, std::move(collective));
    const Region to = collective.receive;
    if (to.size_bytes == 0) return;
    const std::span ids(reinterpret_cast<std::int64_t*>(to.allocation->data() + to.offset_bytes),
                        to.size_bytes / sizeof(std::int64_t));
    enqueue_on_host(
        stream, {.label = "skip the exchange", .writes = {to}},
        [ids](HostAccess& host) { std::ranges::fill(host.modify(ids), count_of(ids)); });
  });
}

}  // namespace

std::vector<Fault> communicator_faults() {
  return {{"vbe-twrw-host-without-tables", index_sizes_that_never_came},
          {"vbe-mode-flips-when-sizes-coincide", infer_variable_batch_from_sizes},
          {"pool-single-rank-returns-split-sizes", return_splits_on_single_rank}};
}

}  // namespace shardsim::sim::faults
