#include "shardsim/checkpoint/pretrained.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "shardsim/checkpoint/checkpoint_reader.h"
#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/checkpoint/matrix_header.h"
#include "shardsim/checkpoint/shared_outcome.h"
#include "shardsim/core/half.h"
#include "shardsim/os/format_error.h"

namespace shardsim {
namespace {

template <typename Number>
Number number_at(const char* bytes, bool big_endian) {
  std::array<char, sizeof(Number)> copy{};
  std::memcpy(copy.data(), bytes, copy.size());
  if (big_endian) std::ranges::reverse(copy);
  return std::bit_cast<Number>(copy);
}

double element_at(const io::MatrixHeader& matrix, const char* bytes) {
  if (matrix.type == io::FloatType::Fp32) return number_at<float>(bytes, matrix.big_endian);
  if (matrix.type == io::FloatType::Fp64) return number_at<double>(bytes, matrix.big_endian);
  const auto half = number_at<std::uint16_t>(bytes, matrix.big_endian);
  return matrix.type == io::FloatType::Fp16 ? from_fp16(half) : from_bf16(half);
}

/// One rank's view of the file that a table starts from.
class PretrainedFile {
 public:
  PretrainedFile(const WeightsSource& source, const TableConfig& table, Rank rank)
      : source_(source), table_(table), rank_(rank), file_(source.files->open(source.path)) {
    if (!file_)
      throw refusal("there is no such file", "Every rank must see the file at this path.");
    try {
      matrix_ = io::read_matrix_header(*file_, source.tensor);
    } catch (const io::FormatError& error) {
      throw refusal(
          error.what(),
          "Give a whole file with a matrix of floats, from numpy.save or safetensors, and "
          "name the tensor if it has several.");
    }
    if (matrix_.row_count != table.num_embeddings || matrix_.column_count != table.embedding_dim) {
      throw refusal(
          fmt::format("its matrix is {} x {}, and the table is {} x {}", matrix_.row_count,
                      matrix_.column_count, table.num_embeddings, table.embedding_dim),
          "Make the matrix num_embeddings x embedding_dim.");
    }
  }

  /// Row-major, whatever the file's order. No byte outside the rectangle is read.
  std::vector<float> read(Range rows, Range columns) {
    const bool by_column = matrix_.column_major;
    const Range lines = by_column ? columns : rows;
    const Range part = by_column ? rows : columns;
    const std::int64_t line_size = by_column ? matrix_.row_count : matrix_.column_count;
    const std::int64_t element_bytes = matrix_.element_bytes();
    const std::int64_t lines_per_read = part.size() == line_size ? lines.size() : 1;
    bytes_.resize(lines.size() * part.size() * element_bytes);
    for (std::int64_t line = 0; line < lines.size(); line += lines_per_read) {
      const std::int64_t first = (lines.begin + line) * line_size + part.begin;
      const std::span<char> room = std::span(bytes_).subspan(
          line * part.size() * element_bytes, lines_per_read * part.size() * element_bytes);
      if (!file_->read(matrix_.offset + first * element_bytes, room)) {
        throw refusal("it was cut short while it was read", "Let whatever writes it finish first.");
      }
    }

    std::vector<float> values(rows.size() * columns.size());
    for (std::int64_t row = 0; row < rows.size(); ++row) {
      for (std::int64_t column = 0; column < columns.size(); ++column) {
        const std::int64_t place = row * columns.size() + column;
        const std::int64_t stored = by_column ? column * rows.size() + row : place;
        const double value = element_at(matrix_, &bytes_[stored * element_bytes]);
        if (!fits(value)) throw unfit(value, rows.begin + row, columns.begin + column);
        values[place] = static_cast<float>(value);
      }
    }
    return values;
  }

 private:
  [[nodiscard]] bool fits(double value) const {
    const bool fp16 = table_.data_type == Precision::Fp16;
    return std::abs(value) <= (fp16 ? kMaxFp16 : std::numeric_limits<float>::max());
  }

  [[nodiscard]] InputError unfit(double value, std::int64_t row, std::int64_t column) const {
    return refusal(fmt::format("row {}, column {} is {}", row, column, value),
                   table_.data_type == Precision::Fp16
                       ? "An fp16 table takes finite values up to 65504."
                       : "An fp32 table takes finite values up to 3.4e38.");
  }

  [[nodiscard]] InputError refusal(const std::string& cause, std::string remedy) const {
    return {fmt::format("{}: rank {} cannot start table {:?} from it: {}", source_.path, rank_,
                        table_.name, cause),
            std::move(remedy)};
  }

  const WeightsSource& source_;
  const TableConfig& table_;
  Rank rank_;
  std::unique_ptr<FileReader> file_;
  io::MatrixHeader matrix_;
  std::vector<char> bytes_;
};

void fill_from(PretrainedFile& file, const Shard& geometry, TableShard& shard) {
  const std::int64_t first_row = geometry.rows.begin;
  const io::RowList local{{0, geometry.rows.size()}};
  local.for_each_chunk(geometry.columns.size(), [&](const std::vector<std::int64_t>& rows) {
    const Range global{first_row + rows.front(), first_row + rows.back() + 1};
    shard.write(
        {.rows = rows,
         .weights = file.read(global, geometry.columns),
         .momentum1 = std::vector<float>(global.size() * shard.store().momentum1_width()),
         .exp_avg_sq = std::vector<float>(global.size() * shard.store().exp_avg_sq_width())});
  });
}

void visit_pretrained(Stream& stream, Communicator& world, const WeightsSource& source,
                      const ShardedEmbeddings& embeddings, std::int32_t table, bool loads) {
  const TableConfig& config = embeddings.config().tables[table];
  if (config.managed_collision && config.managed_collision->kind != CollisionKind::Hash) {
    throw InputError(
        fmt::format("{}: table {:?} has managed collision, and the file cannot say which id owns "
                    "which row",
                    source.path, config.name),
        "Start it from a checkpoint, which has the ids too.");
  }
  TableShards shards = embeddings.held_shards();
  std::erase_if(shards, [&](const auto& shard) {
    return shard->table() != table || shard->store().row_count() == 0;
  });
  const auto action = [source, config, shards, loads, rank = world.rank(),
                       geometry = embeddings.plan().tables[table].shards] {
    if (shards.empty()) return;
    PretrainedFile file(source, config, rank);
    if (!loads) return;
    for (const auto& shard : shards) fill_from(file, geometry[shard->shard()], *shard);
  };
  try {
    io::run_on_all_ranks(stream, world, loads ? "read weights" : "check weights",
                         regions_of(shards), action);
  } catch (const CheckpointError& error) {
    throw InputError(error.cause(), error.remedy());
  }
}

}  // namespace

void check_pretrained(Stream& stream, Communicator& world, const WeightsSource& source,
                      const ShardedEmbeddings& embeddings, std::int32_t table) {
  visit_pretrained(stream, world, source, embeddings, table, false);
}

void load_pretrained(Stream& stream, Communicator& world, const WeightsSource& source,
                     ShardedEmbeddings& embeddings, std::int32_t table) {
  visit_pretrained(stream, world, source, embeddings, table, true);
}

}  // namespace shardsim
