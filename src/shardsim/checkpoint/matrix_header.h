#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/os/file_system.h"

namespace shardsim::io {

enum class FloatType : std::uint8_t { Fp16, Bf16, Fp32, Fp64 };

/// How a matrix of floats lies in a file.
struct MatrixHeader {
  std::int64_t row_count = 0;
  std::int64_t column_count = 0;
  FloatType type = FloatType::Fp32;
  bool big_endian = false;
  bool column_major = false;
  std::int64_t offset = 0;  ///< Of the first element, from the start of the file.

  [[nodiscard]] constexpr std::int64_t element_bytes() const {
    return type == FloatType::Fp64 ? 8 : type == FloatType::Fp32 ? 4 : 2;
  }
};

/// Reads the header of a .npy or safetensors file, which its first bytes tell apart, and nothing
/// else of it. `tensor` names one of a safetensors file's tensors, and may be empty if there is
/// just one. Throws FormatError unless that is a matrix of floats that lies wholly in the file.
[[nodiscard]] MatrixHeader read_matrix_header(FileReader& file, const std::string& tensor);

struct NpyHeader {
  std::string descr;  ///< Such as "<f4".
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

/// `text` is a Python dictionary with these three keys, in any order. Throws FormatError.
[[nodiscard]] NpyHeader parse_npy_header(std::string_view text);

}  // namespace shardsim::io
