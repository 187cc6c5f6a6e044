#include "shardsim/verify/run.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "shardsim/backend/backend.h"
#include "shardsim/bugs/substitutes.h"
#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/checkpoint/reshard.h"
#include "shardsim/checks/checkpoint_roundtrip.h"
#include "shardsim/checks/layouts.h"
#include "shardsim/embedding/gpu_fit.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/plan/planner.h"
#include "shardsim/runtime/memory_file_system.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/verify/collection_parity.h"
#include "shardsim/verify/ranks.h"
#include "shardsim/verify/unchecked.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kMostFindingsWithViews = 16;

/// Loads one launch's steps, and knows where the next launch starts.
class LaunchLoader final : public BatchLoader {
 public:
  LaunchLoader(Scenario scenario, LoaderPosition start, std::int64_t step_count)
      : position_(start), steps_left_(step_count) {
    // So that the launch reads no row of the next.
    scenario.steps = step_count;
    if (step_count > 0) loader_ = make_batch_loader(scenario, start);
  }

  std::optional<StepInputs> next() override {
    std::optional<StepInputs> step = steps_left_-- > 0 ? loader_->next() : std::nullopt;
    if (step) position_ = position_after(*step);
    return step;
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    return loader_ ? loader_->warnings() : std::vector<std::string>();
  }
  [[nodiscard]] std::optional<DataSummary> summary() const override {
    return loader_ ? loader_->summary() : std::nullopt;
  }
  [[nodiscard]] std::vector<std::string> weightless_features() const override {
    return loader_ ? loader_->weightless_features() : std::vector<std::string>();
  }
  [[nodiscard]] LoaderPosition position() const { return position_; }

 private:
  std::unique_ptr<BatchLoader> loader_;
  LoaderPosition position_;
  std::int64_t steps_left_;
};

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

// A rank that meets bad input has found a mistake of the user's, not of the library's.
void rethrow_if_not_a_finding(const RuntimeReport& report) {
  if (!report.failure || !report.failure->error) return;
  try {
    std::rethrow_exception(report.failure->error);
  } catch (const InputError&) {
    throw;
  } catch (const EnvironmentError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (...) {
    return;
  }
}

std::vector<TensorView> views_of(const Finding& finding, const checks::Layouts& layouts,
                                 const Scenario& scenario) {
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const auto config = std::ranges::find(tables, finding.table, &TableConfig::name);
  if (!is_about_layouts(finding) || config == tables.end()) return {};
  const auto table = static_cast<std::int32_t>(config - tables.begin());
  std::vector<TensorView> views;
  for (const checks::ExpectedTensor& expected : checks::tensors_of(*config)) {
    for (const Rank rank : finding.ranks) {
      const checks::RankLayout* published = rank < scenario.world_size ? layouts.of(rank) : nullptr;
      const auto* weight = published ? published->find(table, checks::kWeightTensor) : nullptr;
      if (weight == nullptr) continue;
      for (const checks::PublishedTensor& tensor : published->tensors) {
        if (tensor.layout != published->find(table, expected.name)) continue;
        views.push_back({rank, *tensor.layout, configured_size(*config, expected.kind, *weight)});
        views.back().layout.held = tensor.held;
      }
    }
  }
  return views;
}

class Launches {
 public:
  Launches(const Scenario& scenario, const RunOptions& options, bool records_timeline)
      : options_(options),
        backend_(backend_of(options.job)),
        records_timeline_(records_timeline),
        result_{.world_size = scenario.world_size,
                .seed = scenario.seed,
                .schedule_seed = options.schedule_seed,
                .backend = backend_.name(),
                .device = name_of_device(options.device),
                .simd = cpu_simd_target(),
                .injected = options.inject},
        source_(options.checkpoint.load) {
    tally_.is_on_processes = options.job != nullptr;
  }

  RunResult run(const Scenario& scenario) {
    if (!options_.metadata_only && (scenario.checkpoint || source_ || options_.checkpoint.save)) {
      run_with_checkpoints(scenario);
    } else {
      // The layout can be checked even where a step would be too large to load.
      std::optional<Scenario> without_steps;
      if (options_.metadata_only) without_steps.emplace(scenario).steps = 0;
      const auto loader = make_batch_loader(without_steps ? *without_steps : scenario);
      add_launch(scenario, launch(scenario, options_, *loader, nullptr, tally_), *loader);
    }
    result_.verdict = tally_.closed();
    return std::move(result_);
  }

 private:
  RuntimeReport launch(const Scenario& scenario, const RunOptions& options, BatchLoader& loader,
                       const checks::CheckpointLink* link, checks::Tally& tally) {
    Judge judge(scenario, {.metadata_only = options.metadata_only,
                           .has_unfused = options.runs_unfused && !options.metadata_only,
                           .record = is_first_launch_ ? options.record : nullptr,
                           .link = link,
                           .has_own_split_rule = options.own_split_rule != nullptr,
                           .own_formula = options.own_formula,
                           .tally = &tally});
    RuntimeReport runtime = run_ranks(scenario, options, loader, judge, records_timeline_);
    if (runtime.dropped_a_wait) options.note_fault_run();
    result_.captured.timeline = std::move(runtime.timeline);
    rethrow_if_not_a_finding(runtime);
    const std::vector<Finding> findings = judge.finish(runtime, loader.warnings()).findings;
    if (options.capture == Capture::Nothing || options.job != nullptr) return runtime;
    for (std::int64_t i = 0; i < std::min(count_of(findings), kMostFindingsWithViews); ++i) {
      result_.captured.views.push_back(views_of(findings[i], judge.layouts(), scenario));
    }
    return runtime;
  }

  /// What a launch that took steps adds beyond its tally.
  void add_launch(const Scenario& scenario, const RuntimeReport& runtime,
                  const BatchLoader& loader) {
    result_.schedule_fingerprint = result_.schedule_fingerprint * 31 + runtime.schedule_fingerprint;
    const std::optional<DataSummary> data = loader.summary();
    const std::vector<std::string> weightless = loader.weightless_features();
    if (std::exchange(is_first_launch_, false)) {
      result_.moved_bytes = runtime.moved_bytes;
      result_.data = data;
      result_.weightless_features = weightless;
    } else if (data) {
      std::erase_if(result_.weightless_features, [&](const std::string& feature) {
        return std::ranges::count(weightless, feature) == 0;
      });
      // To sort the rows, each launch reads them all.
      if (result_.data && scenario.data.sort_by.empty()) add_rows_read(*data, *result_.data);
    }
  }

  void run_with_checkpoints(const Scenario& scenario) {
    if (scenario.checkpoint && options_.job != nullptr) {
      throw InputError("[checkpoint] is for the simulator",
                       "Use --save and --load, or --backend sim.",
                       location_of(scenario, "checkpoint"));
    }
    const CheckpointPlace& destination = options_.checkpoint.save;
    if (source_) read_source(scenario);
    if (destination && backend_.is_first()) {
      // A run that loads carries any dense layers over, and the save itself checks again.
      prepare_checkpoint_directory(*destination.files, destination.directory,
                                   embeddings_of(scenario), static_cast<bool>(source_));
    }

    const Scenario last = scenario.checkpoint ? resumed_scenario(scenario) : scenario;
    if (const auto& middle = scenario.checkpoint) {
      train(scenario, middle->after_step + 1, {&memory_, "checkpoint"}, true);
      if (is_clean() && middle->write_fault != WriteFault::None) save_with_fault(scenario, *middle);
      if (is_clean() && middle->reshard) reshard_for(last);
    }
    if (is_clean()) train(last, step_count_of(last), destination, false);
    // Only a job's first process judges.
    if (destination && !backend_.has_failed() && backend_.share({is_clean() ? 1 : 0})[0] == 1) {
      load_back(last, {});
    }
    if (scenario.pools.empty()) return;
    tally_.warn(
        {"checkpoint-conversion", "a checkpoint holds no pools, so they start empty after a load"});
  }

  [[nodiscard]] bool is_clean() const { return tally_.verdict.findings.empty(); }

  void read_source(const Scenario& scenario) {
    const EmbeddingsConfig config = embeddings_of(scenario);
    const DataPosition saved = verify_checkpoint(*source_.files, source_.directory, config,
                                                 make_plan(config, world_of(scenario)));
    position_ = {saved.sample, saved.step};
    state_ = oracle::read_saved_state(*source_.files, source_.directory, config);
  }

  void fail(const std::string& message) {
    tally_.verdict.fail(checks::Check::CheckpointRoundtrip, {.message = message});
  }

  /// Starts from `source_` and saves to `destination`. Nothing if the ranks refuse a checkpoint
  /// that this run saved, or resume elsewhere; that is then the finding, and `tally` is not to be
  /// used.
  std::optional<RuntimeReport> resume(const Scenario& scenario, const CheckpointPlace& destination,
                                      LaunchLoader& loader, checks::CheckpointLink link,
                                      checks::Tally& tally) {
    std::optional<DataPosition> loaded_position;
    std::vector<Conversion> conversions;
    link.loaded = state_.empty() ? nullptr : &state_;
    RunOptions options = options_;
    options.checkpoint = {source_, destination};
    options.checkpoint.on_loaded = [&](const DataPosition& position, const auto& converted) {
      if (std::exchange(loaded_position, position)) return;
      conversions = converted;
      for (std::size_t i = 0; i < resharded_.size(); ++i)
        conversions[i] += resharded_[i].conversion;
      resharded_.clear();
      for (const Conversion& each : conversions)
        link.admitted_drops.push_back(each.dropped_residents);
    };
    RuntimeReport runtime;
    try {
      runtime = launch(scenario, options, loader, &link, tally);
    } catch (const CheckpointError& error) {
      if (is_first_launch_ || loaded_position) throw;
      fail("the ranks refuse the checkpoint that they saved: " + error.cause());
      return std::nullopt;
    }
    if (!is_first_launch_ && loaded_position &&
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
        tally.warn({"checkpoint-conversion", message, name});
      }
    }
    return runtime;
  }

  void train(const Scenario& scenario, std::int64_t step_count, const CheckpointPlace& destination,
             bool is_continued) {
    LaunchLoader loader(scenario, position_, step_count);
    oracle::SavedState saved;
    const checks::CheckpointLink link{.saved = destination ? &saved : nullptr,
                                      .is_continued = is_continued};
    checks::Tally tally = tally_;
    if (const auto runtime = resume(scenario, destination, loader, link, tally)) {
      tally_ = std::move(tally);
      add_launch(scenario, *runtime, loader);
    }
    source_ = destination;
    state_ = std::move(saved);
    position_ = loader.position();
  }

  /// Takes no step, and adds to the run only its findings and what checkpoint-roundtrip compared.
  void load_back(const Scenario& scenario, const CheckpointPlace& save_again) {
    LaunchLoader loader(scenario, position_, 0);
    checks::Tally tally = tally_;
    if (!resume(scenario, save_again, loader, {}, tally)) return;
    for (const checks::CheckInfo& info : checks::kChecks) {
      const CheckResult& result = tally.verdict.result_of(info.check);
      if (info.check == checks::Check::CheckpointRoundtrip || result.status == CheckStatus::Fail) {
        tally_.verdict.result_of(info.check) = result;
      }
    }
    tally_.verdict.findings = std::move(tally.verdict.findings);
  }

  [[nodiscard]] bool has_sound_layouts(const Scenario& scenario) const {
    const RunOptions options{.metadata_only = true,
                             .replace_parts = options_.replace_parts,
                             .own_split_rule = options_.own_split_rule};
    return Launches(scenario, options, false).run(scenario).verdict.findings.empty();
  }

  void reshard_for(const Scenario& scenario) {
    const SplitRule* const own_rule = options_.own_split_rule;
    // Nothing can be converted to shards that do not tile. The next launch reports those.
    if (own_rule != nullptr && !has_sound_layouts(scenario)) return;
    // Some shards are then written whole, and some keep their saved form.
    constexpr std::int64_t kWholeShardBytes = 1024;
    const EmbeddingsConfig config = embeddings_of(scenario);
    const ShardingPlan plan = own_rule != nullptr ? make_plan(config, world_of(scenario), *own_rule)
                                                  : make_plan(config, world_of(scenario));
    const CheckpointPlace converted{&memory_, "resharded"};
    try {
      resharded_ = reshard_checkpoint(memory_, source_.directory, config, plan,
                                      {converted.directory, kWholeShardBytes})
                       .tables;
      source_ = converted;
    } catch (const CheckpointError& error) {
      fail("reshard refuses the checkpoint that the ranks saved: " + error.cause());
    }
  }

  /// The next launch then loads whichever of the two saves survives.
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
      tally_.verdict.unchecked.push_back(
          {"write_fault",
           "the write_fault never happened: the save ended before checkpoint.fault_operation. "
           "Lower that."});
    }
    memory_.restart(options_.schedule_seed);
  }

  const RunOptions& options_;
  Backend& backend_;
  bool records_timeline_;
  bool is_first_launch_ = true;
  RunResult result_;
  checks::Tally tally_;
  MemoryFileSystem memory_;
  /// The checkpoint that the next launch loads, what it must hold, and where the launch starts.
  CheckpointPlace source_;
  std::vector<ReshardedTable> resharded_;  ///< What it lost on its way there.
  oracle::SavedState state_;
  LoaderPosition position_;
};

/// Starts the scenario's ranks and judges them: once, or for a run with checkpoints once between
/// each two of them. What was saved is also loaded into a fresh model, which must then have the
/// verified final state. The record is of the first launch, and the timeline of the last. The
/// result has yet to go through `close_result`.
RunResult run_launches(const Scenario& scenario, const RunOptions& options,
                       bool records_timeline = false) {
  return Launches(scenario, options, records_timeline).run(scenario);
}

// The unfused reference's work would hide how the model's overlaps, and a timeline grows with the
// steps. So the judged run records none, and the steps to be shown are simulated again.

/// Enough for every pipeline to fill.
constexpr std::int64_t kStepsInExcerpt = 4;
/// A rank's step takes some kilobytes of timeline, and all steps up to a finding are recorded.
constexpr std::int64_t kMostRankStepsRecorded = 20'000;

class DiscardingSink final : public ObservationSink {
 public:
  void expect(std::shared_ptr<const StepInputs> /*step*/) override {}
  void observe(Rank /*rank*/, Observation /*observation*/) override {}
  void observe_unfused(Rank /*rank*/, Observation /*observation*/) override {}
  [[nodiscard]] bool has_findings() const override { return false; }
};

Scenario with_at_most(std::int64_t steps, Scenario scenario) {
  scenario.steps = std::min(scenario.steps, steps);
  if (scenario.batches.empty()) {
    std::erase_if(scenario.eval_steps, [&](std::int64_t step) { return step >= scenario.steps; });
  }
  return scenario;
}

void capture_up_to_finding(const Scenario& whole, RunOptions options, RunResult& result) {
  const Verdict& verdict = result.verdict;
  RunCapture& captured = result.captured;
  if (verdict.verified_steps > kMostRankStepsRecorded / whole.world_size) {
    captured.remark = "The finding comes too late for a timeline on this page; --trace writes one.";
    return;
  }
  const Scenario scenario =
      whole.checkpoint ? whole : with_at_most(verdict.verified_steps + kStepsInExcerpt, whole);
  for (const bool runs_unfused : {false, true}) {
    options.runs_unfused = runs_unfused;
    RunResult again = run_launches(scenario, options, true);
    const std::vector<Finding>& findings = again.verdict.findings;
    if (findings.empty() || findings.front().message != verdict.findings.front().message) continue;
    captured.timeline = std::move(again.captured.timeline);
    return;
  }
  captured.remark =
      "The run was repeated for its timeline, saving nothing, and did not fail alike.";
}

void capture_excerpt(const Scenario& whole, RunOptions options, RunResult& result) {
  if (reads_file(whole)) require_rereadable_data(whole, "a page with a timeline");
  if (std::ranges::any_of(result.verdict.findings, is_about_layouts)) {
    result.captured.remark = "The layouts are wrong, so no step counts.";
  } else if (options.metadata_only) {
    result.captured.remark = "A run of metadata only takes no step.";
  } else if (!result.verdict.findings.empty()) {
    capture_up_to_finding(whole, std::move(options), result);
  } else {
    const Scenario scenario = with_at_most(kStepsInExcerpt, whole);
    options.checkpoint = {};
    DiscardingSink sink;
    result.captured.timeline =
        run_ranks(scenario, options, *make_batch_loader(scenario), sink, true).timeline;
  }
}

void capture_timeline(const Scenario& scenario, RunOptions options, RunResult& result) {
  options.runs_unfused = false;
  options.record = nullptr;
  options.on_step = {};
  options.checkpoint.save = {};
  if (options.job != nullptr) {
    result.captured.remark = kOnlySimulatorHasTimeline;
  } else if (options.capture == Capture::Whole) {
    result.captured.timeline = run_launches(scenario, options, true).captured.timeline;
  } else {
    // The verdict matters more than its picture.
    try {
      capture_excerpt(scenario, std::move(options), result);
    } catch (const std::exception& error) {
      result.captured.remark = std::string("The run could not be repeated: ") + error.what();
    }
  }
}

/// Simulated ranks share one GPU, and none could tell by itself how far they all fall short.
void require_room_on_gpu(const Scenario& scenario, const RunOptions& options) {
  require_device(options.device);
  if (options.metadata_only) return;
  const EmbeddingsConfig config = embeddings_of(scenario);
  static_cast<void>(
      flat_limit_on_gpu(config, make_plan(config, world_of(scenario)), {0, scenario.world_size},
                        *open_gpu(options.device, 0),
                        {.decides_storage = false, .copy_count = options.runs_unfused ? 2 : 1}));
}

}  // namespace

bool is_about_layouts(const Finding& finding) {
  return std::ranges::any_of(checks::kChecks, [&](const checks::CheckInfo& check) {
    return check.name == finding.check && check.on_layouts != nullptr;
  });
}

RunResult run_scenario(const Scenario& scenario, const RunOptions& options) {
  preflight(scenario);
  if (options.job == nullptr && options.device != ComputeDevice::Cpu)
    require_room_on_gpu(scenario, options);
  if (options.job != nullptr && !waits_dropped_by(options.inject).empty()) {
    throw InputError("only the simulated device can drop the wait of " + options.inject,
                     "Inject this bug with --backend sim.");
  }
  std::atomic<bool> has_run_fault = false;
  RunOptions watched = options;
  watched.note_fault_run = [&] { has_run_fault = true; };
  const ScopedTuning tuned(scenario.tuning);
  Record own_record;
  if (scenario.collection && watched.record == nullptr) watched.record = &own_record;
  RunResult result = run_launches(scenario, watched);
  if (scenario.collection)
    check_collection_parity(scenario, options, *watched.record, result.verdict);
  Backend& backend = backend_of(options.job);
  result.has_run_fault = has_run_fault;
  if (!options.inject.empty() && !backend.has_failed()) {
    result.has_run_fault = backend.sum_over_job({result.has_run_fault ? 1 : 0}).front() > 0;
  }
  close_result(scenario, options, result);
  // Every process goes on to the same next run only if all know how this one ended.
  if (!backend.has_failed()) {
    const std::vector<std::int64_t> shared =
        backend.share({result.ok ? 1 : 0, static_cast<std::int64_t>(result.verdict.digest)});
    result.ok = shared[0] == 1;
    result.verdict.digest = static_cast<std::uint64_t>(shared[1]);
  }
  const bool passes = result.ok && result.verdict.unchecked.empty();
  if (options.capture != Capture::Nothing && (options.captures_a_pass || !passes)) {
    capture_timeline(scenario, options, result);
  }
  return result;
}

}  // namespace shardsim::sim
