#include "tools/analyze/analysis_samples.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/text.h"
#include "shardsim/os/external_sort.h"
#include "tools/analyze/analysis_notes.h"
#include "tools/analyze/analysis_shares.h"

namespace shardsim::sim {
namespace {

std::vector<std::string> features_to_measure(SampleReader& reader, const AnalysisInput& input,
                                             const std::string& group_by) {
  const auto column_of = [&](const std::string& name) {
    return reader.name_of_column(name).value_or(name);
  };
  std::vector<std::string> features = input.features;
  for (auto name = features.begin(); name != features.end(); ++name) {
    const auto same = std::ranges::find(features.begin(), name, column_of(*name), column_of);
    if (same == name) continue;
    throw InputError(fmt::format("{} and {} are one column, whose ids would count twice",
                                 excerpt(*same), excerpt(*name)),
                     "Give --feature once for each column.");
  }
  if (features.empty()) {
    features = reader.feature_names();
    std::vector<std::string> others = input.weights;
    if (!group_by.empty()) others.push_back(group_by);
    if (reader.format() == FileFormat::MovieLens) others.emplace_back("timestamp");
    for (const std::string& other : others) std::erase(features, column_of(other));
  }
  if (features.empty()) {
    throw InputError("the data has no column of ids to measure", "Name one with --feature.");
  }
  return features;
}

std::vector<FeatureChoice> choices_of(const std::vector<std::string>& features,
                                      const AnalysisInput& input) {
  std::vector<FeatureChoice> choices;
  choices.reserve(features.size() + 1);
  for (const std::string& name : features) {
    choices.push_back({.name = name, .row_count = input.num_embeddings});
  }
  return choices;
}

std::unique_ptr<SampleReader> open_share(const FileShares::Share& share,
                                         const AnalysisInput& input) {
  auto reader = std::make_unique<SampleReader>(share.files, FileFormat::Guess, input.columns);
  if (share.rows) reader->select_rows(*share.rows);
  return reader;
}

/// Rows as samples, read from the files each time.
class FileSamples final : public analysis::BlockSource {
 public:
  /// `reader` is of `own_share`, and has given no row yet.
  FileSamples(AnalysisInput input, FileShares shares, Range own_share,
              std::unique_ptr<SampleReader> reader)
      : input_(std::move(input)),
        shares_(std::move(shares)),
        features_(features_to_measure(*reader, input_, "")),
        own_share_(own_share),
        own_reader_(std::move(reader)) {}

  [[nodiscard]] std::vector<std::string> feature_names() const override { return features_; }
  [[nodiscard]] bool is_split_by_file() const override { return shares_.is_by_file(); }
  [[nodiscard]] std::int64_t size() const override { return shares_.size(); }

  // These options change which ids a cell has. The others change only the list of features.
  [[nodiscard]] std::uint64_t digest() const override {
    const std::string options =
        fmt::format("{:?} {}", input_.columns.bag_separator, input_.columns.text_columns);
    return hash_id(static_cast<std::int64_t>(hash_text(options)), shares_.digest());
  }

  [[nodiscard]] std::uint64_t digest_of(Range files) const override {
    return shares_.digest_of(files);
  }

  std::string visit_blocks(Range share, const analysis::BlockVisitor& visitor) const override {
    if (share.size() == 0) return {};
    const std::unique_ptr<SampleReader> reader =
        own_reader_ && share == own_share_ ? std::move(own_reader_) : reader_of(share);
    reader->select(choices_of(features_, input_));
    reader->keep_codes();
    std::vector<analysis::Column> columns(features_.size());
    for (SampleBlock block; reader->next(block);) {
      for (std::size_t i = 0; i < columns.size(); ++i) {
        const BagColumn& bags = block.features[i];
        columns[i] = {bags.offsets, bags.ids, bags.has_one_id_each, bags.dictionary, bags.codes};
      }
      visitor(block.size, columns);
    }
    return write_reading_note({reader->summary(), reader->warnings()});
  }

  [[nodiscard]] std::string join_notes(const std::vector<std::string>& notes) const override {
    ReadingNote whole = join_reading_notes(notes, input_.columns);
    whole.summary.file_count = count_of(shares_.files());
    return write_reading_note(whole);
  }

 private:
  [[nodiscard]] std::unique_ptr<SampleReader> reader_of(Range share) const {
    const FileShares::Share located = shares_.locate(share);
    std::unique_ptr<SampleReader> reader = open_share(located, input_);
    for (const std::string& name : features_to_measure(*reader, input_, "")) {
      if (std::ranges::count(features_, name) > 0) continue;
      throw InputError(fmt::format("the column {} is not in every file", excerpt(name)),
                       "Name the columns to measure with --feature.",
                       {escape_controls(located.files.front().path)});
    }
    return reader;
  }

  AnalysisInput input_;
  FileShares shares_;
  std::vector<std::string> features_;
  Range own_share_;
  mutable std::unique_ptr<SampleReader> own_reader_;  ///< Kept, since a pipe opens only once.
};

/// Gathers the rows that share a key into one sample.
class RowGroups {
 public:
  explicit RowGroups(const analysis::Workspace& workspace) : sorter_(workspace) {}

  /// The key is in the last of the bags.
  void add(const analysis::Bags& bags) {
    const std::int64_t key = bags.back().front();
    for (auto bag = bags.begin(); bag + 1 != bags.end(); ++bag) {
      sorter_.add(key, count_of(*bag));
      for (const std::int64_t id : *bag) sorter_.add(key, id);
    }
  }

  void move_into(analysis::SpooledSamples& samples) {
    analysis::Bags bags(samples.feature_names().size());
    while (has_next()) {
      for (const std::int64_t key = records_[next_]; has_next() && records_[next_] == key;) {
        for (std::vector<std::int64_t>& bag : bags) {
          for (std::int64_t left = take_value(); left > 0; --left) bag.push_back(take_value());
        }
      }
      // The digest then does not depend on the order of the rows, as the results do not.
      for (std::vector<std::int64_t>& bag : bags) std::ranges::sort(bag);
      samples.add(bags);
      for (std::vector<std::int64_t>& bag : bags) bag.clear();
    }
  }

 private:
  bool has_next() {
    constexpr std::int64_t kRecordsAtATime = 4096;
    if (next_ == records_.size()) {
      records_ = sorter_.take(std::min(sorter_.size(), kRecordsAtATime));
      next_ = 0;
    }
    return !records_.empty();
  }

  std::int64_t take_value() {
    const bool is_left = has_next();
    SHARDSIM_ASSERT(is_left);
    next_ += 2;
    return records_[next_ - 1];
  }

  RecordSorter sorter_;  ///< Under a row's key: each bag's length, and then its ids.
  std::vector<std::int64_t> records_;
  std::size_t next_ = 0;
};

AnalysisSamples spool_samples(SampleReader& reader, const AnalysisInput& input,
                              const std::string& group_by, const analysis::Workspace& workspace,
                              const std::function<void(std::int64_t)>& on_rows) {
  const std::vector<std::string> features = features_to_measure(reader, input, group_by);
  std::vector<FeatureChoice> choices = choices_of(features, input);
  if (!group_by.empty()) choices.push_back({.name = group_by});
  reader.select(choices);

  auto samples = std::make_unique<analysis::SpooledSamples>(workspace, features);
  RowGroups groups(workspace);
  Sample sample;
  for (std::int64_t row = 1; reader.next(sample); ++row) {
    if (group_by.empty()) {
      samples->add(sample.bags);
    } else if (sample.bags.back().size() == 1) {
      groups.add(sample.bags);
    } else {
      throw InputError(fmt::format("the row has {} ids in {}, so it belongs to no one sample",
                                   sample.bags.back().size(), excerpt(group_by)),
                       "Give the row one, or make each row a sample with --by-row.",
                       reader.location());
    }
    if (row % 1024 == 0 && on_rows) on_rows(row);
  }
  groups.move_into(*samples);
  return {std::move(samples), group_by, write_reading_note({reader.summary(), reader.warnings()})};
}

}  // namespace

AnalysisSamples open_analysis_samples(const AnalysisInput& input,
                                      std::optional<analysis::Worker> worker,
                                      const analysis::Workspace& workspace,
                                      const std::function<void(std::int64_t)>& on_rows) {
  FileShares shares(list_data_files(input.paths), worker.value_or(analysis::Worker{}));
  const Range whole{0, shares.size()};
  const Range own = worker && shares.is_divisible() ? split_evenly(whole.end, *worker) : whole;
  std::unique_ptr<SampleReader> reader = open_share(shares.locate(own), input);
  const std::string group_by =
      input.group_by.value_or(reader->format() == FileFormat::MovieLens ? "user" : "");
  if (group_by.empty() && (!worker || shares.is_divisible())) {
    return {std::make_unique<FileSamples>(input, std::move(shares), own, std::move(reader))};
  }
  if (own != whole) reader = open_share(shares.locate(whole), input);
  return spool_samples(*reader, input, group_by, workspace, on_rows);
}

}  // namespace shardsim::sim
