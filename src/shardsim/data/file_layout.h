#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/data/row_reader.h"
#include "shardsim/data/sample_reader.h"

namespace shardsim {

struct FeatureColumn {
  std::string name;
  std::size_t column = 0;
};

/// What the rows and columns of a data file are.
struct FileLayout {
  FileFormat format = FileFormat::Csv;
  std::size_t title_row_count = 0;  ///< Above the header, or above the first sample.
  bool is_keyed = false;  ///< The columns are the keys of JSON objects, and have no order.
  bool has_header_row = false;
  std::vector<std::string> header;  ///< Empty if the columns have no names.
  std::size_t width = 0;            ///< Cells that a row must have. Any more must be empty.
  std::vector<FeatureColumn> features;
  std::vector<std::size_t> dense;
  std::optional<std::size_t> label;
  bool points_group_digits = false;  ///< Whether "1.234" may be an integer.
  /// Those whose first cells are numbers, so that a word such as NA can only mean none.
  std::set<std::size_t> number_columns;
  std::string doubt;  ///< A warning about the guess, or empty.
};

/// Works it out from the reader's preview. Throws InputError if the rows do not fit `format`.
[[nodiscard]] FileLayout find_layout(const RowReader& rows, FileFormat format);

/// The same for rows whose columns are the keys of JSON objects.
[[nodiscard]] FileLayout find_keyed_layout(std::vector<std::string> keys,
                                           std::span<const TextRow> samples, FileFormat format,
                                           const SourceLocation& location);

/// One spelling for all the names of a column: "userId" and "user" in MovieLens, "C1" and "cat_0"
/// in Criteo.
[[nodiscard]] std::string folded_feature_name(FileFormat format, std::string_view name);

/// The cells up to the last one that is not empty.
[[nodiscard]] std::size_t filled_width(const TextRow& row);

}  // namespace shardsim
