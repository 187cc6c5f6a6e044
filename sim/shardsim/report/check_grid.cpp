#include "shardsim/report/check_grid.h"

#include <algorithm>

#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

// What a row needs beside its marks: the name of a check, and the counts or a short reason.
constexpr std::int64_t kWidthBesideMarks = 74;
constexpr std::size_t kLongestColumnTitle = 8;

struct GridColumn {
  std::vector<std::int32_t> world_sizes;
  std::vector<CheckStatus> statuses;
  std::string title;
};

std::vector<GridColumn> grid_columns(std::span<const WorldReport> worlds, bool merge_equal) {
  std::vector<GridColumn> columns;
  for (const WorldReport& world : worlds) {
    std::vector<CheckStatus> statuses;
    statuses.reserve(world.result.verdict.checks.size());
    for (const CheckResult& check : world.result.verdict.checks) statuses.push_back(check.status);
    auto column = std::ranges::find(columns, statuses, &GridColumn::statuses);
    if (!merge_equal || column == columns.end()) {
      column = columns.insert(columns.end(), {.statuses = std::move(statuses)});
    }
    column->world_sizes.push_back(world.result.world_size);
  }
  for (GridColumn& column : columns) column.title = as_ranges(column.world_sizes);
  return columns;
}

bool has_room_for(const std::vector<GridColumn>& columns, const Page& page) {
  std::int64_t width = kWidthBesideMarks;
  for (const GridColumn& column : columns) width += count_of(column.title) + 2;
  return width <= std::max(page.width(), Style().width);
}

// Replaces each long title by a mark, and returns what the marks stand for.
std::vector<std::pair<std::string, std::string>> shorten_titles(std::vector<GridColumn>& columns) {
  std::vector<std::pair<std::string, std::string>> legend;
  for (GridColumn& column : columns) {
    if (column.title.size() <= kLongestColumnTitle) continue;
    const std::string mark = "[" + std::to_string(legend.size() + 1) + "]";
    legend.emplace_back(mark, as_ranges(column.world_sizes, ", "));
    column.title = mark;
  }
  return legend;
}

Cell status_mark(CheckStatus status) {
  if (status == CheckStatus::Pass) return figure("✓", Tone::Good);
  return status == CheckStatus::Fail ? figure("✗", Tone::Bad) : figure("-", Tone::Quiet);
}

CheckResult total_of(std::span<const WorldReport> worlds, std::size_t index) {
  CheckResult total = worlds.front().result.verdict.checks[index];
  for (const WorldReport& world : worlds.subspan(1)) {
    const CheckResult& check = world.result.verdict.checks[index];
    if (check.status != CheckStatus::Skipped) total.status = check.status;
    total.compared += check.compared;
    total.exact += check.exact;
    total.bounded += check.bounded;
    total.inconclusive += check.inconclusive;
  }
  return total;
}

TextRow grid_row(const CheckResult& total, std::size_t index,
                 const std::vector<GridColumn>& columns) {
  const bool never_ran = total.status == CheckStatus::Skipped;
  TextRow row{.cells = {{total.name, never_ran ? Tone::Quiet : Tone::Plain}}};
  for (const GridColumn& column : columns) row.cells.push_back(status_mark(column.statuses[index]));
  if (never_ran) {
    row.notes.push_back({total.reason, Tone::Quiet});
    return row;
  }
  row.cells.push_back(figure(with_commas(total.compared)));
  if (total.exact + total.bounded + total.inconclusive > 0) {
    row.cells.push_back(figure(with_commas(total.exact)));
    row.cells.push_back(figure(with_commas(total.bounded)));
    row.cells.push_back(figure(with_commas(total.inconclusive),
                               total.inconclusive > 0 ? Tone::Caution : Tone::Plain));
  }
  return row;
}

}  // namespace

void add_check_grid(Page& page, std::span<const WorldReport> worlds) {
  std::vector<GridColumn> columns = grid_columns(worlds, false);
  if (!has_room_for(columns, page)) columns = grid_columns(worlds, true);
  const auto legend = shorten_titles(columns);

  std::vector<std::string> titles = {"ranks"};
  for (const GridColumn& column : columns) titles.push_back(column.title);
  titles.insert(titles.end(), {"compared", "exact", "bounded", "inconclusive"});
  std::vector<TextRow> rows = {title_row(titles, 0)};
  for (std::size_t index = 0; index < columns.front().statuses.size(); ++index) {
    rows.push_back(grid_row(total_of(worlds, index), index, columns));
  }
  page.table(rows);
  for (const auto& [mark, sizes] : legend) {
    page.paragraph({mark + " ", Tone::Quiet}, {sizes + " ranks", Tone::Quiet}, 2);
  }
}

}  // namespace shardsim::sim
