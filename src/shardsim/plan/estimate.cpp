#include "shardsim/plan/estimate.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardsim/core/error.h"
#include "shardsim/core/traits.h"
#include "shardsim/plan/replication.h"

namespace shardsim {
namespace {

constexpr double kIdBytes = 8;
constexpr double kLengthBytes = 4;
constexpr double kBytesPerFloat = 4;
constexpr double kCollisionBytesPerRow = 32;
/// A random read costs at least this, however narrow the row.
constexpr double kLeastRowReadBytes = 128;
/// Forward once, and backward, which reads and writes, twice.
constexpr double kPassCount = 3;
/// Faulting in pages at random reaches about this share of a link's streaming bandwidth.
constexpr double kPagingEfficiency = 0.1;
/// A shard's fixed cost, which keeps a small table from being scattered for no real gain.
constexpr double kShardMilliseconds = 0.001;

double transfer_milliseconds(double bytes, double gib_per_second) {
  return bytes * (1000 * 0x1p-30) / gib_per_second;
}

double bytes_per_element(Precision precision) { return precision == Precision::Fp32 ? 4 : 2; }

std::int64_t whole_bytes(double bytes) {
  if (bytes <= 0) return 0;
  return bytes < 0x1p63 ? static_cast<std::int64_t>(std::ceil(bytes))
                        : std::numeric_limits<std::int64_t>::max();
}

}  // namespace

CostModel::CostModel(const EmbeddingsConfig& config, const TableConfig& table, World world,
                     World group)
    : config_(config), table_(table), world_(world), group_(group) {}

Load CostModel::shard_load(ShardingType type, std::int64_t row_shard_count, std::int64_t row_count,
                           std::int64_t width) const {
  const bool replicated = type == ShardingType::DataParallel;
  const bool pooled = table_.pooling != Pooling::None;
  const bool has_weights = table_.weighted || table_.feature_processor;
  const auto rows = static_cast<double>(row_count);
  const auto columns = static_cast<double>(width);

  const double bags = static_cast<double>(std::max<std::size_t>(table_.feature_names.size(), 1)) *
                      static_cast<double>(config_.topology.batch_size) *
                      (replicated ? 1 : group_.size);
  const double ids =
      bags * (table_.pooling_factor * (rows / static_cast<double>(table_.num_embeddings)));
  const double input = bags * kLengthBytes + ids * (kIdBytes + (has_weights ? kBytesPerFloat : 0));
  const double output_elements = (pooled ? bags : ids) * columns;
  const double output = output_elements * kBytesPerFloat;
  const double row_bytes = columns * bytes_per_element(table_.data_type);
  const OptimizerState state = state_of(table_.optimizer.type);
  const double state_bytes =
      kBytesPerFloat * static_cast<double>(state_width(state.momentum1, width) +
                                           state_width(state.exp_avg_sq, width));
  const double stored = rows * (row_bytes + state_bytes);

  const double row_traffic = kPassCount * std::max(row_bytes, kLeastRowReadBytes) + 2 * state_bytes;
  double milliseconds =
      kShardMilliseconds + transfer_milliseconds(ids * row_traffic, lookup_bandwidth()) +
      transfer_milliseconds(kPassCount * (input + output), config_.topology.hbm_bandwidth);
  const double wire = output_elements * (bytes_per_element(config_.qcomms.forward_precision) +
                                         bytes_per_element(config_.qcomms.backward_precision));
  if (replicated) {
    // Charged as if every row were touched, so that only small tables are copied to every rank.
    milliseconds += all_reduce_milliseconds(rows * columns * kBytesPerFloat) +
                    transfer_milliseconds(2 * stored, lookup_bandwidth());
  } else if (pooled && splits_rows_within_host(type)) {
    const double kept = wire / static_cast<double>(row_shard_count);
    milliseconds += transfer_milliseconds(wire - kept, config_.topology.intra_host_bandwidth) +
                    all_to_all_milliseconds(input + kept);
  } else {
    milliseconds += all_to_all_milliseconds(input + wire);
  }

  double device = input + output + (table_.managed_collision ? rows * kCollisionBytesPerRow : 0);
  double host = 0;
  if (table_.compute_kernel == ComputeKernel::FusedUvm) {
    host = stored;
  } else if (table_.compute_kernel == ComputeKernel::FusedUvmCaching) {
    host = stored;
    // The cache, an index entry for every row, and a tag and a time for each cached one.
    device += table_.cache_load_factor * stored + rows * (4 + 16 * table_.cache_load_factor);
  } else {
    device += stored;
  }
  return {.device_bytes = whole_bytes(device),
          .host_bytes = whole_bytes(host),
          .milliseconds = std::isnan(milliseconds) ? HUGE_VAL : milliseconds,
          .input_bytes = whole_bytes(input),
          .output_bytes = whole_bytes(output),
          .shard_count = 1};
}

double CostModel::lookup_bandwidth() const {
  const Topology& topology = config_.topology;
  const double paged =
      kPagingEfficiency * std::min(topology.hbm_to_ddr_bandwidth, topology.ddr_bandwidth);
  if (table_.compute_kernel == ComputeKernel::FusedUvm) return paged;
  if (table_.compute_kernel != ComputeKernel::FusedUvmCaching) return topology.hbm_bandwidth;
  const double hit_rate = table_.cache_load_factor;
  return 1 / (hit_rate / topology.hbm_bandwidth + (1 - hit_rate) / paged);
}

double CostModel::all_to_all_milliseconds(double bytes) const {
  const double per_peer = bytes / group_.size;
  return transfer_milliseconds(per_peer * (group_.local_size - 1),
                               config_.topology.intra_host_bandwidth) +
         transfer_milliseconds(per_peer * (group_.size - group_.local_size),
                               config_.topology.inter_host_bandwidth);
}

double CostModel::all_reduce_milliseconds(double bytes) const {
  const Topology& topology = config_.topology;
  return transfer_milliseconds(
      2 * bytes * (world_.size - 1) / world_.size,
      world_.host_count() > 1 ? topology.inter_host_bandwidth : topology.intra_host_bandwidth);
}

double PlanEstimate::step_milliseconds() const {
  double busiest = 0;
  for (const Load& rank : ranks) busiest = std::max(busiest, rank.milliseconds);
  return busiest;
}

PlanEstimate estimate_plan(const EmbeddingsConfig& config, const ShardingPlan& plan) {
  require_size("tables of the plan", count_of(plan.tables), count_of(config.tables));
  std::vector<std::vector<Rank>> world_ranks(plan.group.size);
  for (Rank rank = 0; rank < plan.world.size; ++rank) {
    const GroupRank member =
        rank_in_sharding_group(config.replication, plan.world, WorldRank{rank});
    world_ranks[to_underlying(member)].push_back(rank);
  }

  PlanEstimate estimate{.ranks = std::vector<Load>(plan.world.size)};
  for (std::size_t index = 0; index < plan.tables.size(); ++index) {
    const TablePlan& table = plan.tables[index];
    const CostModel model(config, config.tables[index], plan.world, plan.group);
    TableEstimate total{table.sharding_type, config.tables[index].compute_kernel};
    for (const Shard& shard : table.shards) {
      const Load load = model.shard_load(table.sharding_type, table.row_shard_count,
                                         shard.rows.size(), shard.columns.size());
      const auto charge = [&](Rank rank) {
        estimate.ranks.at(rank) += load;
        total.load += load;
      };
      if (table.sharding_type == ShardingType::DataParallel) {
        charge(shard.rank);
      } else {
        std::ranges::for_each(world_ranks.at(shard.rank), charge);
      }
    }
    estimate.tables.push_back(total);
  }
  return estimate;
}

}  // namespace shardsim
