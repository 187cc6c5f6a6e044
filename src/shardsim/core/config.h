#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/index.h"

// What a model's embeddings are, apart from how many ranks run them. Fields carry the names of the
// scenario keys that set them.
namespace shardsim {

/// traits.h describes each.
enum class ShardingType : std::uint8_t {
  DataParallel,
  TableWise,
  RowWise,
  ColumnWise,
  TableRowWise,
  TableColumnWise,
  GridShard,
};

/// `None` gives sequence embeddings: one vector per id.
enum class Pooling : std::uint8_t { Sum, Mean, None };

/// The UVM kernels run as `Fused`; the planner budgets their tables in host memory.
enum class ComputeKernel : std::uint8_t { Fused, Dense, FusedUvm, FusedUvmCaching };

enum class Precision : std::uint8_t { Fp32, Fp16, Bf16 };

/// What happens, before routing, to an id outside [0, num_embeddings) of a table without managed
/// collision. `Replace` counts it and reads row 0. `Modulo` takes its unsigned 64-bit pattern
/// modulo num_embeddings.
enum class BoundsCheck : std::uint8_t { Error, Replace, Modulo };

/// `Flat` allocates the whole shard. `Sparse` makes a row when it is first used. `Auto` is flat up
/// to EmbeddingsConfig::flat_shard_limit_bytes.
enum class RowStorage : std::uint8_t { Auto, Flat, Sparse };

/// traits.h describes each.
enum class OptimizerType : std::uint8_t {
  Sgd,
  Adagrad,
  RowwiseAdagrad,
  Adam,
  PartialRowwiseAdam,
  Lamb,
  PartialRowwiseLamb,
  Lars,
};

enum class WeightDecayMode : std::uint8_t { None, L2, Decouple };

struct OptimizerConfig {
  OptimizerType type = OptimizerType::Sgd;
  float learning_rate = 0.5F;
  float eps = 1e-8F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  /// SGD and Adagrad have none. Row-wise Adagrad applies it as `weight_decay_mode` says.
  float weight_decay = 0.0F;
  WeightDecayMode weight_decay_mode = WeightDecayMode::None;
  float momentum = 0.9F;  ///< LARS.
  float eta = 0.001F;     ///< LARS.
  /// If positive, each element of an output gradient is first clamped to ± this, times the number
  /// of ranks that the table's gradients are averaged over.
  float max_gradient = 0.0F;
  /// If positive, row-wise Adagrad scales an updated row down to this norm.
  float max_norm = 0.0F;
  /// An fp16 table stores one of the two neighbours of an updated weight, drawn from the seed,
  /// instead of the nearer.
  bool stochastic_rounding = false;
};

/// `Hash` is the baseline that manages nothing: an id reads the row of its unsigned 64-bit pattern
/// modulo num_embeddings. It remembers each row's first id, only to count hits and collisions.
enum class CollisionKind : std::uint8_t { Mch, Mpzch, Hash };

/// MCH takes Lfu, Lru or DistanceLfu. MPZCH takes None, SingleTtl, PerFeatureTtl or Lru. Hash
/// takes None.
enum class EvictionPolicy : std::uint8_t { Lfu, Lru, DistanceLfu, None, SingleTtl, PerFeatureTtl };

/// `FirstBatch` caps MCH's history as TorchRec does, at 1.25 × interval × the first step's ids.
enum class CollisionHistory : std::uint8_t { All, FirstBatch };

/// Which of a round's distinct ids MCH considers, by their count c and the mean count m: `Average`
/// keeps c > m, `Dynamic` c > filter_threshold × m, and `Probabilistic` those whose admission draw
/// is below 1 − (1 − filter_probability)^c, all in double precision.
enum class AdmissionFilter : std::uint8_t { None, Average, Dynamic, Probabilistic };

/// An admission draw is Random(seed).at(Purpose::Admission).at(time).at(id).unit(), where time is
/// MCH's count of training steps, or MPZCH's clock.
struct ManagedCollisionConfig {
  CollisionKind kind = CollisionKind::Mch;
  EvictionPolicy eviction_policy = EvictionPolicy::Lfu;
  /// If positive, ids are routed by equal ranges of [0, input_hash_size), as in TorchRec.
  std::int64_t input_hash_size = 0;
  /// These features, and those whose name ends in "_readonly", never change who is resident.
  std::vector<std::string> read_only_features;

  // MCH.
  std::int64_t mch_size = 0;
  std::int64_t eviction_interval = 2;
  /// a^d is float(pow(double(a), double(d))), and DistanceLFU's score is float(count) over that.
  float decay_exponent = 1.0F;
  CollisionHistory history = CollisionHistory::All;
  AdmissionFilter filter = AdmissionFilter::None;
  double filter_threshold = 10.0;
  double filter_probability = 0.01;

  // MPZCH.
  std::int64_t total_num_buckets = 0;  ///< 0: one per row shard, and no more than there are rows.
  std::int64_t max_probe = 128;
  std::int64_t single_ttl = 1;                ///< In ticks of the clock; for SingleTtl and Lru.
  std::vector<std::int64_t> per_feature_ttl;  ///< One for each of the table's feature names.
  bool disable_fallback = false;              ///< An id without a slot is dropped: it reads zeros.
  /// Percent of new ids that are admitted (draw × 100 < opt_in_prob); -1 admits all.
  std::int32_t opt_in_prob = -1;
  /// With opt-in, floor(rows × this / 100) rows at each bucket's end, but never all of them, take
  /// the refused ids and the fallbacks. Where that is no row, they fall back as without opt-in.
  std::int32_t percent_reserved_slots = 0;
};

/// Position weights: a bag pools to the sum of weight[j] × row of its j-th id. Each feature of the
/// table has its own weights, which start at 1, replace the batch's, and learn by SGD.
struct FeatureProcessorConfig {
  std::int64_t max_length = 0;
  bool truncate = false;  ///< Keep the first `max_length` ids of a longer bag instead of refusing.
  float learning_rate = 0.0078125F;
};

struct TableConfig {
  std::string name;
  std::int64_t num_embeddings = 0;
  std::int64_t embedding_dim = 0;
  std::vector<std::string> feature_names;  ///< Empty: the table's name.
  Pooling pooling = Pooling::Sum;
  bool weighted = false;
  Precision data_type = Precision::Fp32;  ///< Fp32 or Fp16.
  /// Left out: ±sqrt(1 / num_embeddings). Not used with EmbeddingsConfig::dyadic_weights.
  std::optional<float> weight_init_min;
  std::optional<float> weight_init_max;
  OptimizerConfig optimizer;
  BoundsCheck bounds_check = BoundsCheck::Error;
  /// Sequence tables: a rank sends only the first occurrence of each id of a feature, and sums the
  /// gradients of all occurrences before sending them.
  bool use_index_dedup = false;
  std::optional<ManagedCollisionConfig> managed_collision;
  std::optional<FeatureProcessorConfig> feature_processor;

  ComputeKernel compute_kernel = ComputeKernel::Fused;
  RowStorage storage = RowStorage::Auto;
  std::optional<ShardingType> sharding_type;  ///< Left out: the planner chooses.
  std::vector<ShardingType> sharding_types;   ///< What the planner may choose from; empty: any.
  std::vector<Rank> ranks;                    ///< Left out: the planner places the shards.
  std::int64_t min_partition = 0;             ///< Least column block width; 0 means 128.
  std::vector<std::int64_t> row_sizes;        ///< Explicit row shards; they sum to the row count.
  std::vector<std::int64_t> row_capacities;   ///< Row shards in these proportions.
  std::vector<std::int64_t> column_sizes;     ///< Explicit column blocks; they sum to the width.
  double pooling_factor = 1.0;                ///< Mean ids per bag, for the planner's estimates.
  double cache_load_factor = 0.2;             ///< Share of a FusedUvmCaching table on the device.
};

/// How output vectors and their gradients travel. Narrowing multiplies by the loss scale, clamps to
/// the finite range and rounds to nearest; widening divides by the scale.
struct QuantizedCommsConfig {
  Precision forward_precision = Precision::Fp32;
  Precision backward_precision = Precision::Fp32;
  float forward_loss_scale = 1.0F;
  float backward_loss_scale = 1.0F;
};

/// 2D parallel: the tables are sharded over a group of ranks, and each group holds a replica.
struct ReplicationConfig {
  std::int32_t sharding_group_size = 0;  ///< 0: the whole world, so one replica.
  /// Replicas are averaged after training steps 0, n, 2n and so on; 0 never averages.
  std::int64_t sync_interval = 1;
  /// A group is consecutive ranks instead of every (world / group size)-th.
  bool use_inter_host_allreduce = false;
};

/// The machine that the planner plans for. Bandwidths are in GiB/s.
struct Topology {
  std::optional<std::int64_t> hbm_bytes;  ///< Per device; left out: no limit.
  std::optional<std::int64_t> ddr_bytes;  ///< Host memory per rank; left out: no limit.
  double reserved_fraction = 0.15;        ///< Of device memory, for everything but the tables.
  double hbm_bandwidth = 897;
  double ddr_bandwidth = 51;
  double hbm_to_ddr_bandwidth = 32;
  double intra_host_bandwidth = 600;
  double inter_host_bandwidth = 12.5;
  std::int64_t batch_size = 512;  ///< Per rank.
};

struct EmbeddingsConfig {
  std::vector<TableConfig> tables;
  std::uint64_t seed = 1;
  /// Weights start as multiples of 1/16 in [-1, 1], whose sums are exact in any order.
  bool dyadic_weights = false;
  std::int64_t flat_shard_limit_bytes = std::int64_t{1} << 30;
  QuantizedCommsConfig qcomms;
  ReplicationConfig replication;
  Topology topology;
};

/// `ReplicatedRowWise` gives each host a whole copy, split by rows over its ranks, so that lookups
/// stay within the host.
enum class PoolSharding : std::uint8_t { RowWise, ReplicatedRowWise };

struct PoolFeature {
  std::string name;
  std::int64_t max_length = 0;

  friend bool operator==(const PoolFeature&, const PoolFeature&) = default;
};

/// A store of one entry per id, which is written and read but not trained. A tensor pool's entries
/// are `dim` floats, zero at first. A KJT pool's are one bag per feature, empty at first.
struct PoolConfig {
  std::string name;
  std::int64_t pool_size = 0;
  std::int64_t dim = 0;
  std::vector<PoolFeature> feature_max_lengths;  ///< Given for a KJT pool, in place of `dim`.
  bool weighted = false;                         ///< A KJT pool keeps a weight with each id.
  PoolSharding sharding_type = PoolSharding::RowWise;
  /// The device of each row shard, cycling. Nothing else decides where a shard lives. Left empty,
  /// each is on its rank's own device.
  std::vector<DeviceId> device_map;
};

}  // namespace shardsim
