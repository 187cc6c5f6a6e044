#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/checks/registry.h"
#include "shardsim/core/index.h"
#include "shardsim/core/observer.h"
#include "shardsim/runtime/source_place.h"

namespace shardsim::sim {

/// What a command concludes. `Unchecked`: nothing failed, but the question has no answer.
enum class Judgement : std::uint8_t { Pass, Unchecked, Fail };

enum class CheckStatus : std::uint8_t { Pass, Fail, Skipped };

struct CheckResult {
  std::string name;
  CheckStatus status = CheckStatus::Skipped;
  std::int64_t compared = 0;
  /// For checks of numbers, `compared` by kind: bit for bit, within a derived interval, and within
  /// an interval too wide to show a wrong update.
  std::int64_t exact = 0;
  std::int64_t bounded = 0;
  std::int64_t inconclusive = 0;
  std::string reason;  ///< Why it was skipped.
};

/// The one number that a finding is about, and what it should have been.
struct Element {
  /// "output", "weight", "momentum1", "exp_avg_sq", "position_weights" or "remapped".
  std::string tensor;
  std::int64_t row = 0;     ///< A sample, the number of an id, a global row or a position.
  std::int64_t column = 0;  ///< For one value per row, the first of its block.
  double low = 0;
  double high = 0;
  Rank rank = 0;
};

struct Finding {
  std::string check;
  std::string message;     ///< Reads on its own, with the first differing element and both values.
  std::int64_t step = -1;  ///< -1 outside a step.
  std::vector<Rank> ranks;
  std::string table;
  std::string feature;
  std::string kind;  ///< Tells apart the errors of a target, and the rules of `--as`.
  std::optional<Element> element;
  std::vector<SourcePlace> where;  ///< In a user's script.
};

/// Something legal that was probably not meant.
struct Warning {
  std::string kind;  ///< Such as "skewed-routing".
  std::string message;
  std::string table;
};

/// Something that never happened, or a question that the run cannot answer.
struct Unchecked {
  std::string kind;     ///< The key, flag or rule that it is about, such as "eval_steps".
  std::string message;  ///< Reads on its own: the reason, and what would answer the question.
  std::string table;
};

/// What happened to one table's ids, summed over ranks and steps, and counted once however many
/// column blocks the table has.
struct TableActivity {
  std::int64_t ids = 0;
  std::int64_t replaced_ids = 0;
  std::int64_t hits = 0;               ///< Ids that owned their row before the step.
  std::int64_t misses = 0;             ///< Ids that owned none after it.
  std::int64_t evictions = 0;          ///< Rows taken from a resident.
  std::int64_t trained_evictions = 0;  ///< Those of them that had been trained.
  std::int64_t changed_weights = 0;    ///< Updates that were large enough to tell from none.
  std::int64_t truncated_bags = 0;
  std::int64_t clamped_gradients = 0;
  std::int64_t limited_norms = 0;
};

/// A table as the lowest rank published it.
struct TableSummary {
  std::string name;
  ShardingType sharding_type = ShardingType::RowWise;
  std::array<std::int64_t, 2> global_size{};
  std::vector<Tile> shards;
  std::vector<std::int64_t> zch_sizes;  ///< Per shard; empty without managed collision.
  /// The global number of ZCH slots that each rank published; empty without managed collision.
  std::vector<std::int64_t> published_zch_sizes;
  TableActivity activity;
};

struct Verdict {
  std::vector<CheckResult> checks;  ///< For a scenario, one for each of kCheckNames.
  std::vector<Finding> findings;
  std::vector<Unchecked> unchecked;    ///< What was asked for. Any of it keeps a run from passing.
  std::vector<Unchecked> not_covered;  ///< What nobody asked for, and a pass leaves open.
  std::vector<Warning> warnings;
  std::vector<TableSummary> tables;
  std::int64_t verified_steps = 0;
  std::int64_t next_step = 0;    ///< The number after that of the last verified step.
  std::int64_t stale_steps = 0;  ///< Looked up before the update of the step before them.
  /// Of all outputs, and of the final weights and state of the touched rows.
  std::uint64_t digest = 0;
  std::string target;       ///< The name and version of the outside program that ran, if one did.
  std::string unsupported;  ///< Why that program could not run the scenario, if so.

  [[nodiscard]] CheckResult& result_of(checks::Check check) {
    return checks[static_cast<std::size_t>(check)];
  }
  [[nodiscard]] const CheckResult& result_of(checks::Check check) const {
    return checks[static_cast<std::size_t>(check)];
  }

  /// Requires that the verdict is closed, and has a check of this name.
  [[nodiscard]] CheckResult& result_of(std::string_view name) {
    return *std::ranges::find(checks, name, &CheckResult::name);
  }

  /// Likewise.
  void fail(Finding finding) {
    result_of(finding.check).status = CheckStatus::Fail;
    findings.push_back(std::move(finding));
  }

  /// Fails the check, and adds the finding under its name.
  void fail(checks::Check check, Finding finding) {
    result_of(check).status = CheckStatus::Fail;
    finding.check = checks::name_of_check(check);
    findings.push_back(std::move(finding));
  }
};

}  // namespace shardsim::sim
