#include "shardsim/verify/memory_need.h"

#include <algorithm>
#include <cmath>

#include "shardsim/core/traits.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/replication.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

constexpr double kBytesPerFloat = sizeof(float);
constexpr double kBytesPerId = sizeof(std::int64_t);
// These are below the least that was measured; bench/memory_need.py compares them with real peaks.
constexpr double kBytesPerRank = 1024;
constexpr double kBytesPerPairOfRanks = 16;
constexpr double kBytesPerOracleRow = 80;
constexpr double kCopiesOfAnId = 6;
constexpr double kCopiesOfAnOutput = 3;  // And as many of its gradient.

double real(std::int64_t count) { return static_cast<double>(count); }

double stored_bytes_per_row(const TableConfig& table, std::int64_t width) {
  const OptimizerState state = state_of(table.optimizer.type);
  double floats = real(width) * (table.data_type == Precision::Fp16 ? 0.5 : 1);
  for (const StateShape shape : {state.momentum1, state.exp_avg_sq}) {
    if (shape != StateShape::None) floats += shape == StateShape::PerRow ? 1 : real(width);
  }
  return floats * kBytesPerFloat;
}

/// What one table takes, by its plan.
struct TableFootprint {
  TableFootprint(const EmbeddingsConfig& config, const ShardingPlan& plan, std::size_t index)
      : table(config.tables[index]) {
    const TablePlan& layout = plan.tables[index];
    const bool is_everywhere = layout.sharding_type == ShardingType::DataParallel;
    const double replicas =
        is_everywhere
            ? 1
            : real(count_of(replica_group_of(config.replication, plan.world, WorldRank{0})));
    for (const Shard& shard : layout.shards) {
      const double row_bytes = stored_bytes_per_row(table, shard.columns.size());
      const double bytes = real(shard.rows.size()) * row_bytes;
      const bool is_flat =
          table.storage == RowStorage::Flat ||
          (table.storage == RowStorage::Auto && bytes <= real(config.flat_shard_limit_bytes));
      if (is_flat) flat_bytes += bytes * replicas;
      if (!is_flat) sparse_bytes_per_row += bytes / real(layout.row_count);
    }
  }

  const TableConfig& table;
  double flat_bytes = 0;
  double sparse_bytes_per_row = 0;  ///< Over the copies that are sure to learn of a row.
};

/// About how many distinct ids so many draws give, or fewer.
double distinct_ids_among(double draws, const SyntheticBags& bags, double range) {
  if (bags.distribution == IdDistribution::HotSet) draws /= 5;
  if (bags.distribution != IdDistribution::Zipf) return -range * std::expm1(-draws / range);
  // Ids that are expected at least once, of which more than half then occur.
  const double slope = 1 - bags.zipf_exponent;
  const double log_range = std::log1p(range);
  const double total = slope == 0 ? log_range : std::expm1(slope * log_range) / slope;
  const double expected = std::pow(draws / total, 1 / std::max(bags.zipf_exponent, 0.01));
  return std::min({expected, range, draws}) / 2;
}

/// One table's share of a full step of synthetic samples.
struct StepTraffic {
  double bags = 0;
  double ids = 0;
  double vector_bytes = 0;
};

StepTraffic traffic_of(const Scenario& scenario, const TableConfig& table,
                       const SyntheticBags& bags) {
  double samples = 0;
  for (Rank rank = 0; rank < scenario.world_size; ++rank) {
    samples += real(batch_size_of(scenario, rank));
  }
  const std::int64_t longest =
      table.feature_processor ? table.feature_processor->max_length : bags.max_length;
  const double bag_count = samples / real(bags.samples_per_bag);
  const double ids =
      bag_count * real(std::min(bags.min_length, longest) + std::min(bags.max_length, longest)) / 2;
  const double vectors = table.pooling == Pooling::None ? ids : bag_count;
  return {bag_count, ids, vectors * real(table.embedding_dim) * kBytesPerFloat};
}

struct RunBytes {
  double flat = 0;
  double touched = 0;
  double step = 0;
  double record = 0;
};

// The ranks hold each table twice, since the unfused reference has its own, and the oracle holds
// touched rows.
void add_feature(const Scenario& scenario, const InputFeature& feature,
                 const std::vector<TableFootprint>& tables, RunBytes& bytes) {
  const SyntheticBags bags = synthetic_bags_of(scenario, feature.tables.front());
  const double steps = real(scenario.steps);
  const bool trains =
      scenario.pipeline != PipelineType::Eval && count_of(scenario.eval_steps) < scenario.steps;
  const double vector_copies = kCopiesOfAnOutput * (trains ? 2 : 1);
  for (const std::size_t index : feature.tables) {
    const TableFootprint& footprint = tables[index];
    const TableConfig& table = footprint.table;
    const StepTraffic traffic = traffic_of(scenario, table, bags);
    bytes.step += kCopiesOfAnId * kBytesPerId * traffic.ids + vector_copies * traffic.vector_bytes;
    bytes.record += steps * (traffic.vector_bytes + kBytesPerId * (traffic.ids + 3 * traffic.bags));
    // Which rows a remapper gives out is not known, nor which two features have in common.
    const bool is_first =
        table.feature_names.empty() || table.feature_names.front() == feature.name;
    if (table.managed_collision || !is_first || feature.tables.size() > 1) continue;
    const double range =
        real(std::min(bags.id_range > 0 ? bags.id_range : INT64_MAX, table.num_embeddings));
    bytes.touched += distinct_ids_among(steps * traffic.ids, bags, range) *
                     (2 * footprint.sparse_bytes_per_row + kBytesPerOracleRow +
                      stored_bytes_per_row(table, table.embedding_dim));
  }
}

std::vector<TableFootprint> footprints_of(const EmbeddingsConfig& config,
                                          const ShardingPlan& plan) {
  std::vector<TableFootprint> tables;
  tables.reserve(config.tables.size());
  for (std::size_t i = 0; i < config.tables.size(); ++i) tables.emplace_back(config, plan, i);
  return tables;
}

MemoryNeed::Part flat_part(double bytes) {
  return {
      bytes, "the shards that are held whole",
      R"(Set storage = "sparse" on the large tables, which holds only the rows that are used.)"};
}

double bytes_of_ranks(std::int32_t rank_count, bool exchanges) {
  return rank_count * (kBytesPerRank + (exchanges ? kBytesPerPairOfRanks * rank_count : 0));
}

}  // namespace

double MemoryNeed::bytes() const {
  double total = 0;
  for (const Part& part : parts) total += part.bytes;
  return total;
}

const MemoryNeed::Part& MemoryNeed::largest_part() const {
  return *std::ranges::max_element(parts, {}, &Part::bytes);
}

MemoryNeed memory_to_run(const Scenario& scenario, RunManner manner) {
  EmbeddingsConfig config = embeddings_of(scenario);
  if (manner.metadata_only) config.flat_shard_limit_bytes = 0;
  const ShardingPlan plan = make_plan(config, world_of(scenario));
  const std::vector<TableFootprint> tables = footprints_of(config, plan);
  RunBytes bytes;
  for (const TableFootprint& table : tables) {
    // Without steps, one rank may have ended before the next begins. With them there are the model,
    // its unfused reference and a report of their initial state.
    bytes.flat += table.flat_bytes * (manner.metadata_only ? 1.0 / scenario.world_size : 3);
  }
  const bool takes_steps = !manner.metadata_only && scenario.steps > 0;
  if (takes_steps && scenario.batches.empty() && !reads_file(scenario)) {
    for (const InputFeature& feature : input_features_of(scenario)) {
      add_feature(scenario, feature, tables, bytes);
    }
  }
  return {
      {flat_part(bytes.flat),
       {bytes_of_ranks(scenario.world_size, takes_steps), "what each rank keeps about the others",
        takes_steps ? "Use fewer ranks, or check only the layout with --metadata-only."
                    : "Use fewer ranks."},
       {bytes.step, "one step's ids and vectors",
        "Use fewer ranks, a smaller batch_size or bag_length, or check only the layout with "
        "--metadata-only."},
       {bytes.touched, "the rows that the run touches",
        "Use fewer steps, fewer ranks, a smaller batch_size or id_range, or check only the layout "
        "with --metadata-only."},
       {manner.is_recorded ? bytes.record : 0, "the record",
        "Use fewer steps, or leave out --record."}}};
}

MemoryNeed memory_of_model(const EmbeddingsConfig& config, const World& world) {
  double flat_bytes = 0;
  for (const TableFootprint& table : footprints_of(config, make_plan(config, world))) {
    flat_bytes += table.flat_bytes;
  }
  return {{flat_part(flat_bytes),
           {bytes_of_ranks(world.size, true), "what each rank keeps about the others",
            "Use fewer ranks."}}};
}

}  // namespace shardsim::sim
