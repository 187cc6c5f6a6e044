#include "shardsim/data/analyzer/indexed_builder.h"

#include <fmt/core.h>

#include <limits>
#include <numeric>
#include <utility>

#include "shardsim/core/error.h"

namespace shardsim::analysis {
namespace {

void append_low_bytes(std::string& bytes, std::int64_t value, std::int64_t count) {
  bytes.append(reinterpret_cast<const char*>(&value), count);
}

}  // namespace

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
  for (const std::int64_t length : lengths) add_length(length);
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
  other.scan_lengths([&](std::span<const std::int64_t> lengths) {
    for (const std::int64_t length : lengths) add_length(length);
  });
}

void IndexedDatasetBuilder::add_elements(std::span<const std::int64_t> elements) {
  bytes_.clear();
  for (const std::int64_t value : elements) {
    if (as_stored(type_, value) != value) {
      throw InputError(fmt::format("{} does not fit the dataset's element type", value),
                       "Choose the type with fitting_type.", {prefix_});
    }
    append_low_bytes(bytes_, value, bytes_of(type_));
  }
  data_.write(bytes_);
  unlisted_elements_ += count_of(elements);
}

void IndexedDatasetBuilder::add_length(std::int64_t length) {
  if (length < 0 || length > std::numeric_limits<std::int32_t>::max()) {
    throw InputError(
        fmt::format("an item of {} elements is outside the format's 0 to 2^31 - 1", length),
        "Split the data.", {prefix_});
  }
  lengths_.put(length);
  ++item_count_;
  unlisted_elements_ -= length;
}

void IndexedDatasetBuilder::finalize() {
  require_size("elements outside every item", unlisted_elements_, 0);
  end_document();
  bytes_ = kIndexMagic;
  const auto put = [&](std::int64_t value, std::int64_t byte_count) {
    constexpr std::size_t kWrittenBytes = std::size_t{1} << 16U;
    append_low_bytes(bytes_, value, byte_count);
    if (bytes_.size() < kWrittenBytes) return;
    index_.write(bytes_);
    bytes_.clear();
  };
  put(kIndexVersion, 8);
  put(static_cast<std::int64_t>(type_), 1);
  put(item_count_, 8);
  put(count_of(documents_), 8);
  for (Spool::Reader lengths = lengths_.read(); !lengths.at_end();) put(lengths.get(), 4);
  std::int64_t offset = 0;
  for (Spool::Reader lengths = lengths_.read(); !lengths.at_end();) {
    put(offset, 8);
    offset += lengths.get() * bytes_of(type_);
  }
  for (const std::int64_t boundary : documents_) put(boundary, 8);
  index_.write(bytes_);
  data_.sync();
  index_.sync();
}

}  // namespace shardsim::analysis
