#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/index.h"

// A safetensors file is the size of a JSON header in 8 little-endian bytes, that header, and the
// tensors' little-endian, row-major elements, with no gap.
namespace shardsim::io {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::int64_t kHeaderSizeBytes = 8;
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;

enum class Dtype : std::uint8_t { I64, F32, F16 };

[[nodiscard]] constexpr std::int64_t bytes_per_element(Dtype dtype) {
  return dtype == Dtype::I64 ? 8 : dtype == Dtype::F32 ? 4 : 2;
}

struct TensorEntry {
  Dtype dtype = Dtype::F32;
  std::vector<std::int64_t> shape;
  std::int64_t offset = 0;  ///< From the start of the file.

  /// Throws FormatError for a shape that no file can hold.
  [[nodiscard]] std::int64_t size_bytes() const;
};

using TensorEntries = std::map<std::string, TensorEntry>;

/// All that precedes the elements of these tensors, which must follow in this order. Their offsets
/// are ignored. A key that is reserved, repeated or not UTF-8 is a FormatError.
[[nodiscard]] std::string encode_header(
    const std::vector<std::pair<std::string, TensorEntry>>& tensors);

/// Throws FormatError unless the tensors' bytes lie end to end from 0. Returns their end.
[[nodiscard]] std::int64_t require_no_gaps(std::vector<Range> extents);

/// `header` is the JSON alone. Throws FormatError unless the tensors exactly fill the rest of a
/// file of `file_size` bytes.
[[nodiscard]] TensorEntries parse_header(std::string_view header, std::int64_t file_size);

}  // namespace shardsim::io
