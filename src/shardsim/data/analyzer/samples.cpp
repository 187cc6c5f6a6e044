#include "shardsim/data/analyzer/samples.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/data/analyzer/record_sorter.h"
#include "shardsim/data/file_layout.h"
#include "shardsim/data/text.h"

namespace shardsim::analysis {
namespace {

/// In a record of (key, feature, id), the feature that only says that the key was seen.
constexpr std::int64_t kNoFeature = -1;

std::vector<std::string> chosen_features(const SampleReader& reader, SampleSelection selection) {
  std::vector<std::string> features = std::move(selection.features);
  const auto folded = [&](const std::string& name) {
    return folded_feature_name(reader.format(), name);
  };
  const std::vector<std::string> known = reader.feature_names();
  for (auto name = features.begin(); name != features.end(); ++name) {
    const auto twin = std::ranges::find(features.begin(), name, folded(*name), folded);
    // Two columns may have names that differ only in case.
    if (twin == name || (*twin != *name && std::ranges::count(known, folded(*name), folded) > 1))
      continue;
    throw InputError(fmt::format("{} and {} are one column, whose ids would count twice",
                                 excerpt(*twin), excerpt(*name)),
                     "Give --feature once for each column.");
  }
  if (features.empty()) {
    features = known;
    std::erase_if(features, [&](const std::string& name) {
      return !selection.group_by.empty() && folded(name) == folded(selection.group_by);
    });
  }
  if (features.empty()) {
    throw InputError("the file has no column of ids to measure", "Name one with --feature.");
  }
  return features;
}

// The key is the last of the bags.
void add_to_group(const Bags& bags, const SampleReader& reader, const std::string& key_name,
                  RecordSorter& sorter) {
  if (bags.back().size() != 1) {
    throw InputError(fmt::format("the row has {} ids in {}, so it belongs to no one sample",
                                 bags.back().size(), excerpt(key_name)),
                     "Give the row one, or make each row a sample with --by-row.",
                     reader.location());
  }
  const std::int64_t key = bags.back().front();
  const std::int64_t size_before = sorter.size();
  for (std::int64_t feature = 0; feature + 1 < count_of(bags); ++feature) {
    for (const std::int64_t id : bags[feature]) sorter.add({key, feature, id});
  }
  if (sorter.size() == size_before) sorter.add({key, kNoFeature, 0});
}

void add_groups(RecordSorter& sorter, SpooledSamples& samples) {
  Bags bags(samples.feature_names().size());
  for (auto record = sorter.take(); record;) {
    for (const std::int64_t key = record->front(); record && record->front() == key;
         record = sorter.take()) {
      if ((*record)[1] != kNoFeature) bags[(*record)[1]].push_back((*record)[2]);
    }
    samples.add(bags);
    for (std::vector<std::int64_t>& bag : bags) bag.clear();
  }
}

}  // namespace

SpooledSamples::SpooledSamples(const Workspace& workspace, std::vector<std::string> feature_names)
    : feature_names_(std::move(feature_names)), spool_(workspace) {}

void SpooledSamples::add(const Bags& bags) {
  require_size("bags of a sample", count_of(bags), count_of(feature_names_));
  if (size_++ % kSamplesPerMark == 0) marks_.push_back(spool_.position());
  const auto put = [&](std::int64_t value) {
    spool_.put(value);
    digest_ = hash_id(value, digest_);
  };
  for (const std::vector<std::int64_t>& bag : bags) {
    put(count_of(bag));
    for (const std::int64_t id : bag) put(id);
  }
}

void SpooledSamples::visit(Range samples, const std::function<void(const Bags&)>& visitor) const {
  SHARDSIM_ASSERT(0 <= samples.begin && samples.begin <= samples.end && samples.end <= size_);
  if (samples.size() == 0) return;
  const std::int64_t mark = samples.begin / kSamplesPerMark;
  Spool::Reader reader = spool_.read({marks_[mark], spool_.position()});
  Bags bags(feature_names_.size());
  for (std::int64_t sample = mark * kSamplesPerMark; sample < samples.end; ++sample) {
    for (std::vector<std::int64_t>& bag : bags) {
      bag.resize(reader.get());
      for (std::int64_t& id : bag) id = reader.get();
    }
    if (sample >= samples.begin) visitor(bags);
  }
}

SpooledSamples read_samples(SampleReader& reader, SampleSelection selection,
                            const Workspace& workspace,
                            const std::function<void(std::int64_t)>& on_row) {
  const std::string key = selection.group_by;
  std::vector<std::string> columns = chosen_features(reader, std::move(selection));
  SpooledSamples samples(workspace, columns);
  if (!key.empty()) columns.push_back(key);
  reader.select(columns);

  RecordSorter grouped(workspace);
  Sample sample;
  for (std::int64_t row = 1; reader.next(sample); ++row) {
    if (key.empty()) {
      samples.add(sample.bags);
    } else {
      add_to_group(sample.bags, reader, key, grouped);
    }
    if (on_row) on_row(row);
  }
  add_groups(grouped, samples);
  return samples;
}

}  // namespace shardsim::analysis
