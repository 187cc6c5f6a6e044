#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/os/spool.h"

namespace shardsim::analysis {

using shardsim::Workspace;

/// One feature's bags of consecutive samples.
struct Column {
  /// Sample i has the ids from offsets[i] to offsets[i + 1]. The first offset is 0.
  std::span<const std::int64_t> offsets;
  std::span<const std::int64_t> ids;
  bool has_one_id_each = false;  ///< If it is known without a look at the offsets.
  /// If there is a dictionary, `codes` stands in for `ids`, with each id's place in it. Blocks that
  /// share one are counted without looking their ids up again.
  std::shared_ptr<const std::vector<std::int64_t>> dictionary;
  std::span<const std::uint32_t> codes;
};

/// Gets a number of samples, and a column of them for each feature.
using BlockVisitor = std::function<void(std::int64_t, const std::vector<Column>&)>;

/// Data that workers can read in shares, by column. A share is a range of the samples or, where
/// they cannot be counted without reading them, of the files.
class BlockSource {
 public:
  virtual ~BlockSource() = default;

  [[nodiscard]] virtual std::vector<std::string> feature_names() const = 0;
  [[nodiscard]] virtual bool is_split_by_file() const { return false; }
  /// The number of samples, or of files.
  [[nodiscard]] virtual std::int64_t size() const = 0;
  /// Stands for the data, so that workers can tell whether they were given the same.
  [[nodiscard]] virtual std::uint64_t digest() const = 0;
  /// Stands for some of the files, so that a merge can tell that their part is stale.
  [[nodiscard]] virtual std::uint64_t digest_of(Range /*files*/) const { return 0; }

  /// Returns a note, in UTF-8, of how the share was read. The analyzer only passes it on.
  virtual std::string visit_blocks(Range share, const BlockVisitor& visitor) const = 0;
  /// One note for those of all shares. It may throw, and then no results are written.
  [[nodiscard]] virtual std::string join_notes(const std::vector<std::string>& /*notes*/) const {
    return {};
  }
};

/// One sample: a list of ids for each feature.
using Bags = std::vector<std::vector<std::int64_t>>;

/// Samples that can be read one by one, from any place, any number of times.
class SampleSource : public BlockSource {
 public:
  virtual void visit(Range samples, const std::function<void(const Bags&)>& visitor) const = 0;

  std::string visit_blocks(Range share, const BlockVisitor& visitor) const override;
};

/// Samples that are added one by one, and kept in a spool. The digest is of all their ids.
class SpooledSamples final : public SampleSource {
 public:
  SpooledSamples(const Workspace& workspace, std::vector<std::string> feature_names);

  void add(const Bags& bags);

  [[nodiscard]] std::vector<std::string> feature_names() const override { return feature_names_; }
  [[nodiscard]] std::int64_t size() const override { return size_; }
  [[nodiscard]] std::uint64_t digest() const override { return digest_; }
  void visit(Range samples, const std::function<void(const Bags&)>& visitor) const override;

 private:
  struct Mark {
    std::int64_t sample = 0;
    std::int64_t position = 0;
  };

  std::vector<std::string> feature_names_;
  std::int64_t block_length_;
  Spool spool_;
  std::vector<std::int64_t> last_block_;  ///< Each bag's length, and then its ids.
  std::vector<Mark> marks_ = {{}};        ///< Where each block starts, the last too.
  std::int64_t size_ = 0;
  std::uint64_t digest_ = 0;
};

}  // namespace shardsim::analysis
