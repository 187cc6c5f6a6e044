#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/indexed_dataset.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {

inline constexpr const char* kGoldenAnalyses = "../shared/golden/analyzer/";

using DatasetItems = std::vector<std::vector<std::int64_t>>;

inline DatasetItems items_of(const std::string& prefix, FileSystem& files = local_file_system()) {
  const analysis::IndexedDataset dataset(files, prefix);
  DatasetItems items(dataset.item_count());
  for (std::int64_t i = 0; i < dataset.item_count(); ++i) items[i] = dataset.item(i);
  return items;
}

/// The bytes of every file under `folder`, hidden ones too, but for the workers' parts.
inline std::map<std::string, std::string> results_in(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (!entry.is_directory() && !name.starts_with("parts/"))
      files[name] = contents_of(entry.path());
  }
  return files;
}

}  // namespace shardsim::test
