#include "shardsim/data/row_reader.h"

#include <algorithm>
#include <map>
#include <utility>

#include "shardsim/data/cells.h"
#include "shardsim/data/text.h"

namespace shardsim {
namespace {

constexpr std::size_t kPreviewRows = 64;
constexpr std::string_view kSeparatorHint = "sep=";
/// Stands for any number of spaces, as between aligned columns.
constexpr std::string_view kSpaces = " +";

std::size_t count_cells(std::string_view line, std::string_view separator) {
  std::size_t count = 1;
  bool quoted = false;
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '"') quoted = !quoted;
    if (!quoted && line.substr(i).starts_with(separator)) ++count;
  }
  return count;
}

std::vector<std::string_view> words_of(std::string_view line) {
  std::vector<std::string_view> words;
  for (line = trim_blanks(line); !line.empty();) {
    const std::size_t closing_quote = line.starts_with('"') ? line.find('"', 1) : 0;
    const std::string_view word = line.substr(0, line.find(' ', closing_quote));
    words.push_back(word);
    line = trim_blanks(line.substr(word.size()));
  }
  return words;
}

/// Spaces are common in a single column too, so they must split every line alike, or part numbers.
std::string_view guess_spacing(const std::vector<std::string_view>& lines) {
  const auto all_agree = [&](auto width_of) {
    const std::size_t width = width_of(lines.front());
    return width > 1 && std::ranges::all_of(
                            lines, [&](std::string_view line) { return width_of(line) == width; });
  };
  if (!lines.front().starts_with(' ') &&
      all_agree([](std::string_view line) { return count_cells(line, " "); })) {
    return " ";
  }
  const auto parts_numbers = [](std::string_view line) {
    const std::vector<std::string_view> words = words_of(line);
    const auto is_number = [](std::string_view word) {
      return parse_number_cell(word).has_value();
    };
    return !is_list_cell(trim_blanks(line)) && std::ranges::count_if(words, is_number) > 1 &&
           static_cast<std::size_t>(std::ranges::count_if(words, is_number)) * 2 > words.size();
  };
  // Under a name of one word, the numbers of a line may be one bag.
  const bool is_named_once =
      words_of(lines.front()).size() == 1 && lines.size() > 1 && parts_numbers(lines[1]);
  const auto numeric = static_cast<std::size_t>(std::ranges::count_if(lines, parts_numbers));
  return (numeric * 2 >= lines.size() && !is_named_once) ||
                 all_agree([](std::string_view line) { return words_of(line).size(); })
             ? kSpaces
             : "";
}

/// The separator that splits the most lines into one same number of cells, and then into the most.
std::string guess_separator(const std::deque<std::string>& lines) {
  std::vector<std::string_view> filled;
  for (const std::string& line : lines) {
    if (!trim_blanks(line).empty()) filled.emplace_back(line);
  }
  std::string_view best;
  std::pair<std::size_t, std::size_t> best_score;
  for (const std::string_view separator : {"\t", ",", ";", "|", "::", "\x01"}) {
    std::map<std::size_t, std::size_t> lines_by_width;
    for (const std::string_view line : filled) ++lines_by_width[count_cells(line, separator)];
    // A separator in a few lines of many is part of a title or of a cell.
    if (lines_by_width[1] * 4 > filled.size() * 3) continue;
    lines_by_width.erase(1);
    for (const auto& [width, count] : lines_by_width) {
      if (std::pair(count, width) <= best_score) continue;
      best_score = {count, width};
      best = separator;
    }
  }
  return std::string(!best.empty() || filled.empty() ? best : guess_spacing(filled));
}

}  // namespace

RowReader::RowReader(LineReader& lines) : lines_(lines) {
  std::size_t bytes = 0;
  std::size_t filled = 0;
  for (std::string line;
       filled < kPreviewRows && bytes < LineReader::kMaxLineBytes && lines_.next(line);) {
    bytes += sizeof(std::string) + line.size();
    filled += line.empty() ? 0 : 1;
    unread_lines_.push_back(line);
  }
  // Excel names the separator on a line of its own.
  if (!unread_lines_.empty() && unread_lines_.front().size() == kSeparatorHint.size() + 1 &&
      unread_lines_.front().starts_with(kSeparatorHint)) {
    separator_ = unread_lines_.front().substr(kSeparatorHint.size());
    unread_lines_.front().clear();
  } else {
    separator_ = guess_separator(unread_lines_);
  }
  for (TextRow row; !unread_lines_.empty() && read_row(row);) preview_.push_back(row);
}

SourceLocation RowReader::location(std::int64_t line) const {
  return {lines_.location().file, line};
}

bool RowReader::next(TextRow& row) {
  if (preview_.empty()) return read_row(row);
  row = std::move(preview_.front());
  preview_.pop_front();
  return true;
}

bool RowReader::next_line(std::string& line) {
  ++line_number_;
  if (unread_lines_.empty()) return lines_.next(line);
  line = std::move(unread_lines_.front());
  unread_lines_.pop_front();
  return true;
}

bool RowReader::read_row(TextRow& row) {
  const std::int64_t previous_line = line_number_;
  do {
    if (!next_line(line_)) return false;
  } while (trim_blanks(line_).empty() &&
           (separator_ != "\t" || line_.find('\t') == std::string::npos));
  if (row_count_++ > 0) inner_empty_line_count_ += line_number_ - previous_line - 1;

  row.line = line_number_;
  row.cells.clear();
  const bool is_aligned = separator_ == kSpaces;
  const std::string_view separator = is_aligned ? " " : std::string_view(separator_);
  const auto cell_end = [&](std::size_t from) {
    return separator.empty() ? line_.size() : std::min(line_.find(separator, from), line_.size());
  };
  for (std::size_t position = 0;;) {
    if (is_aligned) position = line_.find_first_not_of(' ', position);
    if (position == std::string::npos) return true;
    std::size_t end = cell_end(position);
    const auto text = trim_blanks(std::string_view(line_).substr(position, end - position));
    if (text.starts_with('"')) {
      std::string cell;
      position = read_quoted(line_.find('"', position), row.line, cell);
      end = cell_end(position);
      if (!trim_blanks(std::string_view(line_).substr(position, end - position)).empty()) {
        throw InputError("text follows the closing quote of " + excerpt(cell),
                         "Quote the whole cell, and double each quote inside it.",
                         location(row.line));
      }
      row.cells.emplace_back(trim_blanks(cell));
    } else {
      row.cells.emplace_back(text);
    }
    if (end == line_.size()) return true;
    position = end + separator.size();
  }
}

std::size_t RowReader::read_quoted(std::size_t position, std::int64_t first_line,
                                   std::string& cell) {
  for (++position;;) {
    const std::size_t quote = line_.find('"', position);
    cell.append(line_, position, quote - position);
    if (quote == std::string::npos) {
      if (cell.size() > LineReader::kMaxLineBytes || !next_line(line_)) {
        throw InputError("a quote opens here and is never closed",
                         "Close it, and double each quote inside a cell.", location(first_line));
      }
      cell += '\n';
      position = 0;
    } else if (quote + 1 < line_.size() && line_[quote + 1] == '"') {
      cell += '"';
      position = quote + 2;
    } else {
      return quote + 1;
    }
  }
}

}  // namespace shardsim
