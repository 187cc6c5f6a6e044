#include "shardsim/readers/ordered_samples.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "shardsim/core/index.h"
#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

using readers::SampleTime;

// A packed sample is its label or -1, and then lists, each after its length: the bits of
// its dense values, and for each bag its ids and the bits of its weights.
void pack_sample(const Sample& sample, std::vector<std::int64_t>& words) {
  const auto pack = [&](const std::vector<float>& values) {
    words.push_back(count_of(values));
    for (const float value : values) words.push_back(std::bit_cast<std::uint32_t>(value));
  };
  words.push_back(static_cast<std::int64_t>(sample.label.value_or(-1)));
  pack(sample.dense);
  for (std::size_t i = 0; i < sample.bags.size(); ++i) {
    words.push_back(count_of(sample.bags[i]));
    words.insert(words.end(), sample.bags[i].begin(), sample.bags[i].end());
    pack(sample.weights[i]);
  }
}

void unpack_sample(SortedRuns<SampleTime>::Group& packed, Sample& sample) {
  const auto next = [&] {
    --packed.values_left;
    return packed.values.get();
  };
  const auto unpack = [&](std::vector<float>& values) {
    values.resize(next());
    for (float& value : values) value = std::bit_cast<float>(static_cast<std::uint32_t>(next()));
  };
  const std::int64_t label = next();
  sample = {.label = label < 0 ? std::nullopt : std::optional(static_cast<float>(label))};
  unpack(sample.dense);
  while (packed.values_left > 0) {
    for (std::int64_t& id : sample.bags.emplace_back(next())) id = next();
    unpack(sample.weights.emplace_back());
  }
}

}  // namespace

OrderedSamples::OrderedSamples(std::unique_ptr<SampleReader> file, std::string time_column,
                               std::function<void(std::int64_t)> on_progress,
                               std::int64_t run_bytes)
    : file_(std::move(file)),
      time_column_(std::move(time_column)),
      on_progress_(std::move(on_progress)),
      run_bytes_(run_bytes) {
  if (!time_column_.empty()) file_->select_text(time_column_);
}

bool OrderedSamples::next(Sample& sample) {
  if (time_column_.empty()) return file_->next(sample);
  if (!runs_) sort_file();
  if (runs_->empty()) return false;
  unpack_sample(runs_->front(), sample);
  runs_->pop();
  return true;
}

void OrderedSamples::sort_file() {
  runs_ = std::make_unique<SortedRuns<SampleTime>>(Spool());
  std::vector<std::int64_t> words;
  std::vector<std::pair<SampleTime, Range>> places;
  const auto end_run = [&] {
    std::ranges::sort(places, {},
                      [](const auto& at) { return std::pair(at.first, at.second.begin); });
    for (const auto& [time, place] : places) {
      runs_->start_group(time, place.size());
      for (std::int64_t i = place.begin; i < place.end; ++i) runs_->put(words[i]);
    }
    runs_->end_run();
    words.clear();
    places.clear();
  };
  std::optional<SampleTime> previous;
  Sample sample;
  for (std::int64_t count = 1; file_->next(sample); ++count) {
    const std::optional<SampleTime> time = readers::parse_time_cell(sample.text);
    if (!time) {
      throw TimeError(fmt::format("column {} holds {}, which is not a time", excerpt(time_column_),
                                  excerpt(sample.text)),
                      "Write a number with all its digits, or a date such as 2024-01-31 23:59:00; "
                      "or keep the file's order.",
                      file_->location());
    }
    was_reordered_ = was_reordered_ || time < previous;
    previous = time;
    const std::int64_t begin = count_of(words);
    pack_sample(sample, words);
    places.emplace_back(*time, Range{begin, count_of(words)});
    // A sample's time takes two more words.
    const std::int64_t word_count = count_of(words) + 2 * count_of(places);
    if (word_count * std::int64_t{sizeof words[0]} < run_bytes_) continue;
    end_run();
    if (on_progress_) on_progress_(count);
  }
  end_run();
}

}  // namespace shardsim::sim
