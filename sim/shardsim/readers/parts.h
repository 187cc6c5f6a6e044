#pragma once

#include <variant>

#include "shardsim/readers/layout.h"

namespace shardsim::sim::readers {

/// Several files as one table with the first one's columns, a block of rows at a time.
class Parts {
 public:
  Parts(std::vector<DataFile> files, FileFormat format, const ColumnOptions& options);

  /// Of the current file. Nothing for a column of numbers, unless they are asked for too.
  [[nodiscard]] Cells preview(std::size_t column, bool numbers_too = false) const;
  /// `choose_columns` is called for each file, once it is the current one.
  [[nodiscard]] bool next_block(const std::function<std::vector<std::size_t>()>& choose_columns);

  // Of the current block.
  [[nodiscard]] std::int64_t size() const { return taken_.size(); }
  [[nodiscard]] Column cells_of(std::size_t column) const;
  /// In a binary file, the rows count as lines.
  [[nodiscard]] SourceLocation location_of(std::int64_t row) const;
  [[nodiscard]] std::string described(std::size_t column) const;

  const std::vector<DataFile> files;
  LineTallies tallies;
  std::size_t file_index = 0;          ///< Of the current one.
  const std::unique_ptr<Table> first;  ///< The first with rows, if any has some.
  Table* current = first.get();
  Layout layout;
  Range rows{0, INT64_MAX};  ///< Those to read, counted over all files.
  bool refuses_new_columns = false;
  bool keeps_codes = false;
  Cells absent_columns;  ///< Folded names that the caller has taken to be in no file.

 private:
  /// Where the current file has one of the first file's columns.
  [[nodiscard]] std::optional<std::size_t> place_of(std::size_t column) const;
  [[nodiscard]] std::unique_ptr<Table> open_first_file(FileFormat format);
  void open_next_file();
  void start_reading(const std::vector<std::size_t>& columns);

  FileFormat format_;
  std::unique_ptr<Table> later_;
  bool has_started_ = false;
  /// A place in the block, or the value that a Hive folder gives all its rows.
  std::map<std::size_t, std::variant<std::size_t, std::string>> sources_;
  Blocks blocks_;
  Block block_;
  std::int64_t first_row_ = 0;  ///< Of the current file, among all.
  Range taken_;                 ///< The block's rows that were asked for.
};

}  // namespace shardsim::sim::readers
