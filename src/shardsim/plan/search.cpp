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

class Search {
 public:
  Search(const std::vector<std::vector<Option>>& options, World group, const MemoryLimits& limits)
      : options_(options), group_(group), limits_(limits) {}

  Proposal run() && {
    if (const std::int64_t count = combination_count(); count <= kMaxExhaustiveProposals) {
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
  /// Stops counting once there are too many.
  [[nodiscard]] std::int64_t combination_count() const {
    std::int64_t count = 1;
    for (const std::vector<Option>& table : options_) {
      if (count <= kMaxExhaustiveProposals) count *= count_of(table);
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
      const auto type = static_cast<ShardingType>(value);
      // A type's first option has the blocks that naming the type would give.
      propose_least([&](const Option& option) {
        return option.cut.type == type
                   ? std::tuple(false, 0.0, 0.0)
                   : std::tuple(true, limits_.excess(option.largest), option.total.milliseconds);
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
