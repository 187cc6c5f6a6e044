#include "shardsim/readers/text_table.h"

#include <arrow/csv/converter.h>
#include <arrow/csv/parser.h>
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/readers/cells.h"

namespace shardsim::sim::readers {
namespace {

/// Stands for any number of spaces, as between aligned columns.
constexpr std::string_view kSpaces = " +";

std::size_t count_cells(std::string_view line, std::string_view separator) {
  if (separator == kSpaces) return split_items(line, " ").value_or(Cells()).size();
  std::size_t count = 1;
  bool is_quoted = false;
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '"') is_quoted = !is_quoted;
    if (!is_quoted && line.substr(i).starts_with(separator)) ++count;
  }
  return count;
}

/// The separator that splits the most lines into one same number of cells, and then into the most.
std::string_view guess_separator(std::string_view text) {
  std::vector<std::string_view> lines = split_at(text, "\r\n");
  lines.resize(std::min<std::size_t>(lines.size(), 64));
  if (lines.empty()) return "";
  // Under a name of one word, numbers that come in varying counts are bags.
  const bool is_named_once = lines.size() > 1 && is_digit(lines[1][0]) &&
                             lines[0].find_first_of("\t,;|:\x01 ") == std::string::npos;
  std::string_view best;
  std::pair<std::size_t, std::size_t> best_score;
  for (const std::string_view separator : {"\t", ",", ";", "|", "::", "\x01"}) {
    std::map<std::size_t, std::size_t> lines_by_width;
    for (const std::string_view line : lines) ++lines_by_width[count_cells(line, separator)];
    // A separator in a few lines of many is part of a title or of a cell.
    if (lines_by_width[1] * 4 > lines.size() * 3) continue;
    for (const auto& [width, count] : lines_by_width) {
      if (width == 1 || std::pair(count, width) <= best_score) continue;
      if (is_named_once && 10 * (count + 1) < 9 * lines.size()) continue;
      best_score = {count, width};
      best = separator;
    }
  }
  if (!best.empty() || is_named_once) return best;
  // Spaces are common in a single column too, so they must split every line alike, or part numbers.
  for (const std::string_view separator : {std::string_view(" "), kSpaces}) {
    const std::size_t width = count_cells(lines[0], separator);
    const auto agrees = [&](std::string_view line) {
      return count_cells(line, separator) == width;
    };
    const bool is_indented = separator == " " && lines[0].starts_with(' ');
    if (width > 1 && !is_indented && std::ranges::all_of(lines, agrees)) return separator;
  }
  const auto parts_numbers = [](std::string_view line) {
    const auto words = split_at(line, " ");
    const std::int64_t numbers = std::ranges::count_if(words, is_number_cell);
    return numbers > 1 && 2 * numbers > count_of(words) && !line.ends_with(']');
  };
  return 2 * std::ranges::count_if(lines, parts_numbers) >= count_of(lines) ? kSpaces : "";
}

/// The cells up to the last one that is not empty.
std::size_t filled_width(const Cells& cells) {
  std::size_t width = cells.size();
  while (width > 0 && cells[width - 1].empty()) --width;
  return width;
}

/// pandas numbers the columns when they have no names.
bool numbers_its_columns(const Cells& cells) {
  return std::ranges::all_of(
      cells, [&](auto& cell) { return cell == std::to_string(&cell - cells.data()); });
}

/// Whether the row could name columns: few of its cells are numbers or ids, and not the first.
bool looks_like_header(const Cells& cells) {
  if (cells.size() > 26 && numbers_its_columns(cells)) return true;
  const std::int64_t values = std::ranges::count_if(cells, [](const std::string& cell) {
    return is_number_cell(cell) || (cell.size() > 4 && parse_hex_cell(cell));
  });
  return !is_number_cell(cells[0]) && 2 * values < count_of(cells) - std::ranges::count(cells, "");
}

class DelimitedTable final : public TextTable {
 public:
  DelimitedTable(LineReader lines, LineTallies& skipped) : TextTable(std::move(lines), skipped) {
    std::string_view start = lines_.start();
    if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
    // Excel names the separator on a line of its own.
    const bool is_named = start.starts_with("sep=") && start.find_first_of("\r\n") == 5;
    separator_ = is_named ? start.substr(4, 1) : guess_separator(start);
    if (is_named) static_cast<void>(lines_.next(line_));
    if (separator_.size() == 1) delimiter_ = separator_[0];
    is_delimited = true;
    // Semicolons go with decimal commas.
    points_group_digits = separator_ == ";";
    encoding = separator_.empty()      ? "text in one column"
               : separator_[0] == ' '  ? "text separated by spaces"
               : separator_[0] == '\t' ? "text separated by tabs"
                                       : "text separated by " + excerpt(separator_);
    for (std::size_t bytes = 0;
         count_of(ahead_) < kPreviewRows && bytes < LineReader::kMaxLineBytes && next_line();) {
      bytes += line_.size();
      ahead_.push_back(split_line());
    }
    find_header();
  }

 private:
  /// How many columns hold anything in the rows that have the commonest number of cells.
  [[nodiscard]] std::size_t usual_width() const {
    std::map<std::size_t, std::pair<std::size_t, std::size_t>> count_and_width;
    std::pair<std::size_t, std::size_t> best;
    for (const TextRecord& row : ahead_) {
      if (filled_width(row.cells) == 0) continue;
      auto& own = count_and_width[row.cells.size()];
      own = {own.first + 1, std::max(own.second, filled_width(row.cells))};
      best = std::max(best, own);
    }
    return best.second;
  }

  /// A row such as "u1,i1,1" has a number, and no word that could only be a column's name.
  [[nodiscard]] bool starts_with_sample() {
    const Cells& cells = ahead_[0].cells;
    if (std::ranges::none_of(cells, is_number_cell) || numbers_its_columns(cells)) return false;
    return std::ranges::all_of(cells, [&](const std::string& cell) {
      return std::ranges::any_of(cell, is_digit) ||
             std::ranges::count(preview(&cell - cells.data()), cell) > 1;
    });
  }

  void find_header() {
    const std::size_t width = usual_width();
    if (width == 0)
      throw InputError("the file is empty", "Give a file with samples in it.", location);
    // R and pandas print each row's number, and no name above it.
    const auto is_numbered = [&](std::size_t i) {
      return ahead_[i].cells[0] == std::to_string(ahead_[1].cells[0] == "0" ? i - 1 : i);
    };
    if (ahead_.size() > 2 && width > 2 && ahead_[0].cells.size() + 1 == width && is_numbered(1) &&
        is_numbered(ahead_.size() - 1) && looks_like_header(ahead_[0].cells)) {
      ahead_[0].cells.emplace(ahead_[0].cells.begin());
      tally(skipped_, "the header is one name short, so the first column is taken for row numbers",
            at(ahead_[0].line));
    }
    // A title is narrower than the table, or padded to its width with empty cells. A row that
    // starts with a number is a sample, however damaged.
    const auto first = std::ranges::find_if(ahead_, [&](const TextRecord& row) {
      const Cells& cells = row.cells;
      if (cells.size() > 1 && is_number_cell(cells[0]))
        return cells.size() != 4 || !numbers_its_columns(cells);
      if (cells[0].starts_with('#') && (width == 1 || filled_width(cells) != width)) return false;
      const std::size_t filled = cells.size() - std::ranges::count(cells, "");
      const bool lacks_only_index_name = cells[0].empty() && filled + 1 == width;
      return filled > 0 && cells.size() >= width &&
             (filled * 2 > std::min<std::size_t>(width, 8) || lacks_only_index_name);
    });
    for (auto titles = first == ahead_.end() ? 0 : first - ahead_.begin(); titles > 0; --titles) {
      if (filled_width(ahead_[0].cells) > 0)
        tally(skipped_, "skipped text above the table", at(ahead_[0].line));
      ahead_.pop_front();
    }
    location.line = ahead_[0].line;
    has_header = looks_like_header(ahead_[0].cells) && !starts_with_sample();
    header = has_header ? ahead_[0].cells : Cells();
    header.resize(has_header ? filled_width(header) : width);
    if (has_header) ahead_.pop_front();
    for (std::size_t column = 0; column < header.size(); ++column) {
      if (!holds_words(preview(column))) number_columns_.push_back(column);
    }
    std::erase_if(ahead_, [&](const TextRecord& row) { return is_skipped(row); });
    // Units or types are words in several columns of numbers, with no number anywhere.
    const auto has_word = [&](std::size_t i) {
      return !is_missing_cell(ahead_[0].cells[i]) &&
             std::ranges::none_of(ahead_[0].cells[i], is_digit) &&
             !inside_of_list(ahead_[0].cells[i]);
    };
    if (has_header && !ahead_.empty() && ahead_[0].cells.size() >= header.size() &&
        std::ranges::count_if(number_columns_, has_word) > 1 &&
        std::ranges::none_of(ahead_[0].cells, is_number_cell)) {
      tally(skipped_, "skipped a row of words under the header", at(ahead_[0].line));
      ahead_.pop_front();
    }
  }

  [[nodiscard]] bool starts_with_numbers() const {
    return !number_columns_.empty() && number_columns_[0] == 0;
  }

  bool is_skipped(const TextRecord& row) {
    const std::string& first = row.cells[0];
    const std::size_t filled = filled_width(row.cells);
    const std::string word = starts_with_numbers() ? fold_name(first) : "";
    const bool is_alone =
        header.size() > 1 && filled == 1 && (row.cells.size() == 1 || !word.empty());
    const char* what = nullptr;
    if (filled == 0 && header.size() > 1) what = "a row of empty cells";
    if (filled == header.size() && (filled > 1 || !word.empty()) &&
        std::equal(header.begin(), header.end(), row.cells.begin()))
      what = "a repeat of the header";
    if (is_alone && (first.starts_with('#') || first == "```")) what = "a comment";
    // psql prints these around its rows.
    if (is_alone && (first.find_first_not_of("-+=") == first.npos || first.ends_with(" rows)") ||
                     first == "(1 row)")) {
      what = "a rule or a count of rows";
    }
    if (word == "total" || word == "total:" || word == "grandtotal" || word == "sum")
      what = "a row of totals";
    if (what != nullptr) tally(skipped_, std::string("skipped ") + what, at(row.line));
    return what != nullptr;
  }

  std::optional<std::int64_t> append_row(std::string& csv) override {
    TextRecord row;
    for (bool is_sample = take_row_ahead(row); !is_sample; is_sample = !is_skipped(row)) {
      if (!next_line()) return std::nullopt;
      // No row that is skipped starts with a digit, unless the header does.
      if (separator_.size() == 1 && !is_digit(header[0][0]) && is_digit(line_[0]) &&
          line_.find('"') == line_.npos &&
          std::ranges::count(line_, delimiter_) + 1 == count_of(header)) {
        csv.append(line_).push_back('\n');
        return lines_.location().line;
      }
      row = split_line();
    }
    if (const std::size_t count = row.cells.size();
        count < header.size() || filled_width(row.cells) > header.size()) {
      throw InputError(fmt::format("the row has {} {}, where {} {} expected", count,
                                   count == 1 ? "cell" : "cells", header.size(),
                                   header.size() == 1 ? "is" : "are"),
                       count > header.size()
                           ? "Quote any cell that holds the separator, or give the header a name "
                             "for each column."
                           : "Complete the row or remove it. Empty cells at its end need their "
                             "separators too. If "
                             "no row fits, the file is not in the data.format that was given.",
                       at(row.line));
    }
    append_cells(row.cells, csv);
    return row.line;
  }

  bool next_line() {
    const std::int64_t previous = lines_.location().line;
    do {
      if (!lines_.next(line_)) return false;
    } while (trim_blanks(line_).empty() && (separator_ != "\t" || line_.find('\t') == line_.npos));
    for (auto line = previous + 1;
         separator_.empty() && previous > 0 && line < lines_.location().line; ++line) {
      tally(skipped_, "skipped an empty line; write an empty bag as \"\"", at(line));
    }
    return true;
  }

  TextRecord split_line() {
    TextRecord row{.line = lines_.location().line};
    const std::string_view separator = separator_ == kSpaces ? " " : std::string_view(separator_);
    const auto text_from = [&](std::size_t position) {
      const std::string_view rest = std::string_view(line_).substr(position);
      return separator.empty() ? rest : rest.substr(0, rest.find(separator));
    };
    separators_by_line_ = {separators_in_line()};
    for (std::size_t position = 0; position <= line_.size();
         position += text_from(position).size() + std::max<std::size_t>(separator.size(), 1)) {
      std::string cell(trim_blanks(text_from(position)));
      if (cell.empty() && separator_ == kSpaces) continue;
      if (cell.starts_with('"')) {
        position = read_quoted(line_.find('"', position), row.line, cell);
        if (!trim_blanks(text_from(position)).empty()) {
          throw InputError("text follows the closing quote of " + excerpt(cell),
                           "Quote the whole cell, and double each quote inside it. Spark does with "
                           "the option escape='\"'.",
                           at(row.line));
        }
      }
      row.cells.emplace_back(bare_cell(cell));
    }
    // Two stray quotes in a file without quoting would make one cell of all the rows between them.
    // Prose has commas, so with those a few lines may look like rows by chance.
    const std::int64_t lines = count_of(separators_by_line_);
    if (row.cells.size() > 1 && lines >= (separator_ == "," || separator_ == ";" ? 4 : 2) &&
        std::ranges::count(separators_by_line_, count_of(row.cells) - 1) == lines) {
      throw InputError(
          fmt::format("a quote opens here, and may or may not make one row of {} lines", lines),
          "If each line is a row, delete the quotes, as tr -d '\"' does. If not, save the data as "
          "Parquet or JSON Lines.",
          at(row.line));
    }
    return row;
  }

  [[nodiscard]] std::int64_t separators_in_line() const {
    return separator_.empty() ? 0 : std::ranges::count(line_, separator_[0]) / count_of(separator_);
  }

  /// Reads the cell that opens at `position` of the current line, and returns where it ends.
  std::size_t read_quoted(std::size_t position, std::int64_t first_line, std::string& cell) {
    for (cell.clear(), ++position;;) {
      const std::size_t quote = line_.find('"', position);
      cell.append(line_, position, quote - position);
      if (quote != line_.npos && line_[quote + 1] != '"') return quote + 1;
      if (quote == line_.npos && (cell.size() > LineReader::kMaxLineBytes || !lines_.next(line_))) {
        throw InputError("a quote opens here and is never closed",
                         "Close it, and double each quote inside a cell.", at(first_line));
      }
      if (quote == line_.npos) separators_by_line_.push_back(separators_in_line());
      cell += quote == line_.npos ? '\n' : '"';
      position = quote == line_.npos ? 0 : quote + 2;
    }
  }

  std::string separator_;  // Empty for a file of one column.
  std::string line_;
  std::vector<std::int64_t> separators_by_line_;  // Of the current row, in quotes or not.
  std::vector<std::size_t> number_columns_;
};

}  // namespace

TextTable::TextTable(LineReader lines, LineTallies& skipped)
    : lines_(std::move(lines)), skipped_(skipped) {
  location = lines_.location();
  is_text = true;
}

Cells TextTable::preview(std::size_t column) {
  Cells cells;
  for (const TextRecord& row : ahead_) {
    if (column < row.cells.size()) cells.push_back(row.cells[column]);
  }
  return cells;
}

bool TextTable::take_row_ahead(TextRecord& row) {
  if (ahead_.empty()) return false;
  row = std::move(ahead_.front());
  ahead_.pop_front();
  return true;
}

void TextTable::append_cells(Cells& cells, std::string& csv) const {
  cells.resize(header.size());
  for (const std::string& cell : cells)
    csv += '"' + replaced(cell, "\"", "\"\"") + '"' + delimiter_;
  csv.back() = '\n';
}

Blocks TextTable::read(const std::vector<std::size_t>& columns, Range rows) {
  chosen_ = columns;
  return [=, this, next = std::int64_t{0}]() mutable -> std::optional<Block> {
    constexpr std::size_t kBlockBytes = std::size_t{1} << 20U;
    Block block{.rows = {next, next}};
    std::string csv;
    for (; next < std::min(rows.end, block.rows.begin + kBlockRows) && csv.size() < kBlockBytes;
         ++next) {
      const std::optional<std::int64_t> line = append_row(csv);
      if (!line) break;
      block.lines.push_back(*line);
    }
    if (block.lines.empty()) return std::nullopt;
    block.rows.end = next;
    arrow::csv::BlockParser parser(pool(), {.delimiter = delimiter_}, -1, -1,
                                   static_cast<std::int32_t>(block.rows.size()));
    std::uint32_t parsed = 0;
    check(parser.ParseFinal(csv, &parsed));
    SHARDSIM_ASSERT(parser.num_rows() == block.rows.size());
    static const auto options = arrow::csv::ConvertOptions::Defaults();
    const auto converter = checked(arrow::csv::Converter::Make(arrow::binary(), options, pool()));
    for (const std::size_t column : columns) {
      block.columns.push_back(
          checked(converter->Convert(parser, static_cast<std::int32_t>(column))));
    }
    return block;
  };
}

std::unique_ptr<Table> open_delimited(LineReader lines, LineTallies& skipped) {
  return std::make_unique<DelimitedTable>(std::move(lines), skipped);
}

}  // namespace shardsim::sim::readers
