#include "shardsim/data/cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>

#include "shardsim/core/hash.h"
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

/// An integer written as 1.2340E+03, if none of its digits is made up. Past 2^53, the double that
/// was printed had lost some already.
std::optional<std::int64_t> parse_scientific_integer(std::string_view cell) {
  const std::size_t plus = cell.find('+', 1);
  if (plus == std::string_view::npos) return std::nullopt;
  const std::optional<double> value = parse_number_cell(cell);
  const std::size_t point = std::min(cell.find_first_of(".,"), plus - 2);
  const auto fraction_digits = static_cast<std::int64_t>(plus - 2 - point);
  if (!value || *value != std::trunc(*value) || std::abs(*value) > 0x1p53 ||
      parse_id(cell.substr(plus)).value_or(INT64_MAX) > fraction_digits) {
    return std::nullopt;
  }
  return static_cast<std::int64_t>(*value);
}

/// Removes a quoted item from the front of `text`. Nothing, if its quote is never closed.
std::optional<std::string> take_quoted_item(std::string_view& text) {
  std::string item;
  for (std::size_t i = 1; i < text.size(); ++i) {
    if (text[i] == text[0]) {
      text.remove_prefix(i + 1);
      return std::string(trim_blanks(item));
    }
    const bool is_escape =
        text[i] == '\\' && i + 1 < text.size() && (text[i + 1] == text[0] || text[i + 1] == '\\');
    item += text[is_escape ? ++i : i];
  }
  return std::nullopt;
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

bool is_number_cell(std::string_view cell) { return parse_number_cell(cell).has_value(); }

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
  return plus != std::string_view::npos && plus > 0 && parse_number_cell(cell) &&
         !parse_scientific_integer(cell);
}

std::optional<std::int64_t> parse_integer_cell(std::string_view cell) {
  if (const auto scientific = parse_scientific_integer(cell)) return scientific;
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

bool is_long_hex_cell(std::string_view cell) { return cell.size() > 4 && parse_hex_cell(cell); }

std::int64_t id_of_text(std::string_view cell) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  std::string text(cell);
  for (std::size_t at = 0; (at = text.find(kNoBreakSpace, at)) != std::string::npos;) {
    text.replace(at, kNoBreakSpace.size(), " ");
  }
  return static_cast<std::int64_t>(hash_text(text));
}

bool has_separate_accents(std::string_view cell) {
  // U+0300 to U+033F, in UTF-8.
  return cell.find('\xCC') != std::string_view::npos;
}

bool is_list_cell(std::string_view cell) {
  // "[a] and [b]" is text.
  return cell.starts_with('[') && cell.ends_with(']') &&
         (cell.find(']') + 1 == cell.size() || cell.find_first_of("[{\"'", 1) < cell.find(']'));
}

std::optional<std::vector<std::string>> parse_list_cell(std::string_view cell) {
  constexpr std::string_view kGaps = ", \t\n";
  std::string_view rest = cell.substr(1, cell.size() - 2);
  // NumPy parts numbers with spaces alone. In other text, a space is part of the item.
  const bool spaces_part =
      rest.find_first_not_of("0123456789+-.ena \t\n") == std::string_view::npos;
  std::vector<std::string> items;
  while (true) {
    rest.remove_prefix(std::min(rest.find_first_not_of(kGaps), rest.size()));
    if (rest.empty()) return items;
    if (rest[0] == '"' || rest[0] == '\'') {
      if (auto item = take_quoted_item(rest)) {
        if (!item->empty()) items.push_back(std::move(*item));
        continue;
      }
    }
    const std::string_view bare = rest.substr(0, rest.find_first_of(spaces_part ? kGaps : ","));
    rest.remove_prefix(bare.size());
    std::string_view item = trim_blanks(bare);
    if (item.starts_with('[') || item.starts_with('{') || item.starts_with("...")) {
      return std::nullopt;
    }
    // NumPy prints a whole number as "12." or "np.int64(12)".
    if (item.starts_with("np.") && item.ends_with(')')) {
      item = item.substr(item.find('(') + 1);
      item.remove_suffix(1);
    }
    if (spaces_part && item.ends_with('.')) item.remove_suffix(1);
    if (!is_missing_cell(item)) items.emplace_back(item);
  }
}

std::optional<float> parse_label_cell(std::string_view cell) {
  const std::optional<double> number = parse_number_cell(cell);
  const std::string word = lower_case(cell);
  if (number == 1.0 || word == "true" || word == "yes") return 1.0F;
  if (number == 0.0 || number == -1.0 || word == "false" || word == "no") return 0.0F;
  return std::nullopt;
}

}  // namespace shardsim
