#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "tools/torchrec/printed_rows.h"

namespace shardsim::sim::targets {

/// What the text does not settle is left out.
struct PrintedTable {
  PrintedName name;
  std::optional<ShardingType> sharding_type;
  std::string compute_kernel;
  std::optional<std::vector<Rank>> ranks;
  std::optional<std::array<std::int64_t, 2>> global_size;
  std::vector<PrintedShard> shards;

  [[nodiscard]] std::vector<Tile> tiles() const {
    std::vector<Tile> all(shards.size());
    std::ranges::transform(shards, all.begin(), &PrintedShard::tile);
    return all;
  }
};

/// Something that an import had to assume, or could not use.
struct ImportNote {
  std::string field;
  std::string message;
};

struct PrintedPlan {
  std::string path;
  std::int32_t world_size = 1;
  std::optional<std::int32_t> local_world_size;
  std::vector<PrintedTable> tables;
  std::map<Rank, PrintedLoad> loads;  ///< Empty without the statistics.
  std::vector<ImportNote> assumed;
  std::vector<ImportNote> dropped;
  std::vector<Warning> warnings;
  std::vector<Finding> findings;  ///< Gaps, overlaps, and shards on the wrong ranks or hosts.
  std::string gap;                ///< What of the plan the text has lost, if it shows that.

  [[nodiscard]] Judgement judgement() const {
    if (!findings.empty()) return Judgement::Fail;
    return gap.empty() ? Judgement::Pass : Judgement::Unchecked;
  }
};

/// What the user says of the job, which its text does not settle.
struct PrintedWorld {
  std::optional<std::int32_t> size;
  std::optional<std::int32_t> local_size;
};

/// Requires some rows. Throws InputError if they are of two different plans, or need a larger world
/// than is given.
[[nodiscard]] PrintedPlan make_printed_plan(const PrintedRows& rows, const std::string& path,
                                            const PrintedWorld& world);

}  // namespace shardsim::sim::targets
