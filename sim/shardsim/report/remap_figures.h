#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "shardsim/core/observer.h"

// A remapper's counts, as every report states them.
namespace shardsim::sim {

/// Adds a later step's counts, whose empty slots replace the earlier ones.
inline void add_later_step(RemapCounts& sum, const RemapCounts& later) {
  sum.empty_slots = 0;
  sum += later;
}

/// The share of the ids, or 0 without any.
[[nodiscard]] inline double rate_of(std::int64_t count, const RemapCounts& counts) {
  return counts.ids > 0 ? static_cast<double>(count) / static_cast<double>(counts.ids) : 0;
}

[[nodiscard]] inline double hit_rate_of(const RemapCounts& counts) {
  return rate_of(counts.hits, counts);
}

[[nodiscard]] inline std::string as_percentage(double rate) {
  return fmt::format("{:.2f}%", 100 * rate);
}

[[nodiscard]] inline std::array<std::pair<const char*, std::int64_t>, 6> named_counts(
    const RemapCounts& counts) {
  return {{{"total_cnt", counts.ids},
           {"hit_cnt", counts.hits},
           {"insert_cnt", counts.inserts},
           {"collision_cnt", counts.collisions()},
           {"eviction_cnt", counts.evictions},
           {"miss_cnt", counts.misses}}};
}

[[nodiscard]] inline std::array<std::pair<const char*, double>, 4> named_rates(
    const RemapCounts& counts) {
  return {{{"hit_rate", hit_rate_of(counts)},
           {"insert_rate", rate_of(counts.inserts, counts)},
           {"collision_rate", rate_of(counts.collisions(), counts)},
           {"miss_rate", rate_of(counts.misses, counts)}}};
}

}  // namespace shardsim::sim
