#include "shardsim/readers/sample_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "shardsim/readers/cells.h"
#include "shardsim/readers/columns.h"
#include "shardsim/readers/parts.h"

namespace shardsim::sim {

using readers::CellError;
using readers::Cells;

class SampleReader::Impl : public readers::Parts {
 public:
  Impl(std::vector<DataFile> all_files, FileFormat format, ColumnOptions given)
      : Parts(std::move(all_files), format, given), options(std::move(given)) {
    for (const std::string& name : options.text_columns)
      std::erase(layout.criteo_ids, text_columns.emplace_back(layout.require(name)));
    if (!layout.doubt.empty()) readers::tally(tallies, layout.doubt, first->location);
    // A label or a count that does not fit shows that a row of text has slipped.
    if (first->is_text &&
        (layout.format == FileFormat::Criteo || layout.format == FileFormat::MovieLens))
      learn_labels();
  }

  struct Feature {
    std::size_t column;
    std::optional<std::size_t> weights;
    std::int64_t row_count;
    readers::BagReader reader;
    FeatureSummary summary;
    bool has_shown_base = false;
  };

  void learn_labels() {
    if (std::exchange(reads_labels, true)) return;
    const auto is_fraction = [](const std::string& cell) {
      return readers::is_number_cell(cell) && !readers::parse_integer_cell(cell) &&
             !readers::has_grouped_digits(cell, true);
    };
    for (const std::size_t column : layout.dense) {
      const Cells cells = preview(column, true);
      std::int64_t width = 1;
      for (const std::string& cell : cells) {
        const std::string_view inside = readers::inside_of_list(cell).value_or("");
        const std::int64_t commas = std::ranges::count(inside, ',');
        width =
            std::max(width, commas > 0 ? commas + 1 : count_of(readers::split_at(inside, " \n")));
      }
      dense_count += dense_widths.emplace_back(width);
      if (std::ranges::any_of(cells, is_fraction)) layout.has_counts = false;
    }
    const auto is_star = [](const std::string& cell) {
      const double rating = readers::parse_number_cell(cell).value_or(0);
      return rating != 0 && std::abs(rating) != 1;
    };
    has_stars = !options.label_threshold && layout.label && layout.label == layout.rating &&
                std::ranges::any_of(preview(*layout.label, true), is_star);
  }

  /// Criteo's raw ids have letters, or zeros that pad them to eight digits.
  [[nodiscard]] bool has_raw_ids(std::size_t column) const {
    return std::ranges::any_of(preview(column), [](const std::string& cell) {
      return readers::parse_hex_cell(cell) &&
             (!parse_id(cell) || (cell.size() == 8 && cell[0] == '0'));
    });
  }

  /// A column with few raw ids may have digits alone, but those are long. Short ones are
  /// renumbered.
  void learn_base(Feature& feature, bool is_any_raw) const {
    Cells cells = preview(feature.column);
    std::erase_if(cells, readers::is_missing_cell);
    const bool is_short = !cells.empty() && std::ranges::all_of(cells, [](const std::string& cell) {
      return cell.size() < 6;
    });
    const int base = is_any_raw && (!is_short || has_raw_ids(feature.column)) ? 16 : 10;
    if (feature.has_shown_base && !cells.empty() && base != feature.reader.base) {
      throw InputError(
          described(feature.column) + " is hexadecimal in one file and decimal in another",
          "Give only raw files, or only renumbered ones.", current->location);
    }
    if (!feature.has_shown_base) feature.reader.base = base;
    feature.has_shown_base = feature.has_shown_base || !cells.empty();
  }

  std::vector<std::size_t> columns_to_read() {
    const bool is_any_raw =
        std::ranges::any_of(layout.criteo_ids, [&](std::size_t i) { return has_raw_ids(i); });
    std::vector<std::size_t> columns = reads_labels ? layout.dense : std::vector<std::size_t>();
    if (reads_labels && layout.label) columns.push_back(*layout.label);
    if (text_column) columns.push_back(*text_column);
    for (Feature& feature : features) {
      columns.insert(columns.end(), {feature.column, feature.weights.value_or(feature.column)});
      feature.reader.keeps_codes = keeps_codes;
      feature.reader.points_group_digits = current->points_group_digits;
      if (std::ranges::count(layout.criteo_ids, feature.column) > 0)
        learn_base(feature, is_any_raw);
    }
    return columns;
  }

  void convert(std::size_t column,
               const std::function<void(const readers::Column&)>& action) const {
    const readers::Column cells = cells_of(column);
    try {
      readers::guarded(current->location, current->encoding, [&] { action(cells); });
    } catch (const CellError& error) {
      throw InputError(fmt::format("{} holds {}, {}", described(column),
                                   excerpt(readers::text_of_cell(cells, error.row)), error.fault),
                       error.remedy, location_of(error.row));
    }
  }

  void read_labels(const readers::Column& cells, std::vector<float>& labels) const {
    const auto [offsets, values] = readers::read_numbers(cells, false);
    double least = options.label_threshold.value_or(has_stars ? 4 : 1);
    // 0.7 in float32 is less than 0.7.
    if (cells->type_id() == arrow::Type::FLOAT) least = static_cast<float>(least);
    for (std::int64_t row = 0; row < size(); ++row) {
      const double value = offsets[row + 1] == row + 1 ? values[row] : NAN;
      if (std::isnan(value))
        throw CellError{row, "so the row has no label", "Give it one, or remove the row."};
      const bool is_usual =
          has_stars ? value >= 0 && value <= 5 : value == 0 || std::abs(value) == 1;
      if (options.label_threshold ? !std::isfinite(value) : !is_usual) {
        throw CellError{
            row, has_stars ? "which is not a rating from 0 to 5" : "which is not a label of 0 or 1",
            "Correct the row, or give the least positive value in data.label_threshold "
            "(--label-threshold)."};
      }
      labels.push_back(value >= least ? 1 : 0);
    }
  }

  void read_dense(const readers::Column& cells, Range places, std::vector<float>& dense) const {
    const bool points_group = current->points_group_digits || layout.has_counts;
    const auto [offsets, values] = readers::read_numbers(cells, points_group);
    for (std::int64_t row = 0; row < size(); ++row) {
      const auto own = std::span(values).subspan(offsets[row], offsets[row + 1] - offsets[row]);
      const auto is_huge = [](double value) {
        return std::abs(value) > std::numeric_limits<float>::max();
      };
      const bool is_missing = own.empty() || (own.size() == 1 && std::isnan(own[0]));
      if ((count_of(own) != places.size() && !is_missing) || std::ranges::any_of(own, is_huge)) {
        throw CellError{row, "which does not fit among the dense values",
                        "Give every row as many as the others, all finite."};
      }
      if (uses_dense && layout.has_counts && !is_missing && own[0] != std::trunc(own[0])) {
        throw CellError{row, "a fraction, after rows that were scaled as Criteo's counts",
                        "Round it. To read every row as it is, set data.format to csv and name "
                        "the columns in data.dense."};
      }
      std::ranges::transform(
          own, dense.begin() + row * dense_count + places.begin, [&](double value) {
            return std::isnan(value)
                       ? 0
                       : static_cast<float>(layout.has_counts ? std::log1p(std::max(value, 0.0))
                                                              : value);
          });
    }
  }

  void read_bags(Feature& feature, BagColumn& bags) {
    convert(feature.column, [&](const readers::Column& cells) {
      feature.reader.read(cells, feature.weights ? cells_of(*feature.weights) : nullptr, bags);
    });
    if (const auto& doubtful = feature.reader.doubtful_rows; !doubtful.empty()) {
      readers::tally(tallies,
                     described(feature.column) + " has text among its integers, hashed as an id",
                     location_of(doubtful[0]), count_of(doubtful));
    }
    FeatureSummary& summary = feature.summary;
    std::int64_t shortest = row_count == 0 ? INT64_MAX : summary.shortest_bag;
    std::int64_t longest = summary.longest_bag;
    for (std::int64_t i = bags.has_one_id_each ? 1 : size(); i > 0; --i) {
      shortest = std::min(shortest, bags.offsets[i] - bags.offsets[i - 1]);
      longest = std::max(longest, bags.offsets[i] - bags.offsets[i - 1]);
    }
    std::tie(summary.shortest_bag, summary.longest_bag) = std::pair(shortest, longest);
    summary.id_count += bags.offsets.back();
    if (feature.row_count == 0) return;
    const auto wraps = [&](std::int64_t id) { return id < 0 || id >= feature.row_count; };
    summary.wrapped_count += std::ranges::count_if(bags.ids, wraps) +
                             std::ranges::count_if(bags.codes, wraps, [&](auto code) {
                               return (*bags.dictionary)[code];
                             });
  }

  bool read(SampleBlock& block) {
    block.size = next_block([&] { return columns_to_read(); }) ? size() : 0;
    if (block.size == 0) return false;
    block.labels.clear();
    if (reads_labels && layout.label)
      convert(*layout.label, [&](auto& cells) { read_labels(cells, block.labels); });
    block.dense.assign(size() * dense_count, 0);
    Range places;
    for (std::size_t i = 0; i < dense_widths.size(); ++i) {
      places = {places.end, places.end + dense_widths[i]};
      convert(layout.dense[i], [&](auto& cells) { read_dense(cells, places, block.dense); });
    }
    block.features.resize(features.size());
    for (std::size_t i = 0; i < features.size(); ++i) read_bags(features[i], block.features[i]);
    block.texts.clear();
    const readers::Column texts = text_column ? cells_of(*text_column) : nullptr;
    for (std::int64_t row = 0; texts && row < size(); ++row)
      block.texts.push_back(readers::text_of_cell(texts, row));
    row_count += size();
    return true;
  }

  ColumnOptions options;
  std::vector<std::size_t> text_columns;
  std::vector<Feature> features;
  std::optional<std::size_t> text_column;
  bool reads_labels = false;
  bool uses_dense = false;  ///< Otherwise they are read only to see that no row has slipped.
  bool has_stars = false;
  std::vector<std::int64_t> dense_widths;
  std::int64_t dense_count = 0;
  std::int64_t row_count = 0;
  SampleBlock samples;  ///< For the caller who takes them one by one.
  std::int64_t place = 0;
};

SampleReader::SampleReader(std::vector<DataFile> files, FileFormat format, ColumnOptions options)
    : impl_(std::make_unique<Impl>(std::move(files), format, std::move(options))) {}

SampleReader::~SampleReader() = default;

FileFormat SampleReader::format() const { return impl_->layout.format; }

Cells SampleReader::feature_names() {
  impl_->refuses_new_columns = true;
  Cells names;
  for (const std::size_t column : impl_->layout.features())
    names.push_back(impl_->layout.columns[column].shown());
  return names;
}

std::optional<std::string> SampleReader::name_of_column(const std::string& name) {
  const auto column = impl_->layout.find(name);
  return column ? std::optional(impl_->layout.columns[*column].shown()) : std::nullopt;
}

std::string SampleReader::weights_of(const std::string& feature) {
  readers::Layout& layout = impl_->layout;
  auto column = layout.weights_of(layout.require(feature, "feature"));
  if (!column) column = layout.find(feature + "_weights");
  if (!column) impl_->absent_columns.push_back(readers::folded_header(feature + "_weights"));
  return column ? layout.columns[*column].shown() : "";
}

void SampleReader::select(const std::vector<FeatureChoice>& features) {
  readers::Layout& layout = impl_->layout;
  impl_->features.clear();
  for (const auto& [name, weights, row_count] : features) {
    const std::size_t column = layout.require(name, "feature");
    const std::string header = layout.columns[column].header;
    // RecBole says so in the header.
    const std::string separator = header.ends_with("_seq") && header.find(':') != header.npos
                                      ? " "
                                      : impl_->options.bag_separator;
    impl_->features.push_back(
        {column,
         weights.empty() ? std::nullopt : std::optional(layout.require(weights)),
         row_count,
         {impl_->preview(column), separator, std::ranges::count(impl_->text_columns, column) > 0},
         {.name = name, .column = header.empty() ? name : header, .weights = weights}});
  }
}

void SampleReader::select_text(const std::string& column) {
  impl_->text_column = impl_->layout.require(column);
}

std::int64_t SampleReader::require_labels() {
  if (!impl_->layout.label) {
    throw InputError("the file has no labels",
                     R"(Name their column in data.label, or call it "label" or "click".)",
                     impl_->first->location);
  }
  impl_->learn_labels();
  impl_->uses_dense = true;
  return impl_->dense_count;
}

void SampleReader::select_rows(Range rows) { impl_->rows = rows; }

void SampleReader::keep_codes() { impl_->keeps_codes = true; }

bool SampleReader::next(SampleBlock& block) { return impl_->read(block); }

bool SampleReader::next(Sample& sample) {
  SampleBlock& block = impl_->samples;
  const std::int64_t row = impl_->place = impl_->place + 1 < block.size ? impl_->place + 1 : 0;
  if (row == 0 && !next(block)) return false;
  sample.bags.resize(block.features.size());
  sample.weights.resize(block.features.size());
  for (std::size_t i = 0; i < block.features.size(); ++i) {
    const BagColumn& bags = block.features[i];
    const auto own = [&](const auto& all) {
      return std::span(all).subspan(bags.offsets[row], bags.offsets[row + 1] - bags.offsets[row]);
    };
    sample.bags[i].assign(own(bags.ids).begin(), own(bags.ids).end());
    sample.weights[i].clear();
    if (!bags.weights.empty())
      sample.weights[i].assign(own(bags.weights).begin(), own(bags.weights).end());
  }
  const auto dense = block.dense.begin() + row * impl_->dense_count;
  sample.dense.assign(dense, dense + impl_->dense_count);
  sample.label = block.labels.empty() ? std::nullopt : std::optional(block.labels[row]);
  if (!block.texts.empty()) sample.text = block.texts[row];
  return true;
}

SourceLocation SampleReader::location(std::optional<std::int64_t> place) const {
  return impl_->location_of(place.value_or(impl_->place));
}

DataSummary SampleReader::summary() const {
  const Impl& reader = *impl_;
  const readers::Layout& layout = reader.layout;
  DataSummary summary{.file_count = count_of(reader.files),
                      .encoding = reader.first->encoding,
                      .format = layout.format,
                      .header = reader.first->has_header ? reader.first->header : Cells(),
                      .row_count = reader.row_count,
                      .dense_are_counts = layout.has_counts};
  std::vector<bool> is_used(layout.columns.size());
  const auto used = [&](std::size_t column) {
    is_used[column] = true;
    return layout.columns[column].shown();
  };
  for (const Impl::Feature& feature : reader.features) {
    feature.reader.describe(summary.features.emplace_back(feature.summary));
    is_used[feature.column] = is_used[feature.weights.value_or(feature.column)] = true;
  }
  if (reader.text_column) is_used[*reader.text_column] = true;
  if (layout.label) summary.label = used(*layout.label);
  if (reader.has_stars || reader.options.label_threshold)
    summary.label += fmt::format(" >= {}", reader.options.label_threshold.value_or(4));
  for (const std::size_t column : layout.dense) summary.dense.push_back(used(column));
  for (std::size_t i = 0; i < is_used.size(); ++i) {
    if (!is_used[i])
      summary.unused.push_back(layout.columns[i].shown().empty() ? fmt::format("column {}", i + 1)
                                                                 : used(i));
  }
  return summary;
}

Cells SampleReader::warnings() const {
  Cells warnings;
  for (const auto& [what, lines] : impl_->tallies) {
    warnings.push_back(fmt::format("{}:{}: {} ({} {})", lines.first.file, lines.first.line, what,
                                   lines.second, lines.second == 1 ? "row" : "rows"));
  }
  return warnings;
}

}  // namespace shardsim::sim
