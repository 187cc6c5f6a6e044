#pragma once

#include <cstdint>

namespace shardsim {

/// A counter-based generator: a value depends on its path from the seed and on nothing drawn
/// before it, so any rank can compute any row or sample alone. `Random(seed).at(a).at(b).bits()`.
class Random {
 public:
  constexpr explicit Random(std::uint64_t seed) : key_(mix(seed + kGolden)) {}

  /// The independent generator below this one at `counter`.
  template <typename Integer>
  [[nodiscard]] constexpr Random at(Integer counter) const {
    return Random(key_ ^ (static_cast<std::uint64_t>(counter) * kStride));
  }

  [[nodiscard]] constexpr std::uint64_t bits() const { return key_; }

  /// Uniform in [0, bound). Requires bound > 0.
  [[nodiscard]] constexpr std::int64_t below(std::int64_t bound) const {
    __extension__ using Wide = unsigned __int128;
    return static_cast<std::int64_t>((Wide{key_} * static_cast<std::uint64_t>(bound)) >> 64U);
  }

  /// Uniform in [0, 1).
  [[nodiscard]] constexpr double unit() const { return static_cast<double>(key_ >> 11U) * 0x1p-53; }

 private:
  static constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;
  static constexpr std::uint64_t kStride = 0xd1342543de82ef95;

  // SplitMix64's finaliser.
  static constexpr std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
    return x ^ (x >> 31U);
  }

  std::uint64_t key_;
};

/// The first counter below a seed, which keeps its uses apart. Stored results depend on the values.
enum class Purpose : std::uint8_t {
  InitialWeights = 1,
  Ids = 2,
  BagLengths = 3,
  IdWeights = 4,
  Gradients = 5,
  Rounding = 6,
  Admission = 7,
  Pools = 8,
  DenseWeights = 9,
  Samples = 10,
};

}  // namespace shardsim
