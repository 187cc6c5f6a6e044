#include "shardsim/scenario/data_file.h"

#include <sys/stat.h>

#include "shardsim/data/text.h"
#include "shardsim/scenario/batch_source.h"

namespace shardsim::sim {
namespace {

FileFormat file_format_of(DataFormat format) {
  switch (format) {
    case DataFormat::Criteo:
      return FileFormat::Criteo;
    case DataFormat::MovieLens:
      return FileFormat::MovieLens;
    case DataFormat::Csv:
      return FileFormat::Csv;
    case DataFormat::JsonLines:
      return FileFormat::JsonLines;
    default:
      return FileFormat::Guess;
  }
}

}  // namespace

std::unique_ptr<SampleReader> open_data_file(const Scenario& scenario) {
  std::vector<std::string> names;
  for (const DealtFeature& feature : dealt_features_of(scenario)) names.push_back(feature.name);
  try {
    auto reader =
        std::make_unique<SampleReader>(scenario.data.path, file_format_of(scenario.data.format));
    reader->select(names);
    return reader;
  } catch (const InputError& error) {
    // A fault in the file as a whole is best mended where the file is named.
    const auto named = scenario.locations.find("data.path");
    if (error.location().line > 0 || named == scenario.locations.end()) throw;
    throw InputError(error.location().file + ": " + error.cause(), error.remedy(), named->second);
  }
}

void require_rereadable_data(const Scenario& scenario, const std::string& reader) {
  struct stat file {};
  if (!reads_file(scenario) || ::stat(scenario.data.path.c_str(), &file) != 0) return;
  if (S_ISREG(file.st_mode) || S_ISDIR(file.st_mode)) return;
  throw InputError(reader + " reads its data several times, which a pipe or device does not allow",
                   "Save it as a file, plain or gzip.", {escape_controls(scenario.data.path)});
}

}  // namespace shardsim::sim
