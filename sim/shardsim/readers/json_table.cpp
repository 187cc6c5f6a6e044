#include <nlohmann/json.hpp>

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "shardsim/readers/cells.h"
#include "shardsim/readers/text_table.h"

namespace shardsim::sim::readers {
namespace {

using Object = nlohmann::ordered_json;

constexpr const char* kJsonLinesRemedy =
    R"(Write one object on each line, as in {"user": 7, "items": [1, 2]}.)";

bool is_json_comment(std::string_view text) {
  return text.starts_with('#') || text.starts_with("//") || text.starts_with("```");
}

/// A column is a key. Objects leave out what they lack, so the keys are learnt by reading ahead.
/// They may also be spread over lines, or lie in one list.
class JsonTable final : public TextTable {
 public:
  JsonTable(LineReader lines, const Table* first, LineTallies& skipped)
      : TextTable(std::move(lines), skipped) {
    encoding = "JSON";
    const Cells known = first == nullptr ? Cells() : first->header;
    for (const std::string& key : known) add_column(key);
    look_for_more_columns();
    if (first != nullptr) is_usual = first->is_usual;
    for (std::size_t i = 0; first == nullptr && i < header.size(); ++i) {
      is_usual.push_back(std::ranges::all_of(
          ahead_, [&](auto& row) { return i < row.cells.size() && !row.cells[i].empty(); }));
    }
    if (header.empty()) {
      throw InputError(ahead_.empty() ? "the file is empty" : "the objects have no keys",
                       kJsonLinesRemedy, location);
    }
    const auto has_known_key = [&](const TextRecord& row) {
      return std::ranges::any_of(row.cells | std::views::take(known.size()),
                                 [](auto& cell) { return !cell.empty(); });
    };
    if (!known.empty() && header.size() > known.size() &&
        std::ranges::none_of(ahead_, has_known_key)) {
      throw InputError("the file has none of the first file's columns",
                       "Keep other files out of the folder.", location);
    }
    if (ahead_.size() != 1 || !known.empty()) return;
    if (ahead_[0].cells[0].starts_with("[{")) {
      throw InputError("the file is one object, with a list of objects under " + excerpt(header[0]),
                       "Save that list alone, or one object on each line.", at(ahead_[0].line));
    }
    tally(skipped_,
          "the file is one object, so one sample; if it holds whole columns, save it again "
          "with an object for each sample",
          at(ahead_[0].line));
  }

  bool look_for_more_columns() override {
    const std::int64_t held = count_of(ahead_);
    for (TextRecord row; count_of(ahead_) < held + kPreviewRows &&
                         ahead_bytes_ < LineReader::kMaxLineBytes && read_object(row, true);) {
      ahead_bytes_ += text_.size() + header.size();
      ahead_.push_back(std::move(row));
    }
    return count_of(ahead_) > held;
  }

 private:
  std::optional<std::int64_t> append_row(std::string& csv) override {
    TextRecord row;
    new_key_.clear();
    if (!take_row_ahead(row) && !read_object(row, false)) return std::nullopt;
    append_cells(row.cells, csv);
    refuse_renamed_key(row);
    return row.line;
  }

  void refuse_renamed_key(const TextRecord& row) {
    for (std::size_t i = is_usual.size(); i < header.size(); ++i) {
      if (!row.cells[i].empty()) new_key_ = header[i];
    }
    for (const std::size_t i : chosen_) {
      if (new_key_.empty() || i >= is_usual.size() || !is_usual[i] || !row.cells[i].empty())
        continue;
      throw InputError("the object has the new key " + excerpt(new_key_) + " and no " +
                           excerpt(header[i]) + ", which all of the first objects have",
                       "Give the key one name throughout, or write an empty bag as [].",
                       at(row.line));
    }
  }

  bool read_object(TextRecord& row, bool learns_keys) {
    if (!find_opening()) return false;
    row = {.line = lines_.location().line};
    cut_out_object(row.line);
    std::vector<std::set<std::string>> keys;
    const auto watch = [&](int depth, Object::parse_event_t event, const Object& value) {
      if (depth > 513)
        throw InputError("objects are nested too deep", kJsonLinesRemedy, at(row.line));
      keys.resize(depth + 1);
      if (event != Object::parse_event_t::key ||
          keys[depth].insert(value.get<std::string>()).second)
        return true;
      throw InputError("the key " + excerpt(value.get<std::string>()) + " is given twice",
                       "Keep one, or put both values in a list.", at(row.line));
    };
    try {
      add_cells(Object::parse(text_, watch), "", row, learns_keys);
    } catch (const Object::exception& error) {
      const auto* const fault = dynamic_cast<const Object::parse_error*>(&error);
      const std::string before = text_.substr(0, fault == nullptr ? 0 : fault->byte - 1);
      throw InputError("not valid JSON: " + json_error_cause(error.what()), kJsonLinesRemedy,
                       at(row.line + std::ranges::count(before, '\n')));
    }
    return true;
  }

  void add_cells(const Object& object, const std::string& prefix, TextRecord& row,
                 bool learns_keys) {
    // Each column repeats the keys above it.
    if (prefix.size() > 1024)
      throw InputError("objects are nested too deep", kJsonLinesRemedy, at(row.line));
    for (const auto& [name, value] : object.items()) {
      const std::string key = prefix + name;
      std::optional<std::size_t> column = column_of(key, prefix, object);
      if (value.is_object()) add_cells(value, key + ".", row, learns_keys);
      if (!column && !value.is_null()) new_key_ = key;
      if (value.is_null() ||
          (!column && (value.is_object() || !(learns_keys || refuses_new_columns))))
        continue;
      if (!column && (!learns_keys || header.size() == 4096)) {
        throw InputError(
            "the key " + excerpt(key) +
                (learns_keys ? " makes more than 4096 different keys"
                             : " first appears here, after the features were chosen "
                               "from the first objects"),
            learns_keys ? "Ids must be values, not keys. In pandas, save with orient='records'."
                        : "Name the features to read with --feature.",
            at(row.line));
      }
      if (!column) column = add_column(key);
      row.cells.resize(header.size());
      if (!row.cells[*column].empty())
        throw InputError("the key " + excerpt(key) + " is given twice", "Keep one.", at(row.line));
      row.cells[*column] = value.is_string() ? value.get<std::string>() : value.dump();
    }
  }

  /// "userId" and "user_id" are one column, unless an object has both.
  [[nodiscard]] std::optional<std::size_t> column_of(const std::string& key,
                                                     const std::string& prefix,
                                                     const Object& object) const {
    if (const auto exact = columns_.find(key); exact != columns_.end()) return exact->second;
    const auto alike = folded_.find(fold_name(key));
    if (alike == folded_.end()) return std::nullopt;
    const std::string& other = header[alike->second];
    if (other.starts_with(prefix) && object.contains(other.substr(prefix.size())))
      return std::nullopt;
    return alike->second;
  }

  std::size_t add_column(const std::string& key) {
    folded_.emplace(fold_name(key), header.size());
    header.push_back(key);
    return columns_[key] = header.size() - 1;
  }

  bool next_line() {
    position_ = 0;
    return lines_.next(line_);
  }

  bool find_opening() {
    do {
      for (; position_ < line_.size(); ++position_) {
        const std::string_view rest = std::string_view(line_).substr(position_);
        if (rest[0] == '{') return true;
        if (is_json_comment(rest)) {
          tally(skipped_, "skipped a comment", lines_.location());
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
                     "The file may be cut short: copy it again.", at(open_list_line_));
  }

  // Only finds the end. Where there is none, it stops at a fault that the parser will name.
  void cut_out_object(std::int64_t first_line) {
    text_.clear();
    std::int64_t depth = 0;
    do {
      bool is_quoted = false;
      while (position_ < line_.size()) {
        const char c = line_[position_++];
        text_ += c;
        // Python writes a missing number as NaN.
        if (c == 'N' && !is_quoted && text_.ends_with("NaN"))
          text_.replace(text_.size() - 3, 3, "null");
        if (c == '\\' && position_ < line_.size()) text_ += line_[position_++];
        if (c == '"') is_quoted = !is_quoted;
        if (!is_quoted && c == '{') ++depth;
        if (!is_quoted && c == '}' && --depth == 0) return;
      }
      if (is_quoted) return;
      text_ += '\n';
    } while (text_.size() <= LineReader::kMaxLineBytes && next_line());
    throw InputError("an object opens here and is never closed", "Complete the line or remove it.",
                     at(first_line));
  }

  std::unordered_map<std::string, std::size_t> columns_;
  std::unordered_map<std::string, std::size_t> folded_;
  std::size_t ahead_bytes_ = 0;
  std::string line_;
  std::size_t position_ = 0;
  std::string text_;
  std::string new_key_;  // Of the current object.
  std::int64_t open_list_line_ = 0;
};

}  // namespace

bool starts_as_json(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::string start;
  for (const std::string_view line : split_at(text, "\r\n")) {
    if (start.size() >= 3 || is_json_comment(trim_blanks(line))) continue;
    for (const std::string_view word : split_at(line.substr(0, 1000), " \t")) start += word;
  }
  if (start.starts_with('[') && start != "[]") start.erase(0, 1);
  // Python's own spelling is not JSON, and is best refused as that.
  return start == "[]" || start.starts_with("{\"") || start.starts_with("{}") ||
         start.starts_with("{'");
}

std::unique_ptr<Table> open_json(LineReader lines, const Table* first, LineTallies& skipped) {
  return std::make_unique<JsonTable>(std::move(lines), first, skipped);
}

}  // namespace shardsim::sim::readers
