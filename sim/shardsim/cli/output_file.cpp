#include "shardsim/cli/output_file.h"

#include <filesystem>

#include "shardsim/core/error.h"

namespace shardsim::cli {
namespace {

// Neither need exist yet. A device such as /dev/null may take any number of outputs.
bool name_one_file(const std::string& first, const std::string& second) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path path = fs::weakly_canonical(fs::absolute(first, error), error);
  return !path.empty() && !fs::is_other(path, error) &&
         path == fs::weakly_canonical(fs::absolute(second, error), error);
}

}  // namespace

Flag junit_flag() { return {"--junit", "FILE", "Write the results as JUnit XML, for a CI system"}; }

Flag html_flag() {
  return {"--html", "FILE", "Draw the results on one page that needs no network"};
}

OutputFile::OutputFile(const Arguments& arguments, const std::string& flag,
                       const std::vector<std::string>& inputs) {
  const std::optional<std::string> path = arguments.text(flag);
  if (!path) return;
  for (const std::string& input : inputs) {
    std::error_code absent;
    if (std::filesystem::equivalent(*path, input, absent)) {
      throw InputError(flag + " would overwrite an input of this run", "Name another file.",
                       {*path});
    }
  }
  for (const char* other : {"--html", "--junit", "--out", "--record", "--script", "--trace"}) {
    if (other == flag || !arguments.has(other) || !name_one_file(*path, *arguments.text(other)))
      continue;
    throw InputError(flag + " and " + other + " name the same file", "Give each its own.", {*path});
  }
  file_.emplace(*path);
}

void OutputFile::write(const std::string& document) {
  if (!file_) return;
  file_->write(document);
  file_->commit();
}

}  // namespace shardsim::cli
