#include "shardsim/data/column_meanings.h"

#include <algorithm>
#include <initializer_list>

#include "shardsim/data/cells.h"
#include "shardsim/data/text.h"

namespace shardsim {
namespace {

/// NumPy writes the header as a comment.
std::string_view without_comment_mark(std::string_view name) {
  return name.starts_with("# ") ? name.substr(2) : name;
}

/// RecBole's files add a type to each name: "user_id:token".
std::string folded_header(std::string_view name) {
  return fold_name(without_comment_mark(name.substr(0, name.find(':'))));
}

std::optional<std::size_t> find_column(const std::vector<std::string>& header,
                                       std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    const auto found = std::ranges::find(header, name, folded_header);
    if (found != header.end()) return found - header.begin();
  }
  return std::nullopt;
}

std::string criteo_feature_name(std::size_t index) { return "cat_" + std::to_string(index); }

std::optional<FileLayout> criteo_by_name(FileLayout layout) {
  const auto find = [&](const char* letter, const char* word, std::size_t i) {
    return find_column(layout.header, {letter + std::to_string(i + 1), word + std::to_string(i)});
  };
  for (std::size_t i = 0; i < kCriteoDenseCount; ++i) {
    const auto column = find("i", "int", i);
    if (!column) return std::nullopt;
    layout.dense.push_back(*column);
  }
  for (std::size_t i = 0; i < kCriteoFeatureCount; ++i) {
    const auto column = find("c", "cat", i);
    if (!column) return std::nullopt;
    layout.features.push_back({criteo_feature_name(i), *column});
  }
  layout.format = FileFormat::Criteo;
  layout.points_group_digits = true;  // Its counts have no fractions.
  return layout;
}

FileLayout criteo_by_position(FileLayout layout, bool labelled) {
  std::size_t column = 0;
  layout.format = FileFormat::Criteo;
  layout.points_group_digits = true;
  layout.label = labelled ? std::optional(column++) : std::nullopt;
  for (std::size_t i = 0; i < kCriteoDenseCount; ++i) layout.dense.push_back(column++);
  for (std::size_t i = 0; i < kCriteoFeatureCount; ++i) {
    layout.features.push_back({criteo_feature_name(i), column++});
  }
  layout.width = column;
  return layout;
}

bool is_criteo_row(const FileLayout& layout, const TextRow& row) {
  if (row.cells.size() < layout.width || filled_width(row) > layout.width) return false;
  const auto is_dense = [&](std::size_t column) {
    const std::string& cell = row.cells[column];
    return is_missing_cell(cell) || is_number_cell(cell) || has_grouped_digits(cell, true);
  };
  const auto is_id = [&](const FeatureColumn& feature) {
    const std::string& cell = row.cells[feature.column];
    return is_missing_cell(cell) || parse_hex_cell(cell);
  };
  // A labelled row that has lost a column has 39 too, but a count where the first id should be.
  const bool opens_right = layout.label
                               ? parse_label_cell(row.cells[*layout.label]).has_value()
                               : is_long_hex_cell(row.cells[layout.features.front().column]);
  return opens_right && std::ranges::all_of(layout.dense, is_dense) &&
         std::ranges::all_of(layout.features, is_id);
}

/// Half the rows suffice, so that a damaged one is reported as that, with its line.
template <typename Predicate>
bool half_fit(TextRows samples, Predicate fits) {
  const auto filled = [](const TextRow& row) { return filled_width(row) > 0; };
  const auto fitting =
      std::ranges::count_if(samples, [&](const TextRow& row) { return filled(row) && fits(row); });
  return fitting > 0 && fitting * 2 >= std::ranges::count_if(samples, filled);
}

std::optional<FileLayout> as_criteo(const FileLayout& plain, TextRows samples, bool insist) {
  std::vector<FileLayout> candidates;
  if (auto named = criteo_by_name(plain)) candidates.push_back(std::move(*named));
  if (!plain.is_keyed) {
    candidates.push_back(criteo_by_position(plain, true));
    candidates.push_back(criteo_by_position(plain, false));
  }
  for (const FileLayout& layout : candidates) {
    if (half_fit(samples, [&](const TextRow& row) { return is_criteo_row(layout, row); })) {
      return layout;
    }
  }
  if (insist && !candidates.empty()) return candidates.front();
  return std::nullopt;
}

bool is_movielens_row(const TextRow& row) {
  if (filled_width(row) != 4) return false;
  const double rating = parse_number_cell(row.cells[2]).value_or(0);
  return parse_integer_cell(row.cells[0]) && parse_integer_cell(row.cells[1]) && rating >= 0.5 &&
         rating <= 5;
}

std::optional<FileLayout> as_movielens(FileLayout layout, TextRows samples, bool insist) {
  auto user = find_column(layout.header, {"userid", "user"});
  auto movie = find_column(layout.header, {"movieid", "movie"});
  const auto rating = find_column(layout.header, {"rating", "userrating"});
  if (!movie && (insist || find_column(layout.header, {"timestamp"}))) {
    movie = find_column(layout.header, {"itemid", "item"});
  }
  if (layout.header.empty()) {
    if (layout.width < 3 || !(insist || half_fit(samples, is_movielens_row))) return std::nullopt;
    user = 0;
    movie = 1;
    layout.label = 2;
    layout.header = {"user", "movie", "rating", "timestamp"};
    layout.header.resize(std::min(layout.header.size(), layout.width));
  } else if (user && movie && (insist || (rating && !layout.label))) {
    layout.label = rating;
  } else {
    return std::nullopt;
  }
  layout.format = FileFormat::MovieLens;
  layout.features = {{"user", *user}, {"movie", *movie}};
  return layout;
}

bool holds_objects(TextRows samples, std::size_t column) {
  const auto first = std::ranges::find_if(samples, [&](const TextRow& row) {
    return column < row.cells.size() && !row.cells[column].empty();
  });
  return first != samples.end() && (first->cells[column] == kObjectCell ||
                                    (is_list_cell(first->cells[column]) &&
                                     first->cells[column].substr(1).starts_with(kObjectCell)));
}

FileLayout as_named_columns(FileLayout layout, TextRows samples, const SourceLocation& location) {
  if (layout.header.empty()) {
    throw InputError(
        "the file has no header, and its rows are not Criteo's (40 columns, or 39 "
        "without the label) or MovieLens's; the first has " +
            std::to_string(layout.width),
        "Add a first row that names the columns after the features.", location);
  }
  for (std::size_t column = 0; column < layout.header.size(); ++column) {
    if (column == layout.label || layout.header[column].empty()) continue;
    if (layout.is_keyed && holds_objects(samples, column)) continue;
    const std::string_view name = layout.header[column];
    layout.features.push_back(
        {std::string(column == 0 ? without_comment_mark(name) : name), column});
  }
  if (layout.is_keyed && layout.features.empty() && samples.size() == 1 &&
      holds_objects(samples, 0)) {
    throw InputError(
        "the file is one object, with a list of objects under " + excerpt(layout.header[0]),
        "Save that list alone, or one object on each line.", location);
  }
  if (std::ranges::all_of(layout.header, [](const std::string& name) {
        return name.starts_with('\'') && name.ends_with('\'');
      })) {
    layout.doubt = "single quotes are read as part of the names and ids; save with double quotes";
  }
  return layout;
}

std::set<std::size_t> find_number_columns(TextRows samples, std::size_t width) {
  std::set<std::size_t> columns;
  for (std::size_t column = 0; column < width; ++column) {
    std::int64_t numbers_over_words = 0;
    for (const TextRow& row : samples) {
      if (column >= row.cells.size() || is_missing_cell(row.cells[column])) continue;
      const std::string& cell = row.cells[column];
      numbers_over_words += is_number_cell(cell) || is_list_cell(cell) ? 1 : -1;
    }
    if (numbers_over_words > 0) columns.insert(column);
  }
  return columns;
}

}  // namespace

FileLayout with_meanings(FileLayout layout, TextRows samples, FileFormat format,
                         const SourceLocation& location) {
  layout.label = find_column(layout.header, {"label", "click", "labels"});
  layout.number_columns = find_number_columns(samples, layout.width);
  const bool guess = format == FileFormat::Guess;
  if (guess || format == FileFormat::Criteo) {
    if (auto criteo = as_criteo(layout, samples, !guess)) return std::move(*criteo);
    if (!guess) {
      throw InputError("the file has no Criteo columns",
                       "Name them I1 to I13 and C1 to C26, or read the file as jsonl.", location);
    }
  }
  if (guess || format == FileFormat::MovieLens) {
    if (auto movielens = as_movielens(layout, samples, !guess)) return std::move(*movielens);
    if (!guess) {
      throw InputError("the file has no MovieLens columns",
                       "Name them userId, movieId and rating, or leave out the format.", location);
    }
  }
  if (guess && find_column(layout.header, {"i1", "int0", "i13", "int12"}) &&
      find_column(layout.header, {"c26", "cat25", "c25", "cat24"})) {
    layout.doubt =
        "the names are like Criteo's, but a column is missing or the cells do not fit, so every "
        "column is read as ids and none as dense; give the format to say which is meant";
  }
  return as_named_columns(std::move(layout), samples, location);
}

std::string folded_feature_name(FileFormat format, std::string_view name) {
  std::string folded = folded_header(name);
  if (format == FileFormat::MovieLens) {
    if (folded == "userid") return "user";
    if (folded == "movieid" || folded == "itemid") return "movie";
  }
  for (std::size_t i = 0; format == FileFormat::Criteo && i < kCriteoFeatureCount; ++i) {
    if (folded == "c" + std::to_string(i + 1)) return fold_name(criteo_feature_name(i));
  }
  return fold_name(name);
}

}  // namespace shardsim
