#include "shardsim/data/file_layout.h"

#include <algorithm>
#include <map>
#include <span>

#include "shardsim/data/cells.h"
#include "shardsim/data/column_meanings.h"

// Finds the table in a file: the titles above it, its header and its width.
namespace shardsim {
namespace {

std::size_t filled_cell_count(const TextRow& row) {
  return row.cells.size() - std::ranges::count(row.cells, "");
}

/// How many columns hold anything in the rows that have the commonest number of cells.
std::size_t usual_width(TextRows rows) {
  std::map<std::size_t, std::pair<std::size_t, std::size_t>> count_and_width;
  for (const TextRow& row : rows) {
    if (filled_width(row) == 0) continue;
    auto& [count, width] = count_and_width[row.cells.size()];
    ++count;
    width = std::max(width, filled_width(row));
  }
  std::pair<std::size_t, std::size_t> best;
  for (const auto& entry : count_and_width) best = std::max(best, entry.second);
  return best.second;
}

/// A title is narrower than the table, or padded to its width with empty cells. A row that starts
/// with a number is a sample, however damaged.
std::size_t count_title_rows(TextRows rows) {
  const std::size_t width = usual_width(rows);
  const auto first = std::ranges::find_if(rows, [&](const TextRow& row) {
    if (row.cells.size() > 1 && is_number_cell(row.cells.front())) return true;
    if (row.cells.front().starts_with('#') && (width == 1 || filled_width(row) != width)) {
      return false;
    }
    const std::size_t filled = filled_cell_count(row);
    const bool lacks_only_index_name = row.cells.front().empty() && filled + 1 == width;
    return filled > 0 && row.cells.size() >= width &&
           (filled * 2 > std::min<std::size_t>(width, 8) || lacks_only_index_name);
  });
  return first == rows.end() ? 0 : first - rows.begin();
}

/// pandas numbers the columns when they have no names.
bool numbers_its_columns(const TextRow& row) {
  for (std::size_t i = 0; i < row.cells.size(); ++i) {
    if (row.cells[i] != std::to_string(i)) return false;
  }
  return true;
}

/// Whether the row could name columns: few of its cells are numbers or ids, and not the first.
bool looks_like_header(const TextRow& row) {
  const bool is_numbered = row.cells.size() > kCriteoFeatureCount && numbers_its_columns(row);
  const auto values =
      static_cast<std::size_t>(std::ranges::count_if(row.cells, [](const std::string& cell) {
        return is_number_cell(cell) || is_long_hex_cell(cell);
      }));
  return is_numbered || (!is_number_cell(row.cells.front()) && values * 2 < filled_cell_count(row));
}

/// R and pandas print each row's number, and no name above it.
bool lacks_name_of_row_numbers(TextRows rows) {
  if (rows.size() < 3 || rows[0].cells.size() < 2 || !looks_like_header(rows[0])) return false;
  const std::size_t offset = rows[1].cells.front() == "0" ? 1 : 0;
  for (std::size_t i = 1; i < rows.size(); ++i) {
    if (rows[i].cells.size() != rows[0].cells.size() + 1 ||
        rows[i].cells.front() != std::to_string(i - offset)) {
      return false;
    }
  }
  return usual_width(rows) > rows[0].cells.size();
}

}  // namespace

std::size_t filled_width(const TextRow& row) {
  std::size_t width = row.cells.size();
  while (width > 0 && row.cells[width - 1].empty()) --width;
  return width;
}

FileLayout find_layout(const RowReader& rows, FileFormat format) {
  std::vector<TextRow> preview(rows.preview().begin(), rows.preview().end());
  if (usual_width(preview) == 0) {
    throw InputError("the file is empty", "Give a file with samples in it.", rows.location(0));
  }
  FileLayout layout;
  if (lacks_name_of_row_numbers(preview)) {
    preview[0].cells.emplace(preview[0].cells.begin());
    layout.doubt = "the header is one name short, so the first column is taken for row numbers";
  }
  layout.title_row_count = count_title_rows(preview);
  // As a sample, it would be a rating by user 0 at time 3.
  if (layout.title_row_count == 0 && preview.size() > 1 && preview[0].cells.size() == 4 &&
      numbers_its_columns(preview[0])) {
    layout.title_row_count = 1;
  }
  const TextRow& first = preview[layout.title_row_count];
  const SourceLocation location = rows.location(first.line);
  TextRows samples = TextRows(preview).subspan(layout.title_row_count);
  layout.width = filled_width(first);
  if (looks_like_header(first)) {
    layout.header = first.cells;
    layout.header.resize(layout.width);
    layout.has_header_row = true;
    samples = samples.subspan(1);
  }
  // Semicolons go with decimal commas.
  layout.points_group_digits = rows.separator() == ";";
  return with_meanings(std::move(layout), samples, format, location);
}

FileLayout find_keyed_layout(std::vector<std::string> keys, TextRows samples, FileFormat format,
                             const SourceLocation& location) {
  if (keys.empty()) {
    throw InputError("the objects have no keys", "Give each feature's ids under its name.",
                     location);
  }
  FileLayout layout{.format = FileFormat::JsonLines, .is_keyed = true, .header = std::move(keys)};
  layout.width = layout.header.size();
  return with_meanings(std::move(layout), samples, format, location);
}

}  // namespace shardsim
