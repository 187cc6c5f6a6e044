#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

// For the source files that write JSON. No public header may include this one, or its users would
// need nlohmann-json.
namespace shardsim {

using Json = nlohmann::ordered_json;

/// One line of ASCII, without its newline. A byte that is not UTF-8 becomes U+FFFD.
inline std::string json_line(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <typename Value>
Json value_or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

template <typename Items, typename Convert>
Json array_of(const Items& items, Convert convert) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

/// Warnings, or things that went unchecked.
template <typename Notes>
Json notes_json(const Notes& notes) {
  return array_of(notes, [](const auto& note) -> Json {
    return {{"kind", note.kind}, {"message", note.message}, {"table", text_or_null(note.table)}};
  });
}

}  // namespace shardsim
