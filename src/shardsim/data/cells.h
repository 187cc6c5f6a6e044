#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What the text of one cell means.
namespace shardsim {

/// Stands for a JSON object, whose keys are columns of their own.
inline constexpr std::string_view kObjectCell = "{...}";

/// Empty, or a word that exporters write for no value, such as NA, NaN or null.
[[nodiscard]] bool is_missing_cell(std::string_view cell);

/// A finite number, with a decimal point or a decimal comma.
[[nodiscard]] std::optional<double> parse_number_cell(std::string_view cell);
[[nodiscard]] bool is_number_cell(std::string_view cell);

/// Whether the cell reads as one number with its digits grouped in thousands, as "1,234" does. A
/// point counts as a grouping mark only if `points_group`.
[[nodiscard]] bool has_grouped_digits(std::string_view cell, bool points_group);

/// Whether the cell is a number that a spreadsheet has shortened, as "1.23457E+18" is.
[[nodiscard]] bool has_lost_digits(std::string_view cell);

/// An integer's 64-bit pattern, also when written as "12.0" or "1.20E+01".
[[nodiscard]] std::optional<std::int64_t> parse_integer_cell(std::string_view cell);

/// Up to 16 hexadecimal digits.
[[nodiscard]] std::optional<std::int64_t> parse_hex_cell(std::string_view cell);
/// Short names such as "C1" and "face" are hexadecimal too, and so is any small count.
[[nodiscard]] bool is_long_hex_cell(std::string_view cell);

/// The hash of the text, in which a no-break space is a space.
[[nodiscard]] std::int64_t id_of_text(std::string_view cell);

/// Whether an accent is a character of its own, so that the same word has another spelling.
[[nodiscard]] bool has_separate_accents(std::string_view cell);

/// Whether the cell is in brackets, as a bag is.
[[nodiscard]] bool is_list_cell(std::string_view cell);

/// The items of a list as JSON, Python, NumPy or Spark print it, without quotes and without nulls.
/// Nothing if it holds lists or objects, or was cut short with "...".
[[nodiscard]] std::optional<std::vector<std::string>> parse_list_cell(std::string_view cell);

/// 1 for 1, true or yes; 0 for 0, -1, false or no.
[[nodiscard]] std::optional<float> parse_label_cell(std::string_view cell);

}  // namespace shardsim
