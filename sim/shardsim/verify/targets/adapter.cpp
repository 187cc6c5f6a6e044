#include "shardsim/verify/targets/adapter.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardsim::sim::targets {
namespace {

RowList rows_used_in(const oracle::TableModel& model, const oracle::TableStep& step) {
  RowList rows;
  const std::vector<Range>& shards = model.geometry().row_shards;
  for (const auto& ranks : step.features) {
    for (const oracle::RoutedFeature& routed : ranks) {
      for (const oracle::SentId& sent : routed.sent) {
        if (sent.row != kNoRow) rows.push_back(shards[sent.row_shard].begin + sent.row);
      }
    }
  }
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    for (const std::int64_t row : step.reset_rows[shard]) rows.push_back(shards[shard].begin + row);
  }
  if (model.updates_all_rows()) {
    rows.resize(model.config().num_embeddings);
    std::iota(rows.begin(), rows.end(), 0);
  }
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

/// Wraps around, as a target may report any number.
std::int64_t local_row_of(std::int64_t row, const oracle::ShardModel& shard) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(row) -
                                   static_cast<std::uint64_t>(shard.rows().begin));
}

/// A resident counts as one comparison, which its id and its row make.
void fill_in_unobserved(const oracle::CollisionModel* model, ShardState& state) {
  for (Resident& resident : state.residents) {
    const bool is_known = model != nullptr && model->residents().contains(resident.id);
    const Resident known = is_known ? model->residents().at(resident.id) : Resident();
    if (resident.count == kUnobserved) resident.count = known.count;
    if (resident.time == kUnobserved) resident.time = known.time;
  }
}

/// In the order of the rank's holdings, and in their own numbering.
StateReported state_in_answer(Judge& judge, const StepInfo& info, Rank rank, RankAnswer& answer,
                              const std::vector<bool>& complete) {
  const checks::ModelUnderTest& tested = judge.tested();
  StateReported state{.step = info.step,
                      .moment = info.training ? StateMoment::Updated : StateMoment::Evaluated,
                      .position_weights = std::move(answer.position_weights)};
  std::erase_if(answer.state, [](const PlacedState& placed) {
    return placed.values.rows.empty() && placed.residents.empty();
  });
  for (const checks::Holding& holding : tested.holdings[rank]) {
    const oracle::ShardModel& shard = tested.shard(holding);
    ShardState& own = state.shards.emplace_back(
        ShardState{holding.table, holding.shard, complete[holding.table]});
    const auto placed = std::ranges::find_if(answer.state, [&](const PlacedState& each) {
      return each.table == holding.table && each.offsets[0] == shard.rows().begin &&
             each.offsets[1] == shard.columns().begin;
    });
    if (shard.rows().size() == 0 || placed == answer.state.end()) continue;
    own.values = std::move(placed->values);
    own.residents = std::move(placed->residents);
    answer.state.erase(placed);
    for (std::int64_t& row : own.values.rows) row = local_row_of(row, shard);
    for (Resident& resident : own.residents) resident.row = local_row_of(resident.row, shard);
    std::ranges::sort(own.residents, {}, &Resident::id);
    fill_in_unobserved(tested.models[holding.table].collision(holding.key.row_shard), own);
  }
  for (const PlacedState& stray : answer.state) {
    judge.results().fail(
        checks::Check::ShapeInvariants, {.step = info.step, .rank = rank, .table = stray.table},
        fmt::format("rank {} reports a shard twice, or one that it does not hold, at ({}, {})",
                    rank, stray.offsets[0], stray.offsets[1]));
  }
  return state;
}

}  // namespace

void report_setup(Judge& judge, TargetSetup setup) {
  checks::ModelUnderTest& tested = judge.tested();
  tested.has_own_plan = setup.has_own_plan;
  tested.differences = std::move(setup.differences);
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    tested.differences[table].apply_to(tested.config.tables[table]);
    if (setup.has_own_plan) tested.config.tables[table].sharding_type.reset();
  }
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    setup.layouts[rank].sharding_group = tested.replication.group_of(0);
    judge.observe(rank, std::move(setup.layouts[rank]));
  }
}

std::vector<RowList> begin_step(Judge& judge, const std::shared_ptr<const StepInputs>& step) {
  const checks::ModelUnderTest& tested = judge.tested();
  judge.expect(step);
  const checks::ModelledStep& modelled = judge.look_up(step->info.step);
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    for (const Lookup& lookup : tested.lookups) {
      const std::string& refusal = modelled.feature(lookup, rank).refusal;
      if (refusal.empty()) continue;
      throw InputError(fmt::format(R"(table "{}", feature "{}", step {}, rank {}: {})",
                                   tested.config.tables[lookup.table].name, lookup.feature,
                                   modelled.number(), rank, refusal),
                       "Fix the data, or set the table's bounds_check or truncate.");
    }
  }
  std::vector<RowList> rows;
  rows.reserve(tested.table_count());
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    rows.push_back(rows_used_in(tested.models[table], modelled.tables[table]));
  }
  return rows;
}

void report_step(Judge& judge, const StepInputs& step, std::vector<RankAnswer> ranks,
                 const std::vector<bool>& complete) {
  const StepInfo& info = step.info;
  const std::int32_t world_size = judge.tested().world_size();
  judge.results().count(checks::Check::NoDeadlock, world_size);
  judge.results().count(checks::Check::RankError, world_size);
  for (Rank rank = 0; rank < world_size; ++rank) {
    judge.observe_remapped(rank, info.step, std::move(ranks[rank].remapped));
    judge.observe(rank, OutputProduced{info.step, std::move(ranks[rank].outputs)});
  }
  if (judge.has_findings()) return;
  for (Rank rank = 0; rank < world_size; ++rank) {
    if (info.training) judge.observe(rank, GradientReceived{info.step, step.ranks[rank].gradients});
    if (!judge.tested().capabilities.state) continue;
    judge.observe(rank, state_in_answer(judge, info, rank, ranks[rank], complete));
  }
}

}  // namespace shardsim::sim::targets
