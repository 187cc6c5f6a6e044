#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardsim {

/// A user's text in double quotes, for a message: control characters are escaped, and a long text
/// is cut short.
[[nodiscard]] std::string excerpt(std::string_view text);

struct Character {
  char32_t code = 0;
  std::size_t size_bytes = 1;
  bool is_valid = false;      ///< If not, it is one byte that starts no UTF-8 character.
  bool is_printable = false;  ///< No control character, line separator or direction override.
};

/// Requires that `text` is not empty.
[[nodiscard]] Character first_character(std::string_view text);

/// The text with each unprintable character written as \uXXXX, which TOML and JSON read back.
[[nodiscard]] std::string escape_controls(std::string_view text);

/// What nlohmann-json's message says went wrong, without its code and position.
[[nodiscard]] std::string json_error_cause(std::string_view message);

[[nodiscard]] std::string lower_case(std::string_view text);

/// A name in lower case, without spaces, dots, hyphens or underscores, so that "User ID" matches
/// "userId".
[[nodiscard]] std::string fold_name(std::string_view name);

/// Without the spaces, tabs and no-break spaces at either end.
[[nodiscard]] std::string_view trim_blanks(std::string_view text);

/// The 64-bit pattern of a decimal integer from -2^63 to 2^64 - 1.
[[nodiscard]] std::optional<std::int64_t> parse_id(std::string_view text);

}  // namespace shardsim
