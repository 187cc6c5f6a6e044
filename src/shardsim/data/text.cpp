#include "shardsim/data/text.h"

#include <charconv>

namespace shardsim {
namespace {

bool is_continuation_byte(char c) { return (static_cast<unsigned char>(c) & 0xC0U) == 0x80; }

}  // namespace

std::string excerpt(std::string_view text) {
  constexpr std::size_t kMaxBytes = 80;
  if (text.size() <= kMaxBytes) return '"' + escape_controls(text) + '"';
  std::size_t end = kMaxBytes;
  while (end > 0 && is_continuation_byte(text[end])) --end;
  return '"' + escape_controls(text.substr(0, end)) + "...\"";
}

std::string escape_controls(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string escaped;
  for (std::size_t i = 0; i < text.size(); ++i) {
    auto code = static_cast<unsigned char>(text[i]);
    // Terminals also obey U+0080 to U+009F, which UTF-8 writes as C2 80 to C2 9F.
    const bool is_c1 = code == 0xC2 && i + 1 < text.size() &&
                       (static_cast<unsigned char>(text[i + 1]) & 0xE0U) == 0x80;
    if (is_c1) code = static_cast<unsigned char>(text[++i]);
    if (is_c1 || code < 0x20 || code == 0x7F) {
      escaped += {'\\', 'u', '0', '0', kDigits[code / 16], kDigits[code % 16]};
    } else {
      escaped += text[i];
    }
  }
  return escaped;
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
