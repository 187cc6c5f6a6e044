#include "shardsim/readers/data_files.h"

#include <arrow/util/uri.h>
#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/readers/line_reader.h"

namespace shardsim::sim {
namespace {

namespace fs = std::filesystem;

/// "**/" stands for any number of folders. A folder that matches stands for all that is in it.
std::set<fs::path> matches_of(const std::string& pattern) {
  std::set<fs::path> paths;
  if (const std::size_t at = pattern.find("**/"); at != pattern.npos) {
    std::set<fs::path> all;
    for (std::string above = pattern.substr(0, at); !matches_of(above + ".").empty(); above += "*/")
      all.merge(matches_of(above + pattern.substr(at + 3)));
    for (const fs::path& path : all) {
      if (paths.empty() || !path.string().starts_with((*paths.rbegin() / "").string()))
        paths.insert(path);
    }
    return paths;
  }
  glob_t found{};
  ::glob(pattern.c_str(), 0, nullptr, &found);
  paths.insert(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  return paths;
}

/// Only the log of a Delta, Hudi or Iceberg table says which of its files count.
void refuse_versioned_table(const fs::path& file, std::set<fs::path>& cleared) {
  const auto is_log = [](const fs::path& path) {
    return path.string().ends_with(".metadata.json");
  };
  for (fs::path folder = fs::canonical(fs::absolute(file).parent_path());
       cleared.insert(folder).second; folder = folder.parent_path()) {
    std::error_code absent;
    if (fs::exists(folder / "_delta_log", absent) || fs::exists(folder / ".hoodie", absent) ||
        std::ranges::any_of(fs::directory_iterator(folder / "metadata", absent), is_log)) {
      throw InputError("a Delta, Hudi or Iceberg table keeps rows that were deleted or replaced",
                       "List the files of the version that you want.",
                       {escape_controls(folder.string())});
    }
  }
}

bool is_hidden(const std::string& name) {
  return name.starts_with('.') || (name.starts_with('_') && name.find('=') == name.npos);
}

/// Hadoop's writers leave these beside the parts, and an empty text part for a task without rows.
bool is_marker(const fs::path& path) {
  if (is_hidden(path.filename()) || path.string().ends_with("_$folder$")) return true;
  if (!fs::is_regular_file(path) || fs::file_size(path) > 64) return false;
  // Any other file without bytes has lost them.
  const std::set<fs::path> text_endings = {"", ".csv", ".tsv", ".txt", ".json", ".jsonl"};
  return fs::is_empty(path) ? text_endings.contains(path.extension())
                            : LineReader(path).start().empty();
}

/// The folders named "key=value" in the part of a path that follows `given`, which the user spelled
/// out.
auto partitions_of(const std::string& path, const std::string& given) {
  std::vector<std::pair<std::string, std::string>> partitions;
  for (const std::string name :
       fs::path(path.substr(std::min(given.size(), path.size()))).parent_path()) {
    const std::size_t equals = name.find('=');
    if (equals == name.npos) continue;
    const std::string value = arrow::util::UriUnescape(name.substr(equals + 1));
    partitions.emplace_back(name.substr(0, equals),
                            value == "__HIVE_DEFAULT_PARTITION__" ? "" : value);
  }
  return partitions;
}

void add_files(const std::string& path, const std::string& given, std::vector<DataFile>& files) {
  if (!fs::is_directory(path)) return files.push_back({path, {}, partitions_of(path, given)});
  for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(path), {})) {
    if (!is_marker(entry)) add_files(entry, given, files);
  }
}

/// A folder that a wildcard finds is skipped as a file would be, such as Spark's "_temporary".
void add_matches(const std::string& pattern, std::vector<DataFile>& files) {
  const std::string given = pattern.substr(0, pattern.rfind('/', pattern.find_first_of("*?[")) + 1);
  const fs::path spelled(pattern);
  const auto is_skipped = [&](const fs::path& name) {
    return is_hidden(name) && std::ranges::find(spelled, name) == spelled.end();
  };
  for (const fs::path& match : matches_of(pattern)) {
    if (std::ranges::none_of(match, is_skipped) && !is_marker(match))
      add_files(match, given, files);
  }
}

/// MLPerf keeps a day's ids, dense values and labels in files whose names differ at the end.
void join_mlperf_arrays(std::vector<DataFile>& files) {
  std::set<std::string> stems;
  std::set<std::string> joined;
  for (DataFile& file : files) {
    for (const std::string_view ending : {"sparse.npy", "sparse_multi_hot.npz"}) {
      if (!file.path.ends_with(ending)) continue;
      const std::string stem = file.path.substr(0, file.path.size() - ending.size());
      if (!stems.insert(stem).second) {
        throw InputError("these samples have both one-hot and multi-hot ids",
                         "Name one kind, as in \"*_sparse.npy\".", {escape_controls(file.path)});
      }
      for (const char* other : {"dense.npy", "labels.npy", "label.npy"}) {
        if (fs::exists(stem + other)) file.companions.push_back(*joined.insert(stem + other).first);
      }
    }
  }
  std::erase_if(files, [&](const DataFile& file) { return joined.contains(file.path); });
}

}  // namespace

std::vector<DataFile> list_data_files(const std::vector<std::string>& paths) try {
  std::vector<DataFile> files;
  std::set<fs::path> cleared;
  // A shell's * gives Spark's marker too.
  const auto is_success = [](const fs::path& path) { return path.filename() == "_SUCCESS"; };
  const bool has_parts = !std::ranges::all_of(paths, is_success);
  for (const std::string& path : paths) {
    const std::size_t count = files.size();
    if (has_parts && is_success(path)) continue;
    if (path.find_first_of("*?[") == std::string::npos || fs::exists(path)) {
      add_files(path, path, files);
    } else {
      add_matches(path, files);
    }
    for (const DataFile& file : std::span(files).subspan(count)) {
      if (file.path != path) refuse_versioned_table(file.path, cleared);
    }
    if (files.size() > count) continue;
    throw InputError("there is no data file here",
                     "Check the path. Names that start with _ or . are skipped.",
                     {escape_controls(path)});
  }
  std::set<fs::path> seen;
  for (const DataFile& file : files) {
    if (!fs::is_regular_file(file.path) || seen.insert(fs::canonical(file.path)).second) continue;
    throw InputError("this file is given twice", "Name it once.", {escape_controls(file.path)});
  }
  join_mlperf_arrays(files);
  return files;
} catch (const fs::filesystem_error& error) {
  throw InputError("cannot open the file: " + error.code().message(),
                   "Check the path and its permissions.",
                   {escape_controls(error.path1().string())});
}

}  // namespace shardsim::sim
