#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/error.h"
#include "shardsim/core/index.h"
#include "shardsim/core/names.h"
#include "shardsim/core/tuning.h"
#include "shardsim/readers/sample_reader.h"
#include "shardsim/runtime/memory_file_system.h"
#include "shardsim/train/dlrm_config.h"
#include "shardsim/train/pipeline_type.h"

namespace shardsim::sim {

enum class Arithmetic : std::uint8_t { Exact, Float };

enum class DataFormat : std::uint8_t { Guess, Synthetic, Criteo, MovieLens, Csv, JsonLines };

/// `HotSet` draws four ids in five from a few hot ones, and the rest uniformly, so that even a
/// short run meets hits, misses and evictions. `Auto` is that under managed collision, and else
/// uniform.
enum class IdDistribution : std::uint8_t { Uniform, Zipf, HotSet, Auto };

inline constexpr std::int32_t kMaxWorldSize = 65'536;

/// How a feature's synthetic bags are drawn.
struct SyntheticBags {
  std::int64_t min_length = 0;
  std::int64_t max_length = 4;
  IdDistribution distribution = IdDistribution::Auto;
  double zipf_exponent = 1.05;
  /// Ids are drawn from [0, id_range). 0 means the table's rows or, under managed collision, twice
  /// as many distinct ids spread over all 64 bits (over input_hash_size, where that is given).
  std::int64_t id_range = 0;
  /// Above 1, this many consecutive samples share a bag, which is sent once: a variable batch.
  std::int64_t samples_per_bag = 1;

  friend bool operator==(const SyntheticBags&, const SyntheticBags&) = default;
};

struct DataConfig {
  DataFormat format = DataFormat::Guess;  ///< A guess is synthetic unless there is a path.
  std::vector<std::string> paths;         ///< Files, folders, globs or "-".
  ColumnOptions columns;
  /// By feature, the column that a table's `weights` names. A batch has one weight for each id,
  /// whichever table reads it.
  std::map<std::string, std::string> weights;
  /// A column of times. The file's samples are taken in its order, and equal times in the file's.
  std::string sort_by;
  /// Each batch, a literal one too, has its keys in an order of its own, and one that no table
  /// reads.
  bool shuffle_keys = false;
  /// One per table; missing ones are the default. A shared feature follows its first table, within
  /// the rows and the bag length that all its tables allow.
  std::vector<SyntheticBags> tables;
};

struct LiteralFeature {
  std::vector<std::vector<std::int64_t>> bags;
  std::vector<std::vector<float>> weights;    ///< Shaped like `bags`, or empty for all ones.
  std::vector<std::int64_t> inverse_indices;  ///< Variable batch: the bag of each sample.
};

struct LiteralBatch {
  std::int64_t step = 0;
  Rank rank = 0;
  std::map<std::string, LiteralFeature> features;
};

/// What goes wrong in the simulator. A rank of -1 is none.
struct Faults {
  Rank slow_rank = -1;  ///< Moves only when no other can, which must change no result.
  Rank dead_rank = -1;
  std::int64_t dies_at_operation = 0;  ///< Counts what the rank enqueues and waits for, from 0.
};

/// How a table is placed after a checkpoint. It replaces all of the table's own placement keys.
struct ResumedTable {
  std::string name;
  std::optional<ShardingType> sharding_type;
  std::vector<Rank> ranks;
  std::int64_t min_partition = 0;
  std::vector<std::int64_t> row_sizes;
  std::vector<std::int64_t> row_capacities;
  std::vector<std::int64_t> column_sizes;
  std::optional<ComputeKernel> compute_kernel;  ///< Left out: unchanged, as is `storage`.
  std::optional<RowStorage> storage;
};

/// The run saves to memory halfway, and goes on from there under another plan.
struct CheckpointConfig {
  std::int64_t after_step = 0;                   ///< Counted from the run's first step, which is 0.
  std::int32_t world_size = 0;                   ///< 0: unchanged.
  std::optional<std::int32_t> local_world_size;  ///< Left out: as `with_world` has it.
  std::optional<std::int32_t> sharding_group_size;  ///< Likewise.
  std::vector<ResumedTable> tables;
  /// Strikes a second save over the first, which is followed by a loss of power.
  WriteFault write_fault = WriteFault::None;
  std::int64_t fault_operation = 0;
  bool reshard = false;  ///< It is converted to the new plan before the ranks load it.
};

/// The batches also go through the public EmbeddingCollection.
struct CollectionRunConfig {
  std::vector<std::string> frozen_tables;
};

/// A workload and the world that it runs on.
struct Scenario {
  std::string path;  ///< As the user gave it; empty if it was built in code.
  std::int32_t world_size = 2;
  std::int32_t local_world_size = 0;  ///< 0: all ranks on one host.
  std::int64_t steps = 4;
  std::vector<std::int64_t> batch_sizes = {32};  ///< Cycles over the ranks.
  std::vector<std::int64_t> eval_steps;          ///< Steps, from 0, that evaluate and do not train.
  std::uint64_t seed = 1;
  Arithmetic arithmetic = Arithmetic::Exact;
  /// Under `Eval`, every step evaluates.
  PipelineType pipeline = PipelineType::None;
  /// Under `SemiSync`, from this step i on, step i + 1 is looked up before step i ends, so it reads
  /// tables that lack that one update. Gradients of rows evicted since their lookup are dropped.
  std::int64_t start_batch = 0;
  /// As written. `embeddings_of` gives the config that runs.
  EmbeddingsConfig embeddings;
  std::vector<PoolConfig> pools;
  DataConfig data;
  std::vector<LiteralBatch> batches;
  std::optional<DlrmConfig> model;
  Faults faults;
  std::optional<CheckpointConfig> checkpoint;
  std::optional<CollectionRunConfig> collection;
  Tuning tuning;
  /// By table name, the TorchRec module that holds the table. Tables without one share a collection
  /// with all others of their kind.
  std::map<std::string, std::string> collections;
  /// By table name, the types that our own planner keeps to. Unlike `sharding_types`, they say
  /// nothing about what another library's planner may do.
  std::map<std::string, std::vector<ShardingType>> preferred_sharding_types;
  /// What the import of a model had to guess, and what it left out, each with its reason.
  std::map<std::string, std::string> assumed;
  std::map<std::string, std::string> dropped;
  /// Where each key was written, by its path: "tables[0].ranks".
  std::map<std::string, SourceLocation> locations;
};

[[nodiscard]] World world_of(const Scenario& scenario);

/// Why EmbeddingCollection would not give the scenario's outputs. Empty if it must.
[[nodiscard]] std::string why_no_collection(const Scenario& scenario);

/// `steps`, or with literal batches as many as reach the last of them.
[[nodiscard]] std::int64_t step_count_of(const Scenario& scenario);

/// The samples that `rank` gets in a full step. Literal batches have their own sizes.
[[nodiscard]] std::int64_t batch_size_of(const Scenario& scenario, Rank rank);

/// Whether the samples come from `data.path`, which literal batches replace.
[[nodiscard]] bool reads_file(const Scenario& scenario);

/// The table's `collection`, or "" if it names none.
[[nodiscard]] std::string collection_of(const Scenario& scenario, const std::string& table);

/// Where a key was written, or else the nearest key that contains it, or else just the file.
[[nodiscard]] SourceLocation location_of(const Scenario& scenario, std::string key);

/// The scenario's embeddings, with what follows from its other keys: the seed, dyadic weights under
/// exact arithmetic, sparse storage for all but small shards, modulo for ids that come from a file,
/// and the planner's batch size, pooling factors and preferred types.
[[nodiscard]] EmbeddingsConfig embeddings_of(const Scenario& scenario);

/// The same scenario on another number of ranks. Ranks per host, and the size of a sharding group,
/// become their greatest common divisor with `world_size`.
[[nodiscard]] Scenario with_world(Scenario scenario, std::int32_t world_size);

/// The steps that follow the scenario's checkpoint, on their world and at the same global batch.
[[nodiscard]] Scenario resumed_scenario(const Scenario& scenario);

/// Throws InputError, with the file and line of the key at fault, unless the config, its plan and
/// any literal batches are legal on the scenario's world.
void preflight(const Scenario& scenario);

}  // namespace shardsim::sim

namespace shardsim {

SHARDSIM_DECLARE_NAMES(sim::Arithmetic);
SHARDSIM_DECLARE_NAMES(PipelineType);
SHARDSIM_DECLARE_NAMES(sim::DataFormat);
SHARDSIM_DECLARE_NAMES(sim::IdDistribution);
SHARDSIM_DECLARE_NAMES(sim::WriteFault);

}  // namespace shardsim
