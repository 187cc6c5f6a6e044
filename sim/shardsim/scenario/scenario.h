#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/error.h"
#include "shardsim/core/index.h"

namespace shardsim::sim {

enum class Arithmetic : std::uint8_t { Exact, Float };

enum class PipelineType : std::uint8_t { None, Base, SparseDist, Prefetch, SemiSync, Staged, Eval };

enum class DataFormat : std::uint8_t { Guess, Synthetic, Criteo, MovieLens, Csv };

enum class IdDistribution : std::uint8_t { Uniform, Zipf };

/// How a feature's synthetic bags are drawn.
struct SyntheticBags {
  std::int64_t min_length = 0;
  std::int64_t max_length = 4;
  IdDistribution distribution = IdDistribution::Uniform;
  double zipf_exponent = 1.05;
  /// Ids are drawn from [0, id_range). 0 means the table's rows or, under managed collision, twice
  /// as many distinct ids spread over all 64 bits (over input_hash_size, where that is given).
  std::int64_t id_range = 0;
  /// Above 1, this many consecutive samples share a bag, which is sent once: a variable batch.
  std::int64_t samples_per_bag = 1;
};

struct DataConfig {
  DataFormat format = DataFormat::Guess;  ///< A guess is synthetic unless there is a path.
  std::string path;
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
  DataConfig data;
  std::vector<LiteralBatch> batches;
  /// Where each key was written, by its path: "tables[0].ranks".
  std::map<std::string, SourceLocation> locations;
};

[[nodiscard]] World world_of(const Scenario& scenario);

/// The scenario's embeddings, with what follows from its other keys: the seed, dyadic weights under
/// exact arithmetic, sparse storage for all but small shards, modulo for ids that come from a file,
/// and the planner's batch size and pooling factors.
[[nodiscard]] EmbeddingsConfig embeddings_of(const Scenario& scenario);

/// The same scenario on another number of ranks. Ranks per host, and the size of a sharding group,
/// become their greatest common divisor with `world_size`.
[[nodiscard]] Scenario with_world(Scenario scenario, std::int32_t world_size);

/// Throws InputError, with the file and line of the key at fault, unless the config, its plan and
/// any literal batches are legal on the scenario's world.
void preflight(const Scenario& scenario);

}  // namespace shardsim::sim
