#pragma once

#include <vector>

#include "shardsim/readers/sample_reader.h"
#include "tools/cli/command.h"

// The flags that name data files and say what their columns mean.
namespace shardsim::cli {

/// FILE, at least once. Its role has the output guard protect every file that it stands for.
[[nodiscard]] Flag data_files_flag();

/// --label, --label-threshold, --dense, --bag-separator and --text-column.
[[nodiscard]] std::vector<Flag> column_flags();
[[nodiscard]] sim::ColumnOptions column_options_from(const Arguments& arguments);

}  // namespace shardsim::cli
