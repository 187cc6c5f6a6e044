#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// Conversions to and from the 16-bit floats. Highway's differ between SIMD targets (some truncate,
// some turn infinity into a finite number), and results must not.
namespace shardsim {

inline constexpr float kMaxFp16 = 65504.0F;
inline constexpr float kMaxBf16 = 0x1.FEp127F;

[[nodiscard]] constexpr float from_fp16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16U;
  const std::uint32_t magnitude = (half & 0x7FFFU) << 13U;
  if (magnitude >= 0x0F800000U) return std::bit_cast<float>(sign | magnitude | 0x7F800000U);
  // The product moves the exponent from one bias to the other, and normalises subnormals.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

/// Rounds to nearest, ties to even; beyond the range it gives infinity.
[[nodiscard]] constexpr std::uint16_t to_fp16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16U) & 0x8000U;
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return static_cast<std::uint16_t>(sign | 0x7E00U);
  if (magnitude < 0x38800000U) {
    // Next to 0.5 a float's last bit is worth one fp16 subnormal, so the addition does the
    // rounding.
    const float shifted = std::bit_cast<float>(magnitude) + 0.5F;
    return static_cast<std::uint16_t>(sign | (std::bit_cast<std::uint32_t>(shifted) & 0x7FFU));
  }
  const std::uint32_t rounded = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13U) & 1U));
  return static_cast<std::uint16_t>(sign | std::min(rounded >> 13U, 0x7C00U));
}

[[nodiscard]] constexpr float from_bf16(std::uint16_t half) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(half) << 16U);
}

/// Rounds to nearest, ties to even.
[[nodiscard]] constexpr std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<std::uint16_t>((bits >> 16U) | 0x40U);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}

}  // namespace shardsim
