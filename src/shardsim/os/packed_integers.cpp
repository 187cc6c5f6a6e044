#include "shardsim/os/packed_integers.h"

#include <array>
#include <cstring>

namespace shardsim {
namespace {

/// Calls `action` with a zero of the C++ type.
template <typename Action>
void with_integer_type(IntegerType type, Action action) {
  switch (type) {
    case IntegerType::U8:
      return action(std::uint8_t{});
    case IntegerType::I8:
      return action(std::int8_t{});
    case IntegerType::U16:
      return action(std::uint16_t{});
    case IntegerType::I16:
      return action(std::int16_t{});
    case IntegerType::U32:
      return action(std::uint32_t{});
    case IntegerType::I32:
      return action(std::int32_t{});
    case IntegerType::U64:
    case IntegerType::I64:
      return action(std::int64_t{});
  }
}

}  // namespace

std::uint64_t bits_used_by(std::span<const std::int64_t> values, std::uint64_t bias) {
  std::uint64_t bits = 0;
#pragma omp simd reduction(| : bits)
  for (std::size_t i = 0; i < values.size(); ++i)
    bits |= static_cast<std::uint64_t>(values[i]) + bias;
  return bits;
}

void append_packed(IntegerType type, std::span<const std::int64_t> values, std::string& bytes) {
  const std::size_t start = bytes.size();
  bytes.resize(start + values.size() * bytes_of(type));
  with_integer_type(type, [&](auto zero) {
    const std::int64_t* const from = values.data();
    char* const to = bytes.data() + start;
    const std::size_t count = values.size();
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      const auto stored = static_cast<decltype(zero)>(from[i]);
      std::memcpy(to + i * sizeof zero, &stored, sizeof zero);
    }
  });
}

void unpack(IntegerType type, std::string_view bytes, std::vector<std::int64_t>& values) {
  values.resize(bytes.size() / bytes_of(type));
  with_integer_type(type, [&](auto zero) {
    const char* const from = bytes.data();
    std::int64_t* const to = values.data();
    const std::size_t count = values.size();
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      std::array<char, sizeof zero> stored{};
      std::memcpy(stored.data(), from + i * sizeof zero, sizeof zero);
      to[i] = +std::bit_cast<decltype(zero)>(stored);
    }
  });
}

}  // namespace shardsim
