#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"
#include "shardsim/readers/data_files.h"

namespace shardsim::sim {

/// How a list of data files is shared out, and what stands for its contents, without reading a row.
/// A share is a range of rows if all files are Parquet, and else a range of files.
class FileShares {
 public:
  /// Opens no file but the worker's own first one, unless that is Parquet.
  FileShares(std::vector<DataFile> files, analysis::Worker worker);

  [[nodiscard]] const std::vector<DataFile>& files() const { return files_; }
  [[nodiscard]] bool is_by_file() const { return row_ends_.empty(); }
  [[nodiscard]] std::int64_t size() const;
  /// False for a pipe, which can be read only once, and for a lone file that is not Parquet.
  [[nodiscard]] bool is_divisible() const;

  struct Share {
    std::vector<DataFile> files;  ///< Never empty: an empty share gets the file that follows it.
    std::optional<Range> rows;    ///< Counted from the start of those.
  };
  [[nodiscard]] Share locate(Range share) const;

  /// Of the files' footers if they are Parquet, and else of their names.
  [[nodiscard]] std::uint64_t digest() const { return digest_; }
  /// For shares of files: of all their bytes.
  [[nodiscard]] std::uint64_t digest_of(Range share) const;

 private:
  bool read_footers(std::int64_t own_file);

  std::vector<DataFile> files_;
  std::vector<std::int64_t> row_ends_;  ///< By file, if all are Parquet.
  bool has_pipe_ = false;
  std::uint64_t digest_ = 0;
  mutable std::vector<std::optional<std::uint64_t>> file_digests_;
};

}  // namespace shardsim::sim
