#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/spool.h"
#include "shardsim/data/sample_reader.h"

namespace shardsim::analysis {

/// One sample: a list of ids for each feature.
using Bags = std::vector<std::vector<std::int64_t>>;

/// Samples that can be read from any place, any number of times.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  [[nodiscard]] virtual std::vector<std::string> feature_names() const = 0;
  [[nodiscard]] virtual std::int64_t size() const = 0;
  /// Of the contents, so that workers can tell whether they saw the same data.
  [[nodiscard]] virtual std::uint64_t digest() const = 0;
  virtual void visit(Range samples, const std::function<void(const Bags&)>& visitor) const = 0;
};

/// Samples that are added one by one, and kept in a spool.
class SpooledSamples final : public SampleSource {
 public:
  SpooledSamples(const Workspace& workspace, std::vector<std::string> feature_names);

  void add(const Bags& bags);

  [[nodiscard]] std::vector<std::string> feature_names() const override { return feature_names_; }
  [[nodiscard]] std::int64_t size() const override { return size_; }
  [[nodiscard]] std::uint64_t digest() const override { return digest_; }
  void visit(Range samples, const std::function<void(const Bags&)>& visitor) const override;

 private:
  static constexpr std::int64_t kSamplesPerMark = 4096;

  std::vector<std::string> feature_names_;
  Spool spool_;
  std::vector<std::int64_t> marks_;  ///< Positions in the spool to start reading from.
  std::int64_t size_ = 0;
  std::uint64_t digest_ = 0;
};

/// How the rows of a data file become samples.
struct SampleSelection {
  std::vector<std::string> features;  ///< Empty: all but `group_by`.
  /// The rows that share this column's id are one sample, in ascending order of that id, wherever
  /// they are in the file. Empty: a row is a sample.
  std::string group_by;
};

/// Reads all that `reader` has left, once. `on_row` gets the number of rows so far.
[[nodiscard]] SpooledSamples read_samples(SampleReader& reader, SampleSelection selection,
                                          const Workspace& workspace,
                                          const std::function<void(std::int64_t)>& on_row = {});

}  // namespace shardsim::analysis
