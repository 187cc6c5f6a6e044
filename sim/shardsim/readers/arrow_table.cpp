// Parquet and Arrow IPC.
#include <arrow/io/interfaces.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <filesystem>
#include <set>

#include "shardsim/core/hash.h"
#include "shardsim/readers/coded_column.h"
#include "shardsim/readers/sample_reader.h"
#include "shardsim/readers/table.h"

namespace shardsim::sim {
namespace readers {
namespace {

using Batch = std::shared_ptr<arrow::RecordBatch>;

[[noreturn]] void refuse_joined_files(const SourceLocation& location) {
  throw InputError("this is several files joined into one, which their format does not allow",
                   "Give the files themselves, or their folder.", {location.file});
}

/// Joined files of one size would read as the first alone, since the last one's footer fits it.
void require_one_file(arrow::io::RandomAccessFile& file, const std::string& magic,
                      const SourceLocation& location) {
  const std::int64_t size = checked(file.GetSize());
  for (std::int64_t count = 2; count <= 1024 && size / count >= count_of(magic); ++count) {
    if (size % count != 0) continue;
    const auto seam = checked(file.ReadAt(size / count - count_of(magic), 2 * count_of(magic)));
    if (seam->ToString() == magic + magic) refuse_joined_files(location);
  }
}

/// Each field of a struct is a column, as in JSON.
class ArrowTable : public Table {
 public:
  [[nodiscard]] bool holds_text(std::size_t column) const final {
    return !arrow::is_numeric(fields_[column].item->id());
  }

 protected:
  struct Field {
    std::vector<arrow::FieldRef> path;
    std::shared_ptr<arrow::DataType> item;  ///< The type inside any lists.
    int root;                               ///< The place of the outermost field.
  };

  void add_columns(const arrow::FieldVector& fields, const Field& parent = {},
                   const std::string& prefix = "") {
    for (int i = 0; i < count_of(fields); ++i) {
      Field field{parent.path, fields[i]->type(), parent.path.empty() ? i : parent.root};
      field.path.emplace_back(fields[i]->name());
      if (field.item->id() == arrow::Type::STRUCT) {
        add_columns(field.item->fields(), field, prefix + fields[i]->name() + ".");
        continue;
      }
      while (field.item->num_fields() == 1 && field.item->id() != arrow::Type::STRUCT)
        field.item = field.item->field(0)->type();
      header.push_back(prefix + fields[i]->name());
      fields_.push_back(std::move(field));
    }
  }

  [[nodiscard]] Column column_of(const arrow::RecordBatch& batch, std::size_t column) const {
    return checked(arrow::FieldRef(fields_[column].path).GetOneFlattened(batch, pool()));
  }

  std::vector<Field> fields_;
};

class ParquetTable final : public ArrowTable {
 public:
  explicit ParquetTable(LineReader& file) {
    encoding = "Parquet";
    parquet::ReaderProperties pages(pool());
    pages.set_page_checksum_verification(true);
    // Otherwise memory grows with the row groups.
    pages.enable_buffered_stream();
    parquet::ArrowReaderProperties batches;
    batches.set_pre_buffer(false);
    batches.set_batch_size(kBlockRows);
    parquet::arrow::FileReaderBuilder builder;
    const auto bytes = file.whole_file();
    require_one_file(*bytes, "PAR1", file.location());
    check(builder.Open(bytes, pages));
    reader_ = checked(builder.memory_pool(pool())->properties(batches)->Build());
    std::shared_ptr<arrow::Schema> schema;
    check(reader_->GetSchema(&schema));
    add_columns(schema->fields());
    row_count = 0;
    for (int i = 0; i < footer()->num_row_groups(); ++i)
      *row_count += footer()->RowGroup(i)->num_rows();
    if (row_count != footer()->num_rows()) throw std::runtime_error("the row groups do not add up");
  }

  [[nodiscard]] std::shared_ptr<parquet::FileMetaData> footer() const {
    return reader_->parquet_reader()->metadata();
  }

  Blocks read(const std::vector<std::size_t>& columns, Range rows) override {
    return [=, this, next = 0, group = Range(), blocks = Blocks()]() mutable {
      std::optional<Block> block;
      while (!(blocks && (block = blocks())) && next < footer()->num_row_groups()) {
        group = {group.end, group.end + footer()->RowGroup(next++)->num_rows()};
        const bool is_wanted = group.end > rows.begin && group.begin < rows.end;
        blocks = is_wanted ? read_group(next - 1, group, columns) : nullptr;
      }
      return block;
    };
  }

 private:
  using Coded = std::function<Column(std::int64_t)>;

  Blocks read_group(int group, Range rows, const std::vector<std::size_t>& columns) {
    std::vector<Coded> coded;
    std::set<int> leaves;
    for (const std::size_t column : columns) {
      const parquet::SchemaDescriptor& schema = *footer()->schema();
      std::vector<int> own;
      for (int i = 0; i < schema.num_columns(); ++i) {
        if (schema.GetColumnRoot(i) == schema.group_node()->field(fields_[column].root).get())
          own.push_back(i);
      }
      const bool may_be_coded = keeps_codes && own.size() == 1;
      coded.push_back(may_be_coded ? read_codes(group, own[0], fields_[column].item) : nullptr);
      if (!coded.back()) leaves.insert(own.begin(), own.end());
    }
    const std::shared_ptr batches =
        checked(reader_->GetRecordBatchReader({group}, {leaves.begin(), leaves.end()}));
    return [=, this]() mutable -> std::optional<Block> {
      const Batch batch = checked(batches->Next());
      if (!batch && rows.size() > 0) throw std::runtime_error("rows are missing");
      if (!batch) return std::nullopt;
      Block block{.rows = {rows.begin, rows.begin + batch->num_rows()}};
      rows.begin = block.rows.end;
      for (std::size_t i = 0; i < columns.size(); ++i)
        block.columns.push_back(coded[i] ? coded[i](batch->num_rows())
                                         : column_of(*batch, columns[i]));
      return block;
    };
  }

  /// Null unless the chunk holds integers, and all its pages use the dictionary.
  Coded read_codes(int group, int leaf, const std::shared_ptr<arrow::DataType>& type) {
    if (!arrow::is_integer(type->id())) return nullptr;
    const auto chunk = reader_->parquet_reader()->RowGroup(group)->ColumnWithExposeEncoding(
        leaf, parquet::ExposedEncoding::DICTIONARY);
    if (chunk->GetExposedEncoding() != parquet::ExposedEncoding::DICTIONARY) return nullptr;
    if (chunk->type() == parquet::Type::INT64 && type->bit_width() == 64)
      return CodedColumn<parquet::Int64Reader>(chunk, type);
    if (chunk->type() == parquet::Type::INT32 && type->bit_width() == 32)
      return CodedColumn<parquet::Int32Reader>(chunk, type);
    return nullptr;
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
};

class IpcTable final : public ArrowTable {
 public:
  explicit IpcTable(LineReader& file)
      : is_stream_(!file.start().starts_with("ARROW1")), file_(file.whole_file()) {
    encoding = "Arrow IPC";
    if (!is_stream_) require_one_file(*file_, "ARROW1", file.location());
    // Arrow takes the end of the bytes for the end of a stream.
    const std::string end_of_stream("\xFF\xFF\xFF\xFF\0\0\0\0", 8);
    if (is_stream_ &&
        checked(file_->ReadAt(checked(file_->GetSize()) - 8, 8))->ToString() != end_of_stream) {
      throw std::runtime_error("the stream was never ended");
    }
    open({});
    add_columns(schema_->fields());
  }

  Blocks read(const std::vector<std::size_t>& columns, Range /*rows*/) override {
    std::set<int> roots;
    for (const std::size_t column : columns) roots.insert(fields_[column].root);
    return [=, this, next = open({roots.begin(), roots.end()}),
            row = std::int64_t{0}]() mutable -> std::optional<Block> {
      const Batch batch = next();
      if (!batch) return std::nullopt;
      check(batch->ValidateFull());
      Block block{.rows = {row, row + batch->num_rows()}};
      row = block.rows.end;
      for (const std::size_t column : columns) block.columns.push_back(column_of(*batch, column));
      return block;
    };
  }

 private:
  std::function<Batch()> open(const std::vector<int>& fields) {
    const arrow::ipc::IpcReadOptions options{
        .memory_pool = pool(), .included_fields = fields, .use_threads = false};
    if (is_stream_) {
      check(file_->Seek(0));
      const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(file_, options));
      if (!schema_) schema_ = reader->schema();
      return [reader, this] {
        Batch batch = checked(reader->Next());
        if (!batch && checked(file_->Tell()) < checked(file_->GetSize()))
          refuse_joined_files(location);
        return batch;
      };
    }
    const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file_, options));
    if (!schema_) schema_ = reader->schema();
    return [reader, i = 0]() mutable {
      return i < reader->num_record_batches() ? checked(reader->ReadRecordBatch(i++)) : nullptr;
    };
  }

  bool is_stream_;
  std::shared_ptr<arrow::io::RandomAccessFile> file_;
  std::shared_ptr<arrow::Schema> schema_;
};

}  // namespace

std::unique_ptr<Table> open_parquet(LineReader& file) {
  return std::make_unique<ParquetTable>(file);
}
std::unique_ptr<Table> open_ipc(LineReader& file) { return std::make_unique<IpcTable>(file); }

}  // namespace readers

std::optional<ParquetFooter> read_parquet_footer(const std::string& path) {
  std::error_code absent;
  if (path == kStandardInput || !std::filesystem::is_regular_file(path, absent))
    return std::nullopt;
  LineReader file(path);
  if (!file.start().starts_with(readers::kParquetMagic)) return std::nullopt;
  return readers::guarded(file.location(), "Parquet", [&] {
    const auto footer = readers::ParquetTable(file).footer();
    return ParquetFooter{footer->num_rows(), hash_text(footer->SerializeToString())};
  });
}

}  // namespace shardsim::sim
