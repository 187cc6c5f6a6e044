#pragma once

#include <cstddef>
#include <optional>
#include <string>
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
  std::vector<std::string> header;  ///< Empty if there is none.
  std::size_t width = 0;            ///< Cells that a row must have. Any more must be empty.
  std::vector<FeatureColumn> features;
  std::vector<std::size_t> dense;
  std::optional<std::size_t> label;
};

/// Works it out from the reader's preview. Throws InputError if the rows do not fit `format`.
[[nodiscard]] FileLayout find_layout(const RowReader& rows, FileFormat format);

/// The cells up to the last one that is not empty.
[[nodiscard]] std::size_t filled_width(const TextRow& row);

}  // namespace shardsim
