#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/data/file_layout.h"

namespace shardsim {

/// The rows of a file that are samples, each with a cell for every column of the layout.
class SampleRows {
 public:
  virtual ~SampleRows() = default;

  [[nodiscard]] virtual const FileLayout& layout() const = 0;
  /// Where the columns are named, or 0.
  [[nodiscard]] virtual std::int64_t header_line() const = 0;
  /// Reads ahead for columns that the first rows lack, and adds them to the layout. False if
  /// there is nowhere left to look.
  virtual bool look_for_more_columns() = 0;
  [[nodiscard]] virtual bool next(TextRow& row) = 0;
  /// About all that was passed over so far.
  [[nodiscard]] virtual std::vector<std::string> warnings() const = 0;
};

/// Counts rows that deserve one warning.
struct RowTally {
  std::int64_t first_line = 0;
  std::int64_t last_line = 0;
  std::int64_t count = 0;

  void add(std::int64_t line) {
    if (line != last_line && count++ == 0) first_line = line;
    last_line = line;
  }
  /// Adds "FILE:LINE: `what` (N rows)", unless there are none.
  void warn(const std::string& file, const std::string& what,
            std::vector<std::string>& warnings) const {
    if (count == 0) return;
    warnings.push_back(file + ":" + std::to_string(first_line) + ": " + what + " (" +
                       std::to_string(count) + (count == 1 ? " row)" : " rows)"));
  }
};

/// These keep a reference to `lines`.
[[nodiscard]] std::unique_ptr<SampleRows> read_delimited_rows(LineReader& lines, FileFormat format);
[[nodiscard]] std::unique_ptr<SampleRows> read_json_rows(LineReader& lines, FileFormat format);

}  // namespace shardsim
