#include "shardsim/plan/planner.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <utility>

#include "shardsim/core/names.h"
#include "shardsim/plan/constraints.h"
#include "shardsim/plan/partition.h"
#include "shardsim/plan/replication.h"
#include "shardsim/plan/validation.h"

namespace shardsim {
namespace planning {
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
    const std::optional<ShardingType> plainer = traits_of(type).plainer;
    if (!plainer) return -1;
    type = *plainer;
  }
  return distance;
}

/// One option for each table, and where they go.
struct Proposal {
  std::vector<const Option*> chosen;
  Partition partition;
};

// Choosing options is NP-hard, so only a few tables get every combination tried. Otherwise:
//  1. Each uniform plan is proposed, so the result is never worse than any of them.
//  2. Splitting a table costs more in total but packs better. So for a falling cap on the size of a
//     lane, by time and then by bytes, each table takes its cheapest option within the cap.
//  3. The best so far is improved by changing one table at a time, until that fails or the budget
//     is spent. The budget counts work, not time, so that every rank stops at the same place.
class Search {
 public:
  Search(const std::vector<std::vector<Option>>& options, World group, const MemoryLimits& limits)
      : options_(options), group_(group), limits_(limits) {}

  /// The best-rated proposal found, which may still exceed the limits.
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
    for (const ShardingType type : values_of<ShardingType>()) {
      // A type's first option has the blocks that naming the type would give.
      propose_least([&](const Option& option) {
        const std::ptrdiff_t distance = stand_in_distance(type, option);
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

/// The plainer type that would give the same shards at the same places, or else the cut's own.
ShardingType plainest_type(const TableCut& cut, World group) {
  const ShardingTraits traits = traits_of(cut.type);
  if (!traits.plainer) return cut.type;
  const bool one_block = cut.columns.size() == 1;
  if (one_block && (cut.rows.size() == 1 || group.size == 1)) return ShardingType::TableWise;
  const bool is_plainer = (traits.columns == Spread::OverHosts && one_block) ||
                          (traits.columns == Spread::WithinHost && group.host_count() == 1);
  return is_plainer ? *traits.plainer : cut.type;
}

/// Every allowed type and, unless the table fixes its type, blocks of doubling widths.
std::vector<Option> enumerate_options(const EmbeddingsConfig& config, std::int64_t index,
                                      const ShardingPlan& plan, const SplitRule& rule) {
  const TableConfig& table = config.tables[index];
  const CostModel model(config, table, plan.world, plan.group);
  const std::vector<ShardingType> types =
      allowed_types(ConfigSection(table, index), table, plan.group);
  const bool fixed_blocks =
      table.sharding_type || !table.column_sizes.empty() || !table.ranks.empty();
  std::vector<Option> options;
  for (const ShardingType type : types) {
    for (std::int64_t width = min_partition_of(table);;) {
      TableCut cut = cut_table(table, type, width, plan.group, rule);
      const bool widest = fixed_blocks || cut.columns.size() == 1 || width >= table.embedding_dim;
      if (!widest) width = 2 * std::max(width, cut.columns.front().size());
      const ShardingType plainest = plainest_type(cut, plan.group);
      if (plainest == type || std::ranges::find(types, plainest) == types.end()) {
        options.push_back(make_option(std::move(cut), model, plan.group));
      }
      if (widest) break;
    }
  }
  return options;
}

std::string describe_bytes(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 0x1p30) return fmt::format("{} bytes ({:.2f} GiB)", bytes, size * 0x1p-30);
  if (size >= 0x1p20) return fmt::format("{} bytes ({:.2f} MiB)", bytes, size * 0x1p-20);
  return fmt::format("{} bytes", bytes);
}

/// The fullest rank in the memory that overflows, and the table that takes most of it.
struct Shortfall {
  bool on_device = true;
  Rank rank = 0;
  std::int64_t needed = 0;
  std::int64_t limit = 0;
  std::size_t table = 0;
  std::int64_t table_bytes = 0;
};

Shortfall find_shortfall(const Proposal& proposal, const MemoryLimits& limits) {
  const std::vector<Usage>& usage = proposal.partition.usage;
  const bool on_device =
      std::ranges::max(usage, {}, &Usage::device_bytes).device_bytes > limits.device_bytes;
  const auto bytes = on_device ? &Usage::device_bytes : &Usage::host_bytes;
  const auto fullest = std::ranges::max_element(usage, {}, bytes);
  Shortfall shortfall{on_device, static_cast<Rank>(fullest - usage.begin()), (*fullest).*bytes,
                      on_device ? limits.device_bytes : limits.host_bytes};
  for (std::size_t table = 0; table < proposal.chosen.size(); ++table) {
    const Option& option = *proposal.chosen[table];
    const auto ranks = ranks_of_lanes(option, proposal.partition.lane_ranks[table]);
    Usage here;
    for (std::size_t lane = 0; lane < option.lanes.size(); ++lane) {
      if (ranks[lane] == shortfall.rank) here = here + option.lanes[lane];
    }
    if (here.*bytes <= shortfall.table_bytes) continue;
    shortfall.table = table;
    shortfall.table_bytes = here.*bytes;
  }
  return shortfall;
}

std::string remedy_for(const Shortfall& shortfall, const TableConfig& table, ShardingType type,
                       const Topology& topology) {
  const double usable = shortfall.on_device ? 1 - topology.reserved_fraction : 1;
  const double gib = static_cast<double>(shortfall.needed) / usable * 0x1p-30;
  // Rounding to three digits loses at most half a percent.
  std::string remedy = fmt::format("Raise topology.{} to {:.3g}",
                                   shortfall.on_device ? "hbm_gib" : "ddr_gib", gib * 1.006);
  const bool constrained = table.sharding_type || !table.sharding_types.empty();
  if (!table.ranks.empty()) {
    remedy += ", or remove the table's ranks";
  } else if (constrained && type != ShardingType::RowWise) {
    remedy += ", or let the table be row_wise";
  } else {
    remedy += ", or shard over more ranks";
  }
  if (table.data_type == Precision::Fp32) remedy += ", or set its data_type to fp16";
  const bool in_host_memory = table.compute_kernel == ComputeKernel::FusedUvm ||
                              table.compute_kernel == ComputeKernel::FusedUvmCaching;
  if (!in_host_memory)
    remedy += ", or keep it in host memory with compute_kernel fused_uvm_caching";
  return remedy + ".";
}

ConfigError shortfall_error(const EmbeddingsConfig& config, const Proposal& proposal,
                            const MemoryLimits& limits) {
  const Shortfall shortfall = find_shortfall(proposal, limits);
  const TableConfig& table = config.tables[shortfall.table];
  const ShardingType type = proposal.chosen[shortfall.table]->cut.type;
  return {shortfall.on_device ? "topology.hbm_gib" : "topology.ddr_gib",
          fmt::format("table {:?} does not fit in the {} memory of rank {}, by {}: as {} it needs "
                      "{} there and other tables need {}, but tables may use {}",
                      table.name, shortfall.on_device ? "device" : "host", shortfall.rank,
                      describe_bytes(shortfall.needed - shortfall.limit), name_of(type),
                      describe_bytes(shortfall.table_bytes),
                      describe_bytes(shortfall.needed - shortfall.table_bytes),
                      describe_bytes(shortfall.limit)),
          remedy_for(shortfall, table, type, config.topology)};
}

}  // namespace
}  // namespace planning

ShardingPlan make_plan(const EmbeddingsConfig& config, World world, const SplitRule& rule) {
  validate(config, world);
  ShardingPlan plan{.world = world, .group = sharding_group_shape(config.replication, world)};

  std::vector<std::vector<planning::Option>> options;
  options.reserve(config.tables.size());
  for (std::int64_t index = 0; index < count_of(config.tables); ++index) {
    options.push_back(planning::enumerate_options(config, index, plan, rule));
  }
  const auto limits = planning::MemoryLimits::of(config.topology);
  const planning::Proposal best = planning::Search(options, plan.group, limits).run();
  if (best.partition.rating.excess_bytes > 0) throw planning::shortfall_error(config, best, limits);

  plan.tables.reserve(config.tables.size());
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    const planning::Option& option = *best.chosen[index];
    const auto ranks = planning::ranks_of_lanes(option, best.partition.lane_ranks[index]);
    plan.tables.push_back(
        planning::place_cut(config.tables[index], option.cut, ranks, world, rule));
  }
  return plan;
}

}  // namespace shardsim
