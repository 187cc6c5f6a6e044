#include "shardsim/core/names.h"

namespace shardsim {

SHARDSIM_DEFINE_NAMES(ShardingType, "data_parallel", "table_wise", "row_wise", "column_wise",
                      "table_row_wise", "table_column_wise", "grid_shard")
SHARDSIM_DEFINE_NAMES(Pooling, "sum", "mean", "none")
SHARDSIM_DEFINE_NAMES(ComputeKernel, "fused", "dense", "fused_uvm", "fused_uvm_caching")
SHARDSIM_DEFINE_NAMES(Precision, "fp32", "fp16", "bf16")
SHARDSIM_DEFINE_NAMES(BoundsCheck, "error", "replace", "modulo")
SHARDSIM_DEFINE_NAMES(RowStorage, "auto", "flat", "sparse")
SHARDSIM_DEFINE_NAMES(OptimizerType, "sgd", "adagrad", "rowwise_adagrad", "adam",
                      "partial_rowwise_adam", "lamb", "partial_rowwise_lamb", "lars")
SHARDSIM_DEFINE_NAMES(WeightDecayMode, "none", "l2", "decouple")
SHARDSIM_DEFINE_NAMES(CollisionKind, "mch", "mpzch", "hash")
SHARDSIM_DEFINE_NAMES(EvictionPolicy, "lfu", "lru", "distance_lfu", "none", "single_ttl",
                      "per_feature_ttl")
SHARDSIM_DEFINE_NAMES(CollisionHistory, "all", "first_batch")
SHARDSIM_DEFINE_NAMES(AdmissionFilter, "none", "average", "dynamic", "probabilistic")
SHARDSIM_DEFINE_NAMES(DeviceKind, "host", "cpu", "cuda")
SHARDSIM_DEFINE_NAMES(PoolSharding, "row_wise", "replicated_row_wise")

std::string to_string(DeviceId device) {
  const std::string kind(name_of(device.kind));
  return device.kind == DeviceKind::Host ? kind : kind + ":" + std::to_string(device.index);
}

}  // namespace shardsim
