#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardsim/verify/targets/support.h"
#include "tools/torchrec/batch_facts.h"

// A scenario as TorchRec would hold it: its collections, and the plans that each table may get.
// TorchRec's planner picks a type for each table on its own, so any two tables' types can meet.
namespace shardsim::sim::targets {

/// Indexed by ShardingType.
using TypeSet = std::bitset<32>;

[[nodiscard]] inline TypeSet type_set(ShardingType type) {
  return TypeSet().set(static_cast<std::size_t>(type));
}

/// A table, under some of the types that it may get.
struct TypedTable {
  std::size_t index = 0;
  TypeSet types;
};

/// The tables of one module. The lists are in the scenario's order, and are made once so that a
/// rule about two tables does not have to try every pair of plans.
struct TableCollection {
  std::vector<TypedTable> tables;
  std::vector<TypedTable> late_means;
  std::vector<TypedTable> wrongly_divided;  ///< By the divisor of a late mean, if there is one.
  std::vector<TypedTable> with_empty_shard;
  std::map<std::int64_t, std::size_t> block_widths;   ///< A column-wise table that has each.
  std::map<std::string, std::int64_t> reader_counts;  ///< By feature.
  bool always_has_late_mean = false;
};

/// Who chooses the type of a table that names none.
enum class TypeChooser : std::uint8_t { Shardsim, TorchRec };

/// One world of a scenario. It keeps references to its arguments.
struct TorchRecJob {
  TorchRecJob(const Scenario& scenario, TypeChooser who, BatchFacts facts,
              const TorchRecJob* earlier = nullptr);

  /// One for each type that the table may get. They are not kept, as each can list every rank.
  [[nodiscard]] std::vector<TablePlan> plans_of(std::size_t table) const;
  /// Whether the table's type is left to TorchRec's planner.
  [[nodiscard]] bool is_open(std::size_t table) const;

  PlannedCase planned;
  TypeChooser chooser;
  BatchFacts batches;
  const TorchRecJob* saver;  ///< The job whose checkpoint this one loads, if any.
  std::vector<TableCollection> collections;

  // For each table.
  std::vector<std::size_t> collection_indexes;
  /// Equal for tables that TorchRec runs through one kernel, if they have one collection and type.
  std::vector<std::size_t> kernels;
};

/// One table of a job, under one of its plans.
struct JobTable : PlannedTable {
  JobTable(const TorchRecJob& whole, std::size_t table, const TablePlan& candidate)
      : PlannedTable(whole.planned, table, candidate), job(whole), index(table) {}

  [[nodiscard]] const TableCollection& collection() const {
    return job.collections[job.collection_indexes[index]];
  }
  [[nodiscard]] bool is_sequence() const { return config.pooling == Pooling::None; }
  [[nodiscard]] bool is_mean() const { return config.pooling == Pooling::Mean; }
  [[nodiscard]] bool has_id_weights() const { return config.weighted || config.feature_processor; }
  [[nodiscard]] bool uses(OptimizerType type) const { return config.optimizer.type == type; }
  [[nodiscard]] bool is_dense() const {
    return config.compute_kernel == ComputeKernel::Dense || is(ShardingType::DataParallel);
  }
  /// Plain hashing is no module of TorchRec's.
  [[nodiscard]] bool is_managed() const {
    return config.managed_collision && !has_collision(CollisionKind::Hash);
  }
  /// A grid has row shards too, but TorchRec does not divide its means.
  [[nodiscard]] bool is_row_wise() const {
    return is(ShardingType::RowWise) || is(ShardingType::TableRowWise);
  }
  /// Its shards sum, and the sample's own rank divides.
  [[nodiscard]] bool is_late_mean() const { return is_mean() && is_row_wise(); }
  /// With another table of its collection.
  [[nodiscard]] bool shares_feature() const;
  [[nodiscard]] bool has_uneven_buckets() const;
  /// A shard is empty for want of rows, and not of buckets.
  [[nodiscard]] bool lacks_rows() const { return has_empty_shard() && !has_uneven_buckets(); }

  const TorchRecJob& job;
  std::size_t index;
};

}  // namespace shardsim::sim::targets
