#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/readers/sample_reader.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// Opens `data.path`, with each feature that a table reads selected once, in the order of the
/// lookups, and with the weights of those that a weighted table reads if the file has them. Throws
/// InputError if the file cannot be read or lacks a column.
[[nodiscard]] std::unique_ptr<SampleReader> open_data_file(const Scenario& scenario);

/// The features that a weighted table reads, and for which the data has no weights.
[[nodiscard]] std::vector<std::string> features_lacking_weights(const Scenario& scenario,
                                                                const DataSummary& data);

/// Throws InputError for a key that is about a file, if the scenario names none.
void require_file_for_its_keys(const Scenario& scenario);

/// `path` as seen from `folder`, whose own name is never taken for a glob. "-" stays as it is.
[[nodiscard]] std::string data_path_from(const std::filesystem::path& folder,
                                         const std::string& path);

/// For a message or a title: the only path, or the first and how many follow.
[[nodiscard]] std::string name_of_data(const std::vector<std::string>& paths);

[[noreturn]] void refuse_data_without_samples(const std::vector<std::string>& paths);

/// The first path that is a pipe or a device, which gives its samples only once, or else empty.
/// "-" counts unless standard input is a file.
[[nodiscard]] std::string first_pipe_among(const std::vector<std::string>& paths);

/// Throws InputError if there is such a path. `reader` completes "... reads its data several
/// times".
void require_rereadable_data(const Scenario& scenario, const std::string& reader);

}  // namespace shardsim::sim
