#include "shardsim/data/analyzer/samples.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"

namespace shardsim::analysis {

std::string SampleSource::visit_blocks(Range share, const BlockVisitor& visitor) const {
  constexpr std::int64_t kNumbersPerBlock = std::int64_t{1} << 15;
  const std::size_t feature_count = feature_names().size();
  Bags offsets(feature_count, {0});
  Bags ids(feature_count);
  std::int64_t sample_count = 0;
  std::int64_t number_count = 0;
  const auto flush = [&] {
    std::vector<Column> columns(feature_count);
    for (std::size_t i = 0; i < feature_count; ++i) columns[i] = {offsets[i], ids[i]};
    visitor(sample_count, columns);
    for (std::size_t i = 0; i < feature_count; ++i) {
      offsets[i].resize(1);
      ids[i].clear();
    }
    sample_count = number_count = 0;
  };
  visit(share, [&](const Bags& bags) {
    for (std::size_t i = 0; i < feature_count; ++i) {
      ids[i].insert(ids[i].end(), bags.at(i).begin(), bags.at(i).end());
      offsets[i].push_back(count_of(ids[i]));
      number_count += 1 + count_of(bags[i]);
    }
    ++sample_count;
    if (number_count >= kNumbersPerBlock) flush();
  });
  if (sample_count > 0) flush();
  return {};
}

SpooledSamples::SpooledSamples(const Workspace& workspace, std::vector<std::string> feature_names)
    : feature_names_(std::move(feature_names)),
      block_length_(workspace.batch_size),
      spool_(workspace) {}

void SpooledSamples::add(const Bags& bags) {
  require_size("bags of a sample", count_of(bags), count_of(feature_names_));
  const auto put = [&](std::int64_t value) {
    last_block_.push_back(value);
    digest_ = hash_id(value, digest_);
  };
  for (const std::vector<std::int64_t>& bag : bags) {
    put(count_of(bag));
    for (const std::int64_t id : bag) put(id);
  }
  ++size_;
  if (count_of(last_block_) < block_length_) return;
  spool_.append(last_block_);
  last_block_.clear();
  marks_.push_back({size_, spool_.position()});
}

void SpooledSamples::visit(Range samples, const std::function<void(const Bags&)>& visitor) const {
  SHARDSIM_ASSERT(0 <= samples.begin && samples.begin <= samples.end && samples.end <= size_);
  const Mark start = *std::prev(std::ranges::upper_bound(marks_, samples.begin, {}, &Mark::sample));
  Spool::Reader reader = spool_.read({start.position, spool_.position()});
  std::span<const std::int64_t> numbers;
  Bags bags(feature_names_.size());
  for (std::int64_t sample = start.sample; sample < samples.end; ++sample) {
    if (numbers.empty()) numbers = reader.at_end() ? last_block_ : reader.next_block();
    for (std::vector<std::int64_t>& bag : bags) {
      bag.assign(numbers.begin() + 1, numbers.begin() + 1 + numbers.front());
      numbers = numbers.subspan(1 + bag.size());
    }
    if (sample >= samples.begin) visitor(bags);
  }
}

}  // namespace shardsim::analysis
