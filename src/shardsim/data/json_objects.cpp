#include "shardsim/data/json_objects.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardsim/data/cells.h"
#include "shardsim/data/text.h"

namespace shardsim {
namespace {

constexpr const char* kJsonLinesRemedy =
    R"(Write one object on each line, as in {"user": 7, "items": [1, 2]}.)";

bool is_json_comment(std::string_view text) {
  return text.starts_with('#') || text.starts_with("//") || text.starts_with("```");
}

/// Spells a number so that the rules for cells see whether its digits are all there.
std::string cell_of_real(double value, const std::string& text) {
  constexpr double kLastExactInteger = 0x1p53;
  const std::size_t exponent = text.find_first_of("eE");
  if (exponent == std::string::npos || value != std::trunc(value)) return text;
  if (std::abs(value) <= kLastExactInteger) return std::to_string(static_cast<std::int64_t>(value));
  return text[exponent + 1] == '+' ? text : std::string(text).insert(exponent + 1, "+");
}

std::string quoted_item(std::string_view text) {
  std::string item = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') item += '\\';
    item += c;
  }
  return item + '"';
}

/// Receives nlohmann's events, which unlike its documents keep every digit of a number.
class FieldCollector {
 public:
  FieldCollector(std::vector<JsonField>& fields, std::string_view text, const LineReader& lines,
                 std::int64_t first_line)
      : fields_(fields), text_(text), lines_(lines), first_line_(first_line) {}

  bool null() { return add(list_depth_ > 0 ? "null" : ""); }
  bool boolean(bool value) { return add(value ? "true" : "false"); }
  bool number_integer(std::int64_t value) { return add(std::to_string(value)); }
  bool number_unsigned(std::uint64_t value) { return add(std::to_string(value)); }
  bool number_float(double value, const std::string& text) {
    return add(cell_of_real(value, text));
  }
  bool string(const std::string& value) {
    return add(list_depth_ > 0 ? quoted_item(value) : std::string(trim_blanks(value)));
  }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }

  bool key(const std::string& name) {
    if (list_depth_ == 0) key_.replace(prefix_sizes_.back(), std::string::npos, name);
    return true;
  }
  bool start_object(std::size_t /*size*/) {
    if (list_depth_ > 0) return open_within_list(kObjectCell);
    if (!prefix_sizes_.empty()) {
      add(std::string(kObjectCell));
      key_ += '.';
    }
    prefix_sizes_.push_back(key_.size());
    // Each field repeats the keys above it.
    constexpr std::size_t kMaxPrefixBytes = 1024;
    if (key_.size() <= kMaxPrefixBytes) return true;
    throw InputError("objects are nested too deep", kJsonLinesRemedy, location(0));
  }
  bool end_object() {
    list_depth_ > 0 ? void(--list_depth_) : prefix_sizes_.pop_back();
    return true;
  }
  bool start_array(std::size_t /*size*/) {
    if (list_depth_ > 0) return open_within_list("[...]");
    add("[");
    ++list_depth_;
    return true;
  }
  bool end_array() {
    if (--list_depth_ == 0) fields_.back().cell += ']';
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const std::exception& error) {
    throw InputError("not valid JSON: " + json_error_cause(error.what()), kJsonLinesRemedy,
                     location(position));
  }

 private:
  bool add(std::string cell) {
    if (list_depth_ == 0) {
      fields_.push_back({key_, std::move(cell)});
    } else if (list_depth_ == 1) {
      std::string& list = fields_.back().cell;
      list += list.size() > 1 ? "," + cell : cell;
    }
    return true;
  }

  bool open_within_list(std::string_view outline) {
    add(std::string(outline));
    ++list_depth_;
    return true;
  }

  [[nodiscard]] SourceLocation location(std::size_t bytes_read) const {
    const std::string_view before = text_.substr(0, std::max<std::size_t>(bytes_read, 1) - 1);
    return {lines_.location().file, first_line_ + std::ranges::count(before, '\n')};
  }

  std::vector<JsonField>& fields_;
  std::string_view text_;
  const LineReader& lines_;
  std::int64_t first_line_;
  std::string key_;
  std::vector<std::size_t> prefix_sizes_;
  std::int64_t list_depth_ = 0;
};

}  // namespace

bool starts_as_json(LineReader& lines) {
  constexpr std::size_t kMaxLinesAbove = 64;
  std::string start;
  for (std::size_t ahead = 0; ahead < kMaxLinesAbove && start.size() < 3; ++ahead) {
    const std::string* line = lines.peek(ahead);
    if (line == nullptr) break;
    if (is_json_comment(trim_blanks(*line))) continue;
    for (std::size_t i = 0; i < line->size() && start.size() < 3; ++i) {
      if ((*line)[i] != ' ' && (*line)[i] != '\t') start += (*line)[i];
    }
  }
  if (start == "[]") return true;
  if (start.starts_with('[')) start.erase(0, 1);
  // Python's own spelling is not JSON, and is best refused as that.
  return start.starts_with("{\"") || start.starts_with("{}") || start.starts_with("{'");
}

bool JsonObjectReader::next(JsonObject& object) {
  if (!find_opening()) return false;
  object.line = lines_.location().line;
  object.fields.clear();
  cut_out_object();
  object.size_bytes = text_.size();
  FieldCollector collector(object.fields, text_, lines_, object.line);
  nlohmann::json::sax_parse(text_, &collector);
  return true;
}

std::vector<std::int64_t> JsonObjectReader::take_comment_lines() {
  return std::exchange(comment_lines_, {});
}

bool JsonObjectReader::next_line() {
  position_ = 0;
  return lines_.next(line_);
}

bool JsonObjectReader::find_opening() {
  do {
    for (; position_ < line_.size(); ++position_) {
      const std::string_view rest = std::string_view(line_).substr(position_);
      if (rest[0] == '{') return true;
      if (is_json_comment(rest)) {
        comment_lines_.push_back(lines_.location().line);
        break;
      }
      if (rest[0] == (open_list_line_ == 0 ? '[' : ']')) {
        open_list_line_ = open_list_line_ == 0 ? lines_.location().line : 0;
      } else if (rest[0] != ' ' && rest[0] != '\t' && rest[0] != ',') {
        throw InputError(excerpt(rest) + " is not a JSON object", kJsonLinesRemedy,
                         lines_.location());
      }
    }
  } while (next_line());
  if (open_list_line_ == 0) return false;
  throw InputError("a list opens here and is never closed",
                   "The file may be cut short: copy it again.",
                   {lines_.location().file, open_list_line_});
}

// Only finds the end. Where there is none, it stops at a fault that the parser will name.
void JsonObjectReader::cut_out_object() {
  const std::int64_t first_line = lines_.location().line;
  text_.clear();
  std::int64_t depth = 0;
  do {
    bool is_quoted = false;
    while (position_ < line_.size()) {
      // Python writes a missing number as NaN.
      if (!is_quoted && line_[position_] == 'N' && line_.compare(position_, 3, "NaN") == 0) {
        text_ += "null";
        position_ += 3;
        continue;
      }
      const char c = line_[position_++];
      text_ += c;
      if (c == '\\' && position_ < line_.size()) text_ += line_[position_++];
      if (c == '"') is_quoted = !is_quoted;
      if (!is_quoted && c == '{') ++depth;
      if (!is_quoted && c == '}' && --depth == 0) return;
    }
    if (is_quoted) return;
    text_ += '\n';
  } while (text_.size() <= LineReader::kMaxLineBytes && next_line());
  throw InputError("an object opens here and is never closed", "Complete the line or remove it.",
                   {lines_.location().file, first_line});
}

}  // namespace shardsim
