#pragma once

#include <string>
#include <vector>

#include "shardsim/readers/sample_reader.h"

// How a share of the data was read, as text that travels with its measurements to the rank or the
// merge that reports on all of it.
namespace shardsim::sim {

struct ReadingNote {
  DataSummary summary;
  std::vector<std::string> warnings;
};

[[nodiscard]] std::string write_reading_note(const ReadingNote& note);
/// Throws InputError if the text is not such a note.
[[nodiscard]] ReadingNote parse_reading_note(const std::string& text);

/// The sum of the workers' notes, of which an idle worker's is empty. Each worker learns what the
/// columns mean from its own first file, so this throws InputError if they did not learn the same.
[[nodiscard]] ReadingNote join_reading_notes(const std::vector<std::string>& texts,
                                             const ColumnOptions& options);

}  // namespace shardsim::sim
