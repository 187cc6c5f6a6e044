#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// What the text of one cell means.
namespace shardsim {

/// Empty, or a word that exporters write for no value, such as NA, NaN or null.
[[nodiscard]] bool is_missing_cell(std::string_view cell);

/// A finite number, with a decimal point or a decimal comma.
[[nodiscard]] std::optional<double> parse_number_cell(std::string_view cell);

/// Whether the cell reads as one number with its digits grouped in thousands, as "1,234" does. A
/// point counts as a grouping mark only if `points_group`.
[[nodiscard]] bool has_grouped_digits(std::string_view cell, bool points_group);

/// Whether the cell is a number that a spreadsheet has shortened, as "1.23457E+18" is.
[[nodiscard]] bool has_lost_digits(std::string_view cell);

/// An integer's 64-bit pattern, also when written as "12.0".
[[nodiscard]] std::optional<std::int64_t> parse_integer_cell(std::string_view cell);

/// Up to 16 hexadecimal digits.
[[nodiscard]] std::optional<std::int64_t> parse_hex_cell(std::string_view cell);

/// 1 for 1, true or yes; 0 for 0, -1, false or no.
[[nodiscard]] std::optional<float> parse_label_cell(std::string_view cell);

}  // namespace shardsim
