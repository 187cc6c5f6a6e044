#include "shardsim/scenario/batches/data_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/scenario/batches/batch_source.h"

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

// The fewest rows of the tables that take the feature's ids modulo their rows, or 0 if none does.
std::int64_t modulus_of(const InputFeature& feature, const EmbeddingsConfig& config) {
  std::int64_t modulus = 0;
  for (const std::size_t index : feature.tables) {
    const TableConfig& table = config.tables[index];
    if (table.managed_collision || table.bounds_check != BoundsCheck::Modulo) continue;
    if (modulus == 0 || table.num_embeddings < modulus) modulus = table.num_embeddings;
  }
  return modulus;
}

std::vector<FeatureChoice> feature_choices_of(const Scenario& scenario, SampleReader& reader) {
  const EmbeddingsConfig config = embeddings_of(scenario);
  std::vector<FeatureChoice> choices;
  for (const InputFeature& feature : input_features_of(scenario)) {
    choices.push_back({.name = feature.name, .row_count = modulus_of(feature, config)});
    if (!feature.weighted) continue;
    const auto named = scenario.data.weights.find(feature.name);
    choices.back().weights =
        named != scenario.data.weights.end() ? named->second : reader.weights_of(feature.name);
  }
  return choices;
}

}  // namespace

std::unique_ptr<SampleReader> open_data_file(const Scenario& scenario) {
  const DataConfig& data = scenario.data;
  try {
    auto reader = std::make_unique<SampleReader>(list_data_files(data.paths),
                                                 file_format_of(data.format), data.columns);
    reader->select(feature_choices_of(scenario, *reader));
    return reader;
  } catch (const InputError& error) {
    // A fault in the file as a whole is best fixed where the file is named.
    const auto named = scenario.locations.find("data.path");
    if (error.location().line > 0 || named == scenario.locations.end()) throw;
    throw InputError(error.location().file + ": " + error.cause(), error.remedy(), named->second);
  }
}

std::vector<std::string> features_lacking_weights(const Scenario& scenario,
                                                  const DataSummary& data) {
  const std::vector<InputFeature> features = input_features_of(scenario);
  SHARDSIM_ASSERT(features.size() == data.features.size());
  std::vector<std::string> names;
  for (std::size_t i = 0; i < features.size(); ++i) {
    if (features[i].weighted && data.features[i].weights.empty()) names.push_back(features[i].name);
  }
  return names;
}

void require_file_for_its_keys(const Scenario& scenario) {
  const DataConfig& data = scenario.data;
  if (!data.paths.empty()) return;
  const auto refuse_if = [&](bool is_given, const std::string& key, const char* purpose) {
    if (!is_given) return;
    throw InputError(fmt::format("{} {}, but there is no file", key, purpose),
                     "Set data.path, pass --data, or remove it.", location_of(scenario, key));
  };
  constexpr const char* kOfColumns = "is about a file's columns";
  refuse_if(!data.sort_by.empty(), "data.sort_by", "orders a file's samples");
  refuse_if(!data.columns.label.empty(), "data.label", kOfColumns);
  refuse_if(data.columns.label_threshold.has_value(), "data.label_threshold", kOfColumns);
  refuse_if(!data.columns.dense.empty(), "data.dense", kOfColumns);
  refuse_if(!data.columns.bag_separator.empty(), "data.bag_separator", kOfColumns);
  refuse_if(!data.columns.text_columns.empty(), "data.text_columns", kOfColumns);
  for (const InputFeature& feature : input_features_of(scenario)) {
    for (const std::size_t table : feature.tables) {
      refuse_if(scenario.embeddings.tables[table].weighted && data.weights.contains(feature.name),
                fmt::format("tables[{}].weights", table), "names a file's column");
    }
  }
}

std::string data_path_from(const std::filesystem::path& folder, const std::string& path) {
  if (path == kStandardInput) return path;
  std::error_code absent;
  if (std::filesystem::exists(folder / path, absent)) return folder / path;
  std::string literal;
  for (const char letter : folder.string()) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) literal += '\\';
    literal += letter;
  }
  return std::filesystem::path(literal) / path;
}

std::string name_of_data(const std::vector<std::string>& paths) {
  SHARDSIM_ASSERT(!paths.empty());
  const std::string first = paths.front() == kStandardInput ? "standard input" : paths.front();
  return paths.size() == 1 ? first : fmt::format("{} and {} more", first, paths.size() - 1);
}

void refuse_data_without_samples(const std::vector<std::string>& paths) {
  throw InputError("the file has a header but no samples", "Give a file with rows in it.",
                   {escape_controls(name_of_data(paths))});
}

std::string first_pipe_among(const std::vector<std::string>& paths) {
  const auto pipe = std::ranges::find_if(paths, [](const std::string& path) {
    std::error_code absent;
    return std::filesystem::is_other(path == kStandardInput ? "/dev/stdin" : path, absent);
  });
  return pipe == paths.end() ? "" : *pipe;
}

void require_rereadable_data(const Scenario& scenario, const std::string& reader) {
  const std::string pipe = reads_file(scenario) ? first_pipe_among(scenario.data.paths) : "";
  if (pipe.empty()) return;
  throw InputError(reader + " reads its data several times, which a pipe or device does not allow",
                   "Save it as a file, or send it to standard input and name that as -.",
                   {escape_controls(pipe)});
}

}  // namespace shardsim::sim
