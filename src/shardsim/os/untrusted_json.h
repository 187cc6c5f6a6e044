#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "shardsim/os/format_error.h"

// For the source files that parse a checkpoint's JSON. Everything here throws FormatError.
namespace shardsim::io {

/// Refuses nesting deep enough to overflow the stack of whatever walks the result.
inline nlohmann::json parse_json_object(std::string_view text) {
  constexpr int kMaxDepth = 16;
  std::int64_t depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && (text[i] == '[' || text[i] == '{')) {
      require_format(++depth <= kMaxDepth, "its JSON is nested too deeply");
    } else if (!quoted && (text[i] == ']' || text[i] == '}')) {
      --depth;
    }
  }
  nlohmann::json json = nlohmann::json::parse(text, nullptr, false);
  require_format(json.is_object(), "its JSON is malformed or cut short");
  return json;
}

inline const nlohmann::json& member_of(const nlohmann::json& object, const char* key,
                                       nlohmann::json::value_t type) {
  const auto found = object.find(key);
  if (found == object.end() || found->type() != type) {
    throw FormatError(std::string("\"") + key + "\" is missing or of the wrong type");
  }
  return *found;
}

/// Small enough that a few can be added without overflow.
inline std::int64_t as_count(const nlohmann::json& value, std::uint64_t max = 1ULL << 61U) {
  require_format(value.is_number_unsigned() && value.get<std::uint64_t>() <= max,
                 "a size or count is out of range");
  return value.get<std::int64_t>();
}

inline std::string as_text(const nlohmann::json& value) {
  require_format(value.is_string(), "a name is not a string");
  return value.get<std::string>();
}

inline std::int64_t count_at(const nlohmann::json& object, const char* key) {
  return as_count(member_of(object, key, nlohmann::json::value_t::number_unsigned));
}

inline std::string text_at(const nlohmann::json& object, const char* key) {
  return as_text(member_of(object, key, nlohmann::json::value_t::string));
}

template <typename Convert>
auto list_at(const nlohmann::json& object, const char* key, Convert convert) {
  std::vector<decltype(convert(object))> values;
  for (const nlohmann::json& item : member_of(object, key, nlohmann::json::value_t::array)) {
    values.push_back(convert(item));
  }
  return values;
}

inline std::vector<std::int64_t> counts_at(const nlohmann::json& object, const char* key) {
  return list_at(object, key, [](const nlohmann::json& item) { return as_count(item, INT64_MAX); });
}

}  // namespace shardsim::io
