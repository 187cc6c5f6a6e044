#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/fuzz/generate/cases.h"

namespace shardsim::sim::fuzz {

struct CaseSize {
  std::int64_t ranks = 0;  ///< Before or after a checkpoint, whichever are more.
  std::int64_t tables = 0;
  std::int64_t steps = 0;
  std::int64_t ids = 0;    ///< Over all ranks and steps.
  std::int64_t batch = 0;  ///< This and the next three are the largest of their kind.
  std::int64_t bag = 0;
  std::int64_t width = 0;
  std::int64_t rows = 0;
  bool is_tuned = false;
};

/// What is still large in a case that no edit could shrink further, such as "257 ids in a bag".
[[nodiscard]] std::vector<std::string> needs_of(const CaseSize& size);

/// Requires a scenario that passes preflight.
[[nodiscard]] CaseSize size_of(Scenario scenario);

enum class Trial : std::uint8_t { StillFails, DoesNot, GiveUp };

/// The smallest case that `attempt` says still fails, among those that small edits lead to from
/// `failing`. A candidate is what its own text parses to, but may not pass preflight. The
/// candidates depend on the answers alone, and each is simpler than the last that failed, so the
/// search ends.
[[nodiscard]] Case shrink(Case failing, const std::function<Trial(const Case&)>& attempt);

}  // namespace shardsim::sim::fuzz
