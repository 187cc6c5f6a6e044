#include "shardsim/runner/unchecked.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/ledger.h"
#include "shardsim/report/text.h"
#include "shardsim/scenario/batch_source.h"

namespace shardsim::sim {
namespace {

constexpr std::size_t kMostNamesListed = 5;

std::string abridged(std::vector<std::string> names) {
  if (names.size() <= kMostNamesListed) return joined(names, ", ");
  const std::size_t rest = names.size() - kMostNamesListed;
  names.resize(kMostNamesListed);
  return fmt::format("{} and {} more", joined(names, ", "), rest);
}

/// Adds one note for all the tables, by index, of which `holds` is true, and none if there are
/// none.
template <typename Test>
void note_tables(const Scenario& scenario, const Test& holds, std::string kind,
                 std::string_view message, std::vector<Unchecked>& notes) {
  std::vector<std::string> names;
  std::string table;
  for (std::size_t index = 0; index < scenario.embeddings.tables.size(); ++index) {
    if (!holds(index)) continue;
    table = scenario.embeddings.tables[index].name;
    names.push_back(fmt::format("{:?}", table));
  }
  if (names.empty()) return;
  const bool is_one = names.size() == 1;
  notes.push_back({std::move(kind),
                   fmt::format("{} {}: {}", is_one ? "table" : "tables", abridged(names), message),
                   is_one ? table : ""});
}

bool is_given(const Scenario& scenario, std::size_t table, std::string_view key) {
  return scenario.locations.contains(fmt::format("tables[{}].{}", table, key));
}

/// Compares one finished run without findings with its scenario.
class Audit {
 public:
  Audit(const Scenario& scenario, Verdict& verdict)
      : scenario_(scenario), tables_(scenario.embeddings.tables), verdict_(verdict) {}

  void note_nothing_compared(bool metadata_only) {
    const CheckResult& check =
        result_of(metadata_only ? checks::Check::ExactCover : checks::Check::ReferenceForward);
    verdict_.unchecked.push_back(
        {"nothing-compared",
         metadata_only
             ? fmt::format("no layout was compared ({}).", check.reason)
             : fmt::format("the run compared nothing beyond the layouts ({}), so it proves "
                           "nothing. Give it steps and samples, or ask for "
                           "--metadata-only.",
                           check.reason)});
  }

  void note_unreached_events() {
    std::vector<std::string> late;
    for (const std::int64_t step : scenario_.eval_steps) {
      if (step >= verdict_.next_step) late.push_back(std::to_string(step));
    }
    if (!late.empty()) {
      verdict_.unchecked.push_back(
          {"eval_steps",
           fmt::format("the evaluation at eval_steps {} never happened: the run ended "
                       "after step {}. Give it more steps and data, or lower those.",
                       abridged(late), verdict_.next_step - 1)});
    }
    if (scenario_.start_batch > 0 && verdict_.stale_steps == 0) {
      verdict_.unchecked.push_back(unreached_start_batch(scenario_));
    }
    if (const Faults& faults = scenario_.faults; faults.dead_rank >= 0) {
      verdict_.unchecked.push_back(
          {"dead_rank", fmt::format("dead_rank {} never died: it finished before operation {}. "
                                    "Lower faults.dies_at_operation.",
                                    faults.dead_rank, faults.dies_at_operation)});
    }
  }

  void note_unused_data() {
    const DataConfig& data = scenario_.data;
    if (!scenario_.batches.empty() && !data.path.empty()) {
      verdict_.unchecked.push_back(
          {"data.path",
           "data.path was never read, since literal batches replace it. Remove one of the two."});
    }
    const auto is_idle = [&](const TableSummary& table) { return table.activity.ids == 0; };
    if (reads_file(scenario_) && std::ranges::all_of(verdict_.tables, is_idle)) {
      verdict_.unchecked.push_back(
          {"no-ids",
           "every bag that the run read from the file was empty, so no row was ever looked up. "
           "Check the file's columns, or give the run more steps."});
    }
    if (!scenario_.batches.empty() || reads_file(scenario_)) return;
    const auto is_zipf = [](const SyntheticBags& bags) {
      return bags.distribution == IdDistribution::Zipf;
    };
    if (std::ranges::any_of(data.tables, is_zipf)) return;
    note_tables(
        scenario_,
        [&](std::size_t i) {
          return synthetic_bags_of(scenario_, i).zipf_exponent != SyntheticBags().zipf_exponent;
        },
        "zipf_exponent",
        R"(zipf_exponent was never used. Set distribution = "zipf", or remove it.)",
        verdict_.unchecked);
  }

  /// A check passes on any one table, so the others are named.
  void note_uncovered_tables() {
    leave_open("no-ids", "no id was looked up",
               [&](std::size_t i) { return activity_of(i).ids == 0; });
    if (result_of(checks::Check::ReferenceUpdate).status == CheckStatus::Pass) {
      leave_open("reference-update", "no update was large enough to tell from none",
                 [&](std::size_t i) {
                   return activity_of(i).ids > 0 && activity_of(i).changed_weights == 0;
                 });
    }
    leave_open("eviction-reset",
               "no trained row was evicted; that takes more distinct ids than slots, and an "
               "eviction after them",
               [&](std::size_t i) {
                 const auto& collision = tables_[i].managed_collision;
                 return collision && collision->eviction_policy != EvictionPolicy::None &&
                        activity_of(i).trained_evictions == 0;
               });
    leave_open("bounds_check", "no id was out of range, so none was replaced", [&](std::size_t i) {
      return tables_[i].bounds_check == BoundsCheck::Replace && activity_of(i).replaced_ids == 0;
    });
  }

  void note_uncovered_keys() {
    std::vector<Unchecked>& notes = verdict_.not_covered;
    if (const std::int64_t steps = step_count_of(scenario_);
        reads_file(scenario_) && verdict_.verified_steps < steps) {
      notes.push_back(
          {"steps", fmt::format("{} of the {} never happened: the data ended",
                                steps - verdict_.verified_steps, counted(steps, "step"))});
    }
    if (scenario_.pipeline != PipelineType::None && verdict_.verified_steps < 2) {
      notes.push_back(
          {"pipeline", "the pipeline never overlapped two batches: there was one step"});
    }
    if (scenario_.model)
      notes.push_back({"model", "the dense layers of [model], which only train runs"});
    leave_open("samples_per_bag", "samples_per_bag, since the samples are not synthetic",
               [&](std::size_t i) {
                 return (reads_file(scenario_) || !scenario_.batches.empty()) &&
                        synthetic_bags_of(scenario_, i).samples_per_bag > 1;
               });
    leave_open("weight_init",
               R"(weight_init_min and weight_init_max, which take arithmetic = "float")",
               [&](std::size_t i) {
                 return scenario_.arithmetic == Arithmetic::Exact &&
                        (tables_[i].weight_init_min || tables_[i].weight_init_max);
               });
  }

 private:
  [[nodiscard]] const CheckResult& result_of(checks::Check check) const {
    return verdict_.checks[static_cast<std::size_t>(check)];
  }
  [[nodiscard]] const TableActivity& activity_of(std::size_t table) const {
    return verdict_.tables[table].activity;
  }
  template <typename Test>
  void leave_open(const char* kind, std::string_view message, const Test& holds) {
    note_tables(scenario_, holds, kind, message, verdict_.not_covered);
  }

  const Scenario& scenario_;
  const std::vector<TableConfig>& tables_;
  Verdict& verdict_;
};

}  // namespace

std::vector<Unchecked> ignored_optimizer_keys(const Scenario& scenario) {
  std::vector<Unchecked> ignored;
  const auto note = [&](const char* key, std::string_view why, const auto& is_ignored) {
    note_tables(
        scenario,
        [&](std::size_t i) { return is_ignored(scenario.embeddings.tables[i].optimizer, i); }, key,
        fmt::format("{} was never applied: {}", key, why), ignored);
  };
  note("weight_decay", "sgd and adagrad have none. Remove it, or choose another optimizer.",
       [](const OptimizerConfig& each, std::size_t /*table*/) {
         return each.weight_decay != 0 &&
                (each.type == OptimizerType::Sgd || each.type == OptimizerType::Adagrad);
       });
  note("weight_decay", "rowwise_adagrad ignores it until weight_decay_mode is set.",
       [](const OptimizerConfig& each, std::size_t /*table*/) {
         return each.weight_decay != 0 && each.type == OptimizerType::RowwiseAdagrad &&
                each.weight_decay_mode == WeightDecayMode::None;
       });
  // Its default is not 0, so only the text tells whether it was asked for.
  note("momentum", "only lars has it. Remove it, or choose that optimizer.",
       [&](const OptimizerConfig& each, std::size_t table) {
         return each.type != OptimizerType::Lars && each.momentum != 0 &&
                is_given(scenario, table, "optimizer.momentum");
       });
  note("max_norm", "only rowwise_adagrad has it. Remove it, or choose that optimizer.",
       [](const OptimizerConfig& each, std::size_t /*table*/) {
         return each.max_norm > 0 && each.type != OptimizerType::RowwiseAdagrad;
       });
  return ignored;
}

Unchecked unreached_start_batch(const Scenario& scenario) {
  return {"start_batch",
          fmt::format("the stale lookups of semi_sync never happened: start_batch is {}, and no "
                      "training step from there on had a step after it. Lower it, or run longer.",
                      scenario.start_batch)};
}

Unchecked unreached_fault(const std::string& bug) {
  return {"inject", fmt::format("the faulty part of {0} never ran, so this says nothing about that "
                                "bug. `shardsim repro {0}` shows what reaches it.",
                                bug)};
}

void note_what_never_happened(const Scenario& scenario, const RunOptions& options,
                              RunResult& result) {
  Verdict& verdict = result.verdict;
  if (!verdict.findings.empty()) return;
  if (!options.inject.empty() && !result.has_run_fault) {
    verdict.unchecked.push_back(unreached_fault(options.inject));
  }
  Audit audit(scenario, verdict);
  if (!result.ok) return audit.note_nothing_compared(options.metadata_only);
  if (options.metadata_only) return;
  // A user's own optimizer may read any key.
  if (!options.replace_parts) {
    std::ranges::move(ignored_optimizer_keys(scenario), std::back_inserter(verdict.unchecked));
  }
  audit.note_unreached_events();
  audit.note_unused_data();
  audit.note_uncovered_tables();
  audit.note_uncovered_keys();
}

}  // namespace shardsim::sim
