#include "shardsim/checks/judge/target_judge.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/judge/activity.h"
#include "shardsim/checks/judge/digest.h"
#include "shardsim/checks/judge/phases.h"
#include "shardsim/checks/judge/recording.h"

namespace shardsim::sim {
namespace {

using checks::Check;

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

/// Why the check cannot compare anything of a target with this sight, if that is so.
std::string_view blind_spot(Check check, Capabilities capabilities) {
  switch (check) {
    case Check::GlobalSizeAgreement:
    case Check::ExactCover:
      return capabilities.layouts ? "" : "the target reports no layouts";
    case Check::ReferenceUpdate:
    case Check::ReplicaAgreement:
    case Check::ReadOnly:
      return capabilities.state ? "" : "the target reports no state";
    case Check::IdRouting:
      return "the target reported no remapped ids";
    case Check::LosslessIntegers:
      return "the target reported no residents";
    case Check::EvictionReset:
      return capabilities.residents ? "" : "the target reports no residents";
    case Check::FusedKernelParity:
      return "a target runs one kernel";
    case Check::CollectiveMatch:
    case Check::HappensBefore:
    case Check::DevicePlacement:
    case Check::ExactlyOnce:
      return "it cannot be seen from outside a target";
    default:
      return "";
  }
}

}  // namespace

class TargetJudge::Impl {
 public:
  Impl(const Scenario& scenario, Capabilities capabilities, Record* record)
      : capabilities_(capabilities),
        record_(record),
        tested_(checks::model_under_test(scenario)),
        results_(tested_),
        layouts_(scenario.world_size),
        activity_(tested_, results_),
        inbox_(scenario.world_size) {
    tested_.is_outside = true;
    tested_.reports_residents = capabilities.residents;
    results_.count(Check::Preflight, tested_.table_count());
    if (record_ != nullptr) *record_ = {.world_size = scenario.world_size};
  }

  void judge_setup(TargetSetup setup) {
    tested_.has_own_plan = setup.has_own_plan;
    tested_.differences = std::move(setup.differences);
    for (std::int32_t table = 0; table < tested_.table_count(); ++table) {
      tested_.differences[table].apply_to(tested_.config.tables[table]);
      if (setup.has_own_plan) tested_.config.tables[table].sharding_type.reset();
    }
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      setup.layouts[rank].sharding_group = tested_.replication.group_of(0);
      static_cast<void>(layouts_.add(rank, std::move(setup.layouts[rank])));
    }
    if (capabilities_.layouts) {
      checks::check_global_size_agreement(tested_, layouts_, results_);
      checks::check_exact_cover(tested_, layouts_, results_);
    }
    if (can_go_on()) checks::adopt_layouts(layouts_, tested_);
  }

  std::vector<RowList> begin_step(std::shared_ptr<const StepInputs> step) {
    inbox_ = checks::StepInbox(tested_.world_size());
    inbox_.inputs = std::move(step);
    checks::model_step(tested_, inbox_);
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      for (const Lookup& lookup : tested_.lookups) refuse_if_illegal(lookup, rank);
    }
    std::vector<RowList> rows;
    rows.reserve(tested_.table_count());
    for (std::int32_t table = 0; table < tested_.table_count(); ++table) {
      rows.push_back(rows_used_in(tested_.models[table], inbox_.modelled.tables[table]));
    }
    return rows;
  }

  void judge_step(std::vector<RankAnswer> ranks, const std::vector<bool>& complete) {
    results_.count(Check::NoDeadlock, tested_.world_size());
    results_.count(Check::RankError, tested_.world_size());
    judge_lookups(ranks);
    if (!can_go_on()) return;
    const StepInfo& info = inbox_.inputs->info;
    checks::StateReports& reports = info.training ? inbox_.updated : inbox_.evaluated;
    for (Rank rank = 0; capabilities_.state && rank < tested_.world_size(); ++rank) {
      static_cast<void>(reports.model.add(rank, state_of(rank, ranks[rank], complete)));
    }
    if (!can_go_on()) return;
    if (info.training) {
      judge_training();
    } else if (capabilities_.state) {
      checks::judge_resting_state(tested_, false, info.step, reports, results_);
    }
    if (!results_.has_findings()) ++verified_steps_;
  }

  void note_failure(Finding finding, bool is_hang) {
    results_.fail(is_hang ? Check::NoDeadlock : Check::RankError, std::move(finding));
  }

  [[nodiscard]] bool can_go_on() const { return !results_.has_findings() && !lost_state_; }

  Verdict finish(const std::string& cut_short) {
    Verdict verdict;
    results_.close(results_.has_findings() ? "the run stopped at its first finding" : cut_short,
                   verdict);
    for (std::size_t index = 0; index < verdict.checks.size(); ++index) {
      CheckResult& check = verdict.checks[index];
      const std::string_view reason = blind_spot(static_cast<Check>(index), capabilities_);
      const bool saw_nothing = check.status == CheckStatus::Skipped && check.compared == 0;
      if (saw_nothing && !reason.empty()) check.reason = reason;
    }
    verdict.warnings = activity_.warnings();
    if (layouts_.is_complete()) verdict.tables = checks::summarize_tables(layouts_, tested_);
    for (std::int32_t table = 0; table < count_of(verdict.tables); ++table) {
      verdict.tables[table].activity = activity_.of(table);
    }
    verdict.next_step = verdict.verified_steps = verified_steps_;
    verdict.digest = output_digest_ + (capabilities_.state ? checks::digest_state(tested_) : 0);
    if (record_ != nullptr && capabilities_.state) checks::record_rows(tested_, *record_);
    return verdict;
  }

 private:
  void refuse_if_illegal(const Lookup& lookup, Rank rank) const {
    const std::string& refusal = inbox_.modelled.feature(lookup, rank).refusal;
    if (refusal.empty()) return;
    throw InputError(fmt::format("table \"{}\", feature \"{}\", step {}, rank {}: {}",
                                 tested_.config.tables[lookup.table].name, lookup.feature,
                                 inbox_.modelled.number(), rank, refusal),
                     "Fix the data, or set the table's bounds_check or truncate.");
  }

  void judge_lookups(std::vector<RankAnswer>& ranks) {
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      RankAnswer& answer = ranks[rank];
      for (std::int32_t lookup = 0; lookup < count_of(answer.remapped); ++lookup) {
        if (!answer.remapped[lookup]) continue;
        checks::check_remapped_ids({tested_, inbox_.modelled, rank}, lookup,
                                   *answer.remapped[lookup], results_);
      }
      static_cast<void>(inbox_.outputs.add(rank, {.outputs = std::move(answer.outputs)}));
    }
    checks::judge_forward(tested_, false, inbox_, results_);
    if (results_.has_failed(Check::ShapeInvariants) || results_.has_failed(Check::IdRouting))
      return;
    activity_.add(inbox_.modelled);
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      output_digest_ +=
          checks::digest_outputs(tested_, inbox_.modelled, rank, inbox_.outputs.of(rank)->outputs);
    }
    if (record_ != nullptr) checks::record_forward(tested_, inbox_, *record_);
  }

  void judge_training() {
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      static_cast<void>(
          inbox_.gradients.add(rank, {.gradients = inbox_.inputs->ranks[rank].gradients}));
    }
    if (record_ != nullptr) checks::record_gradients(inbox_, record_->steps.back());
    if (capabilities_.state) return checks::judge_update(tested_, false, inbox_, results_);
    lost_state_ = !checks::assume_update(tested_, inbox_);
  }

  /// In the order of the rank's holdings, and in their own numbering.
  StateReported state_of(Rank rank, RankAnswer& answer, const std::vector<bool>& complete) {
    const StepInfo& info = inbox_.inputs->info;
    StateReported state{.step = info.step,
                        .moment = info.training ? StateMoment::Updated : StateMoment::Evaluated,
                        .position_weights = std::move(answer.position_weights)};
    const auto fail = [&](std::int32_t table, std::string_view problem, std::int64_t row,
                          std::int64_t column) {
      results_.fail(Check::ShapeInvariants, {.step = info.step, .rank = rank, .table = table},
                    fmt::format("rank {} {} at ({}, {})", rank, problem, row, column));
    };
    std::erase_if(answer.state, [](const PlacedState& placed) {
      return placed.values.rows.empty() && placed.residents.empty();
    });
    for (const checks::Holding& holding : tested_.holdings[rank]) {
      const oracle::ShardModel& shard = tested_.shard(holding);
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
      fill_in_unobserved(tested_.models[holding.table].collision(holding.key.row_shard), own);
    }
    for (const PlacedState& stray : answer.state) {
      fail(stray.table, "reports a shard twice, or one that it does not hold,", stray.offsets[0],
           stray.offsets[1]);
    }
    return state;
  }

  /// A resident counts as one comparison, which its id and its row make.
  static void fill_in_unobserved(const oracle::CollisionModel* model, ShardState& state) {
    for (Resident& resident : state.residents) {
      const bool is_known = model != nullptr && model->residents().contains(resident.id);
      const Resident known = is_known ? model->residents().at(resident.id) : Resident();
      if (resident.count == kUnobserved) resident.count = known.count;
      if (resident.time == kUnobserved) resident.time = known.time;
    }
  }

  Capabilities capabilities_;
  Record* record_;
  checks::ModelUnderTest tested_;
  checks::CheckResults results_;
  checks::Layouts layouts_;
  checks::ActivityLog activity_;
  checks::StepInbox inbox_;
  bool lost_state_ = false;
  std::int64_t verified_steps_ = 0;
  std::uint64_t output_digest_ = 0;
};

TargetJudge::TargetJudge(const Scenario& scenario, Capabilities capabilities, Record* record)
    : impl_(std::make_unique<Impl>(scenario, capabilities, record)) {}

TargetJudge::~TargetJudge() = default;

void TargetJudge::judge_setup(TargetSetup setup) { impl_->judge_setup(std::move(setup)); }

std::vector<RowList> TargetJudge::begin_step(std::shared_ptr<const StepInputs> step) {
  return impl_->begin_step(std::move(step));
}

void TargetJudge::judge_step(std::vector<RankAnswer> ranks, const std::vector<bool>& complete) {
  impl_->judge_step(std::move(ranks), complete);
}

void TargetJudge::note_failure(Finding finding, bool is_hang) {
  impl_->note_failure(std::move(finding), is_hang);
}

bool TargetJudge::can_go_on() const { return impl_->can_go_on(); }

Verdict TargetJudge::finish(const std::string& cut_short) { return impl_->finish(cut_short); }

}  // namespace shardsim::sim
