#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What the text of one cell means.
namespace shardsim::sim::readers {

[[nodiscard]] constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
[[nodiscard]] bool has_letter(std::string_view text);
[[nodiscard]] std::string replaced(std::string text, std::string_view from, std::string_view to);
/// The pieces between any of the marks, but for empty ones.
[[nodiscard]] std::vector<std::string_view> split_at(std::string_view text, std::string_view marks);

/// Without the blanks and the single quotes around it.
[[nodiscard]] std::string_view bare_cell(std::string_view cell);
/// Empty, or a word that exporters write for no value, such as NA, NaN or null.
[[nodiscard]] bool is_missing_cell(std::string_view cell);
/// Whether most of the cells are words, among which NA may be a country.
[[nodiscard]] bool holds_words(const std::vector<std::string>& cells);

/// A finite number, with a decimal point or a decimal comma.
[[nodiscard]] std::optional<double> parse_number_cell(std::string_view cell);
[[nodiscard]] bool is_number_cell(std::string_view cell);
/// A number, or 1 for true and yes, or 0 for false and no.
[[nodiscard]] std::optional<double> parse_truth_cell(std::string_view cell);
/// Whether the cell reads as one number with its digits grouped in thousands, as "1,234" does. A
/// point counts as a grouping mark only if `points_group`.
[[nodiscard]] bool has_grouped_digits(std::string_view typed, bool points_group);
/// Whether the cell is a number that a spreadsheet has shortened, as "1.23457E+18" is.
[[nodiscard]] bool has_lost_digits(std::string_view cell);
/// An integer's 64-bit pattern, also when written as "12.0" or "1.20E+01".
[[nodiscard]] std::optional<std::int64_t> parse_integer_cell(std::string_view cell);
[[nodiscard]] std::optional<std::int64_t> parse_hex_cell(std::string_view cell);
/// The hash of the text in Unicode's NFC, in which a no-break space is a space.
[[nodiscard]] std::int64_t id_of_text(std::string_view cell);

/// A whole number, and billionths to add to it. For a date, seconds since the Unix epoch.
using SampleTime = std::pair<std::int64_t, std::int64_t>;
/// A number, or a date with an optional time and zone. Without a zone it is taken as UTC.
[[nodiscard]] std::optional<SampleTime> parse_time_cell(std::string_view cell);
/// A date as "2024-01-31", followed by its time in UTC unless that is midnight.
[[nodiscard]] std::optional<std::string> iso_date_of(std::string_view cell);
/// Whether the cell is a date such as "01/02/2024", which countries read either way round.
[[nodiscard]] bool is_date_of_unknown_order(std::string_view cell);

/// What is between the brackets, if the cell is a list as JSON, Python, NumPy, R, Spark or Postgres
/// print one.
[[nodiscard]] std::optional<std::string_view> inside_of_list(std::string_view cell);
/// The items between separators, without their quotes; a null is empty. Nothing if there is a list
/// or an object among them, or "..." in place of some.
[[nodiscard]] std::optional<std::vector<std::string>> split_items(std::string_view text,
                                                                  std::string_view separator);

}  // namespace shardsim::sim::readers
