#include "shardsim/cli/junit_file.h"

#include <filesystem>

#include "shardsim/core/error.h"

namespace shardsim::cli {

Flag junit_flag() { return {"--junit", "FILE", "Write the results as JUnit XML, for a CI system"}; }

JunitFile::JunitFile(const Arguments& arguments, const std::vector<std::string>& inputs) {
  const std::optional<std::string> path = arguments.text("--junit");
  if (!path) return;
  for (const std::string& input : inputs) {
    std::error_code absent;
    if (std::filesystem::equivalent(*path, input, absent)) {
      throw InputError("--junit would overwrite an input of this run", "Name another file.",
                       {*path});
    }
  }
  file_.emplace(*path);
}

void JunitFile::write(const std::string& document) {
  if (!file_) return;
  file_->write(document);
  file_->commit();
}

}  // namespace shardsim::cli
