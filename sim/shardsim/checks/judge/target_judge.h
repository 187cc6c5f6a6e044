#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/checks/judge/record.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/core/observer.h"
#include "shardsim/oracle/differences.h"
#include "shardsim/scenario/batches/batch_loader.h"

namespace shardsim::sim {

/// What an outside program can see of itself, beyond its outputs.
struct Capabilities {
  bool layouts = false;
  bool state = false;
  bool remapped = false;
  bool residents = false;
};

/// Stands for a resident's count or time where the target keeps none.
inline constexpr std::int64_t kUnobserved = INT64_MIN;

/// How a target took a case on.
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
  std::vector<std::optional<std::vector<std::int64_t>>> remapped;
  std::vector<PlacedState> state;
  std::vector<std::vector<float>> position_weights;
};

/// Global rows of one table, ascending.
using RowList = std::vector<std::int64_t>;

/// Puts what an outside program reports through the oracle and the checks that it gives something
/// to compare. Such a program answers a step at a time, for all ranks at once.
class TargetJudge {
 public:
  /// `record` is filled in, if given.
  TargetJudge(const Scenario& scenario, Capabilities capabilities, Record* record);
  ~TargetJudge();

  void judge_setup(TargetSetup setup);
  /// Looks the step up in the oracle, and returns by table the rows that it reads or changes.
  /// Throws InputError for a batch that is illegal.
  [[nodiscard]] std::vector<RowList> begin_step(std::shared_ptr<const StepInputs> step);
  /// `complete` says, by table, whether every row that was ever used was asked for.
  void judge_step(std::vector<RankAnswer> ranks, const std::vector<bool>& complete);
  /// The target raised an error, crashed or hung.
  void note_failure(Finding finding, bool is_hang);

  /// False after a finding, or once the oracle no longer knows the target's state.
  [[nodiscard]] bool can_go_on() const;
  /// `cut_short` is why the run ended early without a finding, if it did.
  [[nodiscard]] Verdict finish(const std::string& cut_short);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardsim::sim
