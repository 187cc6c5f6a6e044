#include "shardsim/readers/ordered_samples.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <functional>
#include <queue>
#include <utility>

#include "shardsim/core/index.h"
#include "shardsim/core/text.h"
#include "shardsim/os/spill.h"
#include "shardsim/readers/cells.h"

namespace shardsim::sim {
namespace {

using readers::SampleTime;

// A packed sample is its time, its label or -1, and then lists, each after its length: the bits of
// its dense values, and for each bag its ids and the bits of its weights.
void pack_timed_sample(SampleTime time, const Sample& sample, std::vector<std::int64_t>& words) {
  const auto pack = [&](const std::vector<float>& values) {
    words.push_back(count_of(values));
    for (const float value : values) words.push_back(std::bit_cast<std::uint32_t>(value));
  };
  words.insert(words.end(),
               {time.first, time.second, static_cast<std::int64_t>(sample.label.value_or(-1))});
  pack(sample.dense);
  for (std::size_t i = 0; i < sample.bags.size(); ++i) {
    words.push_back(count_of(sample.bags[i]));
    words.insert(words.end(), sample.bags[i].begin(), sample.bags[i].end());
    pack(sample.weights[i]);
  }
}

SampleTime time_of_packed(std::span<const std::int64_t> words) { return {words[0], words[1]}; }

void unpack_timed_sample(std::span<const std::int64_t> words, Sample& sample) {
  auto next = words.begin() + 3;
  const auto unpack = [&](std::vector<float>& values) {
    values.resize(*next++);
    for (float& value : values) value = std::bit_cast<float>(static_cast<std::uint32_t>(*next++));
  };
  sample = {.label = words[2] < 0 ? std::nullopt : std::optional(static_cast<float>(words[2]))};
  unpack(sample.dense);
  while (next != words.end()) {
    sample.bags.emplace_back(next + 1, next + 1 + *next);
    next += 1 + *next;
    unpack(sample.weights.emplace_back());
  }
}

}  // namespace

class OrderedSamples::Runs {
 public:
  void add(SampleTime time, const Sample& sample) {
    const std::int64_t begin = count_of(unsorted_);
    pack_timed_sample(time, sample, unsorted_);
    places_.push_back({begin, count_of(unsorted_)});
  }

  [[nodiscard]] std::int64_t unsorted_bytes() const {
    return count_of(std::as_bytes(std::span(unsorted_)));
  }

  void close_run() {
    const auto packed = [&](Range place) {
      return std::span(unsorted_).subspan(place.begin, place.size());
    };
    std::ranges::sort(places_, {}, [&](Range place) {
      return std::pair(time_of_packed(packed(place)), place.begin);
    });
    Run& run = runs_.emplace_back(file_);
    for (const Range place : places_) run.samples.append(packed(place));
    unsorted_.clear();
    places_.clear();
    advance(runs_.size() - 1);
  }

  bool take_earliest(Sample& sample) {
    if (heads_.empty()) return false;
    const std::size_t run = heads_.top().second;
    heads_.pop();
    unpack_timed_sample(runs_[run].head, sample);
    advance(run);
    return true;
  }

 private:
  struct Run {
    explicit Run(std::shared_ptr<SpillFile> file) : samples(std::move(file)), reader(samples) {}

    SpilledLists samples;
    SpilledLists::Reader reader;
    std::vector<std::int64_t> head;
  };

  /// Of equal times, the earlier run's comes first.
  using Head = std::pair<SampleTime, std::size_t>;

  void advance(std::size_t index) {
    Run& run = runs_[index];
    if (run.reader.next(run.head)) heads_.emplace(time_of_packed(run.head), index);
  }

  std::shared_ptr<SpillFile> file_ = std::make_shared<SpillFile>();
  std::vector<std::int64_t> unsorted_;
  std::vector<Range> places_;
  std::deque<Run> runs_;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads_;
};

OrderedSamples::OrderedSamples(std::unique_ptr<SampleReader> file, std::string time_column,
                               std::function<void(std::int64_t)> on_progress,
                               std::int64_t run_bytes)
    : file_(std::move(file)),
      time_column_(std::move(time_column)),
      on_progress_(std::move(on_progress)),
      run_bytes_(run_bytes) {
  if (!time_column_.empty()) file_->select_text(time_column_);
}

OrderedSamples::~OrderedSamples() = default;

bool OrderedSamples::next(Sample& sample) {
  if (time_column_.empty()) return file_->next(sample);
  if (!runs_) sort_file();
  return runs_->take_earliest(sample);
}

void OrderedSamples::sort_file() {
  runs_ = std::make_unique<Runs>();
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
    runs_->add(*time, sample);
    if (runs_->unsorted_bytes() < run_bytes_) continue;
    runs_->close_run();
    if (on_progress_) on_progress_(count);
  }
  runs_->close_run();
}

}  // namespace shardsim::sim
