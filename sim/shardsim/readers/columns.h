#pragma once

#include "shardsim/readers/sample_reader.h"
#include "shardsim/readers/table.h"

// Turns a column of any type into ids or numbers.
namespace shardsim::sim::readers {

/// A cell that cannot be read for certain. The catcher knows the column and the line.
struct CellError {
  std::int64_t row = 0;
  std::string fault;
  std::string remedy;
};

/// A cell as delimited text would spell it.
[[nodiscard]] std::string text_of_cell(const Column& column, std::int64_t row);

/// The numbers of each row, with NaN for a null.
struct Numbers {
  std::vector<std::int64_t> offsets;
  std::vector<double> values;
};

/// With `bags`, the numbers are those bags' weights, and so may be joined as their ids are.
[[nodiscard]] Numbers read_numbers(const Column& column, bool points_group_digits,
                                   const BagColumn* bags = nullptr);

/// Reads the bags of one feature, and remembers enough to read all its cells alike.
class BagReader {
 public:
  /// Learns from the first cells what joins the ids, unless `separator` says so.
  BagReader(const Cells& preview, std::string separator, bool is_text);

  void read(const Column& ids, const Column& weights, BagColumn& bags);
  /// Fills in how the cells were read.
  void describe(FeatureSummary& summary) const;

  /// Criteo's ids are numbers, in a base that each file shows.
  std::optional<int> base;
  bool points_group_digits = false;
  bool keeps_codes = false;
  /// The rows of the last block whose text is among integers, and so may be no id.
  std::vector<std::int64_t> doubtful_rows;

 private:
  bool take_codes(const arrow::Array& values);
  void add_cell(std::string_view cell);
  void add_text(std::string_view text);
  void add_real(double value, double exact_limit);
  void add_null();
  void add_weights(const Column& column);

  std::string separator_;
  bool is_text_;
  bool holds_words_;
  bool is_undecided_;  // The first rows had no value, so they could not tell whether it does.
  bool has_missing_words_ = false;
  bool has_integers_ = false;
  bool has_text_ = false;
  bool has_decimal_commas_ = false;
  std::string joined_by_;
  std::optional<std::size_t> number_count_;  // In each cell without letters; 0 in an integer.
  BagColumn* bags_ = nullptr;
  std::vector<std::int64_t> nulls_;  // Places in `bags_->ids`.
  bool is_doubtful_ = false;
  std::shared_ptr<arrow::ArrayData> dictionary_source_;
  std::shared_ptr<const std::vector<std::int64_t>> dictionary_;
};

}  // namespace shardsim::sim::readers
