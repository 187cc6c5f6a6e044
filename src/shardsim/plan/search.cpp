#include "shardsim/plan/search.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "shardsim/core/names.h"

// Choosing options is NP-hard, so only a few tables get every combination tried. Otherwise:
//  1. Each uniform plan is proposed, so the result is never worse than any of them.
//  2. Splitting a table costs more in total but packs better. So for a falling cap on the size of a
//     lane, by time and then by bytes, each table takes its cheapest option within the cap.
//  3. The best so far is improved by changing one table at a time, until that fails or the budget
//     is spent. The budget counts work, not time, so that every rank stops at the same place.
namespace shardsim::planning {
namespace {

constexpr std::int64_t kMaxExhaustiveProposals = 256;
constexpr std::int64_t kImprovementBudget = 2'000'000;
/// What a proposal costs for each table beyond looking at ranks, in the same unit.
constexpr std::int64_t kEffortPerTable = 32;
constexpr int kCapCount = 12;

/// A table has no option of a type that would only repeat a plainer one. This counts the steps from
/// `type` to the option's type through ever plainer ones, and is -1 if they never reach it.
std::ptrdiff_t stand_in_distance(ShardingType type, const Option& option) {
  std::ptrdiff_t distance = 0;
  for (; type != option.cut.type; ++distance) {
    if (type == ShardingType::GridShard) {
      type = ShardingType::TableRowWise;
    } else if (type == ShardingType::TableColumnWise) {
      type = ShardingType::ColumnWise;
    } else if (type == ShardingType::TableRowWise || type == ShardingType::ColumnWise) {
      type = ShardingType::TableWise;
    } else {
      return -1;
    }
  }
  return distance;
}

class Search {
 public:
  Search(const std::vector<std::vector<Option>>& options, World group, const MemoryLimits& limits)
      : options_(options), group_(group), limits_(limits) {}

  Proposal run() && {
    const std::int64_t limit = exhaustive_limit();
    if (const std::int64_t count = combination_count(limit); count <= limit) {
      for (std::int64_t number = 0; number < count; ++number) propose_combination(number);
    } else {
      propose_uniform();
      propose_capped_time();
      if (limits_.any()) propose_capped_memory();
      improve();
    }
    return std::move(best_);
  }

 private:
  /// Under tight memory, single changes often get stuck, so trying everything is worth more work.
  [[nodiscard]] std::int64_t exhaustive_limit() const {
    if (!limits_.any() || options_.empty()) return kMaxExhaustiveProposals;
    const std::int64_t effort = count_of(options_) * (group_.size + kEffortPerTable);
    return std::max(kMaxExhaustiveProposals, kImprovementBudget / 4 / effort);
  }

  /// Stops counting beyond `limit`.
  [[nodiscard]] std::int64_t combination_count(std::int64_t limit) const {
    std::int64_t count = 1;
    for (const std::vector<Option>& table : options_) {
      if (count <= limit) count *= count_of(table);
    }
    return count;
  }

  /// Returns whether the proposal is the best so far.
  bool propose(std::vector<const Option*> chosen) {
    Partition placed = partition(chosen, group_, limits_);
    effort_ += placed.effort + kEffortPerTable * count_of(chosen);
    if (!best_.chosen.empty() && !(placed.rating < best_.partition.rating)) return false;
    best_ = Proposal{std::move(chosen), std::move(placed)};
    return true;
  }

  void propose_combination(std::int64_t number) {
    std::vector<const Option*> chosen;
    chosen.reserve(options_.size());
    for (const std::vector<Option>& table : options_) {
      chosen.push_back(&table[number % count_of(table)]);
      number /= count_of(table);
    }
    propose(std::move(chosen));
  }

  /// Proposes, for each table, its first option with the least key.
  template <typename Key>
  void propose_least(Key key) {
    std::vector<const Option*> chosen;
    chosen.reserve(options_.size());
    for (const std::vector<Option>& table : options_) {
      chosen.push_back(&*std::ranges::min_element(table, {}, key));
    }
    if (std::ranges::find(proposed_, chosen) != proposed_.end()) return;
    proposed_.push_back(chosen);
    propose(std::move(chosen));
  }

  void propose_uniform() {
    for (std::size_t value = 0; value < names_of<ShardingType>().size(); ++value) {
      // A type's first option has the blocks that naming the type would give.
      propose_least([&](const Option& option) {
        const std::ptrdiff_t distance = stand_in_distance(static_cast<ShardingType>(value), option);
        if (distance >= 0) return std::tuple(false, static_cast<double>(distance), 0.0);
        return std::tuple(true, limits_.excess(option.largest), option.total.milliseconds);
      });
    }
  }

  void propose_capped_time() {
    double cap = best_.partition.rating.busiest_milliseconds;
    for (int i = 0; i < kCapCount; ++i, cap *= 0.7) {
      propose_least([&](const Option& option) {
        return std::tuple(limits_.excess(option.largest),
                          std::max(option.largest.milliseconds, cap), option.total.milliseconds);
      });
    }
  }

  void propose_capped_memory() {
    for (int i = 0; i < kCapCount; ++i) {
      const double cap = std::ldexp(1.0, -i);
      const auto capped = [&](const Option& option) {
        return std::max(limits_.fullness(option.largest), cap);
      };
      propose_least([&](const Option& option) {
        return std::pair(capped(option), option.total.milliseconds);
      });
      propose_least([&](const Option& option) {
        return std::pair(capped(option), limits_.fullness(option.total));
      });
    }
  }

  /// Tables by what stands most in the way: bytes until the plan fits, and then time.
  [[nodiscard]] std::vector<std::pair<double, std::size_t>> biggest_first() const {
    const bool fits = best_.partition.rating.excess_bytes == 0;
    std::vector<std::pair<double, std::size_t>> order;
    for (std::size_t table = 0; table < options_.size(); ++table) {
      const Usage& lane = best_.chosen[table]->largest;
      order.emplace_back(fits ? -lane.milliseconds : -limits_.fullness(lane), table);
    }
    std::ranges::sort(order);
    return order;
  }

  void improve() {
    effort_ = 0;
    for (bool improved = true; improved;) {
      improved = false;
      for (const auto& [size, table] : biggest_first()) {
        for (const Option& option : options_[table]) {
          if (effort_ > kImprovementBudget) return;
          if (&option == best_.chosen[table]) continue;
          if (limits_.excess(option.largest) > best_.partition.rating.excess_bytes) continue;
          std::vector<const Option*> chosen = best_.chosen;
          chosen[table] = &option;
          improved = propose(std::move(chosen)) || improved;
        }
      }
    }
  }

  const std::vector<std::vector<Option>>& options_;
  World group_;
  MemoryLimits limits_;
  std::vector<std::vector<const Option*>> proposed_;
  Proposal best_;
  std::int64_t effort_ = 0;
};

}  // namespace

Proposal search(const std::vector<std::vector<Option>>& options, World group,
                const MemoryLimits& limits) {
  return Search(options, group, limits).run();
}

}  // namespace shardsim::planning
