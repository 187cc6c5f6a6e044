#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/data/line_reader.h"

namespace shardsim {

struct TextRow {
  std::vector<std::string> cells;  ///< Unquoted and trimmed.
  std::int64_t line = 0;           ///< Where the row starts.
};

/// Streams the rows of delimited text. It finds the separator (tab, comma, semicolon, bar, "::",
/// Hive's ^A or spaces), honours quotes, and passes over empty lines.
class RowReader {
 public:
  explicit RowReader(LineReader& lines);

  /// The first rows, which `next` has yet to give. Empty once it has given them.
  [[nodiscard]] const std::deque<TextRow>& preview() const { return preview_; }
  [[nodiscard]] bool next(TextRow& row);

  /// Empty for a file of one column.
  [[nodiscard]] std::string_view separator() const { return separator_; }
  /// Empty lines so far between rows, which in a file of one column might have been empty cells.
  [[nodiscard]] std::int64_t inner_empty_line_count() const { return inner_empty_line_count_; }
  [[nodiscard]] SourceLocation location(std::int64_t line) const;

 private:
  bool next_line(std::string& line);
  bool read_row(TextRow& row);
  /// Reads the cell that opens at `position` of the current line, and returns where it ends.
  std::size_t read_quoted(std::size_t position, std::int64_t first_line, std::string& cell);

  LineReader& lines_;
  std::deque<std::string> unread_lines_;
  std::deque<TextRow> preview_;
  std::string separator_;
  std::string line_;
  std::int64_t line_number_ = 0;
  std::int64_t row_count_ = 0;
  std::int64_t inner_empty_line_count_ = 0;
};

}  // namespace shardsim
