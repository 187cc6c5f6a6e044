#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <tuple>
#include <vector>

#include "shardsim/plan/estimate.h"
#include "shardsim/plan/table_cut.h"

// Puts one chosen cut of each table on the ranks.
namespace shardsim::planning {

/// The part of a Load that decides placement.
struct Usage {
  std::int64_t device_bytes = 0;
  std::int64_t host_bytes = 0;
  double milliseconds = 0;

  friend Usage operator+(const Usage& a, const Usage& b) {
    return {saturating_add(a.device_bytes, b.device_bytes),
            saturating_add(a.host_bytes, b.host_bytes), a.milliseconds + b.milliseconds};
  }
};

/// The bytes that tables may take on each rank.
struct MemoryLimits {
  static constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::max();

  std::int64_t device_bytes = kNone;
  std::int64_t host_bytes = kNone;

  [[nodiscard]] static MemoryLimits of(const Topology& topology);
  [[nodiscard]] bool any() const { return device_bytes != kNone || host_bytes != kNone; }
  [[nodiscard]] double excess(const Usage& usage) const;
  /// The larger share of either limit that `usage` takes.
  [[nodiscard]] double fullness(const Usage& usage) const;
};

/// One way to shard a table. Its shards are assigned in turn to lanes, and each lane goes to a
/// rank.
struct Option {
  TableCut cut;
  std::vector<Usage> lanes;
  Usage largest;  ///< Each field's maximum over the lanes.
  Usage total;
};

[[nodiscard]] Option make_option(TableCut cut, const CostModel& model, World group);

/// Less is better: a plan must first fit, then be quick on its busiest rank, then waste least.
struct Rating {
  double excess_bytes = 0;
  double busiest_milliseconds = 0;
  double total_milliseconds = 0;

  friend bool operator<(const Rating& a, const Rating& b) {
    return std::tie(a.excess_bytes, a.busiest_milliseconds, a.total_milliseconds) <
           std::tie(b.excess_bytes, b.busiest_milliseconds, b.total_milliseconds);
  }
};

struct Partition {
  /// For each table, the rank of each lane; empty where the cut has its own ranks.
  std::vector<std::vector<Rank>> lane_ranks;
  std::vector<Usage> usage;  ///< Per rank.
  Rating rating;
  std::int64_t effort = 0;  ///< Ranks looked at, which stands in for time in a repeatable budget.
};

[[nodiscard]] inline std::span<const Rank> ranks_of_lanes(const Option& option,
                                                          const std::vector<Rank>& placed) {
  return placed.empty() ? option.cut.ranks : placed;
}

/// Always places everything, with as few bytes over the limits as it can find.
[[nodiscard]] Partition partition(std::span<const Option* const> options, World group,
                                  const MemoryLimits& limits);

}  // namespace shardsim::planning
