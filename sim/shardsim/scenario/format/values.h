#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "shardsim/core/names.h"
#include "shardsim/scenario/format/document.h"

// Typed values to and from a document's nodes. A `path` is the key as a message names it.
namespace shardsim::sim {

/// Inclusive, for a number or for each number of a list.
struct Bounds {
  double min = 0;
  double max = std::numeric_limits<double>::infinity();
};

inline constexpr Bounds kAtLeastOne{.min = 1};
inline constexpr Bounds kAnySign{.min = -std::numeric_limits<double>::infinity()};
inline constexpr Bounds kFraction{.max = 1};

/// Throws InputError: "`path` must be `expected`, but is ...".
[[noreturn]] void refuse_value(const Node& node, const std::string& path,
                               const std::string& expected, const std::string& remedy);

void decode(const Node& node, const std::string& path, Bounds bounds, bool& value);
void decode(const Node& node, const std::string& path, Bounds bounds, std::int32_t& value);
void decode(const Node& node, const std::string& path, Bounds bounds, std::int64_t& value);
/// Any 64-bit pattern, as a number or as its digits in a string.
void decode(const Node& node, const std::string& path, Bounds bounds, std::uint64_t& value);
void decode(const Node& node, const std::string& path, Bounds bounds, float& value);
void decode(const Node& node, const std::string& path, Bounds bounds, double& value);
void decode(const Node& node, const std::string& path, Bounds bounds, std::string& value);

/// The index of a name, in our spelling or in TorchRec's.
[[nodiscard]] std::size_t decode_name(const Node& node, const std::string& path,
                                      std::span<const std::string_view> names);

template <typename Enum, typename = std::enable_if_t<std::is_enum_v<Enum>>>
void decode(const Node& node, const std::string& path, Bounds /*bounds*/, Enum& value) {
  value = static_cast<Enum>(decode_name(node, path, names_of<Enum>()));
}

template <typename T>
void decode(const Node& node, const std::string& path, Bounds bounds, std::optional<T>& value) {
  decode(node, path, bounds, value.emplace());
}

/// A single value stands for a list of one.
template <typename T>
void decode(const Node& node, const std::string& path, Bounds bounds, std::vector<T>& values) {
  values.clear();
  if (node.kind != Node::Kind::List) return decode(node, path, bounds, values.emplace_back());
  for (const Node& child : node.children) {
    const std::string child_path = path + "[" + std::to_string(values.size()) + "]";
    decode(child, child_path, bounds, values.emplace_back());
  }
}

[[nodiscard]] Node encode(bool value);
[[nodiscard]] Node encode(std::int32_t value);
[[nodiscard]] Node encode(std::int64_t value);
[[nodiscard]] Node encode(std::uint64_t value);
[[nodiscard]] Node encode(float value);
[[nodiscard]] Node encode(double value);
[[nodiscard]] Node encode(const std::string& value);

template <typename Enum, typename = std::enable_if_t<std::is_enum_v<Enum>>>
[[nodiscard]] Node encode(Enum value) {
  return encode(std::string(name_of(value)));
}

template <typename T>
[[nodiscard]] Node encode(const std::optional<T>& value) {
  return encode(value.value());
}

template <typename T>
[[nodiscard]] Node encode(const std::vector<T>& values) {
  Node list{.kind = Node::Kind::List};
  for (const T& value : values) list.children.push_back(encode(value));
  return list;
}

}  // namespace shardsim::sim
