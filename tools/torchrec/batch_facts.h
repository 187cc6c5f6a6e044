#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardsim/scenario/batches/batch_loader.h"

// What the rules need to know of a run's batches, gathered in one pass.
namespace shardsim::sim::targets {

/// The first step in which something happens, if it does.
using FirstStep = std::optional<std::int64_t>;

struct BatchFacts {
  bool knows_sizes = true;
  bool knows_ids = true;
  bool is_variable = false;  ///< Samples share bags.

  FirstStep empty_rank;   ///< Some rank has no samples.
  FirstStep empty_world;  ///< No rank has any.
  FirstStep uneven;       ///< Ranks have batches of different sizes.
  FirstStep uneven_end;   ///< The file has run out for some ranks and not for others.
  bool trains_at_uneven_end = false;

  // For each table.
  std::vector<FirstStep> largest_id;  ///< It gets 2^63 - 1.
  std::vector<FirstStep> id_beyond;   ///< It gets an id outside its rows, from a file.
};

/// Of `step_count` steps from `start`. Without `may_draw`, it reads no file and draws no samples,
/// and so knows only what the scenario's keys say.
[[nodiscard]] BatchFacts batch_facts_of(const Scenario& scenario, LoaderPosition start,
                                        std::int64_t step_count, bool may_draw);

}  // namespace shardsim::sim::targets
