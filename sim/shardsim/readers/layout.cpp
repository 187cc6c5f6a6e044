#include "shardsim/readers/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "shardsim/readers/cells.h"

namespace shardsim::sim::readers {
namespace {

constexpr std::size_t kCriteoDenseCount = 13;
constexpr std::size_t kCriteoIdCount = 26;

/// Half the cells suffice, so that a damaged one is reported as that, with its line.
bool half_fit(const Cells& cells, const auto& fits) {
  return !cells.empty() && 2 * std::ranges::count_if(cells, fits) >= count_of(cells);
}

bool is_criteo_by_place(Table& table, std::size_t first_dense) {
  const std::size_t first_id = first_dense + kCriteoDenseCount;
  const auto fits = [&](std::size_t column, const std::string& cell) {
    if (column < first_dense) {
      const double label = parse_truth_cell(cell).value_or(2);
      return label == 0 || std::abs(label) == 1;
    }
    // A labelled row that has lost a column has 39 too, but a count where the first id should be.
    if (first_dense == 0 && column == first_id) return cell.size() > 4 && parse_hex_cell(cell);
    return is_missing_cell(cell) || is_number_cell(cell) ||
           (column < first_id ? has_grouped_digits(cell, true) : parse_hex_cell(cell).has_value());
  };
  if (table.header.size() > first_id + kCriteoIdCount) return false;
  for (std::size_t i = first_id + kCriteoIdCount; i-- > 0;) {
    if (!half_fit(table.preview(i), [&](const std::string& cell) { return fits(i, cell); }))
      return false;
  }
  return true;
}

}  // namespace

std::string folded_header(std::string_view name) {
  for (const std::string_view type : {":token", ":token_seq", ":float", ":float_seq"}) {
    if (name.ends_with(type)) name.remove_suffix(type.size());
  }
  return fold_name(name.starts_with("# ") ? name.substr(2) : name);
}

Layout::Layout(Table& table, const DataFile& file, FileFormat wanted, const ColumnOptions& options)
    : format(table.encoding == "JSON" ? FileFormat::JsonLines : FileFormat::Csv),
      dense(table.dense),
      table_(table) {
  for (const std::string& name : table.header) {
    columns.push_back(
        {name, columns.empty() && name.starts_with("# ") ? Cells{name.substr(2)} : Cells()});
  }
  label = first_named({"label", "click", "labels", "clk"});
  const bool guess = wanted == FileFormat::Guess;
  const bool is_known = ((guess || wanted == FileFormat::Criteo) && take_as_criteo(!guess)) ||
                        ((guess || wanted == FileFormat::MovieLens) && take_as_movielens(!guess));
  if (!is_known && wanted == FileFormat::Criteo) {
    throw InputError("the file has no Criteo columns",
                     "Name them I1 to I13 and C1 to C26, or leave out the format.", table.location);
  }
  if (!is_known && wanted == FileFormat::MovieLens) {
    throw InputError("the file has no MovieLens columns",
                     "Name them userId, movieId and rating, or leave out the format.",
                     table.location);
  }
  if (!is_known && !table.has_header) {
    throw InputError(fmt::format("the file has no header, and its {} columns are not Criteo's (40, "
                                 "or 39 without the label) or MovieLens's",
                                 columns.size()),
                     "Add a first row that names the columns after the features.", table.location);
  }
  if (!is_known && guess && options.dense.empty() && first_named({"i1", "int0", "i13", "int12"}) &&
      first_named({"c26", "cat25", "c25", "cat24"})) {
    doubt =
        "the names are like Criteo's, but a column is missing, so none is dense unless data.dense "
        "names it";
  }
  known_count_ = columns.size();
  for (const auto& [name, value] : file.partitions) {
    if (!first_named({folded_header(name)})) columns.push_back({name});
  }
  if (!options.label.empty()) label = require(options.label);
  if (!label) label = first_named({"label", "click", "labels", "clk"});
  const std::vector<std::size_t> usual = options.dense.empty() ? dense : std::exchange(dense, {});
  for (const std::string& name : options.dense) dense.push_back(require(name));
  has_counts = has_counts && std::ranges::all_of(dense, [&](std::size_t i) {
                 return std::ranges::count(usual, i) > 0;
               });
}

std::optional<std::size_t> Layout::first_named(std::initializer_list<std::string> names) const {
  for (const std::string& name : names) {
    const auto found = std::ranges::find(
        columns, name, [](const Names& column) { return folded_header(column.header); });
    if (found != columns.end()) return found - columns.begin();
  }
  return std::nullopt;
}

bool Layout::take_as_criteo(bool insist) {
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < kCriteoDenseCount + kCriteoIdCount; ++i) {
    const bool is_id = i >= kCriteoDenseCount;
    const std::size_t number = is_id ? i - kCriteoDenseCount : i;
    const auto column = first_named({(is_id ? "c" : "i") + std::to_string(number + 1),
                                     (is_id ? "cat" : "int") + std::to_string(number)});
    if (column) places.push_back(*column);
  }
  if (places.size() < kCriteoDenseCount + kCriteoIdCount) {
    if (!table_.is_delimited) return false;
    const bool is_labelled = is_criteo_by_place(table_, 1);
    const bool is_unlabelled = !is_labelled && is_criteo_by_place(table_, 0);
    if (!is_labelled && !is_unlabelled && !insist) return false;
    places.resize(kCriteoDenseCount + kCriteoIdCount);
    std::iota(places.begin(), places.end(), is_unlabelled ? 0 : 1);
    columns.resize(places.back() + 1);
    table_.header.resize(columns.size());
    label = is_unlabelled ? std::nullopt : std::optional<std::size_t>(0);
    if (label) columns[0].others = {"label"};
  }
  format = FileFormat::Criteo;
  has_counts = dense.empty();
  dense.assign(places.begin(), places.begin() + kCriteoDenseCount);
  criteo_ids.assign(places.begin() + kCriteoDenseCount, places.end());
  usual_features_ = criteo_ids;
  for (std::size_t i = 0; i < kCriteoDenseCount; ++i)
    columns[dense[i]].others = {fmt::format("I{}", i + 1), fmt::format("int_{}", i)};
  for (std::size_t i = 0; i < kCriteoIdCount; ++i)
    columns[criteo_ids[i]].others = {fmt::format("cat_{}", i), fmt::format("C{}", i + 1)};
  return true;
}

bool Layout::take_as_movielens(bool insist) {
  auto user = first_named({"userid", "user"});
  auto movie = first_named({"movieid", "movie"});
  auto stars = first_named({"rating", "userrating"});
  if (!movie && (insist || first_named({"timestamp"}))) movie = first_named({"itemid", "item"});
  if (!table_.has_header) {
    const auto is_rating = [](const std::string& cell) {
      return std::abs(parse_number_cell(cell).value_or(0) - 2.75) <= 2.25;
    };
    const auto is_id = [](const std::string& cell) { return parse_integer_cell(cell).has_value(); };
    const bool fits = columns.size() == 4 && half_fit(table_.preview(0), is_id) &&
                      half_fit(table_.preview(1), is_id) && half_fit(table_.preview(2), is_rating);
    if (columns.size() < 3 || !(insist || fits)) return false;
    std::tie(user, movie, stars) = std::tuple(0, 1, 2);
    columns[2].others = {"rating"};
    if (columns.size() > 3) columns[3].others = {"timestamp"};
  } else if (!user || !movie || !(insist || (stars && !label))) {
    return false;
  }
  format = FileFormat::MovieLens;
  label = rating = stars;
  usual_features_ = {*user, *movie};
  columns[*user].others = {"user", "user_id"};
  columns[*movie].others = {"movie", "movie_id", "item_id"};
  return true;
}

std::optional<std::size_t> Layout::find(const std::string& name) {
  do {
    for (; known_count_ < table_.header.size(); ++known_count_)
      columns.push_back({table_.header[known_count_]});
    // The strictest rule under which any column answers decides.
    for (const int rule : {0, 1, 2, 3}) {
      const auto is_same = [&](const std::string& other) {
        return !other.empty() &&
               (rule < 2 ? other == name : folded_header(other) == folded_header(name));
      };
      std::vector<std::size_t> found;
      for (std::size_t i = 0; i < columns.size(); ++i) {
        const Names& column = columns[i];
        if (rule == 0  ? is_same(column.shown())
            : rule < 3 ? is_same(column.header)
                       : std::ranges::any_of(column.others, is_same))
          found.push_back(i);
      }
      if (found.size() == 1) return found[0];
      if (found.empty()) continue;
      throw InputError(fmt::format("columns {} and {} are both named {}", found[0] + 1,
                                   found[1] + 1, excerpt(name)),
                       "Rename one.", table_.location);
    }
  } while (table_.look_for_more_columns());
  return std::nullopt;
}

std::size_t Layout::require(const std::string& name, const char* noun) {
  if (const auto column = find(name)) return *column;
  Cells names;
  for (const Names& column : columns) {
    if (!column.shown().empty() && names.size() <= 50)
      names.push_back(names.size() < 50 ? excerpt(column.shown()) : "...");
  }
  throw InputError(fmt::format("the file has no {} {}", noun, excerpt(name)),
                   "It has " + joined(names, ", ") + ".", table_.location);
}

std::optional<std::size_t> Layout::weights_of(std::size_t column) const {
  return first_named({folded_header(columns[column].header) + "weights",
                      folded_header(columns[column].shown()) + "weights"});
}

std::vector<std::size_t> Layout::features() const {
  std::vector<bool> is_other(columns.size());
  for (const std::size_t column : dense) is_other[column] = true;
  if (label) is_other[*label] = true;
  const bool has_weights = std::ranges::any_of(columns, [](const Names& column) {
    return folded_header(column.header).ends_with("weights");
  });
  for (std::size_t i = 0; has_weights && i < columns.size(); ++i) {
    if (const auto weights = columns[i].shown().empty() ? std::nullopt : weights_of(i))
      is_other[*weights] = true;
  }
  std::vector<std::size_t> features = usual_features_;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const std::string& name = columns[i].shown();
    const bool is_time = format == FileFormat::MovieLens && folded_header(name) == "timestamp";
    if (!is_row_number(name) && !is_time && std::ranges::count(usual_features_, i) == 0)
      features.push_back(i);
  }
  std::erase_if(features, [&](std::size_t column) { return is_other[column]; });
  return features;
}

}  // namespace shardsim::sim::readers
