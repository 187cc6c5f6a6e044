#include "shardsim/data/sample_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "shardsim/core/index.h"
#include "shardsim/data/cells.h"
#include "shardsim/data/json_objects.h"
#include "shardsim/data/sample_rows.h"
#include "shardsim/data/text.h"

namespace shardsim {
namespace {

std::unique_ptr<SampleRows> read_sample_rows(LineReader& lines, FileFormat format) {
  const bool is_json = format == FileFormat::JsonLines || starts_as_json(lines);
  if (is_json && format == FileFormat::Csv) {
    throw InputError("the file is JSON, not CSV", "Leave out the format, or give jsonl.",
                     lines.location());
  }
  return is_json ? read_json_rows(lines, format) : read_delimited_rows(lines, format);
}

}  // namespace

class SampleReader::Impl {
 public:
  Impl(const std::string& path, FileFormat format)
      : lines_(path),
        rows_(read_sample_rows(lines_, format)),
        layout_(rows_->layout()),
        selected_(layout_.features),
        id_kinds_(layout_.width) {}

  [[nodiscard]] const FileLayout& layout() const { return layout_; }

  [[nodiscard]] std::vector<std::string> feature_names() const {
    std::vector<std::string> names;
    names.reserve(layout_.features.size());
    for (const FeatureColumn& feature : layout_.features) names.push_back(feature.name);
    return names;
  }

  /// The columns that answer to `name` by the strictest rule under which any does.
  [[nodiscard]] std::vector<FeatureColumn> columns_named(const std::string& name) const {
    std::vector<FeatureColumn> headed;
    headed.reserve(layout_.header.size());
    for (const std::string& header : layout_.header) headed.push_back({header, headed.size()});
    for (const bool fold : {false, true}) {
      for (std::vector<FeatureColumn> columns : {layout_.features, headed}) {
        std::erase_if(columns, [&](const FeatureColumn& column) {
          return fold ? fold_name(column.name) != fold_name(name) : column.name != name;
        });
        if (!columns.empty()) return columns;
      }
    }
    std::vector<FeatureColumn> features = layout_.features;
    std::erase_if(features, [&](const FeatureColumn& feature) {
      return fold_name(feature.name) != folded_feature_name(layout_.format, name);
    });
    return features;
  }

  [[nodiscard]] std::vector<FeatureColumn> look_for(const std::string& name) {
    std::vector<FeatureColumn> columns = columns_named(name);
    while (columns.empty() && rows_->look_for_more_columns()) columns = columns_named(name);
    id_kinds_.resize(layout_.width);
    return columns;
  }

  [[nodiscard]] FeatureColumn only_column(const std::string& name) {
    const std::vector<FeatureColumn> columns = look_for(name);
    if (columns.empty()) {
      throw InputError("the file has no feature " + excerpt(name),
                       "It has " + listed(feature_names()) + ".", location(rows_->header_line()));
    }
    if (columns.size() > 1) {
      throw InputError(fmt::format("columns {} and {} are both named {}", columns[0].column + 1,
                                   columns[1].column + 1, excerpt(name)),
                       "Rename one.", location(rows_->header_line()));
    }
    return columns.front();
  }

  void select(const std::vector<std::string>& features) {
    selected_.clear();
    for (const std::string& name : features) selected_.push_back(only_column(name));
  }

  void select_text(const std::string& name) {
    if (look_for(name).empty() && !layout_.header.empty()) {
      throw InputError("the file has no column " + excerpt(name),
                       "It has " + listed(layout_.header) + ".", location(rows_->header_line()));
    }
    text_column_ = only_column(name).column;
  }

  [[nodiscard]] SourceLocation row_location() const { return location(row_.line); }

  void require_labels() {
    labels_required_ = true;
    if (layout_.label) return;
    throw InputError("the file has no labels",
                     R"(Give a file with a column named "label" or "click", Criteo's 40 columns, )"
                     "or MovieLens's ratings.",
                     location(rows_->header_line()));
  }

  bool next(Sample& sample) {
    if (!rows_->next(row_)) return false;
    sample.label = read_label();
    if (text_column_) sample.text = row_.cells[*text_column_];
    sample.dense.clear();
    for (const std::size_t column : layout_.dense) sample.dense.push_back(read_dense(column));
    sample.bags.resize(selected_.size());
    for (std::size_t i = 0; i < selected_.size(); ++i) {
      sample.bags[i].clear();
      read_bag(selected_[i].column, sample.bags[i]);
    }
    return true;
  }

  [[nodiscard]] std::vector<std::string> warnings() const {
    const std::string file = lines_.location().file;
    std::vector<std::string> warnings = rows_->warnings();
    if (!layout_.doubt.empty()) warnings.push_back(file + ": " + layout_.doubt);
    unlabelled_.warn(file, "the label is neither 0 nor 1", warnings);
    for (std::size_t column = 0; column < id_kinds_.size(); ++column) {
      id_kinds_[column].decomposed.warn(
          file,
          column_name(column) +
              " has accents apart from their letters (NFD), which hash to "
              "other ids than the joined spelling",
          warnings);
      id_kinds_[column].fractions.warn(file,
                                       column_name(column) +
                                           " has numbers that are no 64-bit integers, so it may "
                                           "not hold ids; each is hashed as text",
                                       warnings);
      if (!id_kinds_[column].has_integers) continue;
      id_kinds_[column].words.warn(
          file, column_name(column) + " has text among its integers, hashed as an id", warnings);
    }
    return warnings;
  }

 private:
  /// Words in a column of integers are usually not ids: NA, or the total under a table.
  struct IdKinds {
    bool has_integers = false;
    RowTally words;
    RowTally decomposed;
    RowTally fractions;
  };

  [[nodiscard]] SourceLocation location(std::int64_t line) const {
    return {lines_.location().file, line};
  }

  [[nodiscard]] std::string column_name(std::size_t column) const {
    if (layout_.is_keyed) return "the key " + excerpt(layout_.header[column]);
    const std::string number = "column " + std::to_string(column + 1);
    return column < layout_.header.size() ? number + " (" + excerpt(layout_.header[column]) + ")"
                                          : number;
  }

  [[nodiscard]] static std::string listed(const std::vector<std::string>& names) {
    constexpr std::size_t kMaxListed = 50;
    std::string list;
    for (std::size_t i = 0; i < std::min(names.size(), kMaxListed); ++i) {
      list += (i == 0 ? "" : ", ") + excerpt(names[i]);
    }
    return list.empty() ? "none" : list + (names.size() > kMaxListed ? ", ..." : "");
  }

  [[noreturn]] void refuse_cell(std::size_t column, const char* fault, const char* remedy) const {
    throw InputError(
        fmt::format("{} holds {}, {}", column_name(column), excerpt(row_.cells[column]), fault),
        remedy, location(row_.line));
  }

  void refuse_grouped_digits(std::size_t column, std::string_view text) const {
    if (!has_grouped_digits(text, layout_.points_group_digits)) return;
    refuse_cell(column, "whose mark may or may not group thousands",
                "Save the numbers without thousands separators.");
  }

  [[nodiscard]] float read_dense(std::size_t column) const {
    if (is_missing_cell(row_.cells[column])) return 0;
    refuse_grouped_digits(column, row_.cells[column]);
    const auto value = parse_number_cell(row_.cells[column]);
    if (!value) refuse_cell(column, "which is not a number", "Correct it, or leave it empty.");
    return static_cast<float>(std::log1p(std::max(*value, 0.0)));
  }

  void read_bag(std::size_t column, std::vector<std::int64_t>& bag) {
    const std::string& cell = row_.cells[column];
    if (cell == kObjectCell) {
      refuse_cell(column, "which is an object", "Name a key inside it, as in \"user.id\".");
    }
    if (!is_list_cell(cell)) {
      // Among words, NA may be a country.
      if (cell.empty() || (is_missing_cell(cell) && layout_.number_columns.contains(column)))
        return;
      if (const auto id = read_id(column, cell)) bag.push_back(*id);
      return;
    }
    const auto items = parse_list_cell(cell);
    if (!items) refuse_cell(column, "which is not a whole, flat list", "Write a bag as [1, 2, 3].");
    for (const std::string& item : *items) {
      if (const auto id = read_id(column, item)) bag.push_back(*id);
    }
  }

  [[nodiscard]] std::optional<std::int64_t> read_id(std::size_t column, const std::string& cell) {
    if (has_lost_digits(cell)) {
      refuse_cell(column, "a number that has lost digits",
                  "Export the file again, with the ids as text.");
    }
    if (layout_.format != FileFormat::Criteo) {
      refuse_grouped_digits(column, cell);
      const auto integer = parse_integer_cell(cell);
      if (integer) id_kinds_[column].has_integers = true;
      if (!integer && !parse_hex_cell(cell)) {
        IdKinds& kinds = id_kinds_[column];
        (parse_number_cell(cell) ? kinds.fractions : kinds.words).add(row_.line);
      }
      if (!integer && has_separate_accents(cell)) id_kinds_[column].decomposed.add(row_.line);
      return integer ? *integer : id_of_text(cell);
    }
    const auto id = parse_hex_cell(cell);
    if (!id && !is_missing_cell(cell)) {
      refuse_cell(column, "which is not a hexadecimal id", "Correct it, or leave it empty.");
    }
    return id;
  }

  [[nodiscard]] std::optional<float> read_label() {
    if (!layout_.label) return std::nullopt;
    const std::size_t column = *layout_.label;
    if (layout_.format == FileFormat::MovieLens) {
      const double rating = parse_number_cell(row_.cells[column]).value_or(-1);
      if (rating < 0 || rating > 5) {
        refuse_cell(column, "which is not a rating from 0 to 5",
                    "Correct the row or remove it, or give the format csv or jsonl.");
      }
      return rating >= 4 ? 1.0F : 0.0F;
    }
    const auto label = parse_label_cell(row_.cells[column]);
    // Any table may have a column named "label", so its meaning matters only to training.
    if (!label && (labels_required_ || layout_.format == FileFormat::Criteo)) {
      refuse_cell(column, "which is not a label", "Write 0 or 1, or remove the row.");
    }
    if (!label) unlabelled_.add(row_.line);
    return label;
  }

  LineReader lines_;
  std::unique_ptr<SampleRows> rows_;
  const FileLayout& layout_;
  std::vector<FeatureColumn> selected_;
  std::optional<std::size_t> text_column_;
  std::vector<IdKinds> id_kinds_;
  RowTally unlabelled_;
  bool labels_required_ = false;
  TextRow row_;
};

SampleReader::SampleReader(const std::string& path, FileFormat format)
    : impl_(std::make_unique<Impl>(path, format)) {}

SampleReader::~SampleReader() = default;

FileFormat SampleReader::format() const { return impl_->layout().format; }

std::vector<std::string> SampleReader::feature_names() const { return impl_->feature_names(); }

std::int64_t SampleReader::dense_count() const { return count_of(impl_->layout().dense); }

void SampleReader::select(const std::vector<std::string>& features) { impl_->select(features); }

bool SampleReader::has_column(const std::string& name) const {
  return !impl_->look_for(name).empty();
}

void SampleReader::select_text(const std::string& column) { impl_->select_text(column); }

SourceLocation SampleReader::location() const { return impl_->row_location(); }

void SampleReader::require_labels() { impl_->require_labels(); }

bool SampleReader::next(Sample& sample) { return impl_->next(sample); }

std::vector<std::string> SampleReader::warnings() const { return impl_->warnings(); }

}  // namespace shardsim
