#pragma once

#include <string>
#include <utility>
#include <vector>

namespace shardsim::sim {

inline constexpr const char* kStandardInput = "-";

struct DataFile {
  std::string path;
  /// NumPy arrays with other columns of the same rows, as MLPerf keeps dense values and labels.
  std::vector<std::string> companions;
  /// Columns that Hive's folders stand for, as in "day=3/".
  std::vector<std::pair<std::string, std::string>> partitions;
};

/// The files of each path in turn. A folder or a glob gives its files in name order, without the
/// markers that Spark and Hive leave. Throws InputError if one gives none, or a file comes twice.
[[nodiscard]] std::vector<DataFile> list_data_files(const std::vector<std::string>& paths);

}  // namespace shardsim::sim
