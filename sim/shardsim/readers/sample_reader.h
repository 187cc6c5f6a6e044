#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"
#include "shardsim/readers/data_files.h"

namespace shardsim::sim {

/// What the columns mean. `Csv` and `JsonLines` make each a feature of its name.
enum class FileFormat : std::uint8_t { Guess, Criteo, MovieLens, Csv, JsonLines };

/// What a file cannot say for itself. The names are those of a scenario's [data] keys.
struct ColumnOptions {
  std::string label;
  std::optional<double> label_threshold;  ///< Values from this one up are positive.
  std::vector<std::string> dense;
  std::string bag_separator;
  std::vector<std::string> text_columns;  ///< Each cell is one id, and is never split or refused.

  friend bool operator==(const ColumnOptions&, const ColumnOptions&) = default;
};

struct FeatureChoice {
  std::string name;
  std::string weights;         ///< A column to read with it; see `weights_of`.
  std::int64_t row_count = 0;  ///< If not 0, ids beyond it are counted as wrapped.
};

struct BagColumn {
  std::vector<std::int64_t> offsets;  ///< Sample i has the ids from offsets[i] to offsets[i + 1].
  std::vector<std::int64_t> ids;
  std::vector<float> weights;    ///< One per id, if the feature has weights.
  bool has_one_id_each = false;  ///< If it is known without a look at the offsets.
  /// Only after `keep_codes`. If set, `codes` stands in for `ids`, with each id's place in it.
  std::shared_ptr<const std::vector<std::int64_t>> dictionary;
  std::span<const std::uint32_t> codes;  ///< Valid until the next block is read.
};

/// Consecutive samples, by column.
struct SampleBlock {
  std::int64_t size = 0;
  std::vector<BagColumn> features;  ///< One per selected feature.
  std::vector<float> dense;         ///< `dense_count` per sample.
  std::vector<float> labels;        ///< 0 or 1. May be empty without `require_labels`.
  std::vector<std::string> texts;   ///< Of the column that `select_text` chose.
};

struct Sample {
  std::vector<std::vector<std::int64_t>> bags;
  std::vector<std::vector<float>> weights;  ///< As many as `bags`; empty for a feature without.
  std::vector<float> dense;
  std::optional<float> label;
  std::string text;
};

struct FeatureSummary {
  std::string name;
  std::string column;
  std::string kind;  ///< Such as "integers" or "text, joined by |".
  std::string weights;
  std::int64_t id_count = 0;
  std::int64_t shortest_bag = 0;
  std::int64_t longest_bag = 0;
  std::int64_t wrapped_count = 0;
  bool holds_words = false;  ///< Then NA and the like are ids, and otherwise nulls.
  bool has_missing_words = false;
};

/// How the rows that were read so far were understood.
struct DataSummary {
  std::int64_t file_count = 0;
  std::string encoding;  ///< Of the first file, such as "Parquet" or "text, separated by tabs".
  FileFormat format = FileFormat::Csv;
  std::vector<std::string> header;  ///< Empty if the columns are known by their places.
  std::int64_t row_count = 0;
  std::vector<FeatureSummary> features;
  std::string label;  ///< Such as "click" or "rating >= 4". Empty if there is none.
  std::vector<std::string> dense;
  bool dense_are_counts = false;  ///< Criteo's, which are read as log(1 + max(x, 0)).
  std::vector<std::string> unused;
};

/// Streams the samples of data files. The first file says what the columns mean, and the others
/// must have those that are read. What cannot be read for certain is an InputError with the file,
/// the line or row, and the column. Choose what to read before the first `next`.
class SampleReader {
 public:
  explicit SampleReader(std::vector<DataFile> files, FileFormat format = FileFormat::Guess,
                        ColumnOptions options = {});
  SampleReader(const SampleReader&) = delete;
  SampleReader& operator=(const SampleReader&) = delete;
  ~SampleReader();

  /// Never `Guess`.
  [[nodiscard]] FileFormat format() const;
  /// All columns but the label, dense values and weights. From this call on, a column that only a
  /// later row or file has is an error, since the caller has taken this list to be whole.
  [[nodiscard]] std::vector<std::string> feature_names();
  /// A column answers to its header too, whatever the case and spacing. This is the one name that
  /// stands for all of those, or nothing if there is no such column.
  [[nodiscard]] std::optional<std::string> name_of_column(const std::string& name);
  /// "<feature>_weights" if the file has that column, or else empty.
  [[nodiscard]] std::string weights_of(const std::string& feature);

  /// Chooses the bags of each sample. Throws InputError, listing the features, for an unknown one.
  void select(const std::vector<FeatureChoice>& features);
  void select_text(const std::string& column);
  /// Reads the labels and dense values too, and returns how many of the latter a sample has.
  std::int64_t require_labels();
  /// Reads no other rows, counted from 0 over all files. Parquet's row groups that lie outside are
  /// not touched.
  void select_rows(Range rows);
  /// Lets blocks give a file's own dictionaries. For a caller that reads only bags, without
  /// weights.
  void keep_codes();

  /// False after the last sample. Use one form or the other; passing the same object again saves
  /// allocations.
  [[nodiscard]] bool next(SampleBlock& block);
  [[nodiscard]] bool next(Sample& sample);
  /// Of the last sample that `next` gave, or of the one at this place in the last block.
  [[nodiscard]] SourceLocation location(std::optional<std::int64_t> place = {}) const;

  [[nodiscard]] DataSummary summary() const;
  /// Of lines that are no samples, such as a title, and of text among integers.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// What a Parquet file's footer tells without reading any row.
struct ParquetFooter {
  std::int64_t row_count = 0;
  std::uint64_t digest = 0;  ///< Of the footer's bytes.
};

/// Nothing if the file is not Parquet, or is a pipe.
[[nodiscard]] std::optional<ParquetFooter> read_parquet_footer(const std::string& path);

}  // namespace shardsim::sim
