// Parquet and Arrow IPC.
#include <arrow/io/interfaces.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/core/hash.h"
#include "shardsim/readers/cells.h"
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
  [[nodiscard]] bool holds_text(std::size_t column) const final { return holds_text_[column]; }

 protected:
  void add_columns(const arrow::FieldVector& fields, const Cells& parents = {}) {
    for (const auto& field : fields) {
      Cells path = parents;
      path.push_back(field->name());
      const arrow::DataType* type = field->type().get();
      if (type->id() == arrow::Type::STRUCT) {
        add_columns(type->fields(), path);
        continue;
      }
      while (type->num_fields() == 1) type = type->field(0)->type().get();
      holds_text_.push_back(!arrow::is_numeric(type->id()));
      header.push_back(joined(path, "."));
      paths_.push_back(std::move(path));
    }
  }

  [[nodiscard]] bool is_within(const std::vector<std::size_t>& columns,
                               const std::string& field) const {
    return std::ranges::any_of(columns, [&](std::size_t i) { return paths_[i][0] == field; });
  }

  /// `next` gives null after the last batch.
  Blocks blocks_of(const std::function<Batch()>& next, const std::vector<std::size_t>& columns,
                   Range rows) const {
    return [=, this, row = rows.begin]() mutable -> std::optional<Block> {
      const Batch batch = next();
      if (!batch && row < rows.end) throw std::runtime_error("rows are missing");
      if (!batch) return std::nullopt;
      Block block{.rows = {row, row + batch->num_rows()}};
      row = block.rows.end;
      for (const std::size_t column : columns) {
        const arrow::FieldRef field(
            std::vector<arrow::FieldRef>(paths_[column].begin(), paths_[column].end()));
        block.columns.push_back(checked(field.GetOneFlattened(*batch, pool())));
      }
      return block;
    };
  }

 private:
  std::vector<Cells> paths_;
  std::vector<bool> holds_text_;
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
    row_count = footer()->num_rows();
  }

  [[nodiscard]] std::shared_ptr<parquet::FileMetaData> footer() const {
    return reader_->parquet_reader()->metadata();
  }

  Blocks read(const std::vector<std::size_t>& columns, Range rows) override {
    std::vector<int> leaves;
    for (int i = 0; i < footer()->num_columns(); ++i) {
      if (is_within(columns, footer()->schema()->GetColumnRoot(i)->name())) leaves.push_back(i);
    }
    std::vector<int> groups;
    Range covered;
    Range group;
    for (int i = 0; i < footer()->num_row_groups(); ++i) {
      group = {group.end, group.end + footer()->RowGroup(i)->num_rows()};
      if (group.end <= rows.begin || group.begin >= rows.end) continue;
      covered = {groups.empty() ? group.begin : covered.begin, group.end};
      groups.push_back(i);
    }
    if (group.end != row_count) throw std::runtime_error("the row groups do not add up");
    const std::shared_ptr batches = checked(reader_->GetRecordBatchReader(groups, leaves));
    return blocks_of([batches] { return checked(batches->Next()); }, columns, covered);
  }

 private:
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
    std::vector<int> fields;
    for (int i = 0; i < schema_->num_fields(); ++i) {
      if (is_within(columns, schema_->field(i)->name())) fields.push_back(i);
    }
    return blocks_of(
        [next = open(fields)] {
          Batch batch = next();
          if (batch) check(batch->ValidateFull());
          return batch;
        },
        columns, {});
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
