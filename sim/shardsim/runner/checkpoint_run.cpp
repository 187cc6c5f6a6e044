#include "shardsim/runner/checkpoint_run.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/io/checkpoint.h"
#include "shardsim/plan/planner.h"
#include "shardsim/runner/mpi_job.h"
#include "shardsim/runtime/memory_file_system.h"

namespace shardsim::sim {
namespace {

constexpr auto kRoundtrip = static_cast<std::size_t>(checks::Check::CheckpointRoundtrip);

/// Deals a leg's steps, and knows where the next leg starts.
class LegDealer final : public Dealer {
 public:
  LegDealer(Scenario scenario, DealPosition start, std::int64_t step_count)
      : position_(start), steps_left_(step_count) {
    // So that the leg reads no row of the next.
    scenario.steps = step_count;
    if (step_count > 0) dealer_ = make_dealer(scenario, start);
  }

  std::optional<DealtStep> next() override {
    std::optional<DealtStep> step = steps_left_-- > 0 ? dealer_->next() : std::nullopt;
    if (step) position_ = position_after(*step);
    return step;
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    return dealer_ ? dealer_->warnings() : std::vector<std::string>();
  }
  [[nodiscard]] std::optional<DataSummary> summary() const override {
    return dealer_ ? dealer_->summary() : std::nullopt;
  }
  [[nodiscard]] std::vector<std::string> weightless_features() const override {
    return dealer_ ? dealer_->weightless_features() : std::vector<std::string>();
  }
  [[nodiscard]] DealPosition position() const { return position_; }

 private:
  std::unique_ptr<Dealer> dealer_;
  DealPosition position_;
  std::int64_t steps_left_;
};

void add_check(const CheckResult& later, CheckResult& total) {
  if (total.status == CheckStatus::Skipped || later.status == CheckStatus::Fail) {
    total.status = later.status;
    total.reason = later.reason;
  }
  total.compared += later.compared;
  total.exact += later.exact;
  total.bounded += later.bounded;
  total.inconclusive += later.inconclusive;
}

void add_activity(const TableActivity& later, TableActivity& total) {
  for (const auto count :
       {&TableActivity::ids, &TableActivity::replaced_ids, &TableActivity::hits,
        &TableActivity::misses, &TableActivity::evictions, &TableActivity::trained_evictions,
        &TableActivity::changed_weights, &TableActivity::truncated_bags,
        &TableActivity::clamped_gradients, &TableActivity::limited_norms}) {
    total.*count += later.*count;
  }
}

void add_rows_read(const DataSummary& later, DataSummary& total) {
  if (later.row_count == 0) return;
  total.row_count += later.row_count;
  for (std::size_t i = 0; i < total.features.size(); ++i) {
    FeatureSummary& sum = total.features[i];
    const FeatureSummary& more = later.features[i];
    sum.id_count += more.id_count;
    sum.wrapped_count += more.wrapped_count;
    sum.shortest_bag = std::min(sum.shortest_bag, more.shortest_bag);
    sum.longest_bag = std::max(sum.longest_bag, more.longest_bag);
  }
}

/// The tables stay as the first leg laid them out, since the run is reported under its world.
void add_leg(const RunResult& later, RunResult& total) {
  Verdict& verdict = total.verdict;
  for (std::size_t i = 0; i < verdict.checks.size(); ++i) {
    add_check(later.verdict.checks[i], verdict.checks[i]);
  }
  for (std::size_t i = 0; i < verdict.tables.size(); ++i) {
    add_activity(later.verdict.tables[i].activity, verdict.tables[i].activity);
  }
  for (const Warning& warning : later.verdict.warnings) {
    if (std::ranges::count(verdict.warnings, warning.message, &Warning::message) > 0) continue;
    verdict.warnings.push_back(warning);
  }
  std::erase_if(total.weightless_features, [&](const std::string& feature) {
    return later.data && std::ranges::count(later.weightless_features, feature) == 0;
  });
  verdict.findings = later.verdict.findings;
  verdict.verified_steps += later.verdict.verified_steps;
  verdict.next_step = std::max(verdict.next_step, later.verdict.next_step);
  verdict.stale_steps += later.verdict.stale_steps;
  verdict.digest += later.verdict.digest;
  total.schedule_fingerprint = total.schedule_fingerprint * 31 + later.schedule_fingerprint;
  total.ok = (total.ok || later.ok) && verdict.findings.empty();
}

class CheckpointRun {
 public:
  CheckpointRun(const RunOptions& options, const LegRunner& run_leg)
      : options_(options), run_leg_(run_leg), source_(options.checkpoint.load) {}

  RunResult run(const Scenario& scenario) {
    const CheckpointPlace& destination = options_.checkpoint.save;
    if (source_) read_source(scenario);
    if (destination && (options_.job == nullptr || options_.job->is_first())) {
      // A run that loads carries any dense layers over, and the save itself checks again.
      prepare_checkpoint_directory(*destination.files, destination.directory,
                                   embeddings_of(scenario), static_cast<bool>(source_));
    }

    const Scenario last = scenario.checkpoint ? resumed_scenario(scenario) : scenario;
    if (const auto& middle = scenario.checkpoint) {
      train(scenario, middle->after_step + 1, {&memory_, "checkpoint"}, true);
      if (is_clean() && middle->write_fault != WriteFault::None) save_with_fault(scenario, *middle);
    }
    if (is_clean()) train(last, step_count_of(last), destination, false);
    if (destination && on_all_processes(is_clean())) {
      load_back(last, {});
      total_->ok = on_all_processes(total_->ok);
    }
    if (!scenario.pools.empty()) {
      total_->verdict.warnings.push_back(
          {"checkpoint-conversion",
           "a checkpoint holds no pools, so they start empty after a load"});
    }
    return std::move(*total_);
  }

 private:
  [[nodiscard]] bool is_clean() const { return !total_ || total_->verdict.findings.empty(); }

  /// Only a job's first process judges.
  [[nodiscard]] bool on_all_processes(bool holds) const {
    if (options_.job == nullptr) return holds;
    return !options_.job->has_failed() && options_.job->share({holds ? 1 : 0}).front() == 1;
  }

  void read_source(const Scenario& scenario) {
    const EmbeddingsConfig config = embeddings_of(scenario);
    const DataPosition saved = verify_checkpoint(*source_.files, source_.directory, config,
                                                 make_plan(config, world_of(scenario)));
    position_ = {saved.sample, saved.step};
    state_ = oracle::read_saved_state(*source_.files, source_.directory, config);
  }

  void fail(const std::string& message) {
    total_->verdict.checks[kRoundtrip].status = CheckStatus::Fail;
    total_->verdict.checks[kRoundtrip].reason.clear();
    total_->verdict.findings.push_back({std::string(kCheckNames[kRoundtrip]), message});
    total_->ok = false;
  }

  /// Nothing if the ranks refuse a checkpoint that this run saved, which is then a finding.
  std::optional<RunResult> launch(const Scenario& scenario, RunOptions options, LegDealer& dealer,
                                  checks::CheckpointLink link) {
    std::optional<DataPosition> loaded_position;
    std::vector<Conversion> conversions;
    link.loaded = state_.empty() ? nullptr : &state_;
    options.checkpoint.load = source_;
    options.checkpoint.on_loaded = [&](const DataPosition& position, const auto& converted) {
      if (std::exchange(loaded_position, position)) return;
      conversions = converted;
      for (const Conversion& each : converted)
        link.admitted_drops.push_back(each.dropped_residents);
    };
    std::optional<RunResult> result;
    try {
      result = run_leg_(scenario, options, dealer, &link);
    } catch (const CheckpointError& error) {
      if (!total_ || loaded_position) throw;
      fail("the ranks refuse the checkpoint that they saved: " + error.cause());
      return std::nullopt;
    }
    if (total_ && loaded_position &&
        *loaded_position !=
            DataPosition{position_.sample, position_.step, loaded_position->epoch}) {
      fail(fmt::format("the ranks resume at sample {} and step {}, but stopped at {} and {}",
                       loaded_position->sample, loaded_position->step, position_.sample,
                       position_.step));
      return std::nullopt;
    }
    for (std::size_t table = 0; table < conversions.size(); ++table) {
      const std::string& name = scenario.embeddings.tables[table].name;
      for (const std::string& message : warnings_of(name, conversions[table])) {
        result->verdict.warnings.push_back({"checkpoint-conversion", message, name});
      }
    }
    return result;
  }

  void train(const Scenario& scenario, std::int64_t step_count, const CheckpointPlace& destination,
             bool is_continued) {
    RunOptions options = options_;
    options.checkpoint.save = destination;
    if (total_) options.record = nullptr;
    LegDealer dealer(scenario, position_, step_count);
    oracle::SavedState saved;
    const std::optional<RunResult> result =
        launch(scenario, options, dealer,
               {.saved = destination ? &saved : nullptr, .is_continued = is_continued});
    if (result && total_) add_leg(*result, *total_);
    // To sort the rows, each leg reads them all.
    if (result && result->data && total_ && total_->data && scenario.data.sort_by.empty()) {
      add_rows_read(*result->data, *total_->data);
    }
    if (!total_) total_ = result;
    source_ = destination;
    state_ = std::move(saved);
    position_ = dealer.position();
  }

  /// Takes no step, and adds to the run only its findings and what checkpoint-roundtrip compared.
  void load_back(const Scenario& scenario, const CheckpointPlace& save_again) {
    RunOptions options = options_;
    options.record = nullptr;
    options.checkpoint.save = save_again;
    LegDealer dealer(scenario, position_, 0);
    const std::optional<RunResult> result = launch(scenario, options, dealer, {});
    if (!result) return;
    for (std::size_t i = 0; i < kCheckNames.size(); ++i) {
      const CheckResult& check = result->verdict.checks[i];
      if (i != kRoundtrip && check.status != CheckStatus::Fail) continue;
      add_check(check, total_->verdict.checks[i]);
    }
    total_->verdict.findings = result->verdict.findings;
    total_->ok = total_->ok && is_clean();
  }

  /// The next leg then loads whichever of the two saves survives.
  void save_with_fault(const Scenario& scenario, const CheckpointConfig& config) {
    memory_.arm(config.write_fault, config.fault_operation);
    try {
      load_back(scenario, source_);
    } catch (const EnvironmentError& error) {
      if (!memory_.fault_has_struck()) throw;
      if (config.write_fault == WriteFault::ShortWrite) {
        fail(std::string("a short write fails the save: ") + error.what());
      }
    }
    if (!memory_.fault_has_struck() && is_clean()) {
      total_->verdict.unchecked.push_back(
          {"write_fault",
           "the write_fault never happened: the save ended before checkpoint.fault_operation. "
           "Lower that."});
    }
    memory_.restart(options_.schedule_seed);
  }

  const RunOptions& options_;
  const LegRunner& run_leg_;
  MemoryFileSystem memory_;
  /// The checkpoint that the next leg loads, what it must hold, and where the leg starts.
  CheckpointPlace source_;
  oracle::SavedState state_;
  DealPosition position_;
  std::optional<RunResult> total_;
};

}  // namespace

RunResult run_with_checkpoints(const Scenario& scenario, const RunOptions& options,
                               const LegRunner& run_leg) {
  if (scenario.checkpoint && options.job != nullptr) {
    throw InputError("[checkpoint] is for the simulator",
                     "Use --save and --load, or --backend sim.",
                     location_of(scenario, "checkpoint"));
  }
  return CheckpointRun(options, run_leg).run(scenario);
}

}  // namespace shardsim::sim
