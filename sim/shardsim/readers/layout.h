#pragma once

#include "shardsim/readers/sample_reader.h"
#include "shardsim/readers/table.h"

namespace shardsim::sim::readers {

/// What the columns mean: as in Criteo, as in MovieLens, or each a feature of its name.
class Layout {
 public:
  /// Names the table's columns if it has no header. Throws InputError if they do not fit `format`.
  Layout(Table& table, const DataFile& file, FileFormat wanted, const ColumnOptions& options);

  /// Throws InputError if several columns have the name.
  [[nodiscard]] std::optional<std::size_t> find(const std::string& name);
  /// The same, but there must be one. The message calls it a `noun`.
  [[nodiscard]] std::size_t require(const std::string& name, const char* noun = "column");
  [[nodiscard]] std::optional<std::size_t> weights_of(std::size_t column) const;
  [[nodiscard]] std::vector<std::size_t> features() const;

  struct Names {
    std::string header;
    Cells others;  ///< The first is the one to show.
    [[nodiscard]] const std::string& shown() const { return others.empty() ? header : others[0]; }
  };

  FileFormat format = FileFormat::Csv;
  std::vector<Names> columns;  ///< The table's, and among them those of Hive's folders.
  std::optional<std::size_t> label;
  std::optional<std::size_t> rating;  ///< MovieLens's.
  std::vector<std::size_t> dense;
  std::vector<std::size_t> criteo_ids;
  bool has_counts = false;  ///< Criteo's dense values, unless they have been scaled already.
  std::string doubt;        ///< A warning about the guess, or empty.

 private:
  [[nodiscard]] std::optional<std::size_t> first_named(
      std::initializer_list<std::string> names) const;
  bool take_as_criteo(bool insist);
  bool take_as_movielens(bool insist);

  Table& table_;
  std::vector<std::size_t> usual_features_;  ///< Of a known format, in its order.
  std::size_t known_count_ = 0;
};

/// A name without its case and spacing, NumPy's comment mark, or RecBole's type as in "user:token".
[[nodiscard]] std::string folded_header(std::string_view name);

/// pandas saves its row numbers under no name, or under one of its own.
[[nodiscard]] inline bool is_row_number(const std::string& name) {
  return name.empty() || name.starts_with("__index_level_");
}

}  // namespace shardsim::sim::readers
