#include "shardsim/readers/cells.h"

#include <fmt/chrono.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ctime>
#include <memory>

#include "shardsim/core/hash.h"
#include "shardsim/core/text.h"

namespace shardsim::sim::readers {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";

/// Typesetting turns a minus sign into U+2212, and East Asian keyboards type digits from U+FF10.
std::string with_ascii_digits(std::string_view cell) {
  std::string text = replaced(std::string(cell), "\xE2\x88\x92", "-");
  for (char digit = 0; digit < 10 && text.find('\xEF') != text.npos; ++digit) {
    text = replaced(text, std::string("\xEF\xBC") + static_cast<char>(0x90 + digit),
                    kDecimalDigits.substr(digit, 1));
  }
  return text;
}

bool is_zero_fraction(std::string_view text) {
  return text.size() > 1 && (text[0] == '.' || text[0] == ',') &&
         text.find_first_not_of('0', 1) == text.npos;
}

/// An integer written as 1.2340E+03, if none of its digits is made up. From 2^53, the double that
/// was printed may have lost some already.
std::optional<std::int64_t> parse_scientific_integer(std::string_view cell) {
  const std::size_t plus = cell.find('+', 1);
  const std::optional<double> value = plus == cell.npos ? std::nullopt : parse_number_cell(cell);
  if (!value || *value != std::trunc(*value) || std::abs(*value) >= 0x1p53) return std::nullopt;
  const auto fraction_digits =
      static_cast<std::int64_t>(plus - 2 - std::min(cell.find_first_of(".,"), plus - 2));
  if (parse_id(cell.substr(plus)).value_or(INT64_MAX) > fraction_digits) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

/// Day and month by number before the year, with slashes, could be either way round.
std::optional<SampleTime> parse_date(const std::string& cell) {
  std::tm time{};
  const char* rest = cell.c_str();
  const auto take = [&](std::initializer_list<const char*> formats) {
    return std::ranges::any_of(formats, [&](const char* format) {
      std::tm read = time;
      const char* const end = ::strptime(rest, format, &read);
      if (end == nullptr || read.tm_year < 1000 - 1900) return false;
      rest = end;
      time = read;
      return true;
    });
  };
  if (!take({"%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y"}))
    return std::nullopt;
  const int day = time.tm_mday;
  if (std::tm date = time; ::timegm(&date), date.tm_mday != day) return std::nullopt;
  std::int64_t billionths = 0;
  if (take({" %I:%M:%S %p", " %I:%M %p", "T%T", "T%R", " %T", " %R"}) &&
      (*rest == '.' || *rest == ',')) {
    for (std::int64_t unit = 100'000'000; is_digit(*++rest); unit /= 10)
      billionths += unit * (*rest - '0');
  }
  take({" UTC", " %z"});
  const std::int64_t ahead = time.tm_gmtoff;
  return *rest == '\0' ? std::optional(SampleTime(::timegm(&time) - ahead, billionths))
                       : std::nullopt;
}

/// Appends the first character of a string as JSON or Python spells it, and returns its length
/// there.
std::size_t append_unescaped(std::string_view text, std::string& out) {
  const auto code_at = [&](std::size_t at, std::string_view mark, std::size_t digits) {
    const bool is_there = text.size() >= at + 2 + digits && text.substr(at, 2) == mark;
    return is_there ? parse_hex_cell(text.substr(at + 2, digits)) : std::nullopt;
  };
  const bool is_escape = text.size() > 1 && text[0] == '\\';
  const std::size_t named = is_escape ? std::string_view("nt\\'\"").find(text[1]) : text.npos;
  std::size_t size = code_at(0, "\\x", 2) ? 4 : 6;
  std::optional<std::int64_t> code = size == 4 ? code_at(0, "\\x", 2) : code_at(0, "\\u", 4);
  if (!code) {
    out += named == text.npos ? text[0] : "\n\t\\'\""[named];
    return named == text.npos ? 1 : 2;
  }
  if (const auto low = code_at(6, "\\u", 4); *code >> 10 == 0x36 && low && *low >> 10 == 0x37) {
    code = 0x10000 + ((*code - 0xD800) << 10) + (*low - 0xDC00);
    size = 12;
  }
  std::array<utf8proc_uint8_t, 4> bytes{};
  out.append(bytes.data(),
             bytes.data() + utf8proc_encode_char(static_cast<std::int32_t>(*code), bytes.data()));
  return size;
}

}  // namespace

bool has_letter(std::string_view text) {
  return std::ranges::any_of(with_ascii_digits(text),
                             [](unsigned char c) { return c >= 0xC3 || std::isalpha(c) != 0; });
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  std::size_t at = text.find(from);
  if (at == text.npos) return text;
  std::string result;
  std::size_t done = 0;
  for (; at != text.npos; done = at + from.size(), at = text.find(from, done))
    result.append(text, done, at - done).append(to);
  return result.append(text, done);
}

std::vector<std::string_view> split_at(std::string_view text, std::string_view marks) {
  std::vector<std::string_view> pieces;
  for (std::size_t at = 0; (at = text.find_first_not_of(marks, at)) != text.npos;
       at += pieces.back().size()) {
    pieces.push_back(text.substr(at, text.find_first_of(marks, at) - at));
  }
  return pieces;
}

std::string_view bare_cell(std::string_view cell) {
  cell = trim_blanks(cell);
  const bool is_quoted = cell.starts_with('\'') && cell.find('\'', 1) == cell.size() - 1;
  return is_quoted ? trim_blanks(cell.substr(1, cell.size() - 2)) : cell;
}

bool is_missing_cell(std::string_view cell) {
  static constexpr std::array<std::string_view, 9> kWords = {"",     "na",   "n/a", "#n/a", "nan",
                                                             "null", "none", "\\n", "<na>"};
  return cell.size() <= 4 && std::ranges::find(kWords, lower_case(cell)) != kWords.end();
}

bool holds_words(const std::vector<std::string>& cells) {
  std::int64_t lead = 0;
  for (const std::string& cell : cells) {
    if (is_missing_cell(cell)) continue;
    const bool is_value = is_number_cell(cell) || inside_of_list(cell) || iso_date_of(cell);
    lead += has_letter(cell) && !is_value ? 1 : -1;
  }
  return lead >= 0 && !std::ranges::all_of(cells, is_missing_cell);
}

std::optional<double> parse_number_cell(std::string_view cell) {
  if (cell.starts_with('+')) cell.remove_prefix(1);
  std::string text = with_ascii_digits(cell);
  std::ranges::replace(text, ',', '.');
  double value = 0;
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

bool is_number_cell(std::string_view cell) { return parse_number_cell(cell).has_value(); }

std::optional<double> parse_truth_cell(std::string_view cell) {
  const std::string word = lower_case(cell);
  if (word == "true" || word == "yes") return 1;
  return word == "false" || word == "no" ? 0 : parse_number_cell(cell);
}

bool has_grouped_digits(std::string_view typed, bool points_group) {
  const std::string text = with_ascii_digits(typed);
  std::string_view cell = text;
  if (cell.starts_with('-')) cell.remove_prefix(1);
  const std::size_t lead = cell.find_first_not_of(kDecimalDigits);
  if (lead == 0 || lead > 3 || cell[0] == '0') return false;
  for (const std::string_view mark : {",", ".", " ", "'", "\xC2\xA0", "\xE2\x80\xAF"}) {
    std::string_view rest = cell.substr(lead);
    int groups = 0;
    for (; rest.starts_with(mark); ++groups) {
      const std::string_view digits = rest.substr(mark.size());
      if (std::min(digits.find_first_not_of(kDecimalDigits), digits.size()) != 3) break;
      rest = digits.substr(3);
    }
    // With points, an IP address would look grouped too.
    if (groups == 0 || (mark == "." && (!points_group || groups == 3))) continue;
    if (rest.empty() || (is_zero_fraction(rest) && !rest.starts_with(mark))) return true;
  }
  return false;
}

bool has_lost_digits(std::string_view cell) {
  return cell.find('+', 1) != cell.npos && parse_number_cell(cell) &&
         !parse_scientific_integer(cell);
}

std::optional<std::int64_t> parse_integer_cell(std::string_view cell) {
  if (const auto scientific = parse_scientific_integer(cell)) return scientific;
  const std::size_t point = std::min(cell.find_first_of(".,"), cell.size());
  if (point < cell.size() && !is_zero_fraction(cell.substr(point))) return std::nullopt;
  return parse_id(with_ascii_digits(cell.substr(0, point)));
}

std::optional<std::int64_t> parse_hex_cell(std::string_view cell) {
  std::uint64_t value = 0;
  const char* const end = cell.data() + cell.size();
  const auto result = std::from_chars(cell.data(), end, value, 16);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return static_cast<std::int64_t>(value);
}

std::int64_t id_of_text(std::string_view cell) {
  utf8proc_uint8_t* composed = nullptr;
  const bool is_ascii = std::ranges::all_of(cell, [](unsigned char c) { return c < 0x80; });
  const auto size = is_ascii ? -1
                             : utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(cell.data()),
                                            std::ssize(cell), &composed, UTF8PROC_COMPOSE);
  const std::unique_ptr<void, void (*)(void*)> owner(composed, std::free);
  // A binary column need not hold UTF-8.
  if (size < 0) return static_cast<std::int64_t>(hash_text(cell));
  return static_cast<std::int64_t>(
      hash_text(replaced({composed, composed + size}, "\xC2\xA0", " ")));
}

std::optional<SampleTime> parse_time_cell(std::string_view cell) {
  if (has_lost_digits(cell)) return std::nullopt;
  if (const auto whole = parse_integer_cell(cell)) {
    // A pattern from 2^63 up would sort before all others.
    if (*whole < 0 && !cell.starts_with('-')) return std::nullopt;
    return SampleTime(*whole, 0);
  }
  if (const auto number = parse_number_cell(cell); number && std::abs(*number) < 0x1p62) {
    const double whole = std::floor(*number);
    return SampleTime(std::llround(whole), std::llround((*number - whole) * 1e9));
  }
  return parse_date(std::string(cell));
}

std::optional<std::string> iso_date_of(std::string_view cell) {
  // Most text is no date, and its first mark shows that sooner than trying each format.
  const std::size_t mark = cell.substr(0, 10).find_first_of("-/. ");
  if (mark == cell.npos || mark + 1 == cell.size() ||
      (is_digit(cell[0]) ? mark > 4 : !is_digit(cell[mark + 1]))) {
    return std::nullopt;
  }
  const std::optional<SampleTime> time = parse_date(std::string(cell));
  if (!time) return std::nullopt;
  std::string text = fmt::format("{:%Y-%m-%d %T}.{:09}", fmt::gmtime(time->first), time->second);
  text.resize(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return replaced(text, " 00:00:00", time->second == 0 ? "" : " 00:00:00");
}

bool is_date_of_unknown_order(std::string_view cell) {
  if (cell.substr(0, 3).find_first_of("/-") == cell.npos) return false;
  const std::string date(cell.substr(0, cell.find(' ')));
  return std::ranges::any_of(
      std::array{"%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"}, [&](const char* format) {
        std::tm time{};
        const char* const end = ::strptime(date.c_str(), format, &time);
        // Spreadsheets shorten the year only after a slash.
        return end != nullptr && *end == '\0' &&
               ((time.tm_year >= 0 && time.tm_year < 200) || date.rfind('/') == date.size() - 3);
      });
}

std::optional<std::string_view> inside_of_list(std::string_view cell) {
  const std::size_t open = cell.find_first_of("[{(");
  if (open == cell.npos || cell.back() != "]})"[std::string_view("[{(").find(cell[open])])
    return std::nullopt;
  const std::string_view inside = trim_blanks(cell.substr(open + 1, cell.size() - open - 2));
  if (cell[open] != '(') {
    // "[a] and [b]" is text.
    const bool is_one = open == 0 && inside.find(cell.back()) >= inside.find_first_of("[{\"'");
    return is_one ? std::optional(inside) : std::nullopt;
  }
  for (const std::string_view name :
       {"", "c", "set", "array", "tensor", "WrappedArray", "ArraySeq"}) {
    // "(no genres listed)" is text, and "(2)" is how accountants write -2.
    const bool is_tuple =
        inside.empty() || (!has_letter(inside.substr(0, 1)) && inside.find(',') != inside.npos);
    if (cell.substr(0, open) != name || (name.empty() && !is_tuple)) continue;
    return inside_of_list(inside).value_or(inside);
  }
  return std::nullopt;
}

std::optional<std::vector<std::string>> split_items(std::string_view text,
                                                    std::string_view separator) {
  std::vector<std::string> items;
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
    if (text.empty()) return items;
    if (text.starts_with(separator)) {
      text.remove_prefix(separator.size());
      continue;
    }
    std::string quoted;
    std::size_t end = 1;
    const bool opens_quote = text[0] == '"' || text[0] == '\'';
    while (opens_quote && end < text.size() && text[end] != text[0])
      end += append_unescaped(text.substr(end), quoted);
    if (opens_quote && end < text.size()) {
      items.emplace_back(trim_blanks(quoted));
      text.remove_prefix(end + 1);
      if (text.starts_with(':')) return std::nullopt;
      continue;
    }
    // NumPy parts numbers with spaces and line breaks alone, and prints "12." or "np.int64(12)".
    end = std::min(separator == " " ? text.find_first_of(" \t\n") : text.find(separator),
                   text.size());
    std::string_view item = trim_blanks(text.substr(0, end));
    text.remove_prefix(end);
    if (item.starts_with('[') || item.starts_with('{') || item.starts_with("...") ||
        (item.starts_with('(') && item.find(')') == item.npos)) {
      return std::nullopt;
    }
    if (item.starts_with("np.") && item.ends_with(')'))
      item = bare_cell(item.substr(0, item.size() - 1).substr(item.find('(') + 1));
    if (item.ends_with('.') && is_number_cell(item)) item.remove_suffix(1);
    items.emplace_back(is_missing_cell(item) ? "" : item);
  }
}

}  // namespace shardsim::sim::readers
