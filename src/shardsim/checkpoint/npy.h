#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// A .npy file is a magic string, two bytes of version, the size of a header (in 2 little-endian
// bytes in version 1, and 4 in versions 2 and 3), that header, and the elements.
namespace shardsim::io {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyHeader {
  std::string descr;  ///< Such as "<f4".
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

/// `text` is a Python dictionary with these three keys, in any order. Throws FormatError.
[[nodiscard]] NpyHeader parse_npy_header(std::string_view text);

}  // namespace shardsim::io
