#include "shardsim/verify/unchecked.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/lookup.h"
#include "shardsim/core/text.h"
#include "shardsim/core/traits.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/batches/data_file.h"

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

  void note_nothing_compared(const CheckResult& check, bool metadata_only) {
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
    const std::int64_t first_step = verdict_.next_step - verdict_.verified_steps;
    std::vector<std::string> early;
    std::vector<std::string> late;
    for (const std::int64_t step : scenario_.eval_steps) {
      if (step < first_step) early.push_back(std::to_string(step));
      if (step >= verdict_.next_step) late.push_back(std::to_string(step));
    }
    if (!early.empty()) {
      // A scenario that is run in parts has some of its evaluations in each.
      (early.size() == scenario_.eval_steps.size() ? verdict_.unchecked : verdict_.not_covered)
          .push_back({"eval_steps",
                      fmt::format("the evaluation at eval_steps {} never happened: the run resumed "
                                  "at step {}, and steps keep their numbers across a load",
                                  abridged(early), first_step)});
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
    if (!scenario_.batches.empty() && !data.paths.empty()) {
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

  /// A weight of 0 gives the same output whatever becomes of its id.
  void note_weightless_tables(const std::vector<std::string>& features) {
    const auto is_weightless = [&](std::size_t i) {
      return tables_[i].weighted && activity_of(i).ids > 0 &&
             std::ranges::all_of(features_of(tables_[i]), [&](const std::string& feature) {
               return std::ranges::count(features, feature) > 0;
             });
    };
    bool shows_ids = false;
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      shows_ids = shows_ids || (activity_of(i).ids > 0 && !is_weightless(i));
    }
    note_tables(scenario_, is_weightless, "zero-weights",
                "every weight that the run read was 0, which would hide a wrong row. Check the "
                "column of weights, or give the run more steps.",
                shows_ids ? verdict_.not_covered : verdict_.unchecked);
  }

  /// A check passes on any one table, so the others are named.
  void note_uncovered_tables() {
    leave_open("no-ids", "no id was looked up",
               [&](std::size_t i) { return activity_of(i).ids == 0; });
    if (verdict_.result_of(checks::Check::ReferenceUpdate).status == CheckStatus::Pass) {
      leave_open(name_of_check(checks::Check::ReferenceUpdate),
                 "no update was large enough to tell from none", [&](std::size_t i) {
                   return activity_of(i).ids > 0 && activity_of(i).changed_weights == 0;
                 });
    }
    leave_open(name_of_check(checks::Check::EvictionReset),
               "no trained row was evicted; that takes more distinct ids than slots, and an "
               "eviction after them",
               [&](std::size_t i) {
                 const auto& collision = tables_[i].managed_collision;
                 return collision && collision->eviction_policy != EvictionPolicy::None &&
                        activity_of(i).trained_evictions == 0;
               });
    leave_open("sharding_type",
               "a split of the rows, since a host or a sharding group has only one rank to give "
               "them; see local_world_size and sharding_group_size",
               [&](std::size_t i) {
                 const TableSummary& table = verdict_.tables[i];
                 const auto has_all_rows = [&](const Tile& shard) {
                   return shard.sizes[0] == table.global_size[0];
                 };
                 return scenario_.world_size > 1 && splits_rows(table.sharding_type) &&
                        !table.shards.empty() && std::ranges::all_of(table.shards, has_all_rows);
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
    } else if (scenario_.pipeline == PipelineType::SemiSync && verdict_.stale_steps == 0 &&
               scenario_.start_batch == 0) {
      notes.push_back(
          {"pipeline", "stale lookups: no training step overlapped the next, under semi_sync"});
    }
    if (scenario_.model)
      notes.push_back({"model", "the dense layers of [model], which only train runs"});
    if (const ColumnOptions& columns = scenario_.data.columns;
        !columns.label.empty() || columns.label_threshold || !columns.dense.empty()) {
      notes.push_back({"data.label", "the label and the dense values, which only train reads"});
    }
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

  /// Limits that no value reached, and settings of something that is switched off.
  void note_idle_table_keys() {
    const auto idle = [&](const char* key, std::string_view why, const auto& holds) {
      leave_open(key, fmt::format("{}, since {}", key, why),
                 [&](std::size_t i) { return holds(tables_[i], i); });
    };
    using Table = const TableConfig&;
    idle("max_gradient", "no gradient reached it", [&](Table t, auto i) {
      return t.optimizer.max_gradient > 0 && activity_of(i).clamped_gradients == 0;
    });
    idle("max_norm", "no row reached it", [&](Table t, auto i) {
      return t.optimizer.max_norm > 0 && traits_of(t.optimizer.type).uses.max_norm &&
             activity_of(i).limited_norms == 0;
    });
    idle("truncate", "no bag was longer than max_length", [&](Table t, auto i) {
      return t.feature_processor && t.feature_processor->truncate &&
             activity_of(i).truncated_bags == 0;
    });
    idle("stochastic_rounding", "the table is not fp16", [](Table t, auto) {
      return t.optimizer.stochastic_rounding && t.data_type != Precision::Fp16;
    });
    idle("cache_load_factor", "the table has no cache", [](Table t, auto) {
      return t.cache_load_factor != TableConfig().cache_load_factor &&
             t.compute_kernel != ComputeKernel::FusedUvmCaching;
    });
    idle("min_partition", "the table's sharding_type cuts no columns", [](Table t, auto) {
      return t.min_partition > 0 && t.sharding_type && !splits_columns(*t.sharding_type);
    });
    const auto idle_remapper = [&](const char* key, std::string_view why, const auto& holds) {
      idle(key, why,
           [&](Table t, auto) { return t.managed_collision && holds(*t.managed_collision); });
    };
    using Remapper = const ManagedCollisionConfig&;
    const ManagedCollisionConfig usual;
    idle_remapper("decay_exponent", "the eviction_policy has no age", [&](Remapper r) {
      return r.decay_exponent != usual.decay_exponent && r.eviction_policy == EvictionPolicy::Lfu;
    });
    idle_remapper("single_ttl", "the eviction_policy has none", [&](Remapper r) {
      return r.single_ttl != usual.single_ttl && r.eviction_policy != EvictionPolicy::SingleTtl &&
             r.eviction_policy != EvictionPolicy::Lru;
    });
    idle_remapper("percent_reserved_slots", "opt_in_prob is not set",
                  [](Remapper r) { return r.percent_reserved_slots > 0 && r.opt_in_prob < 0; });
    if (reads_file(scenario_) || !scenario_.batches.empty()) return;
    for (const InputFeature& feature : input_features_of(scenario_)) {
      if (feature.tables.size() == 1) continue;
      const SyntheticBags drawn = synthetic_bags_of(scenario_, feature.tables.front());
      leave_open(
          "shared-feature",
          fmt::format(
              "its own bag_length and other keys of samples, since {:?} follows its first table",
              feature.name),
          [&](std::size_t i) {
            const SyntheticBags own = synthetic_bags_of(scenario_, i);
            return std::ranges::count(feature.tables, i) > 0 && own != drawn &&
                   own != SyntheticBags();
          });
    }
    const auto is_zipf = [](const SyntheticBags& bags) {
      return bags.distribution == IdDistribution::Zipf;
    };
    idle("zipf_exponent", "the table's distribution is another", [&](Table, auto i) {
      const SyntheticBags bags = synthetic_bags_of(scenario_, i);
      return bags.zipf_exponent != SyntheticBags().zipf_exponent && !is_zipf(bags) &&
             std::ranges::any_of(scenario_.data.tables, is_zipf);
    });
  }

  void note_idle_cluster_keys() {
    const auto idle = [&](bool holds, const char* key, const char* why) {
      if (holds) verdict_.not_covered.push_back({key, fmt::format("{}, since {}", key, why)});
    };
    const QuantizedCommsConfig& qcomms = scenario_.embeddings.qcomms;
    const bool narrows_forward = qcomms.forward_precision != Precision::Fp32;
    const bool narrows_backward = qcomms.backward_precision != Precision::Fp32;
    const auto is_replicated = [](const TableSummary& table) {
      return table.sharding_type == ShardingType::DataParallel;
    };
    idle((narrows_forward || narrows_backward) &&
             (scenario_.world_size == 1 || std::ranges::all_of(verdict_.tables, is_replicated)),
         "qcomms", "no embedding went to another rank");
    idle(qcomms.forward_loss_scale != 1 && !narrows_forward, "forward_loss_scale",
         "forward_precision is fp32");
    idle(qcomms.backward_loss_scale != 1 && !narrows_backward, "backward_loss_scale",
         "backward_precision is fp32");
    const ReplicationConfig& replication = scenario_.embeddings.replication;
    idle((replication.sync_interval != ReplicationConfig().sync_interval ||
          replication.use_inter_host_allreduce) &&
             (replication.sharding_group_size == 0 ||
              replication.sharding_group_size >= scenario_.world_size),
         "replication", "there is one replica");
  }

  void note_what_needs_steps() {
    for (const auto& [holds, key] : {std::pair(scenario_.faults.dead_rank >= 0, "dead_rank"),
                                     {scenario_.checkpoint.has_value(), "checkpoint"}}) {
      if (!holds) continue;
      verdict_.unchecked.push_back(
          {key, fmt::format("the scenario's {} never happened, since --metadata-only runs no step. "
                            "Leave out one or the other.",
                            key)});
    }
  }

 private:
  [[nodiscard]] const TableActivity& activity_of(std::size_t table) const {
    return verdict_.tables[table].activity;
  }
  template <typename Test>
  void leave_open(std::string_view kind, std::string_view message, const Test& holds) {
    note_tables(scenario_, holds, std::string(kind), message, verdict_.not_covered);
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
         return each.weight_decay != 0 && !traits_of(each.type).uses.weight_decay;
       });
  note("weight_decay", "rowwise_adagrad ignores it until weight_decay_mode is set.",
       [](const OptimizerConfig& each, std::size_t /*table*/) {
         return each.weight_decay != 0 && traits_of(each.type).uses.weight_decay_mode &&
                each.weight_decay_mode == WeightDecayMode::None;
       });
  note("weight_decay_mode", "only rowwise_adagrad has it. Remove it, or choose that optimizer.",
       [](const OptimizerConfig& each, std::size_t /*table*/) {
         const auto& uses = traits_of(each.type).uses;
         return uses.weight_decay && !uses.weight_decay_mode && each.weight_decay != 0 &&
                each.weight_decay_mode != WeightDecayMode::None;
       });
  // Its default is not 0, so only the text tells whether it was asked for.
  note("momentum", "only lars has it. Remove it, or choose that optimizer.",
       [&](const OptimizerConfig& each, std::size_t table) {
         return !traits_of(each.type).uses.momentum && each.momentum != 0 &&
                is_given(scenario, table, "optimizer.momentum");
       });
  note("max_norm", "only rowwise_adagrad has it. Remove it, or choose that optimizer.",
       [](const OptimizerConfig& each, std::size_t /*table*/) {
         return each.max_norm > 0 && !traits_of(each.type).uses.max_norm;
       });
  return ignored;
}

std::optional<Unchecked> drawn_weights_of(const Scenario& scenario, const DataSummary& data) {
  const std::vector<std::string> features = features_lacking_weights(scenario, data);
  if (features.empty()) return std::nullopt;
  return Unchecked{"weights",
                   fmt::format("real weights of {}: they were drawn from the seed, since the data "
                               "has no column {}_weights. A table's weights key names another",
                               abridged(features), features.front())};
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

void close_result(const Scenario& scenario, const RunOptions& options, RunResult& result,
                  const std::optional<Unchecked>& stopped_for) {
  Verdict& verdict = result.verdict;
  const CheckResult& main_check = verdict.result_of(
      options.metadata_only ? checks::Check::ExactCover : checks::Check::ReferenceForward);
  result.ok = verdict.findings.empty() && main_check.compared > 0;
  if (!verdict.findings.empty()) return;
  if (stopped_for) return verdict.unchecked.push_back(*stopped_for);
  if (!options.inject.empty() && !result.has_run_fault) {
    verdict.unchecked.push_back(unreached_fault(options.inject));
  } else if (!options.inject.empty() && options.metadata_only) {
    verdict.unchecked.push_back(
        {"inject", options.inject + " left the layouts right, and no step ran to show what else it "
                                    "does. Leave out --metadata-only."});
  } else if (!options.inject.empty()) {
    verdict.not_covered.push_back(
        {"inject", "the fault of " + options.inject + ", whose part ran and gave right values"});
  }
  Audit audit(scenario, verdict);
  if (!result.ok) return audit.note_nothing_compared(main_check, options.metadata_only);
  if (options.metadata_only) return audit.note_what_needs_steps();
  // A user's own optimizer may read any key.
  if (!options.replace_parts) {
    std::ranges::move(ignored_optimizer_keys(scenario), std::back_inserter(verdict.unchecked));
  }
  audit.note_unreached_events();
  audit.note_unused_data();
  audit.note_weightless_tables(result.weightless_features);
  audit.note_uncovered_tables();
  audit.note_uncovered_keys();
  audit.note_idle_table_keys();
  audit.note_idle_cluster_keys();
  if (const auto drawn = result.data ? drawn_weights_of(scenario, *result.data) : std::nullopt) {
    verdict.not_covered.push_back(*drawn);
  }
}

}  // namespace shardsim::sim
