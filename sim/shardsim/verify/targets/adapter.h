#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/checks/judge/judge.h"
#include "shardsim/oracle/differences.h"

// Turns a target's answers, each for all its ranks at once, into the observations that the
// library's ranks would have made. The judge must have been given the target's capabilities.
namespace shardsim::sim::targets {

/// Stands for a resident's count or time where the target keeps none.
inline constexpr std::int64_t kUnobserved = INT64_MIN;

/// What a target answers to a case.
struct TargetSetup {
  bool has_own_plan = false;
  std::vector<oracle::Differences> differences;  ///< By table.
  /// By rank. Where the target shows none they are the plan's, and go unchecked.
  std::vector<LayoutPublished> layouts;
};

/// A shard's state, numbered as in the whole table.
struct PlacedState {
  std::int32_t table = 0;
  std::array<std::int64_t, 2> offsets{};
  RowValues values;
  std::vector<Resident> residents;
};

/// What one of a target's ranks saw in one step. The lists other than `state` are by lookup.
struct RankAnswer {
  std::vector<Vectors> outputs;
  checks::RemappedIds remapped;
  std::vector<PlacedState> state;
  std::vector<std::vector<float>> position_weights;
};

/// Global rows of one table, ascending.
using RowList = std::vector<std::int64_t>;

void report_setup(Judge& judge, TargetSetup setup);

/// Has the judge expect the step, and returns by table the rows that it reads or changes. Throws
/// InputError for a batch that is illegal.
[[nodiscard]] std::vector<RowList> begin_step(Judge& judge,
                                              const std::shared_ptr<const StepInputs>& step);

/// `complete` says, by table, whether every row that was ever used was asked for.
void report_step(Judge& judge, const StepInputs& step, std::vector<RankAnswer> ranks,
                 const std::vector<bool>& complete);

}  // namespace shardsim::sim::targets
