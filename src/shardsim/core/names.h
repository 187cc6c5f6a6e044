#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/config.h"

/// Declares names_of<Enum>(). Use it inside namespace shardsim.
#define SHARDSIM_DECLARE_NAMES(Enum) \
  template <>                        \
  std::span<const std::string_view> names_of<Enum>()

/// Defines names_of<Enum>(). Use it in a source file, inside namespace shardsim.
#define SHARDSIM_DEFINE_NAMES(Enum, ...)                        \
  template <>                                                   \
  std::span<const std::string_view> names_of<Enum>() {          \
    static constexpr std::string_view kNames[] = {__VA_ARGS__}; \
    return kNames;                                              \
  }

// The spelling of each enumerator in scenarios and reports.
namespace shardsim {

/// The names of an enum's values, in order of value.
template <typename Enum>
[[nodiscard]] std::span<const std::string_view> names_of();

SHARDSIM_DECLARE_NAMES(ShardingType);
SHARDSIM_DECLARE_NAMES(Pooling);
SHARDSIM_DECLARE_NAMES(ComputeKernel);
SHARDSIM_DECLARE_NAMES(Precision);
SHARDSIM_DECLARE_NAMES(BoundsCheck);
SHARDSIM_DECLARE_NAMES(RowStorage);
SHARDSIM_DECLARE_NAMES(OptimizerType);
SHARDSIM_DECLARE_NAMES(WeightDecayMode);
SHARDSIM_DECLARE_NAMES(CollisionKind);
SHARDSIM_DECLARE_NAMES(EvictionPolicy);
SHARDSIM_DECLARE_NAMES(CollisionHistory);
SHARDSIM_DECLARE_NAMES(AdmissionFilter);
SHARDSIM_DECLARE_NAMES(DeviceKind);
SHARDSIM_DECLARE_NAMES(PoolSharding);

template <typename Enum>
[[nodiscard]] std::vector<Enum> values_of() {
  std::vector<Enum> values(names_of<Enum>().size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<Enum>(i);
  return values;
}

/// Whether it is an enumerator, which a value that a faulty rank published need not be.
template <typename Enum>
[[nodiscard]] bool has_name(Enum value) {
  return static_cast<std::size_t>(value) < names_of<Enum>().size();
}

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
