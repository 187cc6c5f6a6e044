#include "shardsim/report/html/scene.h"

#include <algorithm>
#include <optional>

#include "shardsim/checks/layouts.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/verify/simulated_ranks.h"

namespace shardsim::sim::html {
namespace {

/// Enough for every pipeline to fill.
constexpr std::int64_t kStepsStaged = 4;
/// A rank's step takes some kilobytes of timeline, and all steps up to a finding are recorded.
constexpr std::int64_t kMostRankSteps = 20'000;
constexpr std::int64_t kMostFindingsWithViews = 16;

/// Judges nothing, and keeps the layouts if it has a place for them.
class LayoutSink final : public ObservationSink {
 public:
  explicit LayoutSink(checks::Layouts* layouts) : layouts_(layouts) {}

  void expect(std::shared_ptr<const StepInputs> /*step*/) override {}
  void observe(Rank rank, Observation observation) override {
    auto* const published = std::get_if<LayoutPublished>(&observation);
    if (published == nullptr || layouts_ == nullptr) return;
    static_cast<void>(layouts_->add(rank, std::move(*published)));
  }
  void observe_unfused(Rank /*rank*/, Observation /*observation*/) override {}
  [[nodiscard]] bool has_findings() const override { return false; }

 private:
  checks::Layouts* layouts_;
};

std::vector<TensorView> views_of(const Finding& finding, const checks::Layouts& layouts,
                                 const Scenario& scenario) {
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const auto config = std::ranges::find(tables, finding.table, &TableConfig::name);
  if (config == tables.end()) return {};
  const auto table = static_cast<std::int32_t>(config - tables.begin());
  std::vector<TensorView> views;
  for (const checks::ExpectedTensor& expected : checks::tensors_of(*config)) {
    for (const Rank rank : finding.ranks) {
      // After a [checkpoint], the world may be another.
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

Scenario cut_short(Scenario scenario, std::int64_t steps) {
  scenario.steps = std::min(scenario.steps, steps);
  if (scenario.batches.empty()) {
    std::erase_if(scenario.eval_steps, [&](std::int64_t step) { return step >= scenario.steps; });
  }
  return scenario;
}

void add_views(const Scenario& scenario, RunOptions options, const std::vector<Finding>& findings,
               Scene& scene) {
  options.metadata_only = true;
  checks::Layouts layouts(scenario.world_size);
  LayoutSink sink(&layouts);
  // No step is dealt, so none is too large.
  const Scenario stepless = cut_short(scenario, 0);
  static_cast<void>(simulate_ranks(scenario, options, *make_batch_loader(stepless), sink));
  for (const Finding& finding : findings) {
    if (count_of(scene.views) == kMostFindingsWithViews) return;
    scene.views.push_back(is_about_layouts(finding) ? views_of(finding, layouts, scenario)
                                                    : std::vector<TensorView>());
  }
}

std::vector<TimelineSpan> first_steps_of(const Scenario& whole, RunOptions options) {
  const Scenario scenario = cut_short(whole, kStepsStaged);
  std::vector<TimelineSpan> is_asked_for;
  options.timeline = &is_asked_for;
  options.checkpoint = {};
  LayoutSink sink(nullptr);
  return simulate_ranks(scenario, options, *make_batch_loader(scenario), sink).timeline;
}

// The unfused reference's work hides how the model's overlaps, so it is left out unless the finding
// needs it.
void add_failing_timeline(const Scenario& whole, RunOptions options, const Verdict& verdict,
                          Scene& scene) {
  const std::int64_t steps = verdict.verified_steps + kStepsStaged;
  if (verdict.verified_steps > kMostRankSteps / whole.world_size) {
    scene.remark = "The finding comes too late for a timeline on this page; --trace writes one.";
    return;
  }
  const Scenario scenario = whole.checkpoint ? whole : cut_short(whole, steps);
  options.timeline = &scene.timeline;
  for (const bool runs_unfused : {false, true}) {
    options.runs_unfused = runs_unfused;
    const std::vector<Finding> again = run_scenario(scenario, options).verdict.findings;
    if (!again.empty() && again.front().message == verdict.findings.front().message) return;
  }
  scene.timeline.clear();
  scene.remark = "The run was repeated for its timeline, saving nothing, and did not fail alike.";
}

void fill_scene(const Scenario& scenario, const RunOptions& options, const Verdict& verdict,
                Scene& scene) {
  const std::vector<Finding>& findings = verdict.findings;
  if (reads_file(scenario)) require_rereadable_data(scenario, "a page with a timeline");
  if (std::ranges::any_of(findings, is_about_layouts)) {
    add_views(scenario, options, findings, scene);
    scene.remark = "The layouts are wrong, so no step counts.";
  } else if (options.metadata_only) {
    scene.remark = "A run of metadata only takes no step.";
  } else if (findings.empty() || !findings.front().kind.empty()) {
    // A finding with a kind comes from a rule about another library, and not from the steps.
    scene.timeline = first_steps_of(scenario, options);
  } else {
    add_failing_timeline(scenario, options, verdict, scene);
  }
}

}  // namespace

bool is_about_layouts(const Finding& finding) {
  return finding.check == "exact-cover" || finding.check == "global-size-agreement";
}

Scene stage(const Scenario& scenario, RunOptions options, const RunResult& result) {
  if (options.job != nullptr || !result.verdict.target.empty()) {
    return {.remark = "Only the simulator keeps a timeline, and this run was on other processes."};
  }
  options.schedule_seed = result.schedule_seed;
  options.runs_unfused = false;
  options.record = nullptr;
  options.checkpoint.save = {};
  Scene scene;
  try {
    fill_scene(scenario, options, result.verdict, scene);
  } catch (const std::exception& error) {
    return {.remark = std::string("The run could not be repeated: ") + error.what()};
  }
  return scene;
}

}  // namespace shardsim::sim::html
