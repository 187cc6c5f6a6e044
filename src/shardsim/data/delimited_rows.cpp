#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "shardsim/data/cells.h"
#include "shardsim/data/sample_rows.h"
#include "shardsim/data/text.h"

namespace shardsim {
namespace {

class DelimitedRows final : public SampleRows {
 public:
  DelimitedRows(LineReader& lines, FileFormat format)
      : rows_(lines), layout_(find_layout(rows_, format)) {
    TextRow row;
    for (std::size_t i = 0; i < layout_.title_row_count && rows_.next(row); ++i) {
      if (filled_width(row) > 0) passed_over_["text above the table"].add(row.line);
    }
    if (layout_.has_header_row && rows_.next(row)) header_line_ = row.line;
    is_under_header_ = layout_.has_header_row;
  }

  const FileLayout& layout() const override { return layout_; }
  std::int64_t header_line() const override { return header_line_; }
  bool look_for_more_columns() override { return false; }

  bool next(TextRow& row) override {
    while (rows_.next(row)) {
      const std::size_t filled = filled_width(row);
      if (filled == 0 && layout_.width > 1) {
        passed_over_["a row of empty cells"].add(row.line);
      } else if (repeats_header(row, filled)) {
        passed_over_["a repeat of the header"].add(row.line);
      } else if (filled == 1 && layout_.width > 1 && row.cells.front().starts_with('#')) {
        passed_over_["a comment"].add(row.line);
      } else if (row.cells.size() == 1 && layout_.width > 1 && is_frame(row.cells.front())) {
        passed_over_["a rule or a count of rows"].add(row.line);
      } else if (is_total(row)) {
        passed_over_["a row of totals"].add(row.line);
      } else if (row.cells.size() < layout_.width || filled > layout_.width) {
        refuse_width(row);
      } else if (std::exchange(is_under_header_, false) && holds_units(row)) {
        passed_over_["a row of words under the header"].add(row.line);
      } else {
        return true;
      }
    }
    return false;
  }

  std::vector<std::string> warnings() const override {
    const std::string file = rows_.location(0).file;
    std::vector<std::string> warnings;
    for (const auto& [reason, rows] : passed_over_) {
      rows.warn(file, "passed over " + reason, warnings);
    }
    if (rows_.separator().empty() && rows_.inner_empty_line_count() > 0) {
      warnings.push_back(fmt::format("{}: passed over {} empty lines; write an empty bag as \"\"",
                                     file, rows_.inner_empty_line_count()));
    }
    return warnings;
  }

 private:
  [[nodiscard]] bool repeats_header(const TextRow& row, std::size_t filled) const {
    const std::vector<std::string>& header = layout_.header;
    return filled > 1 && filled == header.size() &&
           std::equal(header.begin(), header.end(), row.cells.begin());
  }

  /// What psql prints around its rows.
  [[nodiscard]] static bool is_frame(const std::string& line) {
    return line.find_first_not_of("-+=") == std::string::npos ||
           (line.starts_with('(') && (line.ends_with(" rows)") || line.ends_with(" row)")));
  }

  [[nodiscard]] bool is_total(const TextRow& row) const {
    if (!layout_.number_columns.contains(0)) return false;
    const std::string word = fold_name(row.cells.front());
    return word == "total" || word == "total:" || word == "grandtotal" || word == "sum";
  }

  /// Units or types: words in several columns of numbers, and no number anywhere.
  [[nodiscard]] bool holds_units(const TextRow& row) const {
    const auto has_word = [&](std::size_t column) {
      return !is_missing_cell(row.cells[column]) && !is_list_cell(row.cells[column]);
    };
    const auto is_number = [](const std::string& cell) {
      return parse_number_cell(cell).has_value();
    };
    return std::ranges::count_if(layout_.number_columns, has_word) > 1 &&
           std::ranges::none_of(row.cells, is_number);
  }

  [[noreturn]] void refuse_width(const TextRow& row) const {
    const std::size_t count = row.cells.size();
    throw InputError(
        fmt::format("the row has {} {}, where {} {} expected", count, count == 1 ? "cell" : "cells",
                    layout_.width, layout_.width == 1 ? "is" : "are"),
        count > layout_.width
            ? "Quote any cell that holds the separator, or give the header a name for each column."
            : "Complete the row or remove it. Empty cells at its end need their separators too. If "
              "no row fits, the file is not in the data.format that was given.",
        rows_.location(row.line));
  }

  RowReader rows_;
  FileLayout layout_;
  std::int64_t header_line_ = 0;
  bool is_under_header_ = false;
  std::map<std::string, RowTally> passed_over_;
};

}  // namespace

std::unique_ptr<SampleRows> read_delimited_rows(LineReader& lines, FileFormat format) {
  return std::make_unique<DelimitedRows>(lines, format);
}

}  // namespace shardsim
