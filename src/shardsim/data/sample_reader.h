#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/error.h"

namespace shardsim {

/// What the columns mean. Criteo's and MovieLens's may be saved as delimited text or as JSON.
enum class FileFormat : std::uint8_t { Guess, Criteo, MovieLens, Csv, JsonLines };

struct Sample {
  std::vector<std::vector<std::int64_t>> bags;  ///< One per selected feature.
  std::vector<float> dense;                     ///< Criteo: log(1 + max(x, 0)), 0 where missing.
  std::optional<float> label;                   ///< 0 or 1. MovieLens: the rating is at least 4.
  std::string text;  ///< The cell that `select_text` chose, trimmed and unquoted.
};

/// Streams the samples of a data file, plain or gzip. Anything that it cannot read for certain is
/// an InputError with the line, and any row that it passes over is counted in `warnings`.
class SampleReader {
 public:
  /// Reads the first rows, to learn the layout. All of `feature_names` start selected.
  explicit SampleReader(const std::string& path, FileFormat format = FileFormat::Guess);
  SampleReader(const SampleReader&) = delete;
  SampleReader& operator=(const SampleReader&) = delete;
  ~SampleReader();

  /// Never `Guess`.
  [[nodiscard]] FileFormat format() const;
  [[nodiscard]] std::vector<std::string> feature_names() const;
  [[nodiscard]] std::int64_t dense_count() const;

  /// Chooses the bags of each sample, and their order. Any column also answers to its header,
  /// whatever the case and spacing. Throws InputError, listing the features, for an unknown one.
  void select(const std::vector<std::string>& features);
  /// Whether `select` knows the name. In JSON that may take reading ahead.
  [[nodiscard]] bool has_column(const std::string& name) const;
  /// Chooses the column of each sample's `text`, as `select` does.
  void select_text(const std::string& column);
  /// Makes a file or a row without a label an InputError.
  void require_labels();

  /// False at the end of the file. Passing the same sample again saves allocations.
  [[nodiscard]] bool next(Sample& sample);
  /// Of the row that `next` gave last.
  [[nodiscard]] SourceLocation location() const;
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardsim
