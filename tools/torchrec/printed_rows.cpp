#include "tools/torchrec/printed_rows.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <span>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim::targets {
namespace {

using Words = std::vector<std::string_view>;
constexpr std::size_t kNowhere = std::string_view::npos;
/// Two such numbers can be added.
constexpr std::int64_t kGreatestPrinted = std::int64_t{1} << 61U;

Words split_at(std::string_view text, std::string_view separator) {
  Words parts;
  for (std::size_t end = text.find(separator); end != kNowhere; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  parts.push_back(text);
  return parts;
}

/// The tag by which torchrun, mpirun or srun tells one rank's lines from another's.
std::string voice_tag_of(std::string_view line) {
  constexpr const char* kDigits = "0123456789";
  for (const std::string_view start : {"[rank", "[default", "[1,"}) {
    const std::size_t at = line.find(start);
    const std::size_t end =
        at == kNowhere ? at : line.find_first_not_of(kDigits, at + start.size());
    if (end != kNowhere && line[end] == ']') return std::string(line.substr(at, end - at));
  }
  line = trim_blanks(line);
  const std::size_t end = line.find_first_not_of(kDigits);
  return end != kNowhere && line.substr(end).starts_with(": ") ? std::string(line.substr(0, end))
                                                               : "";
}

std::optional<std::int64_t> printed_number(std::string_view text, std::int64_t most) {
  const std::optional<std::int64_t> number = parse_id(trim_blanks(text));
  return number && *number >= 0 && *number <= most ? number : std::nullopt;
}

/// Numbers between commas.
std::optional<std::vector<std::int64_t>> printed_numbers(std::string_view text, std::int64_t most) {
  std::vector<std::int64_t> numbers;
  if (trim_blanks(text).empty()) return numbers;
  for (const std::string_view part : split_at(text, ",")) {
    const std::optional<std::int64_t> number = printed_number(part, most);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

/// "[1, 2]", and whatever follows it.
std::optional<std::vector<std::int64_t>> printed_list(std::string_view cell, std::int64_t most) {
  cell = trim_blanks(cell);
  const std::size_t end = cell.find(']');
  if (!cell.starts_with('[') || end == kNowhere) return std::nullopt;
  return printed_numbers(cell.substr(1, end - 1), most);
}

std::optional<std::array<std::int64_t, 2>> printed_pair(std::string_view cell) {
  const auto list = printed_list(cell, kGreatestPrinted);
  if (!list || list->size() != 2) return std::nullopt;
  return std::array{list->front(), list->back()};
}

std::vector<Rank> as_ranks(const std::vector<std::int64_t>& numbers) {
  std::vector<Rank> ranks(numbers.size());
  std::ranges::transform(numbers, ranks.begin(), [](auto each) { return static_cast<Rank>(each); });
  return ranks;
}

/// The cells after the name: type, kernel and ranks.
bool read_parameter(std::span<const std::string_view> cells, PrintedParameter& parameter) {
  const auto type = parse_name<ShardingType>(lower_case(trim_blanks(cells[0])));
  if (!type || cells.size() < 3) return false;
  parameter.sharding_type = *type;
  parameter.compute_kernel = lower_case(trim_blanks(cells[1]));
  const auto ranks = printed_list(cells[2], kMaxWorldSize - 1);
  if (ranks) parameter.ranks = as_ranks(*ranks);
  return ranks || trim_blanks(cells[2]).starts_with("None");
}

/// The cells after the name: offsets, sizes and "rank:1/cuda:1".
bool read_shard(std::span<const std::string_view> cells, PrintedShard& shard) {
  if (cells.size() < 3) return false;
  const auto offsets = printed_pair(cells[0]);
  const auto sizes = printed_pair(cells[1]);
  const std::string placement = lower_case(trim_blanks(cells[2]));
  const std::size_t slash = placement.find('/');
  if (!offsets || !sizes || !placement.starts_with("rank:") || slash == kNowhere) return false;
  const auto rank = printed_number(placement.substr(5, slash - 5), kMaxWorldSize - 1);
  const std::string device = placement.substr(slash + 1);
  shard.tile = {static_cast<Rank>(rank.value_or(0)), *offsets, *sizes};
  shard.device =
      device.substr(0, device.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789:"));
  return rank.has_value();
}

/// The first cell ends with the name, after any prefix of the log. While the columns are aligned,
/// their width says where the name starts.
std::string name_in(std::string_view first, std::string_view second,
                    std::array<std::size_t, 2> widths) {
  if (second.size() == widths[1] + 2 && first.size() > widths[0]) {
    const std::string_view cell = first.substr(first.size() - widths[0] - 1);
    const bool is_cut_cleanly =
        first.size() == cell.size() ||
        std::isalnum(static_cast<unsigned char>(first[first.size() - cell.size() - 1])) == 0;
    if (is_cut_cleanly && !cell.starts_with(' ')) return std::string(trim_blanks(cell));
  }
  first = trim_blanks(first);
  return std::string(first.substr(first.find_last_of(" :]>\"") + 1));
}

std::size_t dashes_ending(std::string_view cell) {
  cell = trim_blanks(cell);
  return cell.size() - (cell.find_last_not_of('-') + 1);
}

bool is_kernel_name(std::string_view cell) {
  cell = trim_blanks(cell);
  return cell == "dense" || cell.starts_with("fused") || cell.starts_with("quant");
}

/// "0-3" or "0,2".
std::optional<std::vector<Rank>> collapsed_ranks(std::string_view text) {
  const Words ends = split_at(text, "-");
  const auto first = printed_numbers(ends.front(), kMaxWorldSize - 1);
  if (!first || first->empty()) return std::nullopt;
  std::vector<Rank> ranks = as_ranks(*first);
  if (ends.size() == 1) return ranks;
  const auto last = printed_number(ends.back(), kMaxWorldSize - 1);
  if (!last) return std::nullopt;
  while (ranks.back() < *last) ranks.push_back(ranks.back() + 1);
  return ranks;
}

/// From the Features column on: Emb Dim, perhaps (CW Dim), Hash Size and Ranks. The box's edge must
/// follow, or the last number may have lost digits.
bool read_sizes(Words words, PrintedStatistics& row) {
  if (words.size() > 2 && words[2].starts_with('(')) words.erase(words.begin() + 2);
  if (words.size() < 5) return false;
  const auto columns = printed_number(words[1], kGreatestPrinted);
  const auto rows = printed_number(words[2], kGreatestPrinted);
  row.parameter.ranks = collapsed_ranks(words[3]);
  row.global_size = {rows.value_or(0), columns.value_or(0)};
  return rows && columns && row.parameter.ranks;
}

/// After the rank: "99.7 (72%)  0.0 (0%)  1026.65 (66,408)  1683.06  10438.85  CW: 3", with or
/// without an SSD's column after the second.
std::optional<PrintedLoad> printed_load(std::span<const std::string_view> words) {
  if (words.size() < 2 || !words[1].ends_with("%)")) return std::nullopt;
  std::vector<double> figures;
  for (const std::string_view word : words) {
    if (word.starts_with('(')) continue;
    double figure = 0;
    const char* const end = word.data() + word.size();
    if (std::from_chars(word.data(), end, figure).ptr == end && figure >= 0 && figure < 1e15) {
      figures.push_back(figure);
      continue;
    }
    if (figures.size() == 6) figures.erase(figures.begin() + 2);
    if (figures.size() != 5) break;
    return PrintedLoad{figures[0], figures[1], figures[2], figures[3], figures[4]};
  }
  return std::nullopt;
}

}  // namespace

std::string as_plain_text(std::string_view line) {
  std::string plain;
  for (std::size_t size = 1; !line.empty(); line.remove_prefix(std::min(size, line.size()))) {
    const bool is_hard_space = line.starts_with("\xc2\xa0");
    size = is_hard_space ? 2 : 1;
    if (line.starts_with("\x1b[")) {
      size = std::min(line.find_first_not_of("0123456789;", 2), line.size()) + 1;
    } else {
      plain += is_hard_space || line.front() == '\t' ? ' ' : line.front();
    }
  }
  return plain;
}

void PrintedRows::add_line(std::string_view line, std::int64_t number) {
  const std::string plain = as_plain_text(line);
  // A log of JSON, or syslog, keeps a whole message on one line.
  for (const std::string_view part : split_at(plain, "\\n")) {
    for (const std::string_view piece : split_at(part, "#012")) add_piece(piece, number);
  }
}

void PrintedRows::append(PrintedRows other) {
  const auto move_all = [](auto& from, auto& to) {
    std::ranges::move(from, std::back_inserter(to));
  };
  for (PrintedStatistics& row : other.statistics)
    row.printing += "/" + std::to_string(statistics.size());
  move_all(other.parameters, parameters);
  move_all(other.shards, shards);
  move_all(other.statistics, statistics);
  move_all(other.broken_lines, broken_lines);
  loads.merge(other.loads);
}

void PrintedRows::add_piece(std::string_view text, std::int64_t number) {
  constexpr std::string_view kModule = "module:";
  if (const std::size_t at = text.rfind(kModule);
      at != kNowhere && text.find('|', at) == kNowhere) {
    last_announced_module_ = trim_blanks(text.substr(at + kModule.size()));
    voices_[voice_tag_of(text)].announced_module = last_announced_module_;
    return;
  }
  const std::size_t known_count = parameters.size() + shards.size();
  if (text.find('|') != kNowhere)
    add_cells(split_at(text, "|"), voices_[voice_tag_of(text)], number);
  if (known_count == parameters.size() + shards.size()) add_statistics(text, number);
}

void PrintedRows::add_cells(const Words& cells, Voice& voice, std::int64_t number) {
  for (std::size_t i = 1; i < cells.size(); ++i) {
    const std::string cell = lower_case(trim_blanks(cells[i]));
    if (cell == "sharding type") {
      // A logger puts its prefix, and so the rank, on a message's first line alone.
      voice.module = voice.announced_module.value_or(last_announced_module_);
      return;
    }
    if (cell.size() > 2 && dashes_ending(cell) == cell.size()) {
      voice.widths = {dashes_ending(cells[i - 1]), cell.size()};
      return;
    }
    const auto rest = std::span(cells).subspan(i);
    const bool is_shard = printed_pair(cell).has_value();
    const bool has_kernel = rest.size() > 2 && is_kernel_name(rest[1]);
    if (!is_shard && !has_kernel && !parse_name<ShardingType>(cell)) continue;
    const PrintedName name{voice.module, name_in(cells[i - 1], cells[i], voice.widths), number};
    PrintedShard shard{name};
    PrintedParameter parameter{name};
    if (name.table.empty() ||
        !(is_shard ? read_shard(rest, shard) : read_parameter(rest, parameter))) {
      broken_lines.push_back(number);
    } else if (is_shard) {
      shards.push_back(std::move(shard));
    } else {
      parameters.push_back(std::move(parameter));
    }
    return;
  }
}

void PrintedRows::add_statistics(std::string_view text, std::int64_t number) {
  constexpr std::array<std::string_view, 7> kTypes = {"DP", "TW", "RW", "CW", "TWRW", "TWCW", "GS"};
  const std::size_t edge = text.find("# ");
  if (edge == kNowhere) return;
  Words words = split_at(text.substr(edge + 1), " ");
  std::erase(words, "");
  if (words.empty()) return;
  const std::string tag = voice_tag_of(text);
  if (words[0] == "FQN") {
    voices_[tag].header_line = number;
    prints_sizes_ = text.find("Hash Size") != kNowhere || text.find("Ranks") == kNowhere;
  }
  if (const auto rank = printed_number(words[0], kMaxWorldSize - 1)) {
    if (const auto load = printed_load(std::span(words).subspan(1)))
      loads[static_cast<Rank>(*rank)] = *load;
  }
  const auto type = std::ranges::find_first_of(words, kTypes);
  if (type == words.begin() || words.end() - type < 3 || !printed_number(type[2].substr(0, 1), 9)) {
    return;
  }
  const std::string_view qualified = type[-1];
  const std::size_t dot = qualified.rfind('.');
  PrintedStatistics row{
      {{std::string(qualified.substr(0, dot == kNowhere ? 0 : dot)),
        std::string(qualified.substr(dot + 1)), number},
       static_cast<ShardingType>(std::ranges::find(kTypes, *type) - kTypes.begin()),
       std::string(type[1])}};
  row.printing = tag + "/" + std::to_string(voices_[tag].header_line);
  if (!prints_sizes_ && words.back() == "#") row.parameter.ranks = collapsed_ranks(words.end()[-2]);
  const auto output = std::find_if(type, words.end(), [](std::string_view word) {
    return word == "pooled" || word == "sequence";
  });
  const auto features = std::find_if(output, words.end(), [](std::string_view word) {
    return printed_number(word, kGreatestPrinted).has_value();
  });
  if (row.parameter.ranks || read_sizes({features, words.end()}, row)) {
    statistics.push_back(std::move(row));
  } else {
    broken_lines.push_back(number);
  }
}

}  // namespace shardsim::sim::targets
