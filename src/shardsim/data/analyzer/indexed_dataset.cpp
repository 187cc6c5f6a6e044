#include "shardsim/data/analyzer/indexed_dataset.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/format_error.h"

namespace shardsim::analysis {
namespace {

std::unique_ptr<FileReader> open_half(FileSystem& files, const std::string& path) {
  std::unique_ptr<FileReader> file = files.open(path);
  if (file) return file;
  throw InputError("there is no such file", "An indexed dataset needs both its .idx and its .bin.",
                   {escape_controls(path)});
}

}  // namespace

IndexedDataset::IndexedDataset(FileSystem& files, std::string prefix)
    : prefix_(std::move(prefix)),
      index_(open_half(files, prefix_ + ".idx")),
      data_(open_half(files, prefix_ + ".bin")) {
  read_header();
  check_items();
  check_documents();
}

std::vector<std::int64_t> IndexedDataset::item(std::int64_t index) const {
  if (index < 0 || index >= item_count_) {
    throw InputError(fmt::format("there is no item {} among its {}", index, item_count_),
                     "Items are numbered from 0.", {escape_controls(prefix_)});
  }
  const std::int64_t first = read(offsets(), {index, index + 1}).front() / bytes_of(type_);
  const std::int64_t length = read(lengths(), {index, index + 1}).front();
  if (first < 0 || length < 0 || first > element_count_ - length) {
    refuse(index_.get(), "it has changed since it was opened");
  }
  return read(elements(), {first, first + length});
}

void IndexedDataset::scan_elements(const BatchSink& sink) const { scan(elements(), sink); }

void IndexedDataset::scan_lengths(const BatchSink& sink) const { scan(lengths(), sink); }

void IndexedDataset::scan_documents(const BatchSink& sink) const {
  scan({index_.get(), kIndexHeaderBytes + 12 * item_count_, IntegerType::I64, document_count_},
       sink);
}

IndexedDataset::Array IndexedDataset::elements() const {
  return {data_.get(), 0, type_, element_count_};
}

IndexedDataset::Array IndexedDataset::lengths() const {
  return {index_.get(), kIndexHeaderBytes, IntegerType::I32, item_count_};
}

IndexedDataset::Array IndexedDataset::offsets() const {
  return {index_.get(), kIndexHeaderBytes + 4 * item_count_, IntegerType::I64, item_count_};
}

std::vector<std::int64_t> IndexedDataset::read(const Array& array, Range range) const {
  const std::int64_t width = bytes_of(array.type);
  std::string bytes(range.size() * width, '\0');
  if (!array.file->read(array.start_byte + range.begin * width, bytes)) {
    refuse(array.file, "it is cut short");
  }
  std::vector<std::int64_t> values;
  unpack(array.type, bytes, values);
  return values;
}

void IndexedDataset::scan(const Array& array, const BatchSink& sink) const {
  constexpr std::int64_t kScanned = std::int64_t{1} << 15;
  for (std::int64_t begin = 0; begin < array.count; begin += kScanned) {
    sink(read(array, {begin, std::min(begin + kScanned, array.count)}));
  }
}

void IndexedDataset::read_header() {
  FileReader* index = index_.get();
  std::string magic(kIndexMagic.size(), '\0');
  if (!index->read(0, magic) || magic != kIndexMagic) {
    refuse(index, "it does not start as the index of a dataset does");
  }
  const auto field = [&](std::int64_t byte, IntegerType type) {
    return read({index, byte, type, 1}, {0, 1}).front();
  };
  if (const std::int64_t version = field(9, IntegerType::I64); version != kIndexVersion) {
    io::refuse_newer_format(version, kIndexVersion, {escape_controls(prefix_ + ".idx")});
    refuse(index, fmt::format("its version is {}, not {}", version, kIndexVersion));
  }
  const std::int64_t code = field(17, IntegerType::U8);
  if (code < 1 || code > static_cast<int>(IntegerType::U64)) {
    refuse(index, fmt::format("its element type is {}, not one of the integers 1 to 8", code));
  }
  type_ = static_cast<IntegerType>(code);
  item_count_ = field(18, IntegerType::I64);
  document_count_ = field(26, IntegerType::I64);
  const std::int64_t room = index->size() - kIndexHeaderBytes;
  if (item_count_ < 0 || item_count_ > room / 12 || document_count_ < 1 ||
      document_count_ > room / 8 || 8 * document_count_ != room - 12 * item_count_) {
    refuse(index, fmt::format("its {} bytes are not those of {} items and {} document boundaries",
                              index->size(), item_count_, document_count_));
  }
}

void IndexedDataset::check_items() {
  const std::int64_t data_bytes = data_->size();
  std::int64_t item = 0;
  std::int64_t end_byte = 0;
  scan_lengths([&](std::span<const std::int64_t> batch) {
    const std::vector<std::int64_t> starts = read(offsets(), {item, item + count_of(batch)});
    for (std::size_t i = 0; i < batch.size(); ++i, ++item) {
      if (batch[i] < 0 || starts[i] != end_byte) {
        refuse(index_.get(),
               fmt::format("item {} has {} elements from byte {}, but the one before ends at {}",
                           item, batch[i], starts[i], end_byte));
      }
      end_byte += batch[i] * bytes_of(type_);
      if (end_byte > data_bytes) {
        refuse(data_.get(),
               fmt::format("it has {} bytes, but item {} ends at {}", data_bytes, item, end_byte));
      }
    }
  });
  if (end_byte != data_bytes) {
    refuse(data_.get(),
           fmt::format("it has {} bytes, but its index lists {}", data_bytes, end_byte));
  }
  element_count_ = end_byte / bytes_of(type_);
}

void IndexedDataset::check_documents() const {
  Range allowed{0, 1};
  scan_documents([&](std::span<const std::int64_t> batch) {
    for (const std::int64_t boundary : batch) {
      if (!allowed.contains(boundary)) {
        refuse(index_.get(), fmt::format("a document boundary is {}, outside {} to {}", boundary,
                                         allowed.begin, allowed.end - 1));
      }
      allowed = {boundary, item_count_ + 1};
    }
  });
}

void IndexedDataset::refuse(const FileReader* file, const std::string& cause) const {
  throw InputError(cause, "The dataset is damaged, or its two files do not belong together.",
                   {escape_controls(prefix_ + (file == data_.get() ? ".bin" : ".idx"))});
}

}  // namespace shardsim::analysis
