#include "shardsim/core/names.h"

#include <array>

#include "shardsim/core/traits.h"

namespace shardsim {
namespace {

template <typename Enum>
constexpr std::size_t count_from_traits() {
  std::size_t count = 0;
  while (!traits_of(static_cast<Enum>(count)).name.empty()) ++count;
  return count;
}

template <typename Enum>
std::span<const std::string_view> names_from_traits() {
  static constexpr auto kNames = [] {
    std::array<std::string_view, count_from_traits<Enum>()> names;
    for (std::size_t i = 0; i < names.size(); ++i) names[i] = traits_of(static_cast<Enum>(i)).name;
    return names;
  }();
  return kNames;
}

}  // namespace

template <>
std::span<const std::string_view> names_of<ShardingType>() {
  return names_from_traits<ShardingType>();
}

template <>
std::span<const std::string_view> names_of<OptimizerType>() {
  return names_from_traits<OptimizerType>();
}

SHARDSIM_DEFINE_NAMES(Pooling, "sum", "mean", "none")
SHARDSIM_DEFINE_NAMES(ComputeKernel, "fused", "dense", "fused_uvm", "fused_uvm_caching")
SHARDSIM_DEFINE_NAMES(Precision, "fp32", "fp16", "bf16")
SHARDSIM_DEFINE_NAMES(BoundsCheck, "error", "replace", "modulo")
SHARDSIM_DEFINE_NAMES(RowStorage, "auto", "flat", "sparse")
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
