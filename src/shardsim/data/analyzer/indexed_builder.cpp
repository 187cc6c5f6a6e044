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
  // From the type's least value, each must be within its width. That is quicker than comparing.
  const std::int64_t bits = 8 * bytes_of(type_);
  const std::uint64_t half = is_signed(type_) ? std::uint64_t{1} << (bits - 1) : 0;
  if (bits < 64 && bits_used_by(elements, half) >> bits != 0) {
    const std::int64_t value =
        *std::ranges::find_if(elements, [&](auto each) { return as_stored(type_, each) != each; });
    throw InputError(fmt::format("{} does not fit the dataset's element type", value),
                     "Choose the type with fitting_type.", {prefix_});
  }
  bytes_.clear();
  append_packed(type_, elements, bytes_);
  data_.write(bytes_);
  unlisted_elements_ += count_of(elements);
}

void IndexedDatasetBuilder::add_lengths(std::span<const std::int64_t> lengths) {
  for (auto next = lengths.begin(); next != lengths.end();) {
    const auto end = std::find_if(next, lengths.end(), [&](auto other) { return other != *next; });
    add_length(*next, end - next);
    next = end;
  }
}

void IndexedDatasetBuilder::add_length(std::int64_t length, std::int64_t item_count) {
  constexpr std::size_t kBlockLength = 4096;
  if (length < 0 || length > std::numeric_limits<std::int32_t>::max()) {
    throw InputError(
        fmt::format("an item of {} elements is outside the format's 0 to 2^31 - 1", length),
        "Split the data.", {prefix_});
  }
  item_count_ += item_count;
  unlisted_elements_ -= length * item_count;
  if (!last_lengths_.empty() && last_lengths_.end()[-2] == length) {
    last_lengths_.back() += item_count;
    return;
  }
  if (last_lengths_.size() == kBlockLength) lengths_.append(std::exchange(last_lengths_, {}));
  last_lengths_.insert(last_lengths_.end(), {length, item_count});
}

template <typename T>
void IndexedDatasetBuilder::write_for_each_item(const auto& value_for) {
  std::vector<T> values(std::min<std::int64_t>(item_count_, 1 << 16));
  std::int64_t filled = 0;
  const auto flush = [&] {
    index_.write({reinterpret_cast<const char*>(values.data()), filled * sizeof(T)});
    filled = 0;
  };
  for (Spool::Reader runs = lengths_.read(); !runs.at_end();) {
    const std::span<const std::int64_t> block = runs.next_block();
    for (std::size_t i = 0; i < block.size(); i += 2) {
      const std::int64_t length = block[i];
      for (std::int64_t left = block[i + 1]; left > 0;) {
        if (filled == count_of(values)) flush();
        const std::int64_t count = std::min(left, count_of(values) - filled);
        std::generate_n(&values[filled], count, [&] { return static_cast<T>(value_for(length)); });
        filled += count;
        left -= count;
      }
    }
  }
  if (filled > 0) flush();
}

void IndexedDatasetBuilder::finalize() {
  require_size("elements outside every item", unlisted_elements_, 0);
  end_document();
  lengths_.append(last_lengths_);
  bytes_ = kIndexMagic;
  append_packed(IntegerType::I64, std::array{kIndexVersion}, bytes_);
  append_packed(IntegerType::U8, std::array{static_cast<std::int64_t>(type_)}, bytes_);
  append_packed(IntegerType::I64, std::array{item_count_, count_of(documents_)}, bytes_);
  index_.write(bytes_);
  write_for_each_item<std::int32_t>([](std::int64_t length) { return length; });
  const std::int64_t width = bytes_of(type_);
  std::int64_t offset = 0;
  write_for_each_item<std::int64_t>(
      [&](std::int64_t length) { return std::exchange(offset, offset + width * length); });
  bytes_.clear();
  append_packed(IntegerType::I64, documents_, bytes_);
  index_.write(bytes_);
  data_.sync();
  index_.sync();
}

}  // namespace shardsim::analysis
