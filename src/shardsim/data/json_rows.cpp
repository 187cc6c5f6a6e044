#include <algorithm>
#include <deque>
#include <unordered_map>

#include "shardsim/data/json_objects.h"
#include "shardsim/data/sample_rows.h"
#include "shardsim/data/text.h"

namespace shardsim {
namespace {

/// A column is a key. Objects leave out what they lack, so the keys are learnt by reading ahead.
class JsonRows final : public SampleRows {
 public:
  JsonRows(LineReader& lines, FileFormat format) : file_(lines.location().file), objects_(lines) {
    if (!read_ahead()) {
      throw InputError("the file is empty", "Give a file with samples in it.", {file_});
    }
    std::vector<TextRow> preview(ahead_.size());
    for (std::size_t i = 0; i < preview.size(); ++i) fill(preview[i], ahead_[i]);
    layout_ = find_keyed_layout(keys_, preview, format, {file_, preview.front().line});
  }

  const FileLayout& layout() const override { return layout_; }
  std::int64_t header_line() const override { return 0; }

  bool look_for_more_columns() override {
    if (!read_ahead()) return false;
    for (; layout_.width < keys_.size(); ++layout_.width) {
      layout_.header.push_back(keys_[layout_.width]);
      if (layout_.format != FileFormat::JsonLines) continue;
      layout_.features.push_back({keys_[layout_.width], layout_.width});
    }
    return true;
  }

  bool next(TextRow& row) override {
    if (!ahead_.empty()) {
      object_ = std::move(ahead_.front());
      ahead_.pop_front();
    } else if (!read(object_)) {
      return false;
    }
    fill(row, object_);
    return true;
  }

  std::vector<std::string> warnings() const override {
    std::vector<std::string> warnings;
    comments_.warn(file_, "passed over a comment", warnings);
    late_keys_.warn(
        file_, "passed over keys that the first objects lack, such as " + excerpt(first_late_key_),
        warnings);
    if (has_ended_ && object_count_ == 1) {
      warnings.push_back(file_ +
                         ": the file is one object, so one sample; if it holds whole "
                         "columns, save it again with an object for each sample");
    }
    return warnings;
  }

 private:
  bool read(JsonObject& object) {
    has_ended_ = !objects_.next(object);
    for (const std::int64_t line : objects_.take_comment_lines()) comments_.add(line);
    object_count_ += has_ended_ ? 0 : 1;
    return !has_ended_;
  }

  bool read_ahead() {
    constexpr std::size_t kObjectsAtATime = 1000;
    const std::size_t held = ahead_.size();
    for (JsonObject object; ahead_.size() < held + kObjectsAtATime &&
                            ahead_bytes_ < LineReader::kMaxLineBytes && read(object);) {
      ahead_bytes_ += sizeof(object) + object.size_bytes;
      learn_keys(object);
      ahead_.push_back(std::move(object));
    }
    return ahead_.size() > held;
  }

  void learn_keys(const JsonObject& object) {
    constexpr std::size_t kMaxKeys = 4096;
    for (const JsonField& field : object.fields) {
      if (column_of(field.key, object)) continue;
      if (keys_.size() == kMaxKeys) {
        throw InputError("the objects have more than 4096 different keys",
                         "Write one object for each sample, with ids as values and not as keys.",
                         {file_, object.line});
      }
      columns_[field.key] = keys_.size();
      folded_columns_.emplace(fold_name(field.key), keys_.size());
      keys_.push_back(field.key);
    }
  }

  /// "userId" and "user_id" are one column, unless an object has both.
  [[nodiscard]] std::optional<std::size_t> column_of(const std::string& key,
                                                     const JsonObject& object) const {
    if (const auto exact = columns_.find(key); exact != columns_.end()) return exact->second;
    const auto alike = folded_columns_.find(fold_name(key));
    if (alike == folded_columns_.end() ||
        std::ranges::count(object.fields, keys_[alike->second], &JsonField::key) > 0) {
      return std::nullopt;
    }
    return alike->second;
  }

  void fill(TextRow& row, const JsonObject& object) {
    row.line = object.line;
    row.cells.assign(keys_.size(), "");
    is_given_.assign(keys_.size(), false);
    bool has_late_key = false;
    for (const JsonField& field : object.fields) {
      const std::optional<std::size_t> column = column_of(field.key, object);
      if (!column) {
        if (first_late_key_.empty()) first_late_key_ = field.key;
        has_late_key = true;
        continue;
      }
      if (is_given_[*column]) {
        throw InputError("the key " + excerpt(field.key) + " is given twice",
                         "Keep one, or put both values in a list.", {file_, object.line});
      }
      is_given_[*column] = true;
      row.cells[*column] = field.cell;
    }
    if (has_late_key) late_keys_.add(object.line);
  }

  std::string file_;
  JsonObjectReader objects_;
  std::deque<JsonObject> ahead_;
  std::size_t ahead_bytes_ = 0;
  std::vector<std::string> keys_;
  std::unordered_map<std::string, std::size_t> columns_;
  std::unordered_map<std::string, std::size_t> folded_columns_;
  FileLayout layout_;
  JsonObject object_;
  std::vector<bool> is_given_;
  std::int64_t object_count_ = 0;
  bool has_ended_ = false;
  RowTally comments_;
  RowTally late_keys_;
  std::string first_late_key_;
};

}  // namespace

std::unique_ptr<SampleRows> read_json_rows(LineReader& lines, FileFormat format) {
  return std::make_unique<JsonRows>(lines, format);
}

}  // namespace shardsim
