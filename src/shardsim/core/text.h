#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

/// `text` with each byte of a control character, a direction override or invalid UTF-8 as \xNN, so
/// that a user's name cannot move the cursor or forge a line.
[[nodiscard]] std::string printable(std::string_view text);

/// The terminal columns that printable text takes.
[[nodiscard]] std::int64_t display_width(std::string_view text);

/// Printable lines of at most `width` columns, broken at newlines and spaces. A longer word stays
/// whole.
[[nodiscard]] std::vector<std::string> wrapped(std::string_view text, std::int64_t width);

/// A printable command line from which a shell reads back exactly `program` and `arguments`.
[[nodiscard]] std::string shell_command(std::string_view program,
                                        std::span<const std::string> arguments);

[[nodiscard]] std::string joined(std::span<const std::string> pieces, std::string_view separator);

/// The distinct values, ascending, as --world spells them: "1..4,7,8".
[[nodiscard]] std::string as_ranges(std::vector<std::int32_t> values, std::string_view comma = ",");

/// "1,234,567".
[[nodiscard]] std::string with_commas(std::int64_t count);
/// "1 rank", "2 ranks".
[[nodiscard]] std::string counted(std::int64_t count, std::string_view noun);
/// "512 B", "1.5 GiB".
[[nodiscard]] std::string as_bytes(std::int64_t bytes);
/// "12.0 us", "3.4 s".
[[nodiscard]] std::string as_duration(double seconds);
/// Sixteen hexadecimal digits.
[[nodiscard]] std::string as_digest(std::uint64_t digest);

}  // namespace shardsim
