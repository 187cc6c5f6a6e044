#include "shardsim/checkpoint/matrix_header.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "shardsim/checkpoint/safetensors.h"
#include "shardsim/core/index.h"
#include "shardsim/os/format_error.h"
#include "shardsim/os/json_field.h"

namespace shardsim::io {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr const char* kMalformedNpy = "its header is not the dictionary that NumPy writes";
constexpr std::int64_t kMaxNpyHeaderBytes = std::int64_t{1} << 20;
constexpr std::size_t kMostTensorsListed = 8;
constexpr std::size_t kLongestQuote = 80;

/// Takes Python's literals off the front of a text.
class PythonLiterals {
 public:
  explicit PythonLiterals(std::string_view text) : rest_(text) {}

  [[nodiscard]] bool at_end() {
    skip_spaces();
    return rest_.empty();
  }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) { require_format(accept(token), kMalformedNpy); }

  /// Calls `take_item` up to `closing`. The last item may have a comma too.
  template <typename TakeItem>
  void items_until(std::string_view closing, const TakeItem& take_item) {
    while (!accept(closing)) {
      take_item();
      if (!accept(",")) return expect(closing);
    }
  }

  std::string string() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::size_t end = rest_.find(quote);
    require_format(end != std::string_view::npos, kMalformedNpy);
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool boolean() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  std::int64_t count() {
    skip_spaces();
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    require_format(error == std::errc() && value >= 0, "its shape is not a tuple of sizes");
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // Python 2 marks long integers so.
    return value;
  }

 private:
  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  std::string_view rest_;
};

/// Text from the file, as it is safe to print.
std::string quoted_from_file(const std::string& text) {
  return nlohmann::json(text.substr(0, kLongestQuote))
      .dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string header_bytes(FileReader& file, std::int64_t offset, std::int64_t size) {
  constexpr const char* kCutShort = "it is cut short within its header";
  require_format(size <= file.size() - offset, kCutShort);
  std::string bytes(size, '\0');
  require_format(file.read(offset, bytes), kCutShort);
  return bytes;
}

std::uint64_t little_endian_number(std::string_view bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, bytes.data(), bytes.size());
  return number;
}

/// `names` are in the order of FloatType.
FloatType float_type_named(const std::array<std::string_view, 4>& names, std::string_view name,
                           const std::string& as_written) {
  const auto* const found = std::ranges::find(names, name);
  if (name.empty() || found == names.end()) {
    throw FormatError(fmt::format("its elements are {}, not floats of 16, 32 or 64 bits",
                                  quoted_from_file(as_written)));
  }
  return static_cast<FloatType>(found - names.begin());
}

/// Returns the bytes of the elements.
std::int64_t set_matrix_shape(const std::vector<std::int64_t>& shape, MatrixHeader& matrix) {
  if (shape.size() != 2) {
    throw FormatError(fmt::format("its array has {} {}, and a table has 2", shape.size(),
                                  shape.size() == 1 ? "dimension" : "dimensions"));
  }
  matrix.row_count = shape[0];
  matrix.column_count = shape[1];
  std::int64_t size = 0;
  require_format(!__builtin_mul_overflow(shape[0], shape[1], &size) &&
                     !__builtin_mul_overflow(size, matrix.element_bytes(), &size),
                 "its shape is impossible");
  return size;
}

void require_data_bytes(std::int64_t present, std::int64_t promised) {
  if (present >= promised) return;
  throw FormatError(
      fmt::format("it is cut short: {} bytes follow a header that promises {}", present, promised));
}

// A .npy file is a magic string, two bytes of version, the size of a header (in 2 little-endian
// bytes in version 1, and 4 in versions 2 and 3), that header, and the elements.
MatrixHeader npy_matrix(FileReader& file, std::string_view start) {
  const int major = static_cast<unsigned char>(start[kNpyMagic.size()]);
  const int minor = static_cast<unsigned char>(start[kNpyMagic.size() + 1]);
  if (major < 1 || major > 3 || minor != 0) {
    throw FormatError(fmt::format("its .npy version is {}.{}, not 1.0, 2.0 or 3.0", major, minor));
  }
  const std::string size_field = header_bytes(file, count_of(start), major == 1 ? 2 : 4);
  const auto size = static_cast<std::int64_t>(little_endian_number(size_field));
  require_format(size <= kMaxNpyHeaderBytes, "its header is too long to be a matrix's");
  const std::int64_t offset = count_of(start) + count_of(size_field);
  const NpyHeader header = parse_npy_header(header_bytes(file, offset, size));

  MatrixHeader matrix{.big_endian = header.descr.starts_with('>'),
                      .column_major = header.fortran_order,
                      .offset = offset + size};
  const std::string_view descr = header.descr;
  const std::string_view code = descr.substr(descr.find_first_of("<>=|") == 0 ? 1 : 0);
  matrix.type = float_type_named({"f2", "", "f4", "f8"}, code, header.descr);
  // Bytes may follow: saving twice to one open file appends an array, and NumPy loads the first.
  require_data_bytes(file.size() - matrix.offset, set_matrix_shape(header.shape, matrix));
  return matrix;
}

Range data_range_of(const JsonField& entry) {
  const std::vector<std::int64_t> offsets = entry["data_offsets"].counts();
  require_format(offsets.size() == 2 && offsets[0] <= offsets[1],
                 "a tensor's data_offsets are not a beginning and an end");
  return {offsets[0], offsets[1]};
}

const nlohmann::json& chosen_tensor(const nlohmann::json& tensors, const std::string& name) {
  if (name.empty() && tensors.size() == 1) return tensors.front();
  if (const auto found = tensors.find(name); found != tensors.end()) return *found;
  require_format(!tensors.empty(), "it holds no tensor");
  std::string names;
  std::size_t listed = 0;
  for (auto item = tensors.begin(); item != tensors.end() && listed < kMostTensorsListed; ++item) {
    names += (listed++ > 0 ? ", " : "") + quoted_from_file(item.key());
  }
  if (listed < tensors.size()) names += fmt::format(" and {} more", tensors.size() - listed);
  throw FormatError(
      name.empty() ? "no tensor was named, and it holds " + names
                   : fmt::format("it has no tensor {}, only {}", quoted_from_file(name), names));
}

// Unlike a checkpoint's file, this one may hold tensors of any type beside the one that is wanted.
MatrixHeader safetensors_matrix(FileReader& file, std::int64_t header_size,
                                const std::string& name) {
  nlohmann::json tensors = parse_json_object(header_bytes(file, kHeaderSizeBytes, header_size));
  tensors.erase("__metadata__");
  const std::int64_t data_offset = kHeaderSizeBytes + header_size;
  std::vector<Range> ranges;
  for (const nlohmann::json& entry : tensors) ranges.push_back(data_range_of(JsonField(entry)));
  const std::int64_t end = require_no_gaps(std::move(ranges));
  require_data_bytes(file.size() - data_offset, end);
  require_format(end == file.size() - data_offset, "bytes follow its last tensor");

  const JsonField entry(chosen_tensor(tensors, name));
  const std::string dtype = entry["dtype"].text();
  const Range data = data_range_of(entry);
  MatrixHeader matrix{.type = float_type_named({"F16", "BF16", "F32", "F64"}, dtype, dtype),
                      .offset = data_offset + data.begin};
  require_format(set_matrix_shape(entry["shape"].counts(), matrix) == data.size(),
                 "the tensor's bytes do not match its shape");
  return matrix;
}

}  // namespace

NpyHeader parse_npy_header(std::string_view text) {
  PythonLiterals literals(text);
  NpyHeader header;
  std::set<std::string> keys;
  literals.expect("{");
  literals.items_until("}", [&] {
    const std::string key = literals.string();
    require_format(keys.insert(key).second, kMalformedNpy);
    literals.expect(":");
    if (key == "descr") {
      require_format(!literals.accept("["), "it holds records, not floats");
      header.descr = literals.string();
    } else if (key == "fortran_order") {
      header.fortran_order = literals.boolean();
    } else {
      require_format(key == "shape", kMalformedNpy);
      literals.expect("(");
      literals.items_until(")", [&] { header.shape.push_back(literals.count()); });
    }
  });
  require_format(keys.size() == 3 && literals.at_end(), kMalformedNpy);
  return header;
}

MatrixHeader read_matrix_header(FileReader& file, const std::string& tensor) {
  require_format(file.size() > 0, "it is empty");
  const std::string start = header_bytes(file, 0, kHeaderSizeBytes);
  if (start.starts_with(kNpyMagic)) {
    require_format(tensor.empty(),
                   "a tensor was named, but a .npy file is one array without a name");
    return npy_matrix(file, start);
  }
  const std::uint64_t header_size = little_endian_number(start);
  if (header_size <= static_cast<std::uint64_t>(kMaxHeaderBytes)) {
    return safetensors_matrix(file, static_cast<std::int64_t>(header_size), tensor);
  }
  throw FormatError(start.starts_with("PK\x03\x04")
                        ? "it is a zip archive, as .npz files and torch.save's are"
                        : "it is neither a .npy nor a safetensors file");
}

}  // namespace shardsim::io
