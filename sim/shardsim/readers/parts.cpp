#include "shardsim/readers/parts.h"

#include <arrow/array/util.h>
#include <arrow/scalar.h>
#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace shardsim::sim::readers {
namespace {

/// A file is known by its first bytes, whatever its name.
std::unique_ptr<Table> open_table(const DataFile& file, FileFormat format, const Table* first,
                                  LineTallies& skipped) {
  LineReader bytes(file.path);
  const SourceLocation location = bytes.location();
  const std::string_view start = bytes.start();
  std::unique_ptr<Table> table;
  if (start.starts_with(kParquetMagic)) {
    table = guarded(location, "Parquet", [&] { return open_parquet(bytes); });
  } else if (start.starts_with("ARROW1") || start.starts_with("\xFF\xFF\xFF\xFF")) {
    table = guarded(location, "Arrow IPC", [&] { return open_ipc(bytes); });
  } else if (start.starts_with("\x93NUMPY") || start.starts_with("PK\x03\x04")) {
    table = guarded(location, "NumPy or zip", [&] { return open_numpy(file); });
  } else if (format != FileFormat::JsonLines && !starts_as_json(start)) {
    return open_delimited(std::move(bytes), skipped);
  } else if (format == FileFormat::Csv) {
    throw InputError("the file is JSON, not CSV", "Leave out the format, or give jsonl.", location);
  } else {
    return open_json(std::move(bytes), first, skipped);
  }
  table->location = location;
  return table;
}

}  // namespace

Parts::Parts(std::vector<DataFile> all_files, FileFormat format, const ColumnOptions& options)
    : files(std::move(all_files)),
      first(open_first_file(format)),
      layout(*first, files[file_index], format, options),
      format_(format) {}

// A part without rows, as Spark's first often is, says nothing of what the columns hold.
std::unique_ptr<Table> Parts::open_first_file(FileFormat format) {
  for (;; ++file_index) {
    std::unique_ptr<Table> table = open_table(files.at(file_index), format, nullptr, tallies);
    const auto has_rows = [&] {
      return table->row_count ? *table->row_count > 0
                              : table->header.empty() || !table->preview(0).empty();
    };
    if (file_index + 1 == files.size() || guarded(table->location, table->encoding, has_rows))
      return table;
  }
}

std::optional<std::size_t> Parts::place_of(std::size_t column) const {
  const Layout::Names& names = layout.columns[column];
  const Cells& header = current->header;
  if (column < header.size() && header[column] == names.header) return column;
  auto found = names.header.empty() ? header.end() : std::ranges::find(header, names.header);
  for (const std::string& name : {names.header, names.shown()}) {
    if (found == header.end() && !name.empty())
      found = std::ranges::find(header, folded_header(name), folded_header);
  }
  return found == header.end() ? std::nullopt : std::optional<std::size_t>(found - header.begin());
}

Cells Parts::preview(std::size_t column, bool numbers_too) const {
  const auto place = place_of(column);
  if (!place) {
    Cells values;
    for (const DataFile& file : files) {
      for (const auto& [name, value] : file.partitions) {
        if (name == layout.columns[column].header) values.push_back(value);
      }
    }
    return values;
  }
  if (!(numbers_too || current->holds_text(*place))) return {};
  return guarded(current->location, current->encoding, [&] { return current->preview(*place); });
}

void Parts::open_next_file() {
  if (std::exchange(has_started_, true)) {
    later_ = open_table(files[++file_index], format_, first.get(), tallies);
    current = later_.get();
    if (!current->has_header && !first->is_delimited) {
      throw InputError("the file has no header, unlike the first", "Add one.", current->location);
    }
    if (!current->has_header) current->header = first->header;
  }
  current->refuses_new_columns = refuses_new_columns;
  current->keeps_codes = keeps_codes;
  if (current == first.get()) return;
  std::vector<bool> is_known(current->header.size());
  for (std::size_t column = 0; column < layout.columns.size(); ++column) {
    if (const auto place = place_of(column)) is_known[*place] = true;
  }
  for (std::size_t i = 0; i < is_known.size(); ++i) {
    const bool is_wanted =
        refuses_new_columns ||
        std::ranges::count(absent_columns, folded_header(current->header[i])) > 0;
    if (!is_wanted || is_known[i] || is_row_number(current->header[i])) continue;
    throw InputError(
        "the file has a column " + excerpt(current->header[i]) + ", which the first file lacks",
        refuses_new_columns
            ? "Give all files the same columns, or name those to read with --feature."
            : "Give all files the same columns.",
        current->location);
  }
}

void Parts::start_reading(const std::vector<std::size_t>& columns) {
  const auto& partitions = files[file_index].partitions;
  std::vector<std::size_t> places;
  sources_.clear();
  for (const std::size_t column : columns) {
    const auto partition = std::ranges::find(partitions, layout.columns[column].header,
                                             [](auto& pair) { return pair.first; });
    if (const auto place = place_of(column)) {
      if (sources_.emplace(column, places.size()).second) places.push_back(*place);
    } else if (partition != partitions.end()) {
      sources_[column] = partition->second;
    } else {
      throw InputError("the file has no column " + excerpt(layout.columns[column].shown()) +
                           ", which the first file has",
                       "Give all files the same columns, or keep other files out of the folder.",
                       current->location);
    }
  }
  const Range own{rows.begin - first_row_, rows.end - first_row_};
  blocks_ =
      guarded(current->location, current->encoding, [&] { return current->read(places, own); });
}

bool Parts::next_block(const std::function<std::vector<std::size_t>()>& choose_columns) {
  while (first_row_ + block_.rows.end < rows.end &&
         (blocks_ || !has_started_ || file_index + 1 < files.size())) {
    if (!blocks_) {
      open_next_file();
      start_reading(choose_columns());
    }
    std::optional<Block> block = guarded(current->location, current->encoding, blocks_);
    if (!block) {
      first_row_ += current->row_count.value_or(block_.rows.end);
      blocks_ = nullptr;
    }
    block_ = std::move(block).value_or(Block());
    taken_ = {std::max(rows.begin - first_row_, block_.rows.begin),
              std::min(rows.end - first_row_, block_.rows.end)};
    if (taken_.size() > 0) return true;
  }
  return false;
}

Column Parts::cells_of(std::size_t column) const {
  const auto& source = sources_.at(column);
  if (const auto* const constant = std::get_if<std::string>(&source)) {
    return checked(arrow::MakeArrayFromScalar(arrow::StringScalar(*constant), size(), pool()));
  }
  return block_.columns[std::get<std::size_t>(source)]->Slice(taken_.begin - block_.rows.begin,
                                                              size());
}

SourceLocation Parts::location_of(std::int64_t row) const {
  row += taken_.begin;
  return {current->location.file,
          block_.lines.empty() ? row + 1 : block_.lines[row - block_.rows.begin]};
}

std::string Parts::described(std::size_t column) const {
  const std::string& name = layout.columns[column].header;
  if (!current->is_delimited)
    return (current->is_text ? "the key " : "the column ") + excerpt(name);
  return fmt::format("column {}{}", place_of(column).value_or(column) + 1,
                     name.empty() ? "" : " (" + excerpt(name) + ")");
}

}  // namespace shardsim::sim::readers
