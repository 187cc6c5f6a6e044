#include "shardsim/plan/partition.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardsim::planning {
namespace {

/// Greedy rules, each tried only if those before it overflow. The biggest table always goes first.
enum class Packing : std::uint8_t {
  ByTime,    ///< Biggest by time, to the idlest rank with room.
  ByMemory,  ///< Biggest by bytes, to the idlest rank with room.
  Emptiest,  ///< Biggest by bytes, to the rank with most room.
  Tightest,  ///< Biggest by bytes, to the fullest rank with room.
};

/// How bad a place is: the bytes that it adds beyond the limits, then the packing's own measure.
using Penalty = std::pair<double, double>;

constexpr Penalty kNoLanes{0, -HUGE_VAL};

Penalty combined(const Penalty& a, const Penalty& b) {
  return {a.first + b.first, std::max(a.second, b.second)};
}

class Packer {
 public:
  Packer(World group, const MemoryLimits& limits, Packing packing)
      : group_(group), limits_(limits), packing_(packing), taken_(group.size) {}

  Partition pack(std::span<const Option* const> options) && {
    result_.usage.resize(group_.size);
    result_.lane_ranks.resize(options.size());
    std::vector<std::pair<double, std::size_t>> open;
    for (std::size_t table = 0; table < options.size(); ++table) {
      const Option& option = *options[table];
      if (option.cut.ranks.empty()) {
        open.emplace_back(-size_of(option), table);
      } else {
        charge(option, option.cut.ranks);
      }
    }
    std::ranges::sort(open);
    for (const auto& [size, table] : open) {
      result_.lane_ranks[table] = place(*options[table]);
      charge(*options[table], result_.lane_ranks[table]);
    }
    for (const Usage& usage : result_.usage) {
      Rating& rating = result_.rating;
      rating.excess_bytes += limits_.excess(usage);
      rating.busiest_milliseconds = std::max(rating.busiest_milliseconds, usage.milliseconds);
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] double size_of(const Option& option) const {
    return packing_ == Packing::ByTime ? option.largest.milliseconds
                                       : limits_.fullness(option.largest);
  }

  void charge(const Option& option, std::span<const Rank> ranks) {
    for (std::size_t lane = 0; lane < option.lanes.size(); ++lane) {
      Usage& usage = result_.usage[ranks[lane]];
      usage = usage + option.lanes[lane];
    }
    result_.rating.total_milliseconds += option.total.milliseconds;
    result_.effort += count_of(option.lanes);
  }

  [[nodiscard]] Penalty penalty_at(Rank rank, const Usage& lane) const {
    const Usage& before = result_.usage[rank];
    if (!limits_.any()) return {0, before.milliseconds + lane.milliseconds};
    const Usage after = before + lane;
    const double overflow = limits_.excess(after) - limits_.excess(before);
    if (packing_ == Packing::Emptiest) return {overflow, limits_.fullness(after)};
    if (packing_ == Packing::Tightest) return {overflow, -limits_.fullness(after)};
    return {overflow, after.milliseconds};
  }

  std::vector<Rank> place(const Option& option) {
    std::vector<Rank> best(option.lanes.size());
    if (splits_rows_within_host(option.cut.type)) {
      const auto run = std::min<std::int64_t>(count_of(option.cut.rows), group_.local_size);
      spread(option.lanes, {0, group_.size}, group_.local_size, static_cast<Rank>(run), best);
    } else if (traits_of(option.cut.type).columns != Spread::WithinHost) {
      spread(option.lanes, {0, group_.size}, 1, 1, best);
    } else {
      std::vector<Rank> ranks = best;
      Penalty least;
      for (Rank first = 0; first < group_.size; first += group_.local_size) {
        const Penalty penalty =
            spread(option.lanes, {first, first + group_.local_size}, 1, 1, ranks);
        if (first > 0 && penalty >= least) continue;
        least = penalty;
        best = ranks;
      }
    }
    return best;
  }

  /// Gives each `run` lanes the best site left. Sites start `stride` apart within `within`.
  Penalty spread(std::span<const Usage> lanes, Range within, Rank stride, Rank run,
                 std::span<Rank> ranks) {
    Penalty total = kNoLanes;
    for (std::size_t lane = 0; lane < lanes.size(); lane += run) {
      Rank best = -1;
      Penalty least;
      for (auto site = static_cast<Rank>(within.begin); site < within.end; site += stride) {
        if (taken_[site] != 0) continue;
        Penalty penalty = kNoLanes;
        for (Rank i = 0; i < run; ++i) {
          penalty = combined(penalty, penalty_at(site + i, lanes[lane + i]));
        }
        if (best >= 0 && penalty >= least) continue;
        best = site;
        least = penalty;
      }
      taken_[best] = 1;
      for (Rank i = 0; i < run; ++i) ranks[lane + i] = best + i;
      total = combined(total, least);
      result_.effort += within.size();
    }
    for (const Rank rank : ranks) taken_[rank] = 0;
    return total;
  }

  World group_;
  MemoryLimits limits_;
  Packing packing_;
  std::vector<std::uint8_t> taken_;  ///< Sites that the table being placed already has.
  Partition result_;
};

std::int64_t lane_count_of(const TableCut& cut, World group) {
  if (cut.type == ShardingType::DataParallel) return group.size;
  const std::int64_t blocks = count_of(cut.columns);
  if (!cut.ranks.empty()) return std::min(count_of(cut.ranks), blocks * count_of(cut.rows));
  if (splits_rows_within_host(cut.type)) {
    return std::min<std::int64_t>(blocks, group.host_count()) *
           std::min<std::int64_t>(count_of(cut.rows), group.local_size);
  }
  return std::min<std::int64_t>(
      blocks, traits_of(cut.type).columns == Spread::WithinHost ? group.local_size : group.size);
}

}  // namespace

MemoryLimits MemoryLimits::of(const Topology& topology) {
  MemoryLimits limits{.host_bytes = topology.ddr_bytes.value_or(kNone)};
  if (topology.hbm_bytes) {
    const double reserved = static_cast<double>(*topology.hbm_bytes) * topology.reserved_fraction;
    limits.device_bytes =
        std::max<std::int64_t>(*topology.hbm_bytes - static_cast<std::int64_t>(reserved), 0);
  }
  return limits;
}

double MemoryLimits::excess(const Usage& usage) const {
  return static_cast<double>(std::max<std::int64_t>(usage.device_bytes - device_bytes, 0)) +
         static_cast<double>(std::max<std::int64_t>(usage.host_bytes - host_bytes, 0));
}

double MemoryLimits::fullness(const Usage& usage) const {
  const auto share = [](std::int64_t used, std::int64_t limit) {
    return static_cast<double>(used) / static_cast<double>(std::max<std::int64_t>(limit, 1));
  };
  return std::max(share(usage.device_bytes, device_bytes), share(usage.host_bytes, host_bytes));
}

Option make_option(TableCut cut, const CostModel& model, World group) {
  Option option{.lanes = std::vector<Usage>(lane_count_of(cut, group))};
  std::size_t lane = 0;
  for (const Range& columns : cut.columns) {
    Usage usage;
    for (std::size_t p = 0; p < cut.rows.size(); ++p) {
      if (p == 0 || cut.rows[p].size() != cut.rows[p - 1].size()) {
        const Load load =
            model.shard_load(cut.type, count_of(cut.rows), cut.rows[p].size(), columns.size());
        usage = {load.device_bytes, load.host_bytes, load.milliseconds};
      }
      option.lanes[lane] = option.lanes[lane] + usage;
      if (++lane == option.lanes.size()) lane = 0;
    }
  }
  if (cut.type == ShardingType::DataParallel) {
    std::fill(option.lanes.begin() + 1, option.lanes.end(), option.lanes.front());
  }
  for (const Usage& usage : option.lanes) {
    option.total = option.total + usage;
    option.largest = {std::max(option.largest.device_bytes, usage.device_bytes),
                      std::max(option.largest.host_bytes, usage.host_bytes),
                      std::max(option.largest.milliseconds, usage.milliseconds)};
  }
  option.cut = std::move(cut);
  return option;
}

Partition partition(std::span<const Option* const> options, World group,
                    const MemoryLimits& limits) {
  Partition best = Packer(group, limits, Packing::ByTime).pack(options);
  std::int64_t effort = best.effort;
  for (const Packing packing : {Packing::ByMemory, Packing::Emptiest, Packing::Tightest}) {
    if (best.rating.excess_bytes == 0) break;
    Partition other = Packer(group, limits, packing).pack(options);
    effort += other.effort;
    if (other.rating < best.rating) best = std::move(other);
  }
  best.effort = effort;
  return best;
}

}  // namespace shardsim::planning
