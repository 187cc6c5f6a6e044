#include "shardsim/report/page.h"

#include <algorithm>
#include <array>

#include "shardsim/core/index.h"
#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kTableIndent = 2;
constexpr std::int64_t kColumnGap = 2;
// With less room than this beside a row, its notes go below it.
constexpr std::int64_t kLeastNoteWidth = 28;

Cell spaces(std::int64_t count) { return {std::string(std::max<std::int64_t>(count, 0), ' ')}; }

std::int64_t width_of(const Cell& cell) { return display_width(printable(cell.text)); }

std::string painted(const Cell& cell, const Style& style) {
  constexpr std::array<const char*, 7> kCodeOfTone = {"", "1", "2", "32", "1;31", "33", "36"};
  std::string text = printable(cell.text);
  if (!style.colour || cell.tone == Tone::Plain || text.empty()) return text;
  return std::string("\033[") + kCodeOfTone[static_cast<std::size_t>(cell.tone)] + "m" + text +
         "\033[0m";
}

std::vector<std::int64_t> column_widths(const std::vector<TextRow>& rows) {
  std::vector<std::int64_t> widths;
  for (const TextRow& row : rows) {
    widths.resize(std::max(widths.size(), row.cells.size()));
    for (std::size_t i = 0; i < row.cells.size(); ++i) {
      widths[i] = std::max(widths[i], width_of(row.cells[i]));
    }
  }
  return widths;
}

// Neighbours of one tone share a line where both fit whole.
std::vector<Cell> note_lines(const std::vector<Cell>& notes, std::int64_t width) {
  std::vector<Cell> lines;
  for (const Cell& note : notes) {
    if (!lines.empty() && lines.back().tone == note.tone &&
        width_of(lines.back()) + 2 + width_of(note) <= width) {
      lines.back().text += "; " + note.text;
      continue;
    }
    for (std::string& text : wrapped(note.text, width)) {
      lines.push_back({std::move(text), note.tone});
    }
  }
  return lines;
}

}  // namespace

TextRow title_row(const std::vector<std::string>& titles, std::int64_t left_count) {
  TextRow row;
  for (const std::string& title : titles) {
    const Align align = count_of(row.cells) < left_count ? Align::Left : Align::Right;
    row.cells.push_back({title, Tone::Quiet, align});
  }
  return row;
}

Cell figure(std::string text, Tone tone) { return {std::move(text), tone, Align::Right}; }

void Page::line(const std::vector<Cell>& pieces, std::int64_t indent) {
  std::string text = spaces(indent).text;
  for (const Cell& piece : pieces) text += painted(piece, style_);
  text.erase(text.find_last_not_of(' ') + 1);
  text_ += text + "\n";
}

void Page::blank_line() {
  if (!text_.empty()) text_ += "\n";
}

void Page::heading(std::string title, const std::string& remark) {
  blank_line();
  line({{std::move(title), Tone::Heading}, spaces(kColumnGap), {remark, Tone::Quiet}});
}

void Page::paragraph(const Cell& label, const Cell& text, std::int64_t indent) {
  Cell start = label;
  for (const std::string& part : wrapped(text.text, style_.width - indent - width_of(label))) {
    line({start, {part, text.tone}}, indent);
    start = spaces(width_of(label));
  }
}

void Page::table(const std::vector<TextRow>& rows) {
  const std::vector<std::int64_t> widths = column_widths(rows);
  for (const TextRow& row : rows) {
    std::vector<Cell> pieces = {spaces(kTableIndent)};
    std::int64_t column = kTableIndent;
    for (std::size_t i = 0; i < row.cells.size(); ++i) {
      const Cell& cell = row.cells[i];
      const std::int64_t padding = widths[i] - width_of(cell);
      const std::int64_t before = cell.align == Align::Right ? padding : 0;
      pieces.insert(pieces.end(), {spaces(before), cell, spaces(padding - before + kColumnGap)});
      column += widths[i] + kColumnGap;
    }
    add_notes(std::move(pieces), column, row.notes);
  }
}

void Page::add_notes(std::vector<Cell> line_start, std::int64_t column,
                     const std::vector<Cell>& notes) {
  const bool fits_beside = style_.width - column >= kLeastNoteWidth;
  if (notes.empty() || !fits_beside) {
    line(line_start);
    column = 2 * kTableIndent;
    line_start = {spaces(column)};
  }
  for (const Cell& note : note_lines(notes, style_.width - column)) {
    line_start.push_back(note);
    line(line_start);
    line_start = {spaces(column)};
  }
}

}  // namespace shardsim::sim
