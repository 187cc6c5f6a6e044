#include "shardsim/verify/targets/conversation.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "shardsim/checks/layouts.h"
#include "shardsim/core/text.h"
#include "shardsim/verify/targets/messages.h"
#include "shardsim/verify/unchecked.h"

namespace shardsim::sim::targets {
namespace {

/// A table up to this size is loaded whole, so that a write to a row that nobody used shows.
constexpr std::int64_t kMostElementsLoadedWhole = std::int64_t{1} << 13U;
/// Beyond this, a training step watches only its own rows, and the rest wait for the last.
constexpr std::int64_t kMostElementsWatched = std::int64_t{1} << 16U;
constexpr std::int64_t kMostElementsUpdatedWhole = std::int64_t{1} << 22U;

/// For a number written in full, with its optimizer state, or for a resident.
constexpr std::size_t kAnswerBytesPerElement = 256;

/// Follows which rows the target has been given.
class LoadedRows {
 public:
  explicit LoadedRows(const EmbeddingsConfig& config) : config_(config) {
    for (const TableConfig& table : config.tables) {
      const bool is_small = table.num_embeddings <= kMostElementsLoadedWhole / table.embedding_dim;
      RowList& rows = loaded_.emplace_back(is_small ? table.num_embeddings : 0);
      std::iota(rows.begin(), rows.end(), 0);
    }
  }

  [[nodiscard]] const std::vector<RowList>& all() const { return loaded_; }

  RowTraffic add(std::vector<RowList> used, bool watches_all) {
    RowTraffic traffic;
    for (std::size_t table = 0; table < used.size(); ++table) {
      RowList& loaded = loaded_[table];
      RowList& fresh = traffic.load.emplace_back();
      std::ranges::set_difference(used[table], loaded, std::back_inserter(fresh));
      const auto middle = loaded.insert(loaded.end(), fresh.begin(), fresh.end());
      std::inplace_merge(loaded.begin(), middle, loaded.end());
      const bool is_complete =
          watches_all ||
          count_of(loaded) * config_.tables[table].embedding_dim <= kMostElementsWatched;
      traffic.complete.push_back(is_complete);
      traffic.watch.push_back(is_complete ? loaded : used[table]);
    }
    return traffic;
  }

 private:
  const EmbeddingsConfig& config_;
  std::vector<RowList> loaded_;
};

/// As much of the plan as the oracle needs, for a target that shows no layouts.
LayoutPublished layout_of_plan(const PlannedCase& planned) {
  LayoutPublished layout;
  for (std::int32_t table = 0; table < count_of(planned.plan.tables); ++table) {
    const TablePlan& plan = planned.plan.tables[table];
    const auto add = [&](std::string_view name, std::int64_t height, Range Shard::*extent) {
      const bool is_weight = name == checks::kWeightTensor;
      TensorLayout& tensor = layout.tensors.emplace_back(
          TensorLayout{table,
                       std::string(name),
                       plan.sharding_type,
                       {is_weight ? height : height * plan.column_block_count(),
                        is_weight ? plan.column_count : 1}});
      for (const Shard& shard : plan.shards) {
        const Range columns = is_weight ? shard.columns : Range{0, 1};
        tensor.shards.push_back({shard.rank,
                                 {(shard.*extent).begin, columns.begin},
                                 {(shard.*extent).size(), columns.size()}});
      }
    };
    add(checks::kWeightTensor, plan.row_count, &Shard::rows);
    if (planned.config.tables[table].managed_collision) {
      add(checks::kSlotTensor, plan.zch_size, &Shard::zch_slots);
    }
    if (plan.bucket_count > 0) add(checks::kBucketTensor, plan.bucket_count, &Shard::buckets);
  }
  return layout;
}

std::size_t answer_bytes_for(const PlannedCase& planned, const StepInputs& step,
                             const RowTraffic& rows) {
  std::int64_t elements = 0;
  for (std::size_t table = 0; table < rows.watch.size(); ++table) {
    const TablePlan& plan = planned.plan.tables[table];
    const std::int64_t copies =
        plan.sharding_type == ShardingType::DataParallel ? count_of(step.ranks) : 1;
    elements += copies * count_of(rows.watch[table]) * plan.column_count;
    const std::int64_t lookups =
        std::max<std::int64_t>(count_of(planned.config.tables[table].feature_names), 1);
    for (const RankInputs& batch : step.ranks) {
      const bool is_sequence = planned.config.tables[table].pooling == Pooling::None;
      const std::int64_t ids = count_of(batch.features.values);
      elements += (is_sequence ? ids : lookups * batch.features.stride) * plan.column_count + ids;
    }
  }
  return kSpareAnswerBytes + kAnswerBytesPerElement * elements;
}

Unchecked unknown_state_after(std::int64_t step) {
  return {"unknown-state",
          fmt::format("nothing was judged after step {}: its update is not exact in fp32, and the "
                      "target does not report how it rounded. Have it report its state, or use "
                      "exact arithmetic and SGD.",
                      step)};
}

class Conversation {
 public:
  Conversation(const Ask& ask, Declaration declaration, const Scenario& scenario,
               const RunOptions& options)
      : ask_(ask),
        declaration_(std::move(declaration)),
        options_(options),
        planned_(scenario),
        rows_(planned_.config),
        judge_(scenario, {.metadata_only = options.metadata_only,
                          .record = options.record,
                          .target = declaration_.capabilities}) {}

  RunResult conclude() {
    unsupported_ = unmet_need(declaration_.support, planned_).value_or("");
    const std::unique_ptr<BatchLoader> loader = make_batch_loader(planned_.scenario);
    std::optional<StepInputs> next = options_.metadata_only ? std::nullopt : loader->next();
    if (next && goes_on()) unsupported_ = unmet_need(declaration_.support, *next).value_or("");
    if (goes_on()) set_up(next ? &*next : nullptr);
    while (next && goes_on()) {
      const auto step = std::make_shared<const StepInputs>(std::move(*next));
      next = loader->next();
      take_step(step, !next);
    }
    RunResult result = skipped_result(planned_.scenario, unsupported_);
    result.data = loader->summary();
    if (unsupported_.empty()) {
      result.verdict = judge_.finish({}, loader->warnings());
      result.weightless_features = loader->weightless_features();
      close_result(planned_.scenario, options_, result,
                   next ? std::optional(unknown_state_after(next->info.step - 1)) : std::nullopt);
    }
    if (options_.capture != Capture::Nothing) result.captured.remark = kOnlySimulatorHasTimeline;
    result.device = declaration_.device;
    result.verdict.target = declaration_.title();
    return result;
  }

 private:
  [[nodiscard]] bool goes_on() const {
    return unsupported_.empty() && !judge_.has_findings() && !judge_.has_lost_state();
  }

  void set_up(const StepInputs* first_step) {
    std::string request = case_request(planned_, needs_of(planned_, first_step),
                                       declaration_.differences, rows_.all());
    const std::size_t most_bytes =
        kSpareAnswerBytes + 4 * request.size() * planned_.scenario.world_size;
    auto setup = ask<TargetSetup>(std::move(request), most_bytes, -1, [&](std::string_view line) {
      return read_ready(line, declaration_, planned_);
    });
    if (!setup) return;
    setup->layouts.resize(planned_.scenario.world_size, layout_of_plan(planned_));
    for (std::size_t table = 0; table < setup->differences.size(); ++table) {
      refuse_if_too_large(setup->differences[table], setup->layouts.front(), table);
    }
    report_setup(judge_, std::move(*setup));
  }

  void refuse_if_too_large(oracle::Differences differences, const LayoutPublished& layout,
                           std::size_t index) {
    const TableConfig& table = planned_.config.tables[index];
    const bool copies = std::ranges::any_of(layout.tensors, [&](const TensorLayout& tensor) {
      return std::cmp_equal(tensor.table, index) &&
             tensor.sharding_type == ShardingType::DataParallel;
    });
    if (copies && differences.has(oracle::Difference::DataParallelUpdatesAllRows) &&
        table.num_embeddings > kMostElementsUpdatedWhole / table.embedding_dim) {
      unsupported_ =
          fmt::format("every step changes all rows, which are too many (table {:?})", table.name);
    }
  }

  void take_step(const std::shared_ptr<const StepInputs>& step, bool is_last) {
    unsupported_ = unmet_need(declaration_.support, *step).value_or("");
    if (!goes_on()) return;
    if (options_.on_step) options_.on_step(step->info.step);
    RowTraffic rows = rows_.add(begin_step(judge_, step), is_last || !step->info.training);
    if (!declaration_.capabilities.state) rows.watch.assign(rows.watch.size(), {});
    auto ranks = ask<std::vector<RankAnswer>>(
        step_request(planned_, *step, rows), answer_bytes_for(planned_, *step, rows),
        step->info.step, [&](std::string_view line) {
          return read_observed(line, declaration_.capabilities, planned_, rows);
        });
    if (ranks) report_step(judge_, *step, std::move(*ranks), rows.complete);
  }

  /// Nothing if the target refused or failed, which ends the run.
  template <typename Wanted, typename Read>
  std::optional<Wanted> ask(std::string request, std::size_t most_bytes, std::int64_t step,
                            const Read& read) {
    const Exchange exchange = ask_(std::move(request), most_bytes);
    if (exchange.response == Response::Flood) throw ProtocolError("the target " + exchange.text);
    if (exchange.response != Response::Line) {
      const bool died = exchange.response == Response::Death;
      fail(step, exchange.text, {.kind = std::string(died ? kTargetCrash : kTargetHang)});
      return std::nullopt;
    }
    Answer<Wanted> answer = read(exchange.text);
    if (auto* wanted = std::get_if<Wanted>(&answer)) return std::move(*wanted);
    if (const auto* refusal = std::get_if<Refusal>(&answer)) {
      unsupported_ = "the target declines: " + refusal->reason;
    } else {
      const Finding& error = std::get<Finding>(answer);
      const std::string ranks = error.ranks.empty() ? "" : " on rank " + as_ranges(error.ranks);
      fail(step, fmt::format("raised an error{}: {}", ranks, error.message), error);
    }
    return std::nullopt;
  }

  void fail(std::int64_t step, const std::string& what, Finding finding) {
    finding.step = step;
    finding.message = fmt::format(
        "{}: the target {}", step < 0 ? "building the model" : fmt::format("step {}", step), what);
    const checks::Check check = finding.kind == kTargetHang  ? checks::Check::NoDeadlock
                                : finding.kind == "mismatch" ? checks::Check::CollectiveMatch
                                                             : checks::Check::RankError;
    judge_.results().fail(check, std::move(finding));
  }

  const Ask& ask_;
  Declaration declaration_;
  const RunOptions& options_;
  PlannedCase planned_;
  LoadedRows rows_;
  Judge judge_;
  std::string unsupported_;
};

}  // namespace

RunResult converse(const Ask& ask, const Declaration& declaration, const Scenario& scenario,
                   const RunOptions& options) {
  return Conversation(ask, declaration, scenario, options).conclude();
}

RunResult skipped_result(const Scenario& scenario, const std::string& reason) {
  RunResult result{.world_size = scenario.world_size, .seed = scenario.seed, .backend = "target"};
  result.verdict.unsupported = reason;
  result.verdict.unchecked = {{"unsupported", reason}};
  for (const std::string_view name : kCheckNames) {
    result.verdict.checks.push_back(
        {.name = std::string(name), .reason = "the scenario was not run"});
  }
  return result;
}

}  // namespace shardsim::sim::targets
