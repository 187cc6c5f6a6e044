#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Small pieces of text that reports and messages share.
namespace shardsim::sim {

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

}  // namespace shardsim::sim
