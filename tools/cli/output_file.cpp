#include "tools/cli/output_file.h"

namespace shardsim::cli {

Flag junit_flag() {
  return file_flag(FileRole::Output,
                   {"--junit", "FILE", "Write the results as JUnit XML, for a CI system"});
}

Flag html_flag() {
  return file_flag(FileRole::Output,
                   {"--html", "FILE", "Draw the results on one page that needs no network"});
}

OutputFile::OutputFile(const Arguments& arguments, const std::string& flag) {
  if (const std::optional<std::string> path = arguments.text(flag)) file_.emplace(*path);
}

void OutputFile::write(const std::string& document) {
  if (!file_) return;
  file_->write(document);
  file_->commit();
}

}  // namespace shardsim::cli
