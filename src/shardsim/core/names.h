#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "shardsim/core/config.h"
#include "shardsim/core/pool_config.h"

// The spelling of each enumerator in scenarios and reports.
namespace shardsim {

/// The names of an enum's values, in order of value.
template <typename Enum>
[[nodiscard]] std::span<const std::string_view> names_of();

template <>
std::span<const std::string_view> names_of<ShardingType>();
template <>
std::span<const std::string_view> names_of<Pooling>();
template <>
std::span<const std::string_view> names_of<ComputeKernel>();
template <>
std::span<const std::string_view> names_of<Precision>();
template <>
std::span<const std::string_view> names_of<BoundsCheck>();
template <>
std::span<const std::string_view> names_of<RowStorage>();
template <>
std::span<const std::string_view> names_of<OptimizerType>();
template <>
std::span<const std::string_view> names_of<WeightDecayMode>();
template <>
std::span<const std::string_view> names_of<CollisionKind>();
template <>
std::span<const std::string_view> names_of<EvictionPolicy>();
template <>
std::span<const std::string_view> names_of<CollisionHistory>();
template <>
std::span<const std::string_view> names_of<AdmissionFilter>();
template <>
std::span<const std::string_view> names_of<DeviceKind>();
template <>
std::span<const std::string_view> names_of<PoolSharding>();

template <typename Enum>
[[nodiscard]] std::string_view name_of(Enum value) {
  return names_of<Enum>()[static_cast<std::size_t>(value)];
}

template <typename Enum>
[[nodiscard]] std::optional<Enum> parse_name(std::string_view name) {
  const auto names = names_of<Enum>();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

/// "host", "cpu:0" or "cuda:3".
[[nodiscard]] std::string to_string(DeviceId device);

}  // namespace shardsim

/// Defines names_of<Enum>(). Use it in a source file, inside namespace shardsim.
#define SHARDSIM_DEFINE_NAMES(Enum, ...)                        \
  template <>                                                   \
  std::span<const std::string_view> names_of<Enum>() {          \
    static constexpr std::string_view kNames[] = {__VA_ARGS__}; \
    return kNames;                                              \
  }
