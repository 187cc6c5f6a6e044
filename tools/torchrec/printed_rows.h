#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/observer.h"

// The rows of TorchRec's printed plan and of its planner's statistics, picked out of a log.
namespace shardsim::sim::targets {

struct PrintedName {
  std::string module;
  std::string table;
  std::int64_t line = 0;

  /// As the statistics spell it.
  [[nodiscard]] std::string qualified() const {
    return module.empty() ? table : module + "." + table;
  }
};

struct PrintedParameter {
  PrintedName name;
  ShardingType sharding_type = ShardingType::RowWise;
  std::string compute_kernel;
  std::optional<std::vector<Rank>> ranks;
};

struct PrintedShard {
  PrintedName name;
  Tile tile;
  std::string device;
};

struct PrintedStatistics {
  PrintedParameter parameter;  ///< Its ranks are sorted, and so not those of the shards in turn.
  std::optional<std::array<std::int64_t, 2>> global_size;  ///< Older releases print none.
  std::string printing;  ///< The same for the rows of one table of statistics.
};

/// The planner's estimates for one rank: HBM and DDR in GB, time in ms, input and output in MB.
using PrintedLoad = std::array<double, 5>;

/// Without a terminal's colours, and with spaces for what mail and web pages make of them.
[[nodiscard]] std::string as_plain_text(std::string_view line);

/// Takes a log line by line. Lines may have any prefix, and those of several ranks may be mixed.
class PrintedRows {
 public:
  void add_line(std::string_view line, std::int64_t number);
  /// Adds those of another file.
  void append(PrintedRows other);
  [[nodiscard]] bool is_empty() const {
    return parameters.empty() && shards.empty() && statistics.empty();
  }

  std::vector<PrintedParameter> parameters;
  std::vector<PrintedShard> shards;
  std::vector<PrintedStatistics> statistics;
  std::map<Rank, PrintedLoad> loads;
  /// Lines that start like a row, but are cut short or garbled.
  std::vector<std::int64_t> broken_lines;

 private:
  /// What one rank, or a log without ranks, is in the middle of.
  struct Voice {
    std::optional<std::string> announced_module;
    std::string module;
    std::int64_t header_line = 0;         ///< Of the current table of statistics.
    std::array<std::size_t, 2> widths{};  ///< Of the first two columns of the current table.
  };

  void add_piece(std::string_view text, std::int64_t number);
  void add_cells(const std::vector<std::string_view>& cells, Voice& voice, std::int64_t number);
  void add_statistics(std::string_view text, std::int64_t number);

  std::map<std::string, Voice> voices_;
  std::string last_announced_module_;
  bool prints_sizes_ = true;  ///< By the latest header of the statistics.
};

}  // namespace shardsim::sim::targets
