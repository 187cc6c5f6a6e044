#include "tools/torchrec/printed_plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "shardsim/core/error.h"
#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/cover_flaws.h"

namespace shardsim::sim::targets {
namespace {

constexpr std::int64_t kMostBrokenLinesTold = 5;
constexpr std::size_t kMostNamesTold = 16;
constexpr int kMostNamesakes = 16;

std::string harm_of(const Flaw& flaw, const PrintedTable& table) {
  if (flaw.kind == Flaw::Kind::Gap) return "a gap: no shard holds them";
  if (flaw.kind == Flaw::Kind::Beyond) return "beyond the size that the statistics give";
  const PrintedShard& first = table.shards[flaw.shards[0]];
  const PrintedShard& second = table.shards[flaw.shards[1]];
  return fmt::format("an overlap: ranks {} and {} both hold them (lines {} and {})",
                     first.tile.rank, second.tile.rank, first.name.line, second.name.line);
}

/// The gaps and overlaps among the shards, a few at most, as sentences.
std::vector<std::string> gaps_and_overlaps(const PrintedTable& table) {
  std::vector<std::string> sentences;
  for (const Flaw& flaw : flaws_of(table.tiles(), table.global_size)) {
    sentences.push_back(fmt::format("rows {} to {}, columns {} to {} are {}", flaw.rows.begin,
                                    flaw.rows.end - 1, flaw.columns.begin, flaw.columns.end - 1,
                                    harm_of(flaw, table)));
  }
  if (sentences.size() > kMostFlawsTold) sentences.back() = "it has more gaps or overlaps";
  return sentences;
}

class PlanAssembly {
 public:
  explicit PlanAssembly(const std::string& path) : plan_{.path = path} {}

  void add(const PrintedParameter& row) {
    PrintedTable& table = table_named(row.name);
    if (!table.sharding_type) return describe(table, row);
    if (!agrees(table, row) || table.ranks != row.ranks) refuse_second_plan(table, row.name);
    ++repeat_count_;
  }

  void add(const PrintedShard& row) {
    const Tile& tile = row.tile;
    if (known_shards_.emplace(row.name.qualified(), tile.rank, tile.offsets, tile.sizes).second) {
      table_named(row.name).shards.push_back(row);
    } else {
      ++repeat_count_;
    }
  }

  /// Comes after the plan's own rows, whose ranks say more.
  void add(const PrintedStatistics& row) {
    PrintedName name = row.parameter.name;
    // Two tables of one model can print under one name. One table of statistics then has both.
    const auto is_another = [&](const PrintedTable& table) {
      const auto first = printings_.try_emplace(name.qualified(), row.printing).first;
      return table.global_size && row.global_size && table.global_size != row.global_size &&
             (first->second == row.printing || places_.contains(next_name(name).qualified()));
    };
    for (int count = 1; is_another(table_named(name)) && count < kMostNamesakes; ++count) {
      name = next_name(name);
      if (places_.contains(name.qualified())) continue;
      plan_.warnings.push_back(
          {"repeated-name",
           fmt::format("line {} gives the name {} to a second table, which is shown as {}",
                       name.line, excerpt(row.parameter.name.qualified()), excerpt(name.table)),
           name.table});
    }
    PrintedTable& table = table_named(name);
    if (!table.sharding_type) describe(table, row.parameter);
    const bool has_moved = table.sharding_type == ShardingType::TableWise && table.ranks &&
                           row.parameter.ranks && table.ranks != row.parameter.ranks;
    if (!agrees(table, row.parameter) || has_moved ||
        (table.global_size && row.global_size && table.global_size != row.global_size)) {
      refuse_second_plan(table, name);
    }
    if (table.global_size) ++repeat_count_;
    if (row.global_size) table.global_size = row.global_size;
  }

  PrintedPlan finish(const PrintedRows& rows, const PrintedWorld& world) {
    plan_.loads = rows.loads;
    note_what_is_dropped(rows);
    for (PrintedTable& table : plan_.tables) judge(table);
    note_gap(rows);
    if (!measured_.empty()) {
      const std::string names = measured_.size() > kMostNamesTold
                                    ? counted(count_of(measured_), "table")
                                    : joined(measured_, ", ");
      plan_.assumed.push_back({"global_size", "taken to be where the shards end, for " + names});
    }
    find_world(world.size);
    world.local_size ? set_hosts(*world.local_size) : find_hosts();
    for (const PrintedTable& table : plan_.tables) judge_hosts(table);
    return std::move(plan_);
  }

 private:
  PrintedTable& table_named(const PrintedName& name) {
    const auto entry = places_.try_emplace(name.qualified(), plan_.tables.size());
    if (entry.second) plan_.tables.push_back({name});
    return plan_.tables[entry.first->second];
  }

  static PrintedName next_name(PrintedName name) {
    name.table += "'";
    return name;
  }

  static void describe(PrintedTable& table, const PrintedParameter& row) {
    table.sharding_type = row.sharding_type;
    table.compute_kernel = row.compute_kernel;
    table.ranks = row.ranks;
  }

  static bool agrees(const PrintedTable& table, const PrintedParameter& row) {
    return table.sharding_type == row.sharding_type && table.compute_kernel == row.compute_kernel;
  }

  [[noreturn]] void refuse_second_plan(const PrintedTable& table, const PrintedName& again) const {
    throw InputError(fmt::format("table {} is planned differently here and on line {}",
                                 excerpt(table.name.qualified()), table.name.line),
                     "Keep one plan in the file. If two ranks printed these, they disagree, and "
                     "the job will hang or train wrongly.",
                     {escape_controls(plan_.path), again.line});
  }

  void note_what_is_dropped(const PrintedRows& rows) {
    for (std::int64_t i = 0; i < std::min(count_of(rows.broken_lines), kMostBrokenLinesTold); ++i) {
      plan_.warnings.push_back(
          {"unreadable-line",
           fmt::format("line {} starts like a row of a plan, but is cut short or garbled",
                       rows.broken_lines[i])});
    }
    if (!rows.broken_lines.empty()) {
      plan_.dropped.push_back({"rows", counted(count_of(rows.broken_lines), "unreadable line")});
    }
    if (repeat_count_ > 0) {
      plan_.dropped.push_back(
          {"rows", counted(repeat_count_, "exact repeat") + " of earlier rows"});
    }
    if (rows.statistics.empty()) return;
    plan_.dropped.push_back(
        {"statistics", "of each table, all but its name, type, kernel, size and ranks"});
  }

  /// The statistics alone list no shards, and so have lost none.
  void note_gap(const PrintedRows& rows) {
    if (rows.parameters.empty() && rows.shards.empty()) return;
    const auto cut_count = std::ranges::count_if(plan_.tables, [](const PrintedTable& table) {
      return table.sharding_type != ShardingType::DataParallel &&
             !doubt_about_shards(table).empty();
    });
    if (cut_count > 0) {
      plan_.gap = fmt::format("the text lacks shards of {} of {}", cut_count,
                              counted(count_of(plan_.tables), "table"));
    } else if (!rows.broken_lines.empty() && repeat_count_ == 0) {
      plan_.gap = fmt::format("line {} of the plan cannot be read", rows.broken_lines[0]);
    }
  }

  void warn(const char* kind, const PrintedTable& table, const std::string& message) {
    plan_.warnings.push_back({kind, about(table, message), table.name.table});
  }

  void fail(const PrintedTable& table, const std::string& message) {
    plan_.findings.push_back(
        {.check = std::string(checks::name_of_check(checks::Check::ExactCover)),
         .message = about(table, message),
         .table = table.name.table});
  }

  static std::string about(const PrintedTable& table, const std::string& message) {
    return fmt::format("table \"{}\": {}", table.name.qualified(), message);
  }

  /// Why the shards may not be all that the table has, if so. TorchRec lists a rank for each.
  static std::string doubt_about_shards(const PrintedTable& table) {
    if (table.sharding_type == ShardingType::DataParallel) {
      return "a printed plan lists no shards for a data-parallel table";
    }
    if (table.shards.empty()) return "the text lists none of its shards";
    if (!table.ranks) return "the text does not say how many shards it has";
    if (table.shards.size() >= table.ranks->size()) return "";
    return fmt::format("the text lists {} of its {} shards", table.shards.size(),
                       table.ranks->size());
  }

  void judge(PrintedTable& table) {
    const std::string doubt = doubt_about_shards(table);
    if (doubt.empty()) {
      if (!table.global_size) measure(table);
      compare_ranks(table);
    } else if (!table.global_size) {
      warn("unknown-size", table, "its size is unknown, as " + doubt);
    } else if (table.sharding_type != ShardingType::DataParallel) {
      warn("unknown-shards", table, "its cover cannot be checked in full, as " + doubt);
    }
    if (table.shards.empty()) return;
    // What is missing from the end may just be missing from the text.
    PrintedTable shown = table;
    if (!doubt.empty()) shown.global_size.reset();
    for (const std::string& flaw : gaps_and_overlaps(shown)) fail(table, flaw);
  }

  void measure(PrintedTable& table) {
    std::array<std::int64_t, 2> ends{};
    for (const PrintedShard& shard : table.shards) {
      for (const int axis : {0, 1}) {
        // An empty shard holds nothing, wherever it stands.
        if (shard.tile.sizes[0] == 0) continue;
        ends[axis] = std::max(ends[axis], shard.tile.offsets[axis] + shard.tile.sizes[axis]);
      }
    }
    table.global_size = ends;
    measured_.push_back(table.name.qualified());
  }

  void compare_ranks(const PrintedTable& table) {
    std::vector<Rank> listed = table.ranks.value_or(std::vector<Rank>());
    std::vector<Rank> placed;
    placed.reserve(table.shards.size());
    for (const PrintedShard& shard : table.shards) placed.push_back(shard.tile.rank);
    std::ranges::sort(listed);
    std::ranges::sort(placed);
    if (listed == placed) return;
    fail(table,
         fmt::format("it lists {} ({}), but has {} (on {})", counted(count_of(listed), "rank"),
                     as_ranges(listed), counted(count_of(placed), "shard"), as_ranges(placed)));
  }

  void find_world(std::optional<std::int32_t> given) {
    for (const PrintedTable& table : plan_.tables) {
      Rank highest = 0;
      for (const Rank rank : table.ranks.value_or(std::vector<Rank>())) {
        highest = std::max(highest, rank);
      }
      for (const PrintedShard& shard : table.shards) highest = std::max(highest, shard.tile.rank);
      if (given && highest >= *given) {
        throw InputError(about(table, fmt::format("rank {} is outside a world of {}", highest,
                                                  counted(*given, "rank"))),
                         "A printed plan cannot be resized. Leave out --world.",
                         {escape_controls(plan_.path), table.name.line});
      }
      plan_.world_size = std::max(plan_.world_size, highest + 1);
    }
    if (!plan_.loads.empty())
      plan_.world_size = std::max(plan_.world_size, plan_.loads.rbegin()->first + 1);
    plan_.world_size = given.value_or(plan_.world_size);
    if (given) return;
    plan_.assumed.push_back({"world_size", fmt::format("{}, one more than the highest rank named; "
                                                       "--world says otherwise",
                                                       plan_.world_size)});
  }

  void set_hosts(std::int32_t size) {
    plan_.local_world_size = size;
    // The last host's last ranks may hold nothing.
    if (plan_.world_size % size == 0) return;
    plan_.world_size += size - plan_.world_size % size;
    plan_.assumed.back().message = fmt::format(
        "{}, to fill the host of the highest rank named; --world says otherwise", plan_.world_size);
  }

  /// TorchRec sums the row shards of a table, or of a grid's block, within one whole host.
  void judge_hosts(const PrintedTable& table) {
    const bool needs_whole_hosts = table.sharding_type == ShardingType::TableRowWise ||
                                   table.sharding_type == ShardingType::GridShard;
    const bool needs_one_host = table.sharding_type == ShardingType::TableRowWise ||
                                table.sharding_type == ShardingType::TableColumnWise;
    if (!plan_.local_world_size) {
      if (needs_whole_hosts || needs_one_host) {
        warn("unknown-hosts", table,
             "whether it fits the hosts is not checked; --ranks-per-host gives their size");
      }
      return;
    }
    const std::int32_t size = *plan_.local_world_size;
    std::map<Rank, std::set<Rank>> by_host;
    for (const Rank rank : table.ranks.value_or(std::vector<Rank>()))
      by_host[rank / size].insert(rank);
    const bool is_whole = std::ranges::all_of(
        by_host, [&](const auto& host) { return count_of(host.second) == size; });
    if ((needs_one_host && by_host.size() > 1) || (needs_whole_hosts && !is_whole)) {
      fail(table, fmt::format("it is {} on ranks {}, which are not {} of {}",
                              name_of(*table.sharding_type), as_ranges(*table.ranks),
                              !needs_whole_hosts ? "within one host"
                              : needs_one_host   ? "one whole host"
                                                 : "whole hosts",
                              counted(size, "rank")));
    }
    for (const PrintedShard& shard : table.shards) {
      const auto index =
          shard.device.starts_with("cuda:") ? parse_id(shard.device.substr(5)) : std::nullopt;
      if (!index || *index == shard.tile.rank % size) continue;
      return fail(
          table,
          fmt::format(
              "rank {} has its shard on {}, but on hosts of {} its device is cuda:{} (line {})",
              shard.tile.rank, shard.device, counted(size, "rank"), shard.tile.rank % size,
              shard.name.line));
    }
  }

  /// A rank's device is its number on its host, which settles the hosts if only one size fits.
  void find_hosts() {
    std::map<Rank, std::int64_t> devices;
    for (const PrintedTable& table : plan_.tables) {
      for (const PrintedShard& shard : table.shards) {
        if (!shard.device.starts_with("cuda:")) continue;
        const auto index = parse_id(shard.device.substr(5));
        if (!index) continue;
        const std::int64_t known = devices.try_emplace(shard.tile.rank, *index).first->second;
        if (known == *index) continue;
        return fail(table,
                    fmt::format("rank {} has a shard on {} (line {}), and another on cuda:{}",
                                shard.tile.rank, shard.device, shard.name.line, known));
      }
    }
    std::vector<std::int32_t> fitting;
    for (std::int32_t size = 1; size <= plan_.world_size; ++size) {
      const auto fits = [size](const auto& device) { return device.first % size == device.second; };
      if (plan_.world_size % size == 0 && std::ranges::all_of(devices, fits))
        fitting.push_back(size);
    }
    if (fitting.size() != 1) return;
    plan_.local_world_size = fitting.front();
    plan_.assumed.push_back({"local_world_size", fmt::format("{}, the only size of host that fits "
                                                             "the devices named",
                                                             fitting.front())});
  }

  PrintedPlan plan_;
  std::map<std::string, std::size_t> places_;
  std::set<std::tuple<std::string, Rank, std::array<std::int64_t, 2>, std::array<std::int64_t, 2>>>
      known_shards_;
  std::map<std::string, std::string> printings_;  ///< Of each table's first row of statistics.
  std::vector<std::string> measured_;
  std::int64_t repeat_count_ = 0;
};

}  // namespace

PrintedPlan make_printed_plan(const PrintedRows& rows, const std::string& path,
                              const PrintedWorld& world) {
  PlanAssembly assembly(path);
  for (const PrintedParameter& row : rows.parameters) assembly.add(row);
  for (const PrintedShard& row : rows.shards) assembly.add(row);
  for (const PrintedStatistics& row : rows.statistics) assembly.add(row);
  return assembly.finish(rows, world);
}

}  // namespace shardsim::sim::targets
