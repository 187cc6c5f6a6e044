#include "shardsim/checks/checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "shardsim/checks/check_results.h"

namespace shardsim::sim::checks {
namespace {

std::optional<RowDifference> first_missing_row(const oracle::ShardModel& shard,
                                               std::span<const std::int64_t> reported,
                                               bool complete,
                                               std::span<const std::int64_t> required_rows) {
  if (!std::ranges::is_sorted(reported)) {
    std::vector<std::int64_t> sorted(reported.begin(), reported.end());
    std::ranges::sort(sorted);
    return first_missing_row(shard, sorted, complete, required_rows);
  }
  // Rows are mostly asked for in the order of the report, which spares the search.
  auto next = reported.begin();
  const auto is_reported = [&](std::int64_t row) {
    if (next == reported.end() || *next != row) next = std::ranges::lower_bound(reported, row);
    return next != reported.end() && *next++ == row;
  };
  std::vector<float> first_values;
  for (const std::int64_t row : required_rows) {
    if (is_reported(row)) continue;
    return RowDifference{.element = fmt::format("row {}", shard.rows().begin + row)};
  }
  if (!complete) return std::nullopt;
  for (const auto& [row, known] : shard.touched()) {
    if (is_reported(row)) continue;
    shard.fill_initial_values(row, first_values);
    if (const auto index = first_differing_bits(known.values, first_values)) {
      return RowDifference{name_element(shard, row, *index), first_values[*index],
                           known.values[*index], true};
    }
  }
  return std::nullopt;
}

}  // namespace

std::string RowDifference::observation() const {
  if (!observed) return fmt::format("reports no {}, which should have changed", element);
  return fmt::format("has {} as the {}", *observed, element);
}

std::int64_t value_count(const RowValues& values) {
  return count_of(values.weights) + count_of(values.momentum1) + count_of(values.exp_avg_sq);
}

void gather_row(const RowValues& values, std::int64_t index, oracle::RowShape shape,
                std::vector<float>& row) {
  row.resize(shape.size());
  auto out = row.begin();
  out = std::copy_n(values.weights.begin() + index * shape.weights, shape.weights, out);
  out = std::copy_n(values.momentum1.begin() + index * shape.momentum1, shape.momentum1, out);
  std::copy_n(values.exp_avg_sq.begin() + index * shape.exp_avg_sq, shape.exp_avg_sq, out);
}

Element element_at(const oracle::ShardModel& shard, std::int64_t row, std::int64_t index,
                   oracle::Interval expected) {
  const oracle::RowShape shape = shard.shape();
  const auto in_tensor = [&](const char* tensor, std::int64_t column) {
    return Element{tensor, shard.rows().begin + row, shard.columns().begin + column, expected.low,
                   expected.high};
  };
  if (index < shape.weights) return in_tensor("weight", index);
  index -= shape.weights;
  if (index < shape.momentum1) return in_tensor("momentum1", index);
  return in_tensor("exp_avg_sq", index - shape.momentum1);
}

std::string name_element(const oracle::ShardModel& shard, std::int64_t row, std::int64_t index) {
  const oracle::RowShape shape = shard.shape();
  const Element element = element_at(shard, row, index);
  const std::int64_t width =
      index < shape.weights + shape.momentum1 ? shape.momentum1 : shape.exp_avg_sq;
  const Range columns = shard.columns();
  const std::string place = index < shape.weights || width == shape.weights
                                ? fmt::format("column {}", element.column)
                                : fmt::format("columns {} to {}", columns.begin, columns.end - 1);
  return fmt::format("{} of row {}, {}", element.tensor, element.row, place);
}

std::optional<RowDifference> first_difference(const oracle::ShardModel& shard,
                                              const RowValues& values, bool complete,
                                              std::span<const std::int64_t> required_rows) {
  std::vector<float> observed;
  std::vector<float> first_values;
  const auto& touched = shard.touched();
  auto next = touched.begin();
  for (std::int64_t place = 0; place < count_of(values.rows); ++place) {
    const std::int64_t row = values.rows[place];
    gather_row(values, place, shard.shape(), observed);
    if (next == touched.end() || next->first != row) next = touched.lower_bound(row);
    const bool is_touched = next != touched.end() && next->first == row;
    if (!is_touched) shard.fill_initial_values(row, first_values);
    const std::vector<float>& expected = is_touched ? next++->second.values : first_values;
    if (const auto index = first_differing_bits(expected, observed)) {
      RowDifference difference{name_element(shard, row, *index), observed[*index],
                               expected[*index]};
      difference.place = element_at(shard, row, *index, expected[*index]);
      shard.fill_initial_values(row, first_values);
      difference.looks_reset = observed == first_values;
      return difference;
    }
  }
  return first_missing_row(shard, values.rows, complete, required_rows);
}

void adopt_report(const ShardState& state, oracle::ShardModel& shard) {
  if (state.complete) {
    std::vector<std::int64_t> touched;
    for (const auto& known : shard.touched()) touched.push_back(known.first);
    for (const std::int64_t row : touched) shard.reset(row);
  }
  for (std::int64_t place = 0; place < count_of(state.values.rows); ++place) {
    gather_row(state.values, place, shard.shape(), shard.touch(state.values.rows[place]).values);
  }
}

std::optional<std::int64_t> first_differing_bits(std::span<const float> a,
                                                 std::span<const float> b) {
  if (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0) return std::nullopt;
  return std::ranges::mismatch(a, b, same_bits).in1 - a.begin();
}

}  // namespace shardsim::sim::checks
