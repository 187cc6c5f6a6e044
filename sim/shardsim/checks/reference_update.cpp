// Proves that each step, and each averaging of replicas, leaves the weights, the optimizer state
// and the position weights where the oracle's formulas put them, and every other row as it was, bit
// for bit. What passes becomes the oracle's state, so intervals never span more than one step.
//
// It leaves out errors within one step's interval. A stray write to a large shard shows only at
// that shard's next complete report, or when the row is next read.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/names.h"
#include "shardsim/os/file_system.h"
#include "shardsim/runtime/process/call.h"
#include "shardsim/runtime/process/job.h"

namespace shardsim::sim::checks {
namespace {

void verify_changed_rows(const Site& site, const oracle::ShardPrediction& prediction,
                         const RowValues& observed, bool fp16, oracle::ShardModel& shard,
                         CheckResults& results) {
  std::vector<oracle::Interval> expected;
  std::vector<float> after;
  bool failed = false;
  std::int64_t changed_count = 0;
  for (std::int64_t place = 0; place < count_of(observed.rows); ++place) {
    const std::int64_t row = observed.rows[place];
    const auto changed = std::ranges::lower_bound(prediction.rows, row);
    if (changed == prediction.rows.end() || *changed != row) continue;
    prediction.predict(changed - prediction.rows.begin(), expected);
    gather_row(observed, place, shard.shape(), after);
    std::vector<float>& values = shard.touch(row).values;
    for (std::int64_t i = 0; i < count_of(after) && !failed; ++i) {
      const bool is_weight = i < shard.shape().weights;
      if (is_weight && !expected[i].contains(values[i])) ++changed_count;
      const bool storable = !fp16 || !is_weight || oracle::is_fp16(after[i]);
      if (results.admits(Check::ReferenceUpdate, expected[i], after[i], values[i]) && storable) {
        continue;
      }
      failed = true;
      results.fail(Check::ReferenceUpdate, site,
                   fmt::format("rank {} takes the {} from {} to {}{}, but the oracle has {}",
                               site.rank, name_element(shard, row, i), values[i], after[i],
                               storable ? "" : ", which fp16 cannot hold", describe(expected[i])),
                   element_at(shard, row, i, expected[i]));
    }
    values = after;
  }
  results.count_changed_weights(site.table, changed_count);
}

OptimizerConfig read_optimizer(const Json& json) {
  const auto type = parse_name<OptimizerType>(json.at("type").get<std::string>());
  const auto mode = parse_name<WeightDecayMode>(json.at("weight_decay_mode").get<std::string>());
  if (!type || !mode) throw std::logic_error("a rank reported an unknown optimizer");
  return {.type = *type,
          .learning_rate = json.at("learning_rate"),
          .eps = json.at("eps"),
          .weight_decay = json.at("weight_decay"),
          .weight_decay_mode = *mode,
          .max_norm = json.at("max_norm")};
}

/// FBGEMM may round the step to fp16 before it adds it, and may round the sum either way.
oracle::Interval stored_as_fp16(oracle::Interval weight, double before) {
  constexpr double kSpacing = 0x1p-10;
  constexpr double kLeast = 0x1p-24;
  const auto error = [&](double x) {
    return (std::abs(x) + 2 * std::abs(x - before)) * kSpacing + 2 * kLeast;
  };
  return {weight.low - error(weight.low), weight.high + error(weight.high)};
}

/// Empty unless the file has exactly this many.
std::vector<double> read_numbers(const std::string& path, std::int64_t count) {
  std::vector<double> numbers(count);
  const std::span bytes(reinterpret_cast<char*>(numbers.data()), count * sizeof(double));
  const auto file = local_file_system().open(path);
  if (!file || file->size() != count_of(bytes) || !file->read(0, bytes)) numbers.clear();
  return numbers;
}

}  // namespace

std::optional<runtime::JobFinding> check_reported_update(const runtime::ReportedUpdate& update,
                                                         std::int64_t& count) {
  const Json& json = update.description;
  const OptimizerConfig config = read_optimizer(json.at("optimizer"));
  const std::int64_t width = json.at("width");
  const bool is_fp16 = json.at("is_fp16");
  const std::int64_t size = oracle::row_shape(config.type, width).size();
  const std::vector<std::int64_t> rows = json.at("rows");
  const auto finding = [&](const std::string& problem) {
    const std::string remedy = json.at("remedy");
    return runtime::JobFinding{
        std::string(name_of_check(Check::ReferenceUpdate)),
        fmt::format("{}: rank {} {}{}{}{}", json.at("subject").get<std::string>(),
                    update.place.rank, problem, remedy.empty() ? "" : "\n", remedy,
                    runtime::describe_places({&update.place, 1})),
        {update.place}};
  };
  // A row has its gradient's lower and upper bounds, then its values before and after the step.
  const std::int64_t stride = 2 * (width + size);
  const std::vector<double> numbers = read_numbers(json.at("path"), count_of(rows) * stride);
  if (numbers.empty()) return finding("keeps another state than that of the configured optimizer");
  const oracle::OptimizerStep step(config, 1);
  std::vector<oracle::Interval> gradient(width);
  std::vector<oracle::Interval> expected(size);
  for (std::int64_t place = 0; place < count_of(rows); ++place) {
    const double* bounds = &numbers[place * stride];
    const double* before = bounds + 2 * width;
    const double* after = before + size;
    if (!std::all_of(bounds, after, [](double x) { return oracle::Interval(x, x).is_finite(); }))
      continue;
    for (std::int64_t i = 0; i < width; ++i) gradient[i] = {bounds[i], bounds[width + i]};
    for (std::int64_t i = 0; i < size; ++i) expected[i] = {before[i], before[i]};
    step.apply(gradient, expected);
    for (std::int64_t i = 0; i < size; ++i) {
      if (!expected[i].is_finite()) continue;
      if (is_fp16 && i < width) expected[i] = stored_as_fp16(expected[i], before[i]);
      if (i < width && !expected[i].contains(before[i])) ++count;
      if (expected[i].contains(after[i])) continue;
      return finding(fmt::format(
          "takes the {} of row {}, column {} from {} to {}, but {} at a rate of {} gives {}",
          i < width ? "weight" : "optimizer's state", rows[place],
          json.at("first_column").get<std::int64_t>() + i % width, static_cast<float>(before[i]),
          static_cast<float>(after[i]), name_of(config.type), config.learning_rate,
          describe(expected[i])));
    }
  }
  return std::nullopt;
}

std::optional<RowDifference> check_updated_rows(const Site& site, const oracle::TableModel& model,
                                                const oracle::ShardPrediction& prediction,
                                                const ShardState& state, oracle::ShardModel& shard,
                                                CheckResults& results) {
  verify_changed_rows(site, prediction, state.values, model.config().data_type == Precision::Fp16,
                      shard, results);
  // The other rows count only once there has been an update that had to leave them alone.
  if (model.training_steps() > 0) {
    const std::int64_t changed_count = count_of(prediction.rows) * shard.shape().size();
    results.count_exact(Check::ReferenceUpdate,
                        std::max<std::int64_t>(value_count(state.values) - changed_count, 0));
  }
  auto difference = first_difference(shard, state.values, state.complete, prediction.rows);
  if (!difference) return difference;
  std::string message = fmt::format("rank {} {}", site.rank, difference->observation());
  if (difference->observed)
    message += fmt::format(", which should still be {}", difference->expected);
  results.fail(Check::ReferenceUpdate, site, message, difference->place);
  return difference;
}

void verify_position_weights(const Site& site, std::span<const oracle::Interval> expected,
                             const std::vector<float>& observed, std::vector<float>& weights,
                             CheckResults& results) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (results.admits(Check::ReferenceUpdate, expected[i], observed[i], weights[i])) continue;
    results.fail(
        Check::ReferenceUpdate, site,
        fmt::format("rank {} takes position weight {} from {} to {}, but the oracle has {}",
                    site.rank, i, weights[i], observed[i], describe(expected[i])),
        Element{"position_weights", static_cast<std::int64_t>(i), 0, expected[i].low,
                expected[i].high});
    break;
  }
  weights = observed;
}

}  // namespace shardsim::sim::checks
