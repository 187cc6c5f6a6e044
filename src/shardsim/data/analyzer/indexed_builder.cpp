#include "shardsim/data/analyzer/indexed_builder.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "shardsim/core/error.h"

namespace shardsim::analysis {

IndexedDatasetBuilder::IndexedDatasetBuilder(StagedFiles& staged, std::string prefix,
                                             IntegerType type)
    : prefix_(std::move(prefix)),
      type_(type),
      data_(staged.create(prefix_ + ".bin")),
      index_(staged.create(prefix_ + ".idx")),
      lengths_(staged.workspace()) {}

void IndexedDatasetBuilder::add_item(std::span<const std::int64_t> elements) {
  add_elements(elements);
  add_length(count_of(elements));
}

void IndexedDatasetBuilder::add_items(std::span<const std::int64_t> elements,
                                      std::span<const std::int64_t> lengths) {
  require_size("elements of the items", count_of(elements),
               std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0}));
  add_elements(elements);
  add_lengths(lengths);
}

void IndexedDatasetBuilder::add_dataset(const IndexedDataset& other) {
  if (other.type() != type_) {
    throw InputError("a dataset of another element type cannot be appended",
                     "Write both with one type.", {prefix_});
  }
  bool is_first = true;
  other.scan_documents([&](std::span<const std::int64_t> boundaries) {
    for (const std::int64_t boundary : boundaries) {
      if (!std::exchange(is_first, false)) documents_.push_back(item_count_ + boundary);
    }
  });
  other.scan_elements([&](std::span<const std::int64_t> elements) { add_elements(elements); });
  other.scan_lengths([&](std::span<const std::int64_t> lengths) { add_lengths(lengths); });
}

void IndexedDatasetBuilder::add_elements(std::span<const std::int64_t> elements) {
  std::int64_t least = 0;
  std::int64_t most = 0;
  for (const std::int64_t value : elements) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  for (const std::int64_t value : {least, most}) {
    if (as_stored(type_, value) == value) continue;
    throw InputError(fmt::format("{} does not fit the dataset's element type", value),
                     "Choose the type with fitting_type.", {prefix_});
  }
  bytes_.clear();
  append_packed(type_, elements, bytes_);
  data_.write(bytes_);
  unlisted_elements_ += count_of(elements);
}

void IndexedDatasetBuilder::add_lengths(std::span<const std::int64_t> lengths) {
  constexpr std::size_t kLeastBlockLength = 4096;
  std::int64_t element_count = 0;
  for (const std::int64_t length : lengths) {
    if (length < 0 || length > std::numeric_limits<std::int32_t>::max()) {
      throw InputError(
          fmt::format("an item of {} elements is outside the format's 0 to 2^31 - 1", length),
          "Split the data.", {prefix_});
    }
    element_count += length;
  }
  item_count_ += count_of(lengths);
  unlisted_elements_ -= element_count;
  last_lengths_.insert(last_lengths_.end(), lengths.begin(), lengths.end());
  if (last_lengths_.size() < kLeastBlockLength) return;
  lengths_.append(last_lengths_);
  last_lengths_.clear();
}

void IndexedDatasetBuilder::finalize() {
  require_size("elements outside every item", unlisted_elements_, 0);
  end_document();
  lengths_.append(last_lengths_);
  bytes_ = kIndexMagic;
  const auto put = [&](IntegerType type, std::span<const std::int64_t> values) {
    constexpr std::size_t kWrittenBytes = std::size_t{1} << 16U;
    append_packed(type, values, bytes_);
    if (bytes_.size() < kWrittenBytes) return;
    index_.write(bytes_);
    bytes_.clear();
  };
  put(IntegerType::I64, std::array{kIndexVersion});
  put(IntegerType::U8, std::array{static_cast<std::int64_t>(type_)});
  put(IntegerType::I64, std::array{item_count_, count_of(documents_)});
  for (Spool::Reader lengths = lengths_.read(); !lengths.at_end();) {
    put(IntegerType::I32, lengths.next_block());
  }
  const std::int64_t width = bytes_of(type_);
  std::int64_t offset = 0;
  std::vector<std::int64_t> offsets;
  for (Spool::Reader lengths = lengths_.read(); !lengths.at_end();) {
    const std::span<const std::int64_t> block = lengths.next_block();
    offsets.assign(block.begin(), block.end());
    for (std::int64_t& entry : offsets) offset += width * std::exchange(entry, offset);
    put(IntegerType::I64, offsets);
  }
  put(IntegerType::I64, documents_);
  index_.write(bytes_);
  data_.sync();
  index_.sync();
}

}  // namespace shardsim::analysis
