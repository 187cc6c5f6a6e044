#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace shardsim {

using Rank = std::int32_t;

// Plans and routers turn one kind of position into another, and take and give these types, so that
// passing one for the other does not compile. Arrays and public interfaces hold plain integers.
enum class GlobalRow : std::int64_t {};  ///< A position in the whole table.
enum class LocalRow : std::int64_t {};   ///< A position in one shard.
enum class WorldRank : Rank {};          ///< A position among all ranks.
enum class GroupRank : Rank {};          ///< A position in one sharding group.

template <typename Position>
[[nodiscard]] constexpr std::underlying_type_t<Position> to_underlying(Position position) {
  return static_cast<std::underlying_type_t<Position>>(position);
}

/// The local row of an id that reads nothing and trains nothing.
inline constexpr std::int64_t kNoRow = -1;

/// A half-open range of rows, columns, slots or ids.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
  [[nodiscard]] constexpr bool contains(std::int64_t i) const { return begin <= i && i < end; }
  friend constexpr bool operator==(Range, Range) = default;
};

/// For a shard that holds the global rows `held`. The row need not be one of them.
[[nodiscard]] constexpr LocalRow local_row_of(GlobalRow row, Range held) {
  return LocalRow{to_underlying(row) - held.begin};
}

/// Ranks are numbered host by host: rank r is on host r / local_size.
struct World {
  std::int32_t size = 1;
  std::int32_t local_size = 1;

  [[nodiscard]] constexpr std::int32_t host_count() const { return size / local_size; }
};

/// Host memory is where batches are read into. No kernel may use it, even on a CPU device, so that
/// a missing copy shows on a machine without a GPU.
enum class DeviceKind : std::uint8_t { Host, Cpu, Cuda };

struct DeviceId {
  DeviceKind kind = DeviceKind::Host;
  std::int32_t index = 0;

  friend constexpr bool operator==(DeviceId, DeviceId) = default;
};

/// The size of a container as a signed count, which is what all index arithmetic uses.
template <typename Container>
[[nodiscard]] constexpr std::int64_t count_of(const Container& container) {
  return static_cast<std::int64_t>(container.size());
}

}  // namespace shardsim
