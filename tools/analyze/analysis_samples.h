#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"
#include "shardsim/readers/sample_reader.h"

// Data files as the analyzer's samples.
namespace shardsim::sim {

struct AnalysisInput {
  std::vector<std::string> paths;  ///< Files, folders, globs or "-".
  ColumnOptions columns;
  std::vector<std::string> features;  ///< Empty: all but `group_by` and `weights`.
  std::vector<std::string> weights;   ///< Columns of weights, whatever their names suggest.
  /// The rows that share this column's id are one sample, in ascending order of that id, wherever
  /// they are. Empty: a row is a sample. Left out: "user" for MovieLens, and else empty.
  std::optional<std::string> group_by;
  std::int64_t num_embeddings = 0;  ///< If not 0, ids beyond it are counted as wrapped.
};

struct AnalysisSamples {
  std::unique_ptr<analysis::BlockSource> source;
  std::string group_by;
  /// As analysis_notes.h writes it, if all rows had to be read to make the source. Otherwise each
  /// share gives its own.
  std::optional<std::string> note;
};

/// `worker` is absent if one rank measures everything. Otherwise only that worker's first file is
/// opened here, and a share is read when it is asked for: by rows if all files are Parquet, and
/// else by whole files. Groups, a pipe and a lone file of another kind cannot be shared out so.
/// They are read here, into a spool in `workspace`, and `on_rows` gets the number of rows so far.
[[nodiscard]] AnalysisSamples open_analysis_samples(
    const AnalysisInput& input, std::optional<analysis::Worker> worker,
    const analysis::Workspace& workspace, const std::function<void(std::int64_t)>& on_rows = {});

}  // namespace shardsim::sim
