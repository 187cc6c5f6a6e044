#pragma once

#include <arrow/array.h>

#include <functional>
#include <map>
#include <optional>

#include "shardsim/core/index.h"
#include "shardsim/core/text.h"
#include "shardsim/readers/data_files.h"
#include "shardsim/readers/line_reader.h"

// One file of any format, as named columns of Arrow arrays. Those of a text file hold text.
namespace shardsim::sim::readers {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
inline constexpr std::string_view kParquetMagic = "PAR1\x15";
inline constexpr std::int64_t kBlockRows = 4096;
inline constexpr std::int64_t kPreviewRows = 1000;

using Column = std::shared_ptr<arrow::Array>;
using Cells = std::vector<std::string>;

struct Block {
  Range rows;
  std::vector<Column> columns;
  std::vector<std::int64_t> lines;  ///< Where each row of a text file starts.
};

/// Gives a file's blocks in turn, and then nothing.
using Blocks = std::function<std::optional<Block>()>;

/// By what to say of them, the first of some lines and their number.
using LineTallies = std::map<std::string, std::pair<SourceLocation, std::int64_t>>;

inline void tally(LineTallies& tallies, const std::string& what, const SourceLocation& line,
                  std::int64_t count = 1) {
  tallies.try_emplace(what, line, 0).first->second.second += count;
}

struct Table {
  virtual ~Table() = default;

  /// Reads these columns, of at least these rows. Text can be read only once.
  [[nodiscard]] virtual Blocks read(const std::vector<std::size_t>& columns, Range rows) = 0;
  /// The cells of the first rows, from which to learn what a column holds. Ask before `read`.
  [[nodiscard]] virtual Cells preview(std::size_t column);
  [[nodiscard]] virtual bool holds_text(std::size_t /*column*/) const { return true; }
  /// Adds to the header from further rows of JSON. False if there is nowhere left to look.
  virtual bool look_for_more_columns() { return false; }

  SourceLocation location;  ///< Of the header.
  std::string encoding;
  Cells header;                    ///< A name for each column. All are empty without `has_header`.
  std::vector<std::size_t> dense;  ///< Columns that the file says are dense values, ready for use.
  std::vector<bool> is_usual;      ///< Whether each of the first JSON objects fills the column.
  bool has_header = true;
  bool is_text = false;
  bool is_delimited = false;
  bool points_group_digits = false;  ///< Whether "1.234" may be an integer.
  bool refuses_new_columns = false;  ///< JSON's rows may bring keys that the header lacks.
  bool keeps_codes = false;  ///< Any column of integers may come as lists without its nulls.
  std::optional<std::int64_t> row_count;  ///< If `read` can skip rows.
};

/// It starts with the columns of the `first` file, if any, since JSON leaves out the keys of nulls.
[[nodiscard]] std::unique_ptr<Table> open_json(LineReader lines, const Table* first,
                                               LineTallies& skipped);
[[nodiscard]] std::unique_ptr<Table> open_delimited(LineReader lines, LineTallies& skipped);
[[nodiscard]] std::unique_ptr<Table> open_parquet(LineReader& file);
[[nodiscard]] std::unique_ptr<Table> open_ipc(LineReader& file);
[[nodiscard]] std::unique_ptr<Table> open_numpy(const DataFile& file);
[[nodiscard]] bool starts_as_json(std::string_view text);

/// Arrow's default pool reserves address space that a memory limit may not allow.
inline arrow::MemoryPool* pool() { return arrow::system_memory_pool(); }

inline void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

/// Turns whatever a decoder throws into an InputError about the file.
auto guarded(const SourceLocation& location, const std::string& encoding, const auto& action) try {
  return action();
} catch (const InputError&) {
  throw;
} catch (const std::exception& error) {
  throw InputError("the " + encoding + " data is cut short or damaged: " + excerpt(error.what()),
                   "Copy or download the file again.", {location.file});
}

}  // namespace shardsim::sim::readers
