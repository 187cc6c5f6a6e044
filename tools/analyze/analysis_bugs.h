#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"

// The faulty substitutes for parts of the data analyzer. They act in no scenario of embeddings, so
// they are listed apart from the others.
namespace shardsim::sim {

/// All that one rank's analysis is built from.
struct AnalyzerParts {
  Communicator* world = nullptr;
  std::shared_ptr<FileSystem> files;
  std::function<decltype(analysis::split_evenly)> split = analysis::split_evenly;
  std::function<decltype(analysis::write_part)> write_part = analysis::write_part;
  std::function<decltype(analysis::analyze_through_files)> analyze_through_files =
      analysis::analyze_through_files;
  std::function<void()> note_run = [] {};  ///< A substitute calls it as its faulty code runs.
};

/// The ids that `inject` accepts for an analysis, sorted.
[[nodiscard]] std::vector<std::string> analyzer_bugs();

/// Replaces or wraps a part with the faulty one that repeats `bug`. An unknown id is an InputError.
void inject(std::string_view bug, AnalyzerParts& parts);

}  // namespace shardsim::sim
