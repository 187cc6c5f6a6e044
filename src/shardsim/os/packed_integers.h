#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Integers as files hold them: little-endian, and in a type of 1 to 8 bytes.
namespace shardsim {

static_assert(std::endian::native == std::endian::little, "numbers are copied as they lie");

/// The values are the codes of DeepSpeed's indexed datasets, and are stored.
enum class IntegerType : std::uint8_t { U8 = 1, I8, I16, I32, I64, U16, U32, U64 };

[[nodiscard]] constexpr std::int64_t bytes_of(IntegerType type) {
  constexpr std::int64_t kBytes[] = {1, 1, 2, 4, 8, 2, 4, 8};
  return kBytes[static_cast<int>(type) - 1];
}

[[nodiscard]] constexpr bool is_signed(IntegerType type) {
  return IntegerType::I8 <= type && type <= IntegerType::I64;
}

/// What `value` reads back as from a file of this type. A u64 is its 64-bit pattern.
[[nodiscard]] constexpr std::int64_t as_stored(IntegerType type, std::int64_t value) {
  const std::int64_t unused_bits = 64 - 8 * bytes_of(type);
  const std::uint64_t raised = static_cast<std::uint64_t>(value) << unused_bits;
  return is_signed(type) ? static_cast<std::int64_t>(raised) >> unused_bits
                         : static_cast<std::int64_t>(raised >> unused_bits);
}

/// The narrowest type that holds both, unsigned unless `least` is negative.
[[nodiscard]] constexpr IntegerType fitting_type(std::int64_t least, std::int64_t most) {
  using enum IntegerType;
  for (const IntegerType type : {U8, U16, U32, U64, I8, I16, I32}) {
    if (is_signed(type) != (least < 0)) continue;
    if (as_stored(type, least) == least && as_stored(type, most) == most) return type;
  }
  return I64;
}

/// Each bit that any of the values has once `bias` is added to it.
[[nodiscard]] std::uint64_t bits_used_by(std::span<const std::int64_t> values,
                                         std::uint64_t bias = 0);
/// Appends the low bytes of each value.
void append_packed(IntegerType type, std::span<const std::int64_t> values, std::string& bytes);
/// Replaces `values`.
void unpack(IntegerType type, std::string_view bytes, std::vector<std::int64_t>& values);

}  // namespace shardsim
