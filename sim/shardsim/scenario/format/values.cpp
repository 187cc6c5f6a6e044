#include "shardsim/scenario/format/values.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/scenario/suggest.h"

namespace shardsim::sim {
namespace {

std::string describe_value(const Node& node) {
  switch (node.kind) {
    case Node::Kind::Table:
      return "a table of keys";
    case Node::Kind::List:
      return "a list";
    case Node::Kind::Date:
      return "a date or time";
    case Node::Kind::String:
      return "the string " + excerpt(node.text);
    case Node::Kind::Unsigned:
      return std::to_string(static_cast<std::uint64_t>(node.integer));
    default:
      return write_toml_value(node);
  }
}

void require_within(const Node& node, const std::string& path, Bounds bounds, double value) {
  if (value < bounds.min) {
    refuse_value(node, path, fmt::format("at least {}", bounds.min), "Give a larger value.");
  }
  if (value > bounds.max) {
    refuse_value(node, path, fmt::format("at most {}", bounds.max), "Give a smaller value.");
  }
}

/// Also 1e6 and 12.0, as far as a double holds every integer.
std::optional<std::int64_t> whole_number_in(const Node& node) {
  if (node.kind == Node::Kind::Integer) return node.integer;
  if (node.kind == Node::Kind::Real && std::abs(node.real) < 0x1p53 &&
      std::trunc(node.real) == node.real) {
    return static_cast<std::int64_t>(node.real);
  }
  return std::nullopt;
}

/// Our name for one of TorchRec's or FBGEMM's, folded: "EmbOptimType.EXACT_SGD" is "sgd".
std::string native_name(std::string_view spelling) {
  static constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
      {"larssgd", "lars"},  {"float32", "fp32"}, {"float16", "fp16"},
      {"bfloat16", "bf16"}, {"fatal", "error"},  {"warning", "replace"}};
  std::string name = fold_name(spelling.substr(spelling.rfind('.') + 1));
  if (constexpr std::string_view kExact = "exact"; name.starts_with(kExact) && name != kExact) {
    name.erase(0, kExact.size());
  }
  for (const std::string_view suffix : {"policy", "eviction"}) {
    if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
  }
  for (const auto& [foreign, native] : kSynonyms) {
    if (name == foreign) return std::string(native);
  }
  return name;
}

}  // namespace

void refuse_value(const Node& node, const std::string& path, const std::string& expected,
                  const std::string& remedy) {
  throw InputError(fmt::format("{} must be {}, but is {}", escape_controls(path), expected,
                               describe_value(node)),
                   remedy, node.location());
}

void decode(const Node& node, const std::string& path, Bounds /*bounds*/, bool& value) {
  if (node.kind != Node::Kind::Boolean) {
    refuse_value(node, path, "true or false", "Write it in lower case, without quotes.");
  }
  value = node.integer != 0;
}

void decode(const Node& node, const std::string& path, Bounds bounds, std::int64_t& value) {
  const auto number = whole_number_in(node);
  if (!number && node.kind == Node::Kind::Unsigned) {
    refuse_value(node, path, "below 2^63", "Give a smaller value.");
  }
  if (!number) refuse_value(node, path, "an integer", "Write digits alone, below 2^63, unquoted.");
  require_within(node, path, bounds, static_cast<double>(*number));
  value = *number;
}

void decode(const Node& node, const std::string& path, Bounds bounds, std::int32_t& value) {
  using Limits = std::numeric_limits<std::int32_t>;
  std::int64_t wide = 0;
  decode(node, path,
         {std::max<double>(bounds.min, Limits::min()), std::min<double>(bounds.max, Limits::max())},
         wide);
  value = static_cast<std::int32_t>(wide);
}

void decode(const Node& node, const std::string& path, Bounds /*bounds*/, std::uint64_t& value) {
  auto pattern = node.kind == Node::Kind::String ? parse_id(node.text) : whole_number_in(node);
  if (node.kind == Node::Kind::Unsigned) pattern = node.integer;
  if (!pattern) {
    refuse_value(node, path, "an integer from -2^63 to 2^64 - 1",
                 "Write digits alone; from 2^63 up, put them in quotes.");
  }
  value = static_cast<std::uint64_t>(*pattern);
}

void decode(const Node& node, const std::string& path, Bounds bounds, double& value) {
  if (node.kind != Node::Kind::Integer && node.kind != Node::Kind::Real) {
    refuse_value(node, path, "a number", "Write it without quotes, as in 0.5 or 1e-8.");
  }
  value = node.kind == Node::Kind::Real ? node.real : static_cast<double>(node.integer);
  if (!std::isfinite(value)) refuse_value(node, path, "finite", "Give an ordinary number.");
  require_within(node, path, bounds, value);
}

void decode(const Node& node, const std::string& path, Bounds bounds, float& value) {
  double wide = 0;
  decode(node, path, bounds, wide);
  value = static_cast<float>(wide);
  if (std::isinf(value) || (value == 0 && wide != 0)) {
    refuse_value(node, path, "within the range of a 32-bit float",
                 "Give 0, or a magnitude from 1e-45 to 3e38.");
  }
}

void decode(const Node& node, const std::string& path, Bounds /*bounds*/, std::string& value) {
  if (node.kind != Node::Kind::String) refuse_value(node, path, "a string", "Put it in quotes.");
  value = node.text;
}

std::size_t decode_name(const Node& node, const std::string& path,
                        std::span<const std::string_view> names) {
  if (node.kind != Node::Kind::String) refuse_value(node, path, "a name", suggest_name("", names));
  const auto found = std::ranges::find(names, native_name(node.text), fold_name);
  if (found == names.end()) {
    throw InputError(fmt::format("{} cannot be {}", path, excerpt(node.text)),
                     suggest_name(node.text, names), node.location());
  }
  return found - names.begin();
}

Node encode(bool value) { return {.kind = Node::Kind::Boolean, .integer = value ? 1 : 0}; }
Node encode(std::int32_t value) { return encode(std::int64_t{value}); }
Node encode(std::int64_t value) { return {.kind = Node::Kind::Integer, .integer = value}; }
Node encode(double value) { return {.kind = Node::Kind::Real, .real = value}; }
Node encode(const std::string& value) { return {.kind = Node::Kind::String, .text = value}; }

Node encode(std::uint64_t value) {
  Node node = encode(static_cast<std::int64_t>(value));
  if (node.integer < 0) node.kind = Node::Kind::Unsigned;
  return node;
}

Node encode(float value) {
  // The float's own shortest digits, so that 0.1F is written 0.1 and not 0.10000000149011612.
  std::array<char, 32> digits{};
  double shortest = value;
  std::from_chars(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr, shortest);
  return encode(static_cast<float>(shortest) == value ? shortest : double{value});
}

}  // namespace shardsim::sim
