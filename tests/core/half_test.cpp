#include "shardsim/core/half.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace shardsim {
namespace {

TEST(Fp16, every_value_survives_a_round_trip) {
  for (std::uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const auto half = static_cast<std::uint16_t>(bits);
    if (std::isnan(from_fp16(half))) continue;
    ASSERT_EQ(to_fp16(from_fp16(half)), half);
  }
}

TEST(Fp16, rounds_to_nearest_with_ties_to_even) {
  for (std::uint16_t low = 0; low < 0x7BFF; ++low) {
    const float middle = (from_fp16(low) + from_fp16(low + 1)) / 2;
    ASSERT_EQ(to_fp16(std::nextafter(middle, 0.0F)), low);
    ASSERT_EQ(to_fp16(middle), low + low % 2);
    ASSERT_EQ(to_fp16(std::nextafter(middle, 1e9F)), low + 1);
  }
}

TEST(Fp16, has_the_standard_range) {
  EXPECT_EQ(from_fp16(0x3C00), 1.0F);
  EXPECT_EQ(from_fp16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_fp16(0x7BFF), kMaxFp16);
  EXPECT_EQ(to_fp16(65520.0F), 0x7C00);
  EXPECT_EQ(from_fp16(0xFC00), -std::numeric_limits<float>::infinity());
  EXPECT_TRUE(std::isnan(from_fp16(to_fp16(std::nanf("")))));
}

TEST(Bf16, rounds_to_nearest_with_ties_to_even) {
  EXPECT_EQ(to_bf16(1.007F), 0x3F81);
  EXPECT_EQ(to_bf16(1.0F + 0x1p-8F), 0x3F80);
  EXPECT_EQ(to_bf16(1.0F + 0x3p-8F), 0x3F82);
  EXPECT_EQ(from_bf16(0x7F7F), kMaxBf16);
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(std::nanf("")))));
}

}  // namespace
}  // namespace shardsim
