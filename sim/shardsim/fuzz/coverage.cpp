#include "shardsim/fuzz/coverage.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/lookup.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim::fuzz {
namespace {

// The features and the edge conditions that coverage counts.

/// One table in one run.
struct TableRun {
  const Scenario& scenario;
  const Verdict& verdict;
  const TableConfig& config;
  const TableSummary& summary;
  const SyntheticBags bags;
  std::vector<const RecordedLookup*> lookups;  ///< Of every step and rank.
};

using Run = const TableRun&;

struct Condition {
  std::string name;
  std::function<bool(Run)> holds;
  std::string choice;      ///< Features with the same one exclude each other.
  bool is_varied = false;  ///< It is no part of the model, so --around tries it.
};

// Beside the alternatives of one choice.
constexpr std::array<std::array<std::string_view, 2>, 13> kExclusions = {{
    {"pooling=none", "weighted"},
    {"pooling=none", "position weights"},
    {"pooling=sum", "index dedup"},
    {"pooling=mean", "index dedup"},
    {"weighted", "index dedup"},
    {"position weights", "index dedup"},
    {"mch", "replicas"},
    {"mpzch", "replicas"},
    {"mch", "sharding_type=data_parallel"},
    {"mpzch", "sharding_type=data_parallel"},
    {"explicit shards", "sharding_type=data_parallel"},
    {"explicit shards", "planner"},
    {"evaluation steps", "pipeline=eval"},
}};

template <typename Enum>
void add_alternatives(std::vector<Condition>& features, const std::string& choice,
                      Enum (*value_of)(Run), bool is_varied = false) {
  for (const Enum value : values_of<Enum>()) {
    features.push_back({choice + "=" + std::string(name_of(value)),
                        [=](Run run) { return value_of(run) == value; }, choice, is_varied});
  }
}

bool manages_collisions_by(Run run, CollisionKind kind) {
  return run.config.managed_collision && run.config.managed_collision->kind == kind;
}

bool has_explicit_shards(Run run) {
  const TableConfig& table = run.config;
  return !table.ranks.empty() || !table.row_sizes.empty() || !table.row_capacities.empty() ||
         !table.column_sizes.empty();
}

bool has_replicas(Run run) {
  const std::int32_t group_size = run.scenario.embeddings.replication.sharding_group_size;
  return group_size > 0 && group_size < run.scenario.world_size;
}

bool shares_a_feature(Run run) {
  const std::vector<std::string> own = features_of(run.config);
  return std::ranges::any_of(run.scenario.embeddings.tables, [&](const TableConfig& other) {
    return other.name != run.config.name &&
           std::ranges::find_first_of(own, features_of(other)) != own.end();
  });
}

bool has_variable_batch(Run run) {
  if (run.scenario.batches.empty()) return run.bags.samples_per_bag > 1;
  for (const LiteralBatch& batch : run.scenario.batches) {
    for (const std::string& name : features_of(run.config)) {
      const auto feature = batch.features.find(name);
      if (feature != batch.features.end() && !feature->second.inverse_indices.empty()) return true;
    }
  }
  return false;
}

bool has_uneven_batches(Run run) {
  return std::ranges::any_of(run.lookups, [&](const RecordedLookup* lookup) {
    return lookup->ids.size() != run.lookups.front()->ids.size();
  });
}

bool has_quantized_comms(Run run) {
  const QuantizedCommsConfig& qcomms = run.scenario.embeddings.qcomms;
  return qcomms.forward_precision != Precision::Fp32 ||
         qcomms.backward_precision != Precision::Fp32;
}

bool has_evaluation_steps(Run run) {
  return run.scenario.pipeline != PipelineType::Eval &&
         std::ranges::any_of(run.lookups, [](const auto* lookup) { return !lookup->grad; });
}

bool has_lost_a_rank(Run run) {
  return run.scenario.faults.dead_rank >= 0 && !run.verdict.findings.empty();
}

std::vector<Condition> list_features() {
  std::vector<Condition> features = {
      {"several hosts", [](Run run) { return world_of(run.scenario).host_count() > 1; }, "", true},
      {"uneven batches", has_uneven_batches, "", true},
      {"literal batches", [](Run run) { return !run.scenario.batches.empty(); }, "", true},
      {"shuffled keys", [](Run run) { return run.scenario.data.shuffle_keys; }, "", true},
      {"slow rank", [](Run run) { return run.scenario.faults.slow_rank >= 0; }},
      {"dying rank", has_lost_a_rank},
      {"checkpoint", [](Run run) { return run.scenario.checkpoint.has_value(); }},
      {"pools", [](Run run) { return !run.scenario.pools.empty(); }},
      {"variable batch", has_variable_batch},
      {"evaluation steps", has_evaluation_steps},
      {"float arithmetic", [](Run run) { return run.scenario.arithmetic == Arithmetic::Float; }},
      {"replicas", has_replicas},
      {"quantized comms", has_quantized_comms},
      {"planner", [](Run run) { return !run.config.sharding_type; }},
      {"explicit shards", has_explicit_shards},
      {"huge table", [](Run run) { return run.config.num_embeddings > (1LL << 30); }},
      {"several features", [](Run run) { return run.config.feature_names.size() > 1; }},
      {"shared feature", shares_a_feature},
      {"weighted", [](Run run) { return run.config.weighted; }},
      {"position weights", [](Run run) { return run.config.feature_processor.has_value(); }},
      {"index dedup", [](Run run) { return run.config.use_index_dedup; }},
      {"fp16 table", [](Run run) { return run.config.data_type == Precision::Fp16; }},
      {"dense kernel", [](Run run) { return run.config.compute_kernel == ComputeKernel::Dense; },
       "kernel"},
      {"uvm kernel", [](Run run) { return run.config.compute_kernel > ComputeKernel::Dense; },
       "kernel"},
      {"sparse storage", [](Run run) { return run.config.storage == RowStorage::Sparse; }},
      {"mch", [](Run run) { return manages_collisions_by(run, CollisionKind::Mch); }, "ids"},
      {"mpzch", [](Run run) { return manages_collisions_by(run, CollisionKind::Mpzch); }, "ids"},
      {"plain hash", [](Run run) { return manages_collisions_by(run, CollisionKind::Hash); },
       "ids"},
      {"bounds check", [](Run run) { return run.config.bounds_check != BoundsCheck::Error; },
       "ids"},
  };
  add_alternatives<ShardingType>(
      features, "sharding_type", [](Run run) { return run.summary.sharding_type; }, true);
  add_alternatives<PipelineType>(
      features, "pipeline", [](Run run) { return run.scenario.pipeline; }, true);
  add_alternatives<Pooling>(features, "pooling", [](Run run) { return run.config.pooling; });
  add_alternatives<OptimizerType>(features, "optimizer",
                                  [](Run run) { return run.config.optimizer.type; });
  return features;
}

using Bag = std::vector<std::int64_t>;

template <typename Predicate>
bool any_bag(Run run, Predicate holds) {
  return std::ranges::any_of(run.lookups, [&](const RecordedLookup* lookup) {
    return std::ranges::any_of(lookup->ids, holds);
  });
}

template <typename Predicate>
bool any_id(Run run, Predicate holds) {
  return any_bag(run, [&](const Bag& bag) { return std::ranges::any_of(bag, holds); });
}

/// Of the rows that were looked up.
template <typename Predicate>
bool any_row(Run run, Predicate holds) {
  return std::ranges::any_of(run.lookups, [&](const RecordedLookup* lookup) {
    return std::ranges::any_of(lookup->remapped ? *lookup->remapped : lookup->ids,
                               [&](const Bag& bag) { return std::ranges::any_of(bag, holds); });
  });
}

template <typename Predicate>
bool any_shard(Run run, Predicate holds) {
  return std::ranges::any_of(run.summary.shards, holds);
}

bool has_uneven_shards(Run run, std::size_t axis) {
  return any_shard(run, [&](const Tile& tile) {
    return tile.sizes[axis] != run.summary.shards.front().sizes[axis];
  });
}

bool holds_row(const Tile& tile, std::int64_t row) {
  return row >= tile.offsets[0] && row - tile.offsets[0] < tile.sizes[0];
}

bool has_rank_with_nothing(Run run) {
  std::set<Rank> holders;
  for (const TableSummary& table : run.verdict.tables) {
    for (const Tile& tile : table.shards) {
      if (tile.sizes[0] > 0) holders.insert(tile.rank);
    }
  }
  const std::int32_t group_size = run.scenario.embeddings.replication.sharding_group_size;
  return count_of(holders) < (group_size > 0 ? group_size : run.scenario.world_size);
}

bool has_rank_with_two_shards(Run run) {
  std::set<Rank> holders;
  return any_shard(run, [&](const Tile& tile) { return !holders.insert(tile.rank).second; });
}

bool has_shard_without_ids(Run run) {
  return run.summary.activity.ids > 0 && any_shard(run, [&](const Tile& tile) {
           return tile.sizes[0] > 0 &&
                  !any_row(run, [&](std::int64_t row) { return holds_row(tile, row); });
         });
}

bool reads_both_sides_of_a_boundary(Run run) {
  const auto reads = [&](std::int64_t wanted) {
    return any_row(run, [&](std::int64_t row) { return row == wanted; });
  };
  return any_shard(run, [&](const Tile& tile) {
    return tile.offsets[0] > 0 && reads(tile.offsets[0]) && reads(tile.offsets[0] - 1);
  });
}

bool reads_local_row_from(Run run, std::int64_t least) {
  return any_shard(run, [&](const Tile& tile) {
    return tile.sizes[0] > least && any_row(run, [&](std::int64_t row) {
             return holds_row(tile, row) && row - tile.offsets[0] >= least;
           });
  });
}

bool reads_row_from(Run run, std::int64_t least) {
  return any_row(run, [&](std::int64_t row) { return row >= least; });
}

bool has_id(Run run, std::int64_t wanted) {
  return any_id(run, [&](std::int64_t id) { return id == wanted; });
}

bool repeats_an_id(Bag bag) {
  std::ranges::sort(bag);
  return std::ranges::adjacent_find(bag) != bag.end();
}

bool has_empty_batch(Run run) {
  return std::ranges::any_of(run.lookups, [](const auto* lookup) { return lookup->ids.empty(); });
}

bool has_batch_of_empty_bags(Run run) {
  return std::ranges::any_of(run.lookups, [](const RecordedLookup* lookup) {
    return !lookup->ids.empty() && std::ranges::all_of(lookup->ids, &Bag::empty);
  });
}

bool has_shard_without_slots(Run run) {
  for (std::size_t i = 0; i < run.summary.zch_sizes.size(); ++i) {
    if (run.summary.zch_sizes[i] == 0 && run.summary.shards[i].sizes[0] > 0) return true;
  }
  return false;
}

bool resumes_on_another_world(Run run) {
  const auto& checkpoint = run.scenario.checkpoint;
  const auto check = std::ranges::find(run.verdict.checks,
                                       checks::name_of_check(checks::Check::CheckpointRoundtrip),
                                       &CheckResult::name);
  return checkpoint && checkpoint->world_size > 0 &&
         checkpoint->world_size != run.scenario.world_size && check != run.verdict.checks.end() &&
         check->compared > 0;
}

std::vector<Condition> list_edges() {
  using Limits = std::numeric_limits<std::int64_t>;
  return {
      {"one rank", [](Run run) { return run.scenario.world_size == 1; }},
      {"fewer rows than ranks",
       [](Run run) { return run.config.num_embeddings < run.scenario.world_size; }},
      {"uneven row shards", [](Run run) { return has_uneven_shards(run, 0); }},
      {"uneven column blocks", [](Run run) { return has_uneven_shards(run, 1); }},
      {"empty shard",
       [](Run run) { return any_shard(run, [](const Tile& tile) { return tile.sizes[0] == 0; }); }},
      {"rank that holds nothing", has_rank_with_nothing},
      {"rank with two shards of a table", has_rank_with_two_shards},
      {"shard that gets no id", has_shard_without_ids},
      {"table that gets no id",
       [](Run run) { return !run.lookups.empty() && run.summary.activity.ids == 0; }},
      {"empty batch", has_empty_batch},
      {"batch of empty bags", has_batch_of_empty_bags},
      {"empty bag", [](Run run) { return any_bag(run, &Bag::empty); }},
      {"bag of more than 32 ids",
       [](Run run) { return any_bag(run, [](const Bag& bag) { return bag.size() > 32; }); }},
      {"id twice in a bag", [](Run run) { return any_bag(run, repeats_an_id); }},
      {"last row", [](Run run) { return reads_row_from(run, run.config.num_embeddings - 1); }},
      {"both sides of a shard boundary", reads_both_sides_of_a_boundary},
      {"row from 2^31", [](Run run) { return reads_row_from(run, 1LL << 31); }},
      {"row from 2^32", [](Run run) { return reads_row_from(run, 1LL << 32); }},
      {"local row from 2^31", [](Run run) { return reads_local_row_from(run, 1LL << 31); }},
      {"local row from 2^32", [](Run run) { return reads_local_row_from(run, 1LL << 32); }},
      {"negative id", [](Run run) { return any_id(run, [](std::int64_t id) { return id < 0; }); }},
      {"id -1", [](Run run) { return has_id(run, -1); }},
      {"id -2^63", [](Run run) { return has_id(run, Limits::min()); }},
      {"id 2^63-1", [](Run run) { return has_id(run, Limits::max()); }},
      {"replaced id", [](Run run) { return run.summary.activity.replaced_ids > 0; }},
      {"dropped id",
       [](Run run) { return any_row(run, [](std::int64_t row) { return row == kNoRow; }); }},
      {"shard without collision slots", has_shard_without_slots},
      {"checkpoint loaded on another world", resumes_on_another_world},
      {"collision hit", [](Run run) { return run.summary.activity.hits > 0; }},
      {"collision miss", [](Run run) { return run.summary.activity.misses > 0; }},
      {"eviction", [](Run run) { return run.summary.activity.evictions > 0; }},
      {"eviction of a trained row",
       [](Run run) { return run.summary.activity.trained_evictions > 0; }},
  };
}

/// At most 64 each.
const std::vector<Condition>& feature_conditions() {
  static const std::vector<Condition> kFeatures = list_features();
  return kFeatures;
}

bool can_go_together(const Condition& first, const Condition& second) {
  if (!first.choice.empty() && first.choice == second.choice) return false;
  return std::ranges::none_of(kExclusions, [&](const auto& pair) {
    return std::ranges::count(pair, first.name) + std::ranges::count(pair, second.name) == 2;
  });
}

const std::vector<Condition>& edge_conditions() {
  static const std::vector<Condition> kEdges = list_edges();
  return kEdges;
}

bool has_bit(std::uint64_t bits, std::size_t position) { return (bits >> position & 1U) != 0; }

std::uint64_t those_that_hold(const std::vector<Condition>& conditions, const TableRun& run) {
  SHARDSIM_ASSERT(conditions.size() <= 64);
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < conditions.size(); ++i) {
    if (conditions[i].holds(run)) bits |= std::uint64_t{1} << i;
  }
  return bits;
}

std::vector<const RecordedLookup*> lookups_in(const Record& record, const std::string& table) {
  std::vector<const RecordedLookup*> found;
  for (const RecordedStep& step : record.steps) {
    for (const std::vector<RecordedLookup>& lookups : step.ranks) {
      for (const RecordedLookup& lookup : lookups) {
        if (lookup.table == table) found.push_back(&lookup);
      }
    }
  }
  return found;
}

}  // namespace

Reach reach_of(const Scenario& scenario, const Verdict& verdict, const Record& record) {
  Reach reach;
  for (std::size_t i = 0; i < verdict.checks.size(); ++i) {
    if (verdict.checks[i].status != CheckStatus::Skipped) reach.checks |= std::uint64_t{1} << i;
  }
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const auto summary = std::ranges::find(verdict.tables, tables[i].name, &TableSummary::name);
    if (summary == verdict.tables.end()) continue;
    const TableRun run{scenario,
                       verdict,
                       tables[i],
                       *summary,
                       synthetic_bags_of(scenario, i),
                       lookups_in(record, tables[i].name)};
    reach.edges |= those_that_hold(edge_conditions(), run);
    if (summary->activity.ids > 0) {
      reach.features.push_back(those_that_hold(feature_conditions(), run));
    }
  }
  return reach;
}

void Coverage::add(const Reach& reach) {
  for (std::size_t i = 0; i < partners_.size(); ++i) {
    bool is_used = false;
    for (const std::uint64_t features : reach.features) {
      if (!has_bit(features, i)) continue;
      partners_[i] |= features;
      is_used = true;
    }
    if (is_used) ++feature_cases_[i];
    if (has_bit(reach.edges, i)) ++edge_cases_[i];
    if (has_bit(reach.checks, i)) ++check_cases_[i];
  }
}

CoverageSummary Coverage::summary(bool model_is_fixed) const {
  const std::vector<Condition>& features = feature_conditions();
  const auto is_in_reach = [&](std::size_t i) {
    return !model_is_fixed || features[i].is_varied || feature_cases_[i] > 0;
  };
  CoverageSummary summary;
  for (std::size_t i = 0; i < features.size(); ++i) {
    if (!is_in_reach(i)) continue;
    summary.features.push_back({features[i].name, feature_cases_[i]});
    for (std::size_t j = i + 1; j < features.size(); ++j) {
      const bool is_open = !model_is_fixed || features[i].is_varied || features[j].is_varied;
      if (has_bit(partners_[i], j)) {
        ++summary.reached_pair_count;
      } else if (is_open && is_in_reach(j) && can_go_together(features[i], features[j])) {
        summary.missed_pairs.push_back({features[i].name, features[j].name});
      }
    }
  }
  for (std::size_t i = 0; i < edge_conditions().size(); ++i) {
    summary.edges.push_back({edge_conditions()[i].name, edge_cases_[i]});
  }
  for (std::size_t i = 0; i < kCheckNames.size(); ++i) {
    summary.checks.push_back({std::string(kCheckNames[i]), check_cases_[i]});
  }
  return summary;
}

}  // namespace shardsim::sim::fuzz
