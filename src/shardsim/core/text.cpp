#include "shardsim/core/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "shardsim/core/index.h"

namespace shardsim {
namespace {

bool is_continuation_byte(char c) { return (static_cast<unsigned char>(c) & 0xC0U) == 0x80; }

bool is_printable_code(char32_t code) {
  constexpr std::array<Range, 5> kUnprintableCodes = {
      {{0, 0x20}, {0x7F, 0xA0}, {0x200E, 0x2010}, {0x2028, 0x202F}, {0x2066, 0x206A}}};
  return std::ranges::none_of(kUnprintableCodes, [&](Range range) { return range.contains(code); });
}

}  // namespace

std::string excerpt(std::string_view text) {
  constexpr std::size_t kMaxBytes = 80;
  if (text.size() <= kMaxBytes) return '"' + escape_controls(text) + '"';
  std::size_t end = kMaxBytes;
  while (end > 0 && is_continuation_byte(text[end])) --end;
  return '"' + escape_controls(text.substr(0, end)) + "...\"";
}

Character first_character(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeastCodeOfSize = {0, 0, 0x80, 0x800, 0x10000};
  constexpr Range kSurrogateCodes = {0xD800, 0xE000};
  const auto lead = static_cast<unsigned char>(text.front());
  const auto size = static_cast<std::size_t>(std::countl_one(lead));
  if (size == 0) return {lead, 1, true, is_printable_code(lead)};
  if (size == 1 || size > 4 || size > text.size()) return {};
  char32_t code = lead & (0x7FU >> size);
  for (std::size_t i = 1; i < size; ++i) {
    if (!is_continuation_byte(text[i])) return {};
    code = code << 6U | (static_cast<unsigned char>(text[i]) & 0x3FU);
  }
  if (code < kLeastCodeOfSize[size] || code > 0x10FFFF || kSurrogateCodes.contains(code)) return {};
  return {code, size, true, is_printable_code(code)};
}

std::string escape_controls(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const Character character = first_character(text);
    if (character.is_valid && !character.is_printable) {
      escaped += fmt::format("\\u{:04x}", static_cast<std::uint32_t>(character.code));
    } else {
      escaped += text.substr(0, character.size_bytes);
    }
    text.remove_prefix(character.size_bytes);
  }
  return escaped;
}

std::string json_error_cause(std::string_view message) {
  constexpr std::size_t kMaxLength = 200;
  const std::size_t colon = message.find(": ");
  message.remove_prefix((colon == std::string_view::npos ? message.find("] ") : colon) + 2);
  return escape_controls(message.substr(0, kMaxLength));
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string fold_name(std::string_view name) {
  std::string folded = lower_case(trim_blanks(name));
  std::erase_if(folded, [](char c) { return c == '_' || c == '-' || c == ' ' || c == '.'; });
  return folded;
}

std::string_view trim_blanks(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  while (true) {
    if (text.starts_with(' ') || text.starts_with('\t')) {
      text.remove_prefix(1);
    } else if (text.ends_with(' ') || text.ends_with('\t')) {
      text.remove_suffix(1);
    } else if (text.starts_with(kNoBreakSpace)) {
      text.remove_prefix(kNoBreakSpace.size());
    } else if (text.ends_with(kNoBreakSpace)) {
      text.remove_suffix(kNoBreakSpace.size());
    } else {
      return text;
    }
  }
}

std::optional<std::int64_t> parse_id(std::string_view text) {
  const bool negative = text.starts_with('-');
  if (negative || text.starts_with('+')) text.remove_prefix(1);
  std::uint64_t magnitude = 0;
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, magnitude);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  if (negative && magnitude > std::uint64_t{1} << 63U) return std::nullopt;
  return static_cast<std::int64_t>(negative ? 0 - magnitude : magnitude);
}

namespace {

// Hangul, CJK, full-width forms and emoji. wcwidth would need a locale, which reports must not.
constexpr std::array<Range, 7> kDoubleWidthCodes = {{{0x1100, 0x1160},
                                                     {0x2E80, 0xA4D0},
                                                     {0xAC00, 0xD7A4},
                                                     {0xF900, 0xFB00},
                                                     {0xFF00, 0xFF61},
                                                     {0x1F300, 0x1FB00},
                                                     {0x20000, 0x40000}}};
constexpr Range kCombiningCodes = {0x300, 0x370};

bool is_double_width(char32_t code) {
  return std::ranges::any_of(kDoubleWidthCodes, [&](Range range) { return range.contains(code); });
}

std::string replace_each(std::string_view text, char from, std::string_view to) {
  std::string result;
  for (const char c : text) result += c == from ? to : std::string_view(&c, 1);
  return result;
}

std::string shell_word(std::string_view word) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string_view::npos) {
    return std::string(word);
  }
  if (printable(word) == word) return "'" + replace_each(word, '\'', "'\\''") + "'";
  return "$'" + printable(replace_each(replace_each(word, '\\', "\\\\"), '\'', "\\'")) + "'";
}

// Removes the text before the first `separator`, and the separator, and returns the former.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Character character = first_character(text);
    for (const char byte : text.substr(0, character.size_bytes)) {
      result += character.is_printable ? std::string(1, byte)
                                       : fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    }
    text.remove_prefix(character.size_bytes);
  }
  return result;
}

std::int64_t display_width(std::string_view text) {
  std::int64_t width = 0;
  while (!text.empty()) {
    const Character character = first_character(text);
    if (!kCombiningCodes.contains(character.code)) {
      width += is_double_width(character.code) ? 2 : 1;
    }
    text.remove_prefix(character.size_bytes);
  }
  return width;
}

std::vector<std::string> wrapped(std::string_view text, std::int64_t width) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    std::string_view paragraph = take_until(text, '\n');
    lines.push_back(printable(take_until(paragraph, ' ')));
    while (!paragraph.empty()) {
      const std::string word = printable(take_until(paragraph, ' '));
      if (display_width(lines.back()) + 1 + display_width(word) > width) {
        lines.push_back(word);
      } else {
        lines.back() += " " + word;
      }
    }
  }
  return lines;
}

std::string shell_command(std::string_view program, std::span<const std::string> arguments) {
  std::string command = shell_word(program);
  for (const std::string& argument : arguments) command += " " + shell_word(argument);
  return command;
}

std::string joined(std::span<const std::string> pieces, std::string_view separator) {
  std::string text;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (i > 0) text += separator;
    text += pieces[i];
  }
  return text;
}

std::string as_ranges(std::vector<std::int32_t> values, std::string_view comma) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < values.size();) {
    std::size_t last = first;
    while (last + 1 < values.size() && values[last + 1] - 1 == values[last]) ++last;
    runs.push_back(std::to_string(values[first]));
    if (last > first) {
      runs.back() += fmt::format("{}{}", last > first + 1 ? ".." : comma, values[last]);
    }
    first = last + 1;
  }
  return joined(runs, comma);
}

std::string with_commas(std::int64_t count) {
  std::string digits = std::to_string(count);
  const std::int64_t first_digit = count < 0 ? 1 : 0;
  for (std::int64_t at = count_of(digits) - 3; at > first_digit; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string as_bytes(std::int64_t bytes) {
  constexpr std::array<std::string_view, 6> kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

std::string as_duration(double seconds) {
  if (seconds >= 1) return fmt::format("{:.1f} s", seconds);
  if (seconds >= 1e-3) return fmt::format("{:.1f} ms", seconds * 1e3);
  return fmt::format("{:.1f} us", seconds * 1e6);
}

std::string as_digest(std::uint64_t digest) { return fmt::format("{:016x}", digest); }

}  // namespace shardsim
