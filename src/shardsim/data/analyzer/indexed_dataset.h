#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/os/file_system.h"
#include "shardsim/os/packed_integers.h"

// DeepSpeed's indexed dataset: a list of integer arrays, the items, in two files. PREFIX.bin has
// the elements back to back. PREFIX.idx has, without padding:
//
//   the magic, u64 version, u8 type, u64 item count N, u64 document count D,
//   N i32 lengths in elements, N i64 offsets in bytes, D i64 document boundaries in items.
namespace shardsim::analysis {

using shardsim::IntegerType;

inline constexpr std::string_view kIndexMagic{"MMIDIDX\0\0", 9};
inline constexpr std::int64_t kIndexVersion = 1;
inline constexpr std::int64_t kIndexHeaderBytes = 34;

using BatchSink = std::function<void(std::span<const std::int64_t>)>;

/// Reads an indexed dataset, holding none of it in memory. It trusts nothing in the files: opening
/// checks the whole index against itself and against both sizes, and throws InputError. The format
/// has no checksum, so a changed element cannot be seen.
class IndexedDataset {
 public:
  /// Opens `prefix`.idx and `prefix`.bin.
  IndexedDataset(FileSystem& files, std::string prefix);

  [[nodiscard]] IntegerType type() const { return type_; }
  [[nodiscard]] std::int64_t item_count() const { return item_count_; }
  [[nodiscard]] std::int64_t element_count() const { return element_count_; }

  [[nodiscard]] std::vector<std::int64_t> item(std::int64_t index) const;

  /// Each of these gives all of its numbers, in order, a batch at a time.
  void scan_elements(const BatchSink& sink) const;
  void scan_lengths(const BatchSink& sink) const;
  void scan_documents(const BatchSink& sink) const;

 private:
  /// Numbers of one type that lie end to end in one of the files.
  struct Array {
    FileReader* file;
    std::int64_t start_byte;
    IntegerType type;
    std::int64_t count;
  };

  [[nodiscard]] Array elements() const;
  [[nodiscard]] Array lengths() const;
  [[nodiscard]] Array offsets() const;
  [[nodiscard]] std::vector<std::int64_t> read(const Array& array, Range range) const;
  void scan(const Array& array, const BatchSink& sink) const;

  void read_header();
  void check_items();
  void check_documents() const;
  [[noreturn]] void refuse(const FileReader* file, const std::string& cause) const;

  std::string prefix_;
  std::unique_ptr<FileReader> index_;
  std::unique_ptr<FileReader> data_;
  IntegerType type_ = IntegerType::U8;
  std::int64_t item_count_ = 0;
  std::int64_t document_count_ = 0;
  std::int64_t element_count_ = 0;
};

}  // namespace shardsim::analysis
