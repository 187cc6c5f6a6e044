#include "shardsim/data/cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>

#include "shardsim/data/text.h"

namespace shardsim {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";

/// Typesetting turns a minus sign into U+2212.
std::string with_plain_minus(std::string_view cell) {
  constexpr std::string_view kMinus = "\xE2\x88\x92";
  return cell.starts_with(kMinus) ? "-" + std::string(cell.substr(kMinus.size()))
                                  : std::string(cell);
}

bool is_zero_fraction(std::string_view text) {
  return text.size() > 1 && (text[0] == '.' || text[0] == ',') &&
         text.find_first_not_of('0', 1) == std::string_view::npos;
}

}  // namespace

bool is_missing_cell(std::string_view cell) {
  static constexpr std::array<std::string_view, 9> kWords = {"",     "na",   "n/a", "#n/a", "nan",
                                                             "null", "none", "\\n", "<na>"};
  return cell.size() <= 4 && std::ranges::find(kWords, lower_case(cell)) != kWords.end();
}

std::optional<double> parse_number_cell(std::string_view cell) {
  if (cell.starts_with('+')) cell.remove_prefix(1);
  std::string text = with_plain_minus(cell);
  std::ranges::replace(text, ',', '.');
  double value = 0;
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

bool has_grouped_digits(std::string_view cell, bool points_group) {
  if (cell.starts_with('-')) cell.remove_prefix(1);
  const std::size_t lead = cell.find_first_not_of(kDecimalDigits);
  if (lead == 0 || lead > 3 || cell[0] == '0') return false;
  cell.remove_prefix(lead);
  for (const std::string_view mark : {",", ".", " ", "'", "\xC2\xA0", "\xE2\x80\xAF"}) {
    std::string_view rest = cell;
    int groups = 0;
    for (; rest.starts_with(mark); ++groups) {
      const std::string_view digits = rest.substr(mark.size());
      if (std::min(digits.find_first_not_of(kDecimalDigits), digits.size()) != 3) break;
      rest = digits.substr(3);
    }
    // With points, an IP address would look grouped too.
    const bool groups_by_mark = groups > 0 && (mark != "." || (points_group && groups != 3));
    if (groups_by_mark && (rest.empty() || (is_zero_fraction(rest) && !rest.starts_with(mark)))) {
      return true;
    }
  }
  return false;
}

bool has_lost_digits(std::string_view cell) {
  const std::size_t plus = cell.find('+');
  return plus != std::string_view::npos && plus > 0 && parse_number_cell(cell);
}

std::optional<std::int64_t> parse_integer_cell(std::string_view cell) {
  const std::size_t point = std::min(cell.find_first_of(".,"), cell.size());
  if (point < cell.size() && !is_zero_fraction(cell.substr(point))) return std::nullopt;
  return parse_id(with_plain_minus(cell.substr(0, point)));
}

std::optional<std::int64_t> parse_hex_cell(std::string_view cell) {
  std::uint64_t value = 0;
  const char* const end = cell.data() + cell.size();
  const auto result = std::from_chars(cell.data(), end, value, 16);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return static_cast<std::int64_t>(value);
}

std::optional<float> parse_label_cell(std::string_view cell) {
  const std::optional<double> number = parse_number_cell(cell);
  const std::string word = lower_case(cell);
  if (number == 1.0 || word == "true" || word == "yes") return 1.0F;
  if (number == 0.0 || number == -1.0 || word == "false" || word == "no") return 0.0F;
  return std::nullopt;
}

}  // namespace shardsim
