// NumPy's .npy arrays, and .npz archives of them. An array's first axis is the samples.
#include <arrow/buffer.h>
#include <minizip/unzip.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "shardsim/readers/cells.h"
#include "shardsim/readers/table.h"

namespace shardsim::sim::readers {
namespace {

using Archive = std::shared_ptr<void>;

Archive open_archive(const std::string& path) {
  Archive archive(unzOpen64(path.c_str()), [](void* open) { unzClose(open); });
  if (unzGoToFirstFile(archive.get()) != UNZ_OK) throw std::runtime_error("no zip directory");
  return archive;
}

/// A file, and a member's name if the file is an archive.
using Source = std::pair<std::string, std::string>;

class NumpyArray {
 public:
  explicit NumpyArray(const Source& source) : location_{escape_controls(source.first)} {
    if (source.second.empty()) {
      file_.open(source.first);
    } else {
      archive_ = open_archive(source.first);
      unzLocateFile(archive_.get(), source.second.c_str(), 1);
      unzOpenCurrentFile(archive_.get());
    }
    const std::string magic = take(8);
    const std::string size = take(magic[6] == 1 ? 2 : 4);
    if (!magic.starts_with("\x93NUMPY")) fail("no array starts here");
    const std::string header =
        take(static_cast<std::uint8_t>(size[0]) + 256 * static_cast<std::uint8_t>(size[1]));
    const auto after = [&](std::string_view key, char end) {
      const std::size_t at = header.find(key);
      const std::string rest = at == header.npos ? "" : header.substr(at + key.size());
      return rest.substr(0, rest.find(end));
    };
    const std::map<std::string, std::shared_ptr<arrow::DataType>> types = {
        {"|b1", arrow::uint8()},   {"|u1", arrow::uint8()},  {"|i1", arrow::int8()},
        {"<u2", arrow::uint16()},  {"<i2", arrow::int16()},  {"<u4", arrow::uint32()},
        {"<i4", arrow::int32()},   {"<u8", arrow::uint64()}, {"<i8", arrow::int64()},
        {"<f4", arrow::float32()}, {"<f8", arrow::float64()}};
    const std::string sizes = after("'shape': (", ')');
    const auto shape = split_at(sizes, ", ");
    row_count = shape.empty() ? -1 : parse_id(shape[0]).value_or(-1);
    width = shape.size() == 2 ? parse_id(shape[1]).value_or(0) : 1;
    const auto type = types.find(after("'descr': '", '\''));
    if (type == types.end() || row_count < 0 || shape.size() > 2 || width < 1 ||
        width > (1 << 20) || (width > 1 && after("'fortran_order': ", ',') != "False")) {
      throw InputError("this array is not rows of numbers in C order: " + excerpt(header),
                       "Save little-endian numbers on one or two axes, after np.ascontiguousarray.",
                       location_);
    }
    type_ = type->second;
    left_ = row_count;
  }

  /// Moves on by this many rows.
  void advance(std::int64_t rows) {
    bytes_ = take(rows * width * type_->byte_width());
    left_ -= rows;
    // Closing an archive's member compares its checksum.
    if (left_ == 0 &&
        (!take_some(1).empty() || (archive_ && unzCloseCurrentFile(archive_.get()) != UNZ_OK)))
      fail("its length or checksum is wrong");
  }

  /// Of those rows. Without an index on the second axis, a row is a bag.
  [[nodiscard]] Column column(std::optional<std::int64_t> index) const {
    const std::int64_t size = type_->byte_width();
    std::string own = index ? "" : bytes_;
    for (std::int64_t at = index.value_or(0) * size; index && at < count_of(bytes_);
         at += width * size)
      own.append(bytes_, at, size);
    const std::int64_t count = count_of(own) / size;
    Column values = arrow::MakeArray(
        arrow::ArrayData::Make(type_, count, {nullptr, arrow::Buffer::FromString(std::move(own))}));
    if (index || width == 1) return values;
    return checked(arrow::FixedSizeListArray::FromArrays(values, static_cast<std::int32_t>(width)));
  }

  std::int64_t row_count = 0;
  std::int64_t width = 0;

 private:
  std::string take_some(std::int64_t size) {
    std::string bytes(size, '\0');
    size = archive_ ? unzReadCurrentFile(archive_.get(), bytes.data(), size)
                    : file_.read(bytes.data(), size).gcount();
    if (size < 0) fail("it cannot be unpacked");
    bytes.resize(size);
    return bytes;
  }

  std::string take(std::int64_t size) {
    std::string bytes = take_some(size);
    if (count_of(bytes) != size) fail("it ends too soon");
    return bytes;
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw InputError("the NumPy data is cut short or damaged: " + cause,
                     "Copy or download the file again.", location_);
  }

  SourceLocation location_;
  Archive archive_;
  std::ifstream file_;
  std::string bytes_;
  std::shared_ptr<arrow::DataType> type_;
  std::int64_t left_ = 0;
};

class NumpyTable final : public Table {
 public:
  explicit NumpyTable(const DataFile& file) {
    encoding = "NumPy";
    for (const std::string& path : file.companions) add_array(path, "");
    if (LineReader(file.path).start().starts_with("\x93NUMPY")) {
      add_array(file.path, "");
      return;
    }
    const Archive archive = open_archive(file.path);
    do {
      std::array<char, 1024> name{};
      unzGetCurrentFileInfo64(archive.get(), nullptr, name.data(), name.size() - 1, nullptr, 0,
                              nullptr, 0);
      if (!std::string_view(name.data()).ends_with(".npy")) {
        throw InputError("this is a zip archive or a spreadsheet, with " + excerpt(name.data()),
                         "Unpack it, or export it as CSV.", {escape_controls(file.path)});
      }
      add_array(file.path, name.data());
    } while (unzGoToNextFile(archive.get()) == UNZ_OK);
  }

  [[nodiscard]] bool holds_text(std::size_t /*column*/) const override { return false; }

  Blocks read(const std::vector<std::size_t>& columns, Range /*rows*/) override {
    const auto arrays = std::make_shared<std::map<Source, NumpyArray>>();
    std::int64_t block_rows = kBlockRows;
    for (const std::size_t column : columns) {
      const Source& source = places_[column].source;
      block_rows =
          std::min(block_rows, (1 << 20) / arrays->try_emplace(source, source).first->second.width);
    }
    return [=, this, rows = Range()]() mutable -> std::optional<Block> {
      if (rows.end == row_count) return std::nullopt;
      rows = {rows.end, std::min(*row_count, rows.end + block_rows)};
      for (auto& [source, array] : *arrays) array.advance(rows.size());
      Block block{rows};
      for (const std::size_t column : columns)
        block.columns.push_back(arrays->at(places_[column].source).column(places_[column].index));
      return block;
    };
  }

 private:
  struct Place {
    Source source;
    std::optional<std::int64_t> index;
  };

  /// MLPerf's arrays take the names of Criteo's columns.
  void add_array(const std::string& path, const std::string& member) {
    const NumpyArray array({path, member});
    if (row_count.value_or(array.row_count) != array.row_count) {
      throw InputError("the arrays have " + std::to_string(*row_count) + " and " +
                           std::to_string(array.row_count) + " rows",
                       "Give each a row for each sample.", {escape_controls(path)});
    }
    row_count = array.row_count;
    std::string name = std::filesystem::path(member.empty() ? path : member).stem();
    if (name.ends_with("label") || name.ends_with("labels")) name = member.empty() ? "label" : name;
    if (parse_id(name)) name = "cat_" + name;
    const bool is_matrix = name.ends_with("dense") || name.ends_with("sparse");
    for (std::int64_t i = 0; i < (is_matrix ? array.width : 1); ++i) {
      const bool is_dense = name.ends_with("dense");
      if (is_dense) dense.push_back(header.size());
      header.push_back(is_matrix ? (is_dense ? "int_" : "cat_") + std::to_string(i) : name);
      places_.push_back({{path, member}, is_matrix ? std::optional(i) : std::nullopt});
    }
  }

  std::vector<Place> places_;
};

}  // namespace

std::unique_ptr<Table> open_numpy(const DataFile& file) {
  return std::make_unique<NumpyTable>(file);
}

}  // namespace shardsim::sim::readers
