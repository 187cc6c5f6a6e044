#pragma once

#include <deque>

#include "shardsim/readers/table.h"

namespace shardsim::sim::readers {

struct TextRecord {
  Cells cells;  ///< Unquoted and trimmed.
  std::int64_t line = 0;
};

/// Arrow's CSV parser cuts text into columns. It knows no line numbers, and takes broken quotes in
/// silence, so it is given only rows that are known to be regular.
class TextTable : public Table {
 public:
  TextTable(LineReader lines, LineTallies& skipped);

  [[nodiscard]] Blocks read(const std::vector<std::size_t>& columns, Range rows) final;
  [[nodiscard]] Cells preview(std::size_t column) final;

 protected:
  /// Appends the next sample to `csv`, and returns its line.
  virtual std::optional<std::int64_t> append_row(std::string& csv) = 0;
  bool take_row_ahead(TextRecord& row);
  void append_cells(Cells& cells, std::string& csv) const;
  [[nodiscard]] SourceLocation at(std::int64_t line) const { return {location.file, line}; }

  LineReader lines_;
  LineTallies& skipped_;
  std::deque<TextRecord> ahead_;
  std::vector<std::size_t> chosen_;  ///< The columns that are being read.
  char delimiter_ = ',';
};

}  // namespace shardsim::sim::readers
