#include "shardsim/checks/judge/judge.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "shardsim/checks/checkpoint_roundtrip.h"
#include "shardsim/checks/checks.h"
#include "shardsim/checks/judge/activity.h"
#include "shardsim/checks/judge/phases.h"
#include "shardsim/checks/judge/pools.h"
#include "shardsim/checks/runtime_checks.h"

// Phases are judged in one fixed order, each once all of its reports are in, and none after the
// first that has a finding. That is why the order of arrival cannot change the verdict.
namespace shardsim::sim {
namespace {

using checks::Check;
using checks::StateReports;
using checks::StepInbox;

constexpr std::string_view kBatchReport = "a batch";
constexpr std::string_view kLookupReport = "a lookup";
constexpr std::string_view kOutputReport = "outputs";
constexpr std::string_view kGradientReport = "gradients";

std::string_view state_report(StateMoment moment) {
  constexpr std::array<std::string_view, 5> kNames = {
      "its first state", "an update", "averaged replicas", "an evaluation", "its last state"};
  return moment <= StateMoment::Final ? kNames[static_cast<std::size_t>(moment)] : "a state";
}

/// Calls `visit(reports, name, is_due)` for each kind of report that a step can have.
template <typename Visit>
void for_each_report(const StepInbox& inbox, bool has_unfused, const Visit& visit) {
  const bool inputs = inbox.inputs != nullptr;
  const bool trains = inputs && inbox.inputs->info.training;
  const auto visit_state = [&](const StateReports& reports, StateMoment moment, bool is_due) {
    visit(reports.model, state_report(moment), is_due);
    visit(reports.unfused, state_report(moment), is_due && has_unfused);
  };
  visit(inbox.batches, kBatchReport, inputs);
  visit(inbox.lookups, kLookupReport, inputs);
  visit(inbox.outputs, kOutputReport, inputs);
  visit(inbox.unfused_outputs, kOutputReport, inputs && has_unfused);
  visit(inbox.gradients, kGradientReport, trains);
  visit_state(inbox.updated, StateMoment::Updated, trains);
  visit_state(inbox.synced, StateMoment::Synced, inbox.syncs);
  visit_state(inbox.evaluated, StateMoment::Evaluated, inputs && !trains);
}

}  // namespace

class Judge::Impl {
 public:
  Impl(const Scenario& scenario, JudgeOptions options)
      : options_(options),
        tally_(options.tally != nullptr ? *options.tally : own_tally_),
        stale_from_(scenario.pipeline == PipelineType::SemiSync ? scenario.start_batch : INT64_MAX),
        tested_(checks::model_under_test(scenario)),
        results_(tested_, tally_),
        layouts_(scenario.world_size),
        activity_(tested_, results_),
        pools_(scenario, results_),
        initial_(scenario.world_size),
        final_(scenario.world_size) {
    tested_.has_own_plan = options.has_own_split_rule;
    tested_.own_formula = options.own_formula;
    tested_.has_unfused = options.has_unfused;
    tested_.is_outside = options.target.has_value();
    if (options.target) tested_.capabilities = *options.target;
    tally_.target = options.target;
    results_.count(Check::Preflight, tested_.table_count());
    if (options_.record != nullptr) *options_.record = {.world_size = scenario.world_size};
    if (loads()) loaded_training_steps_ = options_.link->loaded->front().training_steps;
  }

  std::mutex mutex;

  [[nodiscard]] bool has_findings() const { return results_.has_findings(); }

  void expect(std::shared_ptr<const StepInputs> step) {
    SHARDSIM_ASSERT(count_of(step->ranks) == tested_.world_size());
    if (has_findings()) return;
    pools_.expect_step(step->info.training);
    if (!first_step_) first_step_ = next_forward_ = next_end_ = step->info.step;
    StepInbox& inbox = steps_.try_emplace(step->info.step, tested_.world_size()).first->second;
    if (step->info.training) {
      const std::int64_t interval = tested_.config.replication.sync_interval;
      inbox.syncs = !tested_.is_outside && tested_.replication.replica_count() > 1 &&
                    interval > 0 && loaded_training_steps_ % interval == 0;
      ++loaded_training_steps_;
    }
    inbox.inputs = std::move(step);
    advance();
  }

  void observe(Rank rank, Observation observation, bool unfused) {
    if (has_findings() || (unfused && !options_.has_unfused)) return;
    if (rank < 0 || rank >= tested_.world_size()) {
      return results_.fail(
          Check::ExactlyOnce, checks::Site{},
          fmt::format("rank {} reports in a world of {} ranks", rank, tested_.world_size()));
    }
    std::visit([&](auto& report) { file(rank, std::move(report), unfused); }, observation);
    advance();
  }

  Verdict finish(const RuntimeReport& runtime, const std::vector<std::string>& data_warnings) {
    // A target answers for all ranks at once, so nothing of it is ever left over.
    if (!has_findings() && !tested_.is_outside)
      judge_what_is_left(runtime.failure || runtime.stopped);
    checks::check_runtime(runtime, results_);
    // Ranks that only publish their layouts never wait for each other.
    if (options_.metadata_only) tally_.verdict.result_of(Check::NoDeadlock).compared = 0;
    tally_.cut_short = has_findings()           ? "the run stopped at its first finding"
                       : options_.metadata_only ? "only the metadata was asked for"
                                                : "";
    tally_.hides_updates = checks::hides_updates(tested_, results_);
    for (Warning& warning : activity_.warnings()) {
      if (options_.link != nullptr && options_.link->is_continued)
        warning.message += " (before the checkpoint)";
      tally_.warn(std::move(warning));
    }
    for (const std::string& message : data_warnings) tally_.warn({"data", message});
    if (verified_steps_ > 0 && tested_.table_count() > 0 && !activity_.has_seen_ids()) {
      tally_.warn({"no-ids", "every bag was empty, so no row was looked up"});
    }

    Verdict& verdict = tally_.verdict;
    // A run is reported under the world of its first launch.
    if (verdict.tables.empty() && (!tested_.is_outside || layouts_.is_complete())) {
      verdict.tables = checks::summarize_tables(layouts_, tested_);
    }
    activity_.add_to(verdict.tables);
    verdict.verified_steps += verified_steps_;
    verdict.next_step = std::max(verdict.next_step, first_step_.value_or(0) + verified_steps_);
    verdict.digest += pools_.digest();
    if (tested_.capabilities.state) hand_over_state();
    return tally_.closed();
  }

 private:
  friend Judge;

  enum class Stage : std::uint8_t { Layouts, InitialState, Steps };

  /// Gives the verified final state to the digest, the next launch and the record.
  void hand_over_state() {
    const checks::CheckpointLink link = options_.link ? *options_.link : checks::CheckpointLink();
    if (!link.is_continued) tally_.verdict.digest += checks::digest_state(tested_);
    for (std::size_t table = 0; link.saved != nullptr && table < tested_.models.size(); ++table) {
      link.saved->push_back(oracle::saved_table_of(tested_.models[table]));
    }
    if (options_.record == nullptr) return;
    checks::record_rows(tested_, *options_.record);
    checks::record_loaded_rows(loaded_rows_, *options_.record);
  }

  void refuse(std::int64_t step, Rank rank, std::string_view report) {
    results_.fail(Check::ExactlyOnce, {.step = step, .rank = rank},
                  fmt::format("rank {} reports {} twice, or where none is due", rank, report));
  }

  /// Null if the step is over.
  StepInbox* inbox_of(std::int64_t step) {
    if (first_step_ && step < next_end_) return nullptr;
    return &steps_.try_emplace(step, tested_.world_size()).first->second;
  }

  template <typename Report>
  void file_in(checks::Reports<Report> StepInbox::*reports, std::string_view name,
               std::int64_t step, Rank rank, Report report) {
    StepInbox* inbox = inbox_of(step);
    if (inbox == nullptr || !(inbox->*reports).add(rank, std::move(report))) {
      refuse(step, rank, name);
    }
  }

  void file(Rank rank, LayoutPublished report, bool unfused) {
    if (!unfused && !layouts_.add(rank, std::move(report))) refuse(-1, rank, "a layout");
  }

  void file(Rank rank, BatchReceived report, bool unfused) {
    const std::int64_t step = report.info.step;
    if (!unfused) file_in(&StepInbox::batches, kBatchReport, step, rank, std::move(report));
  }

  void file(Rank rank, LookupDone report, bool unfused) {
    const std::int64_t step = report.step;
    if (!unfused) file_in(&StepInbox::lookups, kLookupReport, step, rank, std::move(report));
  }

  void file(Rank rank, OutputProduced report, bool unfused) {
    const std::int64_t step = report.step;
    file_in(unfused ? &StepInbox::unfused_outputs : &StepInbox::outputs, kOutputReport, step, rank,
            std::move(report));
  }

  void file(Rank rank, GradientReceived report, bool unfused) {
    const std::int64_t step = report.step;
    if (!unfused) file_in(&StepInbox::gradients, kGradientReport, step, rank, std::move(report));
  }

  void file(Rank rank, StateReported report, bool unfused) {
    const StateMoment moment = report.moment;
    const bool in_step = moment != StateMoment::Initial && moment != StateMoment::Final;
    const std::int64_t step = in_step ? report.step : -1;
    std::ranges::sort(report.shards, {},
                      [](const ShardState& state) { return std::pair(state.table, state.shard); });
    StateReports* reports = state_reports_of(moment, step);
    if (reports == nullptr ||
        !(unfused ? reports->unfused : reports->model).add(rank, std::move(report))) {
      return refuse(step, rank, state_report(moment));
    }
    const StateReported* own = reports->model.of(rank);
    const StateReported* other = reports->unfused.of(rank);
    if (own && other && checks::are_identical(*own, *other)) reports->unfused.release(rank);
  }

  // Pools share nothing with the tables, so they are judged in an order of their own.
  void file(Rank rank, PoolPublished report, bool /*unfused*/) {
    pools_.add(rank, std::move(report));
  }
  void file(Rank rank, PoolCalled report, bool /*unfused*/) { pools_.add(rank, std::move(report)); }

  StateReports* state_reports_of(StateMoment moment, std::int64_t step) {
    if (moment == StateMoment::Initial) return &initial_;
    if (moment == StateMoment::Final) return &final_;
    StepInbox* inbox = inbox_of(step);
    if (inbox == nullptr) return nullptr;
    if (moment == StateMoment::Updated) return &inbox->updated;
    if (moment == StateMoment::Synced) return &inbox->synced;
    return moment == StateMoment::Evaluated ? &inbox->evaluated : nullptr;
  }

  [[nodiscard]] bool is_complete(const StateReports& reports) const {
    return reports.model.is_complete() && (!tested_.has_unfused || reports.unfused.is_complete());
  }

  /// Null unless the step is expected.
  StepInbox* expected_step(std::int64_t step) {
    const auto found = steps_.find(step);
    return found != steps_.end() && found->second.inputs ? &found->second : nullptr;
  }

  /// Whether a step's lookup comes before the end of the oldest step that is still open.
  [[nodiscard]] bool is_looked_up_next(std::int64_t step) const {
    return step == next_end_ || (step == next_end_ + 1 && next_end_ >= stale_from_);
  }

  void advance() {
    while (!has_findings() && judge_next_phase()) {
    }
  }

  /// False if the next phase still lacks a report.
  bool judge_next_phase() {
    if (stage_ == Stage::Layouts) {
      if (!layouts_.is_complete()) return false;
      judge_layouts();
      if (!has_findings() && (!options_.metadata_only || tested_.is_outside)) {
        checks::adopt_layouts(layouts_, tested_);
      }
      // A target is given its initial rows, and does not report them.
      stage_ = tested_.is_outside ? Stage::Steps : Stage::InitialState;
      return true;
    }
    if (stage_ == Stage::InitialState) {
      if (options_.metadata_only || !is_complete(initial_)) return false;
      judge_initial_state();
      initial_.model.release();
      initial_.unfused.release();
      stage_ = Stage::Steps;
      return true;
    }
    StepInbox* next = expected_step(next_forward_);
    if (next != nullptr && is_looked_up_next(next_forward_)) return try_forward(*next);
    return next_end_ < next_forward_ && try_end(*expected_step(next_end_));
  }

  [[nodiscard]] bool loads() const { return options_.link && options_.link->loaded; }

  void judge_initial_state() {
    if (loads()) {
      checks::check_checkpoint_roundtrip(tested_, *options_.link, initial_, results_);
      if (options_.record != nullptr) checks::record_rows(tested_, loaded_rows_);
    }
    if (!has_findings()) checks::judge_resting_state(tested_, -1, initial_, results_);
  }

  void judge_layouts() {
    if (!tested_.capabilities.layouts) return;
    for (const checks::CheckInfo& check : checks::kChecks) {
      if (check.on_layouts) check.on_layouts(tested_, layouts_, results_);
    }
  }

  bool try_forward(StepInbox& inbox) {
    const bool has_ids =
        tested_.is_outside || (inbox.batches.is_complete() && inbox.lookups.is_complete());
    if (!has_ids || !inbox.outputs.is_complete() ||
        (tested_.has_unfused && !inbox.unfused_outputs.is_complete())) {
      return false;
    }
    checks::judge_forward(tested_, inbox, results_);
    if (next_end_ < next_forward_) {
      if (expected_step(next_end_)->inputs->info.training) ++tally_.verdict.stale_steps;
      std::vector<oracle::TableStep>& open = expected_step(next_end_)->modelled.tables;
      for (std::size_t table = 0; table < open.size(); ++table) {
        open[table].drop_rows_reset_by(inbox.modelled.tables[table]);
      }
    }
    ++next_forward_;
    if (ids_are_verified()) note_forward(inbox);
    inbox.batches.release();
    inbox.lookups.release();
    inbox.outputs.release();
    inbox.unfused_outputs.release();
    return true;
  }

  [[nodiscard]] bool ids_are_verified() const {
    return std::ranges::none_of(
        std::array{Check::Preflight, Check::ShapeInvariants, Check::IdRouting,
                   Check::LosslessIntegers, Check::ExactlyOnce},
        [&](Check check) { return results_.has_failed(check); });
  }

  void note_forward(const StepInbox& inbox) {
    activity_.add(inbox.modelled);
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      tally_.verdict.digest +=
          checks::digest_outputs(tested_, inbox.modelled, rank, inbox.outputs.of(rank)->outputs);
    }
    if (options_.record != nullptr) checks::record_forward(tested_, inbox, *options_.record);
  }

  bool try_end(StepInbox& inbox) {
    const bool sees_state = tested_.capabilities.state;
    if (!inbox.inputs->info.training) {
      if (sees_state && !is_complete(inbox.evaluated)) return false;
      if (sees_state) checks::judge_resting_state(tested_, next_end_, inbox.evaluated, results_);
    } else if (!awaits_sync_) {
      if (!inbox.gradients.is_complete() || (sees_state && !is_complete(inbox.updated)))
        return false;
      if (sees_state) {
        checks::judge_update(tested_, inbox, results_);
      } else {
        has_lost_state_ = !checks::assume_update(tested_, inbox);
      }
      // A target's gradients are the inputs themselves, so they are always well formed.
      if (options_.record != nullptr && (tested_.is_outside || ids_are_verified())) {
        checks::record_gradients(inbox, options_.record->steps[next_end_ - *first_step_]);
      }
      awaits_sync_ = inbox.syncs;
      if (awaits_sync_) return true;
    } else {
      if (!is_complete(inbox.synced)) return false;
      checks::judge_sync(tested_, inbox, results_);
      awaits_sync_ = false;
    }
    if (!has_findings()) refuse_undue_reports(next_end_, inbox);
    if (!has_findings()) ++verified_steps_;
    steps_.erase(next_end_++);
    return true;
  }

  void refuse_undue_reports(std::int64_t step, const StepInbox& inbox) {
    for_each_report(inbox, options_.has_unfused,
                    [&](const auto& reports, std::string_view name, bool is_due) {
                      const Rank rank = is_due ? -1 : reports.first_rank(true);
                      if (rank >= 0) refuse(step, rank, name);
                    });
  }

  template <typename Report>
  void require(std::int64_t step, const checks::Reports<Report>& reports, std::string_view name) {
    const Rank rank = reports.first_rank(false);
    if (rank < 0) return;
    results_.fail(Check::ExactlyOnce, {.step = step, .rank = rank},
                  fmt::format("rank {} never reported {}", rank, name));
  }

  void require(const StateReports& reports, StateMoment moment) {
    require(-1, reports.model, state_report(moment));
    if (options_.has_unfused) require(-1, reports.unfused, state_report(moment));
  }

  /// A run that was cut short is not blamed for what it never reported. What did arrive often holds
  /// the cause, so nothing waits any longer for the unfused reference, the initial state or a
  /// slower rank.
  void judge_unfinished_phases() {
    if (stage_ == Stage::Layouts) return judge_layouts();
    if (options_.metadata_only) return;
    tested_.has_unfused = false;
    advance();
    // Without the initial state, the oracle has not taken on what was loaded.
    if (loads() && stage_ != Stage::Steps) return;
    stage_ = Stage::Steps;
    advance();
    StepInbox* next = expected_step(next_forward_);
    if (!has_findings() && next != nullptr && is_looked_up_next(next_forward_)) {
      checks::judge_forward(tested_, *next, results_);
    }
  }

  void judge_what_is_left(bool cut_short) {
    if (cut_short) return judge_unfinished_phases();
    require_everything();
    if (has_findings() || options_.metadata_only) return;
    checks::judge_resting_state(tested_, -1, final_, results_);
  }

  void require_everything() {
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      if (layouts_.of(rank) != nullptr) continue;
      return results_.fail(Check::GlobalSizeAgreement, {.rank = rank},
                           fmt::format("rank {} never published its layout", rank));
    }
    pools_.require_everything();
    if (options_.metadata_only) return;
    require(initial_, StateMoment::Initial);
    for (const auto& open : steps_) {
      refuse_undue_reports(open.first, open.second);
      for_each_report(open.second, options_.has_unfused,
                      [&](const auto& reports, std::string_view name, bool is_due) {
                        if (is_due) require(open.first, reports, name);
                      });
    }
    require(final_, StateMoment::Final);
  }

  JudgeOptions options_;
  checks::Tally own_tally_;
  checks::Tally& tally_;
  std::int64_t stale_from_;
  checks::ModelUnderTest tested_;
  checks::CheckResults results_;
  checks::Layouts layouts_;
  checks::ActivityLog activity_;
  checks::PoolChecks pools_;
  StateReports initial_;
  StateReports final_;
  Record loaded_rows_;
  std::map<std::int64_t, StepInbox> steps_;

  Stage stage_ = Stage::Layouts;
  std::optional<std::int64_t> first_step_;
  std::int64_t next_forward_ = 0;
  std::int64_t next_end_ = 0;
  bool awaits_sync_ = false;
  std::int64_t loaded_training_steps_ = 0;
  std::int64_t verified_steps_ = 0;
  bool has_lost_state_ = false;
};

Judge::Judge(const Scenario& scenario, JudgeOptions options)
    : impl_(std::make_unique<Impl>(scenario, options)) {}

Judge::~Judge() = default;

void Judge::expect(std::shared_ptr<const StepInputs> step) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->expect(std::move(step));
}

void Judge::observe(Rank rank, Observation observation) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->observe(rank, std::move(observation), false);
}

void Judge::observe_unfused(Rank rank, Observation observation) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->observe(rank, std::move(observation), true);
}

bool Judge::has_findings() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->has_findings();
}

Verdict Judge::finish(const RuntimeReport& runtime, const std::vector<std::string>& data_warnings) {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->finish(runtime, data_warnings);
}

checks::ModelUnderTest& Judge::tested() { return impl_->tested_; }
checks::CheckResults& Judge::results() { return impl_->results_; }
const checks::Layouts& Judge::layouts() const { return impl_->layouts_; }
bool Judge::has_lost_state() const { return impl_->has_lost_state_; }

const checks::ModelledStep& Judge::look_up(std::int64_t step) {
  StepInbox* inbox = impl_->expected_step(step);
  SHARDSIM_ASSERT(inbox != nullptr && step == impl_->next_end_);
  checks::model_step(tested(), *inbox);
  return inbox->modelled;
}

void Judge::observe_remapped(Rank rank, std::int64_t step, checks::RemappedIds remapped) {
  impl_->file_in(&StepInbox::remapped, kLookupReport, step, rank, std::move(remapped));
}

}  // namespace shardsim::sim
