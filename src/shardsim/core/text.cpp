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

}  // namespace shardsim
