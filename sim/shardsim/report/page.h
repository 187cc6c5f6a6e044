#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardsim::sim {

/// What a terminal, or a file that stands in for one, can show.
struct Style {
  bool colour = false;
  std::int64_t width = 100;
};

enum class Tone : std::uint8_t { Plain, Heading, Quiet, Good, Bad, Caution, Accent };
enum class Align : std::uint8_t { Left, Right };

struct Cell {
  std::string text;
  Tone tone = Tone::Plain;
  Align align = Align::Left;
};

/// A row of a table. It may have fewer cells than the others.
struct TextRow {
  std::vector<Cell> cells;
  /// Phrases that follow the last cell, on as many lines as they need.
  std::vector<Cell> notes;
};

/// A row of column titles, of which the first `left_count` are aligned left and the others right.
[[nodiscard]] TextRow title_row(const std::vector<std::string>& titles, std::int64_t left_count);
[[nodiscard]] Cell figure(std::string text, Tone tone = Tone::Plain);

/// Lays out text for a terminal. All that goes in is made printable here, so that no report can
/// forget to.
class Page {
 public:
  explicit Page(Style style) : style_(style) {}

  /// The pieces on one line, which is never broken.
  void line(const std::vector<Cell>& pieces, std::int64_t indent = 0);
  /// A blank line unless the page is empty, then the title and a remark on it.
  void heading(std::string title, const std::string& remark = {});
  /// `text`, wrapped so that its later lines hang under the first.
  void paragraph(const Cell& label, const Cell& text, std::int64_t indent);
  void table(const std::vector<TextRow>& rows);
  void blank_line();

  [[nodiscard]] std::int64_t width() const { return style_.width; }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  void add_notes(std::vector<Cell> line_start, std::int64_t column, const std::vector<Cell>& notes);

  Style style_;
  std::string text_;
};

}  // namespace shardsim::sim
