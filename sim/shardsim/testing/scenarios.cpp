#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/embedding/own_kernel.h"
#include "shardsim/fuzz/shrink/shrink.h"
#include "shardsim/oracle/optimizer.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/testing.h"
#include "shardsim/testing/sweep.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kMostShrinkingRuns = 2000;

class FormulaOfReals final : public oracle::OwnFormula {
 public:
  explicit FormulaOfReals(const UnderTest& tested) : tested_(tested) {}

  [[nodiscard]] bool replaces(OptimizerType type) const override {
    return tested_.formula && type == tested_.parts.optimizer.replaces;
  }

  void apply(const OptimizerConfig& config, std::int64_t number,
             std::span<const oracle::Interval> gradient,
             std::span<oracle::Interval> row) const override {
    const oracle::RowShape shape = oracle::row_shape(config.type, count_of(gradient));
    std::vector<Real> values = reals_of(row);
    const std::span<Real> all = values;
    tested_.formula({config, number, reals_of(gradient), all.first(shape.weights),
                     all.subspan(shape.weights, shape.momentum1), all.last(shape.exp_avg_sq)});
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = {values[i].low(), values[i].high()};
      unbounded_count_ += std::isinf(row[i].high - row[i].low) ? 1 : 0;
    }
    value_count_ += count_of(row);
  }

  /// Empty unless so many ranges admit any value that a pass would say little.
  [[nodiscard]] std::string vagueness() const {
    constexpr std::int64_t kValuesPerUnbounded = 10;
    if (unbounded_count_ * kValuesPerUnbounded <= value_count_) return {};
    return fmt::format(
        "too little was checked: the formula admits anything for {} of {} values, since it "
        "overflows or divides by a range around 0",
        unbounded_count_, value_count_);
  }

 private:
  static std::vector<Real> reals_of(std::span<const oracle::Interval> intervals) {
    std::vector<Real> reals;
    reals.reserve(intervals.size());
    for (const oracle::Interval interval : intervals) {
      reals.emplace_back(interval.low, interval.high);
    }
    return reals;
  }

  const UnderTest& tested_;
  mutable std::int64_t value_count_ = 0;
  mutable std::int64_t unbounded_count_ = 0;
};

class WatchedSplitRule final : public SplitRule {
 public:
  WatchedSplitRule(const SplitRule& rule, bool& has_split) : rule_(rule), has_split_(has_split) {}

  [[nodiscard]] std::vector<Range> split_rows(std::int64_t row_count,
                                              std::int32_t shard_count) const override {
    return noted(rule_.split_rows(row_count, shard_count));
  }

  [[nodiscard]] std::vector<Range> split_columns(std::int64_t column_count,
                                                 std::int64_t min_partition) const override {
    return noted(rule_.split_columns(column_count, min_partition));
  }

  [[nodiscard]] SlotSplit split_slots(std::int64_t zch_size, std::int64_t row_count,
                                      std::span<const Range> row_shards) const override {
    SlotSplit split = rule_.split_slots(zch_size, row_count, row_shards);
    split.slots = noted(std::move(split.slots));
    return split;
  }

 private:
  // A single piece is the whole table under any rule.
  [[nodiscard]] std::vector<Range> noted(std::vector<Range> pieces) const {
    has_split_ = has_split_ || pieces.size() > 1;
    return pieces;
  }

  const SplitRule& rule_;
  bool& has_split_;
};

/// Runs scenarios with a user's parts, and knows whether the runs have shown anything about them.
class PartsBench {
 public:
  explicit PartsBench(const UnderTest& tested) : tested_(tested), formula_(tested) {
    if (tested.formula && !tested.parts.optimizer.update) {
      throw InputError("there is a formula, but no optimizer to hold against it",
                       "Set parts.optimizer.update.");
    }
    if (tested.formula && tested.bit_exact) {
      throw InputError("the library has no bits to compare with a formula of your own",
                       "Leave out bit_exact.");
    }
  }

  /// A scenario that a user has written must get all that it asks for; a generated one need not.
  Outcome run(const Scenario& scenario, std::uint64_t schedule_seed, bool is_written = false) {
    OwnParts own = tested_.parts;
    const bool computes = own.kernel || own.optimizer.update;
    if (own.optimizer.update) {
      own.optimizer.update = [this](const RowUpdate<float>& row) {
        has_updated_ = true;
        tested_.parts.optimizer.update(row);
      };
    }
    if (own.split_rule) {
      own.split_rule = std::make_shared<WatchedSplitRule>(*tested_.parts.split_rule, has_split_);
    }
    RunOptions options{.schedule_seed = schedule_seed,
                       .runs_unfused = !computes || tested_.bit_exact};
    options.replace_parts = [&](Parts& parts) { use_own_parts(own, parts); };
    options.own_split_rule = own.split_rule.get();
    options.own_formula = &formula_;
    const Verdict verdict = run_scenario(scenario, options).verdict;

    outputs_compared_ += verdict.result_of(checks::Check::ReferenceForward).compared;
    for (const CheckResult& check : verdict.checks) {
      inconclusive_ += check.inconclusive;
      compared_ += check.compared;
    }
    for (std::size_t table = 0; table < verdict.tables.size(); ++table) {
      const OptimizerType type = scenario.embeddings.tables[table].optimizer.type;
      if (type != tested_.parts.optimizer.replaces) continue;
      changed_weights_ += verdict.tables[table].activity.changed_weights;
    }
    if (is_written && unchecked_.empty() && !verdict.unchecked.empty()) {
      unchecked_ =
          fmt::format("not all was checked on {}: {}", counted(scenario.world_size, "rank"),
                      verdict.unchecked.front().message);
    }
    Outcome outcome{.run = {scenario.world_size, schedule_seed, scenario.local_world_size}};
    if (verdict.findings.empty()) return outcome;
    outcome.check = verdict.findings.front().check;
    std::string details;
    for (const Finding& finding : verdict.findings) {
      if (!details.empty()) details += '\n';
      if (finding.check != outcome.check) details += finding.check + ": ";
      details += finding.message;
    }
    outcome.message = describe_failed_run(outcome.check, outcome.run, details);
    return outcome;
  }

  /// A pass stands only if the runs could have failed.
  [[nodiscard]] Outcome passed(std::int64_t run_count) const {
    Outcome outcome{.check = "nothing-checked", .run_count = run_count};
    if (outputs_compared_ == 0) {
      outcome.message = "nothing was checked: no run had a sample";
    } else if (tested_.parts.optimizer.update && !has_updated_) {
      outcome.message = fmt::format(
          "nothing was checked: no run trained a table whose optimizer is {}, which yours replaces",
          name_of(tested_.parts.optimizer.replaces));
    } else if (tested_.parts.split_rule && !has_split_) {
      outcome.message =
          "nothing was checked: no run had your rule cut a table in two. That takes a table split "
          "by rows or columns, without explicit shard sizes, on several ranks";
    } else if (std::string vagueness = formula_.vagueness(); !vagueness.empty()) {
      outcome.message = std::move(vagueness);
    } else if (tested_.parts.optimizer.update && changed_weights_ == 0) {
      outcome.message =
          "nothing was checked: no update of yours was large enough to tell from none. Raise "
          "learning_rate";
    } else if (!unchecked_.empty()) {
      outcome.message = unchecked_;
    } else {
      outcome.check.clear();
      outcome.message = fmt::format("all checks held in {}: {} comparisons, {} inconclusive",
                                    counted(run_count, "run"), compared_, inconclusive_);
    }
    return outcome;
  }

 private:
  const UnderTest& tested_;
  FormulaOfReals formula_;
  bool has_updated_ = false;
  bool has_split_ = false;
  std::int64_t compared_ = 0;
  std::int64_t outputs_compared_ = 0;
  std::int64_t inconclusive_ = 0;
  std::int64_t changed_weights_ = 0;  ///< In the tables that the user's optimizer trains.
  std::string unchecked_;
};

void require_world_size(std::int32_t size) {
  if (size >= 1 && size <= kMaxWorldSize) return;
  throw InputError(fmt::format("the world has {} ranks", size),
                   fmt::format("Use 1 to {}.", kMaxWorldSize));
}

Outcome sweep_scenario(const Scenario& scenario, const UnderTest& tested, const Sweep& sweep) {
  PartsBench bench(tested);
  Outcome outcome = run_sweep(sweep, {scenario.world_size}, [&](const TestRun& run) {
    require_world_size(run.world_size);
    Scenario resized = with_world(scenario, run.world_size);
    if (run.local_world_size != 0) {
      resized.local_world_size = std::gcd(run.local_world_size, run.world_size);
    }
    return bench.run(resized, run.schedule_seed, true);
  });
  return outcome.ok() ? bench.passed(outcome.run_count) : outcome;
}

fuzz::Case case_for(const UnderTest& tested, const GeneratedScenarios& scenarios,
                    std::int64_t number) {
  fuzz::Case drawn = fuzz::case_at(
      {.seed = scenarios.seed, .world_sizes = scenarios.world_sizes, .device = ComputeDevice::Cpu},
      number);
  // A rank's death is a finding by design, and says nothing about the parts.
  drawn.scenario.faults = {.slow_rank = drawn.scenario.faults.slow_rank};
  // These were chosen for the library's own parts.
  drawn.scenario.collection.reset();
  drawn.scenario.embeddings.topology.hbm_bytes.reset();
  for (TableConfig& table : drawn.scenario.embeddings.tables) {
    if (tested.parts.optimizer.update) table.optimizer.type = tested.parts.optimizer.replaces;
  }
  return drawn;
}

Outcome shrunk_failure(PartsBench& bench, fuzz::Case failing, Outcome outcome) {
  std::int64_t runs_left = kMostShrinkingRuns;
  const fuzz::Case smallest = fuzz::shrink(std::move(failing), [&](const fuzz::Case& candidate) {
    if (runs_left-- == 0) return fuzz::Trial::GiveUp;
    try {
      Outcome smaller = bench.run(candidate.scenario, candidate.schedule_seed);
      if (smaller.check != outcome.check) return fuzz::Trial::DoesNot;
      outcome = std::move(smaller);
      return fuzz::Trial::StillFails;
    } catch (const InputError&) {
      return fuzz::Trial::DoesNot;
    }
  });
  outcome.message +=
      "\nin this scenario, for check_scenario_text:\n\n" + to_toml(smallest.scenario);
  return outcome;
}

}  // namespace

Outcome check_scenario_file(const std::string& path, const UnderTest& tested, const Sweep& sweep) {
  return sweep_scenario(load_scenario(path), tested, sweep);
}

Outcome check_scenario_text(const std::string& text, const UnderTest& tested, const Sweep& sweep) {
  return sweep_scenario(parse_scenario(text), tested, sweep);
}

Outcome check_generated(const UnderTest& tested, const GeneratedScenarios& scenarios) {
  std::ranges::for_each(scenarios.world_sizes, require_world_size);
  PartsBench bench(tested);
  const Range numbers = cases_to_run(scenarios.count);
  for (std::int64_t number = numbers.begin; number < numbers.end; ++number) {
    fuzz::Case drawn = case_for(tested, scenarios, number);
    Outcome outcome = bench.run(drawn.scenario, drawn.schedule_seed);
    if (outcome.ok()) continue;
    outcome = shrunk_failure(bench, std::move(drawn), std::move(outcome));
    outcome.run_count = number - numbers.begin + 1;
    outcome.message += replay_line_of_case(number);
    return outcome;
  }
  return bench.passed(numbers.size());
}

}  // namespace shardsim::sim
