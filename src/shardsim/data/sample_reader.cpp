#include "shardsim/data/sample_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "shardsim/core/hash.h"
#include "shardsim/core/index.h"
#include "shardsim/data/cells.h"
#include "shardsim/data/file_layout.h"
#include "shardsim/data/text.h"

namespace shardsim {

class SampleReader::Impl {
 public:
  Impl(const std::string& path, FileFormat format)
      : rows_(path),
        layout_(find_layout(rows_, format)),
        selected_(layout_.features),
        id_kinds_(layout_.width) {
    for (std::size_t i = 0; i < layout_.title_row_count && rows_.next(row_); ++i) {
      if (filled_width(row_) > 0) pass_over("text above the table");
    }
    if (!layout_.header.empty() && rows_.next(row_)) header_line_ = row_.line;
  }

  [[nodiscard]] const FileLayout& layout() const { return layout_; }

  /// The columns that answer to `name` by the strictest rule under which any does.
  [[nodiscard]] std::vector<FeatureColumn> columns_named(const std::string& name) const {
    std::vector<FeatureColumn> headed;
    for (const std::string& header : layout_.header) headed.push_back({header, headed.size()});
    for (const bool fold : {false, true}) {
      for (std::vector<FeatureColumn> columns : {layout_.features, headed}) {
        std::erase_if(columns, [&](const FeatureColumn& column) {
          return fold ? fold_name(column.name) != fold_name(name) : column.name != name;
        });
        if (!columns.empty()) return columns;
      }
    }
    return {};
  }

  void select(const std::vector<std::string>& features) {
    selected_.clear();
    for (const std::string& name : features) {
      const std::vector<FeatureColumn> columns = columns_named(name);
      if (columns.empty()) {
        throw InputError("the file has no feature " + excerpt(name),
                         "It has " + feature_list() + ".", rows_.location(header_line_));
      }
      if (columns.size() > 1) {
        throw InputError(fmt::format("columns {} and {} are both named {}", columns[0].column + 1,
                                     columns[1].column + 1, excerpt(name)),
                         "Rename one.", rows_.location(header_line_));
      }
      selected_.push_back(columns.front());
    }
  }

  void require_labels() {
    labels_required_ = true;
    if (layout_.label) return;
    throw InputError("the file has no labels",
                     R"(Give a file with a column named "label" or "click", Criteo's 40 columns, )"
                     "or MovieLens's ratings.",
                     rows_.location(header_line_));
  }

  bool next(Sample& sample) {
    if (!next_sample_row()) return false;
    sample.label = read_label();
    sample.dense.clear();
    for (const std::size_t column : layout_.dense) sample.dense.push_back(read_dense(column));
    sample.bags.resize(selected_.size());
    for (std::size_t i = 0; i < selected_.size(); ++i) {
      sample.bags[i].clear();
      if (const auto id = read_id(selected_[i].column)) sample.bags[i].push_back(*id);
    }
    return true;
  }

  [[nodiscard]] std::vector<std::string> warnings() const {
    const std::string file = rows_.location(0).file;
    std::vector<std::string> warnings;
    const auto warn = [&](const RowTally& rows, const std::string& what) {
      if (rows.count == 0) return;
      warnings.push_back(fmt::format("{}:{}: {} ({} {})", file, rows.first_line, what, rows.count,
                                     rows.count == 1 ? "row" : "rows"));
    };
    for (const auto& [reason, rows] : passed_over_) warn(rows, "passed over " + reason);
    warn(unlabelled_, "the label is neither 0 nor 1");
    for (std::size_t column = 0; column < id_kinds_.size(); ++column) {
      if (!id_kinds_[column].has_integers) continue;
      warn(id_kinds_[column].words,
           column_name(column) + " has text among its integers, hashed as an id");
    }
    if (rows_.separator().empty() && rows_.inner_empty_line_count() > 0) {
      warnings.push_back(fmt::format("{}: passed over {} empty lines; write an empty bag as \"\"",
                                     file, rows_.inner_empty_line_count()));
    }
    return warnings;
  }

 private:
  struct RowTally {
    std::int64_t first_line = 0;
    std::int64_t count = 0;

    void add(const TextRow& row) {
      if (count++ == 0) first_line = row.line;
    }
  };

  /// Words in a column of integers are usually not ids: NA, or the total under a table.
  struct IdKinds {
    bool has_integers = false;
    RowTally words;
  };

  void pass_over(const char* reason) { passed_over_[reason].add(row_); }

  [[nodiscard]] std::string column_name(std::size_t column) const {
    const std::string number = "column " + std::to_string(column + 1);
    return column < layout_.header.size() ? number + " (" + excerpt(layout_.header[column]) + ")"
                                          : number;
  }

  [[nodiscard]] std::string feature_list() const {
    constexpr std::size_t kMaxListed = 50;
    std::string list;
    for (std::size_t i = 0; i < std::min(layout_.features.size(), kMaxListed); ++i) {
      list += (i == 0 ? "" : ", ") + excerpt(layout_.features[i].name);
    }
    return list.empty() ? "none" : list + (layout_.features.size() > kMaxListed ? ", ..." : "");
  }

  bool next_sample_row() {
    while (rows_.next(row_)) {
      const std::size_t filled = filled_width(row_);
      if (filled == 0 && layout_.width > 1) {
        pass_over("a row of empty cells");
      } else if (repeats_header(filled)) {
        pass_over("a repeat of the header");
      } else if (filled == 1 && layout_.width > 1 && row_.cells.front().starts_with('#')) {
        pass_over("a comment");
      } else if (row_.cells.size() < layout_.width || filled > layout_.width) {
        refuse_width();
      } else {
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] bool repeats_header(std::size_t filled) const {
    const std::vector<std::string>& header = layout_.header;
    return filled > 1 && filled == header.size() &&
           std::equal(header.begin(), header.end(), row_.cells.begin());
  }

  [[noreturn]] void refuse_width() const {
    const std::size_t count = row_.cells.size();
    throw InputError(
        fmt::format("the row has {} {}, where {} are expected", count,
                    count == 1 ? "cell" : "cells", layout_.width),
        count > layout_.width
            ? "Quote any cell that holds the separator, or give the header a name for each column."
            : "Complete the row or remove it. Empty cells at its end need their separators too. If "
              "no row fits, the file is not in the data.format that was given.",
        rows_.location(row_.line));
  }

  [[noreturn]] void refuse_cell(std::size_t column, const char* fault, const char* remedy) const {
    throw InputError(
        fmt::format("{} holds {}, {}", column_name(column), excerpt(row_.cells[column]), fault),
        remedy, rows_.location(row_.line));
  }

  void refuse_grouped_digits(std::size_t column) const {
    // Semicolons go with decimal commas, and Criteo's counts have no fractions.
    const bool points_group = rows_.separator() == ";" || layout_.format == FileFormat::Criteo;
    if (!has_grouped_digits(row_.cells[column], points_group)) return;
    refuse_cell(column, "whose mark may or may not group thousands",
                "Save the numbers without thousands separators.");
  }

  [[nodiscard]] float read_dense(std::size_t column) const {
    if (is_missing_cell(row_.cells[column])) return 0;
    refuse_grouped_digits(column);
    const auto value = parse_number_cell(row_.cells[column]);
    if (!value) refuse_cell(column, "which is not a number", "Correct it, or leave it empty.");
    return static_cast<float>(std::log1p(std::max(*value, 0.0)));
  }

  [[nodiscard]] std::optional<std::int64_t> read_id(std::size_t column) {
    const std::string& cell = row_.cells[column];
    if (cell.empty()) return std::nullopt;
    if (has_lost_digits(cell)) {
      refuse_cell(column, "a number that has lost digits",
                  "Export the file again, with the ids as text.");
    }
    if (layout_.format != FileFormat::Criteo) {
      refuse_grouped_digits(column);
      const auto integer = parse_integer_cell(cell);
      if (integer) id_kinds_[column].has_integers = true;
      if (!integer && !parse_hex_cell(cell)) id_kinds_[column].words.add(row_);
      return integer ? *integer : static_cast<std::int64_t>(hash_text(cell));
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
                    "Correct the row or remove it, or read the file as csv.");
      }
      return rating >= 4 ? 1.0F : 0.0F;
    }
    const auto label = parse_label_cell(row_.cells[column]);
    // Any table may have a column named "label", so its meaning matters only to training.
    if (!label && (labels_required_ || layout_.format == FileFormat::Criteo)) {
      refuse_cell(column, "which is not a label", "Write 0 or 1, or remove the row.");
    }
    if (!label) unlabelled_.add(row_);
    return label;
  }

  RowReader rows_;
  FileLayout layout_;
  std::vector<FeatureColumn> selected_;
  std::vector<IdKinds> id_kinds_;
  RowTally unlabelled_;
  bool labels_required_ = false;
  std::int64_t header_line_ = 0;
  TextRow row_;
  std::map<std::string, RowTally> passed_over_;
};

SampleReader::SampleReader(const std::string& path, FileFormat format)
    : impl_(std::make_unique<Impl>(path, format)) {}

SampleReader::~SampleReader() = default;

FileFormat SampleReader::format() const { return impl_->layout().format; }

std::vector<std::string> SampleReader::feature_names() const {
  std::vector<std::string> names;
  for (const FeatureColumn& feature : impl_->layout().features) names.push_back(feature.name);
  return names;
}

std::int64_t SampleReader::dense_count() const { return count_of(impl_->layout().dense); }

bool SampleReader::has_labels() const { return impl_->layout().label.has_value(); }

void SampleReader::select(const std::vector<std::string>& features) { impl_->select(features); }

void SampleReader::require_labels() { impl_->require_labels(); }

bool SampleReader::next(Sample& sample) { return impl_->next(sample); }

std::vector<std::string> SampleReader::warnings() const { return impl_->warnings(); }

}  // namespace shardsim
