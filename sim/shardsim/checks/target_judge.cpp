#include "shardsim/checks/target_judge.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "shardsim/checks/activity.h"
#include "shardsim/checks/checks.h"
#include "shardsim/checks/digest.h"
#include "shardsim/checks/phases.h"
#include "shardsim/checks/recording.h"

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
std::string_view blind_spot(Check check, Sight sight) {
  switch (check) {
    case Check::GlobalSizeAgreement:
    case Check::ExactCover:
      return sight.layouts ? "" : "the target reports no layouts";
    case Check::ReferenceUpdate:
    case Check::ReplicaAgreement:
    case Check::ReadOnly:
      return sight.state ? "" : "the target reports no state";
    case Check::IdRouting:
      return "the target reported no remapped ids";
    case Check::LosslessIntegers:
      return "the target reported no residents";
    case Check::EvictionReset:
      return sight.residents ? "" : "the target reports no residents";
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
  Impl(const Scenario& scenario, Sight sight, Record* record)
      : sight_(sight),
        record_(record),
        subject_(checks::subject_of(scenario)),
        ledger_(subject_),
        layouts_(scenario.world_size),
        activity_(subject_, ledger_),
        inbox_(scenario.world_size) {
    subject_.is_outside = true;
    subject_.reports_residents = sight.residents;
    ledger_.count(Check::Preflight, subject_.table_count());
    if (record_ != nullptr) *record_ = {.world_size = scenario.world_size};
  }

  void judge_setup(TargetSetup setup) {
    subject_.has_own_plan = setup.has_own_plan;
    subject_.differences = std::move(setup.differences);
    for (std::int32_t table = 0; table < subject_.table_count(); ++table) {
      subject_.differences[table].apply_to(subject_.config.tables[table]);
      if (setup.has_own_plan) subject_.config.tables[table].sharding_type.reset();
    }
    for (Rank rank = 0; rank < subject_.world_size(); ++rank) {
      setup.layouts[rank].sharding_group = subject_.replication.group_of(0);
      static_cast<void>(layouts_.add(rank, std::move(setup.layouts[rank])));
    }
    if (sight_.layouts) {
      checks::check_global_size_agreement(subject_, layouts_, ledger_);
      checks::check_exact_cover(subject_, layouts_, ledger_);
    }
    if (can_go_on()) checks::adopt_layouts(layouts_, subject_);
  }

  std::vector<RowList> begin_step(std::shared_ptr<const DealtStep> step) {
    inbox_ = checks::StepInbox(subject_.world_size());
    inbox_.dealt = std::move(step);
    checks::model_step(subject_, inbox_);
    for (Rank rank = 0; rank < subject_.world_size(); ++rank) {
      for (const Lookup& lookup : subject_.lookups) refuse_if_illegal(lookup, rank);
    }
    std::vector<RowList> rows;
    rows.reserve(subject_.table_count());
    for (std::int32_t table = 0; table < subject_.table_count(); ++table) {
      rows.push_back(rows_used_in(subject_.models[table], inbox_.modelled.tables[table]));
    }
    return rows;
  }

  void judge_step(std::vector<RankAnswer> ranks, const std::vector<bool>& complete) {
    ledger_.count(Check::NoDeadlock, subject_.world_size());
    ledger_.count(Check::RankError, subject_.world_size());
    judge_lookups(ranks);
    if (!can_go_on()) return;
    const StepInfo& info = inbox_.dealt->info;
    checks::StateReports& reports = info.training ? inbox_.updated : inbox_.evaluated;
    for (Rank rank = 0; sight_.state && rank < subject_.world_size(); ++rank) {
      static_cast<void>(reports.model.add(rank, state_of(rank, ranks[rank], complete)));
    }
    if (!can_go_on()) return;
    if (info.training) {
      judge_training();
    } else if (sight_.state) {
      checks::judge_resting_state(subject_, false, info.step, reports, ledger_);
    }
    if (!ledger_.has_findings()) ++verified_steps_;
  }

  void note_failure(Finding finding, bool is_hang) {
    ledger_.fail(is_hang ? Check::NoDeadlock : Check::RankError, std::move(finding));
  }

  [[nodiscard]] bool can_go_on() const { return !ledger_.has_findings() && !lost_state_; }

  Verdict finish(const std::string& cut_short) {
    Verdict verdict;
    ledger_.close(ledger_.has_findings() ? "the run stopped at its first finding" : cut_short,
                  verdict);
    for (std::size_t index = 0; index < verdict.checks.size(); ++index) {
      CheckResult& check = verdict.checks[index];
      const std::string_view reason = blind_spot(static_cast<Check>(index), sight_);
      const bool saw_nothing = check.status == CheckStatus::Skipped && check.compared == 0;
      if (saw_nothing && !reason.empty()) check.reason = reason;
    }
    verdict.warnings = activity_.warnings();
    if (layouts_.is_complete()) verdict.tables = checks::summarize_tables(layouts_, subject_);
    for (std::int32_t table = 0; table < count_of(verdict.tables); ++table) {
      verdict.tables[table].activity = activity_.of(table);
    }
    verdict.next_step = verdict.verified_steps = verified_steps_;
    verdict.digest = output_digest_ + (sight_.state ? checks::digest_state(subject_) : 0);
    if (record_ != nullptr && sight_.state) checks::record_rows(subject_, *record_);
    return verdict;
  }

 private:
  void refuse_if_illegal(const Lookup& lookup, Rank rank) const {
    const std::string& refusal = inbox_.modelled.feature(lookup, rank).refusal;
    if (refusal.empty()) return;
    throw InputError(fmt::format("table \"{}\", feature \"{}\", step {}, rank {}: {}",
                                 subject_.config.tables[lookup.table].name, lookup.feature,
                                 inbox_.modelled.number(), rank, refusal),
                     "Fix the data, or set the table's bounds_check or truncate.");
  }

  void judge_lookups(std::vector<RankAnswer>& ranks) {
    for (Rank rank = 0; rank < subject_.world_size(); ++rank) {
      RankAnswer& answer = ranks[rank];
      for (std::int32_t lookup = 0; lookup < count_of(answer.remapped); ++lookup) {
        if (!answer.remapped[lookup]) continue;
        checks::check_remapped_ids({subject_, inbox_.modelled, rank}, lookup,
                                   *answer.remapped[lookup], ledger_);
      }
      static_cast<void>(inbox_.outputs.add(rank, {.outputs = std::move(answer.outputs)}));
    }
    checks::judge_forward(subject_, false, inbox_, ledger_);
    if (ledger_.has_failed(Check::ShapeInvariants) || ledger_.has_failed(Check::IdRouting)) return;
    activity_.add(inbox_.modelled);
    for (Rank rank = 0; rank < subject_.world_size(); ++rank) {
      output_digest_ +=
          checks::digest_outputs(subject_, inbox_.modelled, rank, inbox_.outputs.of(rank)->outputs);
    }
    if (record_ != nullptr) checks::record_forward(subject_, inbox_, *record_);
  }

  void judge_training() {
    for (Rank rank = 0; rank < subject_.world_size(); ++rank) {
      static_cast<void>(
          inbox_.gradients.add(rank, {.gradients = inbox_.dealt->ranks[rank].gradients}));
    }
    if (record_ != nullptr) checks::record_gradients(inbox_, record_->steps.back());
    if (sight_.state) return checks::judge_update(subject_, false, inbox_, ledger_);
    lost_state_ = !checks::assume_update(subject_, inbox_);
  }

  /// In the order of the rank's holdings, and in their own numbering.
  StateReported state_of(Rank rank, RankAnswer& answer, const std::vector<bool>& complete) {
    const StepInfo& info = inbox_.dealt->info;
    StateReported state{.step = info.step,
                        .moment = info.training ? StateMoment::Updated : StateMoment::Evaluated,
                        .position_weights = std::move(answer.position_weights)};
    const auto fail = [&](std::int32_t table, std::string_view problem, std::int64_t row,
                          std::int64_t column) {
      ledger_.fail(Check::ShapeInvariants, {.step = info.step, .rank = rank, .table = table},
                   fmt::format("rank {} {} at ({}, {})", rank, problem, row, column));
    };
    std::erase_if(answer.state, [](const PlacedState& placed) {
      return placed.values.rows.empty() && placed.residents.empty();
    });
    for (const checks::Holding& holding : subject_.holdings[rank]) {
      const oracle::ShardModel& shard = subject_.shard(holding);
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
      fill_in_unobserved(subject_.models[holding.table].collision(holding.key.row_shard), own);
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

  Sight sight_;
  Record* record_;
  checks::Subject subject_;
  checks::Ledger ledger_;
  checks::Layouts layouts_;
  checks::ActivityLog activity_;
  checks::StepInbox inbox_;
  bool lost_state_ = false;
  std::int64_t verified_steps_ = 0;
  std::uint64_t output_digest_ = 0;
};

TargetJudge::TargetJudge(const Scenario& scenario, Sight sight, Record* record)
    : impl_(std::make_unique<Impl>(scenario, sight, record)) {}

TargetJudge::~TargetJudge() = default;

void TargetJudge::judge_setup(TargetSetup setup) { impl_->judge_setup(std::move(setup)); }

std::vector<RowList> TargetJudge::begin_step(std::shared_ptr<const DealtStep> step) {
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
