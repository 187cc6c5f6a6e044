#include "tools/analyze/analysis_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardsim::sim::oracle {
namespace {

using DatasetItems = std::vector<std::vector<std::int64_t>>;
using AnalysisFiles = std::map<std::string, std::string>;
using IdHistogram = std::map<std::int64_t, std::int64_t>;

std::string little_endian(std::uint64_t value, int byte_count) {
  std::string bytes;
  for (int i = 0; i < byte_count; ++i, value /= 256) bytes += static_cast<char>(value % 256);
  return bytes;
}

/// The format's code for the narrowest type, and its bytes.
std::pair<int, int> narrowest_type_of(const DatasetItems& items) {
  std::int64_t low = 0;
  std::int64_t high = 0;
  for (const auto& item : items) {
    for (const std::int64_t value : item) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  if (low == 0) {
    if (high <= UINT8_MAX) return {1, 1};
    if (high <= UINT16_MAX) return {6, 2};
    return high <= UINT32_MAX ? std::pair(7, 4) : std::pair(8, 8);
  }
  if (low >= INT8_MIN && high <= INT8_MAX) return {2, 1};
  if (low >= INT16_MIN && high <= INT16_MAX) return {3, 2};
  return low >= INT32_MIN && high <= INT32_MAX ? std::pair(4, 4) : std::pair(5, 8);
}

void add_expected_dataset(AnalysisFiles& files, const std::string& prefix,
                          const DatasetItems& items) {
  const auto [code, width] = narrowest_type_of(items);
  std::string data;
  std::string lengths;
  std::string offsets;
  for (const auto& item : items) {
    lengths += little_endian(item.size(), 4);
    offsets += little_endian(data.size(), 8);
    for (const std::int64_t value : item) data += little_endian(value, width);
  }
  files[prefix + ".bin"] = data;
  files[prefix + ".idx"] = std::string("MMIDIDX\0\0", 9) + little_endian(1, 8) +
                           little_endian(code, 1) + little_endian(items.size(), 8) +
                           little_endian(2, 8) + lengths + offsets + little_endian(0, 8) +
                           little_endian(items.size(), 8);
}

void add_per_sample_metric(AnalysisFiles& files, const std::string& name,
                           const std::vector<std::int64_t>& values) {
  DatasetItems by_sample;
  std::map<std::int64_t, std::vector<std::int64_t>> samples_with;
  for (const std::int64_t value : values) {
    samples_with[value].push_back(static_cast<std::int64_t>(by_sample.size()));
    by_sample.push_back({value});
  }
  DatasetItems distinct;
  DatasetItems lists;
  DatasetItems joined;
  for (const auto& [value, samples] : samples_with) {
    if (lists.size() % std::max<std::size_t>(1, samples_with.size() / 100) == 0) {
      joined.emplace_back();
    }
    joined.back().insert(joined.back().end(), samples.begin(), samples.end());
    distinct.push_back({value});
    lists.push_back(samples);
  }
  const std::string stem = name + "/" + name;
  add_expected_dataset(files, stem + "_sample_to_metric", by_sample);
  add_expected_dataset(files, stem + "_index_to_metric", distinct);
  add_expected_dataset(files, stem + "_index_to_sample", lists);
  add_expected_dataset(files, stem + "_index_to_sample_percentile_merged", joined);
}

void add_id_frequency(AnalysisFiles& files, std::vector<IdHistogram> histograms,
                      std::int64_t num_embeddings) {
  DatasetItems ids(histograms.size());
  DatasetItems counts(histograms.size());
  for (std::size_t feature = 0; feature < histograms.size(); ++feature) {
    for (std::int64_t row = 0; row < num_embeddings; ++row) histograms[feature][row] += 0;
    for (const auto& [id, count] : histograms[feature]) {
      ids[feature].push_back(id);
      counts[feature].push_back(count);
    }
  }
  add_expected_dataset(files, "id_frequency/id_frequency_ids", ids);
  add_expected_dataset(files, "id_frequency/id_frequency_metric_value", counts);
}

}  // namespace

std::map<std::string, std::string> expected_analysis_files(AnalysedSamples samples,
                                                           const std::vector<std::string>& metrics,
                                                           std::int64_t num_embeddings) {
  std::vector<IdHistogram> histograms(samples.at(0).size());
  std::vector<double> totals(histograms.size());
  for (auto& bags : samples) {
    for (std::size_t feature = 0; feature < bags.size(); ++feature) {
      for (std::int64_t& id : bags[feature]) {
        const auto pattern = static_cast<std::uint64_t>(id);
        if (num_embeddings > 0) id = static_cast<std::int64_t>(pattern % num_embeddings);
        ++histograms[feature][id];
        ++totals[feature];
      }
    }
  }
  std::map<std::string, std::vector<std::int64_t>> values;
  for (const auto& bags : samples) {
    std::int64_t& length = values["seqlen"].emplace_back();
    std::int64_t& rarity = values["id_rarity"].emplace_back();
    for (std::size_t feature = 0; feature < bags.size(); ++feature) {
      for (const std::int64_t id : bags[feature]) {
        const long double frequency =
            static_cast<long double>(histograms[feature][id]) / totals[feature];
        rarity += std::llround(-100 * std::log(frequency) / std::log(2.0L));
        ++length;
      }
    }
  }
  AnalysisFiles files;
  for (const std::string& name : metrics) {
    if (name == "id_frequency") {
      add_id_frequency(files, histograms, num_embeddings);
    } else {
      add_per_sample_metric(files, name, values.at(name));
    }
  }
  return files;
}

}  // namespace shardsim::sim::oracle
