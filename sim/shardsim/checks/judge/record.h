#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/observer.h"

// What the ranks really saw and produced, for `run --record`.
namespace shardsim::sim {

/// Bags are listed per sample, so a bag that samples share is repeated. Ids are as the table used
/// them: after any modulo and truncation.
struct RecordedLookup {
  std::string table;
  std::string feature;
  std::vector<std::vector<std::int64_t>> ids;
  std::optional<std::vector<std::vector<float>>> weights;  ///< The batch's, or position weights.
  /// Global rows, or kNoRow for a dropped id; under managed collision and BoundsCheck::Replace.
  std::optional<std::vector<std::vector<std::int64_t>>> remapped;
  Vectors output;
  std::optional<Vectors> grad;  ///< None in an evaluation step.
};

struct RecordedStep {
  std::vector<std::vector<RecordedLookup>> ranks;
};

struct RecordedRow {
  std::vector<float> initial;
  std::vector<float> final;
};

struct RecordedTable {
  std::string name;
  std::map<std::int64_t, RecordedRow> rows;  ///< The touched ones, of the first replica.
};

struct Record {
  std::int32_t world_size = 0;
  std::vector<RecordedStep> steps;
  std::vector<RecordedTable> tables;
};

namespace checks {

struct ModelUnderTest;
struct StepInbox;

/// Appends a step whose batches, routing and shapes have passed, so that the oracle's ids and rows
/// are the ones that the ranks had.
void record_forward(const ModelUnderTest& tested, const StepInbox& inbox, Record& record);
void record_gradients(const StepInbox& inbox, RecordedStep& step);
void record_rows(const ModelUnderTest& tested, Record& record);
/// Makes the final values of `loaded` the initial ones of `record`.
void record_loaded_rows(const Record& loaded, Record& record);

}  // namespace checks
}  // namespace shardsim::sim
