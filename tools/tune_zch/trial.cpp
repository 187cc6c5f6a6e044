#include "tools/tune_zch/trial.h"

#include <algorithm>
#include <ctime>

#include "shardsim/collision/collision_index.h"
#include "shardsim/collision/mch_history.h"
#include "shardsim/collision/mch_ranking.h"
#include "shardsim/collision/remapper.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/routing.h"
#include "shardsim/report/remap_figures.h"

namespace shardsim::sim::tuning {
namespace {

constexpr std::int64_t kMostStretches = 20;

double thread_cpu_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

struct ReplayedShard {
  std::unique_ptr<Remapper> remapper;
  std::vector<std::int64_t> ids;
};

// Of one shard while it runs, with the indexes that a checkpoint leaves out.
std::int64_t remapper_bytes(CollisionKind kind, std::int64_t slots, std::int64_t history) {
  using collision::PositionIndex;
  using collision::TagIndex;
  constexpr std::int64_t kIdBytes = sizeof(std::int64_t);
  if (kind == CollisionKind::Hash) return slots * kIdBytes + PositionIndex::bytes_for(slots);
  // An id and an expiry, and about two bytes of their page's own.
  constexpr std::int64_t kMpzchSlotBytes = 2 * kIdBytes + 2;
  if (kind == CollisionKind::Mpzch)
    return slots * kMpzchSlotBytes + PositionIndex::bytes_for(slots);
  constexpr std::int64_t kResidentBytes = sizeof(collision::Usage);
  // A round ranks the history's ids, with a second list to sort them.
  constexpr std::int64_t kPendingBytes =
      sizeof(collision::History::Entry) + 2 * sizeof(collision::Contender);
  return slots * kResidentBytes + TagIndex::bytes_for(slots) + history * kPendingBytes +
         TagIndex::bytes_for(history);
}

}  // namespace

double Trial::busiest_share() const { return rate_of(std::ranges::max(ids_per_rank), whole); }

void replay(const IdStream& stream, const Options& options, Trial& trial) {
  const EmbeddingsConfig config{.tables = {{.name = "tuned",
                                            .num_embeddings = trial.slots,
                                            .embedding_dim = 1,
                                            .managed_collision = trial.config,
                                            .sharding_type = ShardingType::RowWise}}};
  const TableConfig& table = config.tables.front();
  const TablePlan plan = make_plan(config, {options.world_size, options.world_size}).tables.front();
  const Router router(table, plan);
  std::vector<ReplayedShard> shards;
  shards.reserve(plan.shards.size());
  for (const Shard& shard : plan.shards)
    shards.push_back({make_remapper(config.seed, table, plan, shard)});
  trial.ids_per_rank.assign(options.world_size, 0);
  trial.over_time.assign(std::min(kMostStretches, stream.step_count), {});

  std::vector<std::int64_t> rows;
  const double start = thread_cpu_seconds();
  stream.for_each_step([&](std::int64_t step, const std::vector<std::int64_t>& ids) {
    // Samples are split among the ranks in order, so the file's order is also that of the sources.
    for (const std::int64_t id : ids) shards[router.row_shard_of(id)].ids.push_back(id);
    RemapCounts counts;
    for (std::size_t p = 0; p < shards.size(); ++p) {
      ReplayedShard& shard = shards[p];
      rows.resize(shard.ids.size());
      const RemapRun run{0, shard.ids, rows};
      static_cast<void>(
          shard.remapper->remap({.step = step, .training = true, .clock = step}, {&run, 1}));
      counts += shard.remapper->last_counts();
      trial.ids_per_rank[plan.shards[p].rank] += count_of(shard.ids);
      shard.ids.clear();
    }
    add_later_step(trial.whole, counts);
    add_later_step(step < stream.earlier_step_count() ? trial.earlier : trial.later, counts);
    add_later_step(trial.over_time[share_of(count_of(trial.over_time), step, stream.step_count)],
                   counts);
  });
  trial.cpu_seconds = thread_cpu_seconds() - start;
}

std::int64_t memory_of(const Trial& trial, const Options& options, const IdProfile& profile,
                       std::int64_t ids_per_step) {
  const std::int64_t weights = trial.slots * options.embedding_dim * std::int64_t{sizeof(float)};
  const auto per_rank = [&](std::int64_t count) {
    return divide_rounding_up(count, std::int64_t{options.world_size});
  };
  const std::int64_t history =
      std::min(profile.distinct_count, trial.config.eviction_interval * ids_per_step);
  return weights +
         options.world_size * remapper_bytes(trial.config.kind,
                                             per_rank(trial.slots - trial.config.mch_size),
                                             per_rank(history));
}

}  // namespace shardsim::sim::tuning
