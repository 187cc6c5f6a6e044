#pragma once

#include <parquet/column_reader.h>

#include "shardsim/readers/table.h"

namespace shardsim::sim::readers {

/// One row group's chunk of a Parquet column of integers, as the file holds it: a dictionary, and a
/// code for each id. Arrow's own reader keeps the codes only for text, and counting codes is
/// several times as quick as counting ids.
template <typename Reader>
class CodedColumn {
 public:
  CodedColumn(const std::shared_ptr<parquet::ColumnReader>& chunk,
              std::shared_ptr<arrow::DataType> type)
      : chunk_(std::static_pointer_cast<Reader>(chunk)), type_(std::move(type)) {}

  /// The next rows, each a flat list without its nulls, or else each one id.
  Column operator()(std::int64_t row_count) {
    const bool has_lists = chunk_->descr()->max_repetition_level() > 0;
    std::vector<std::int32_t> offsets(row_count + 1);
    for (bool has_more = !has_lists; has_more && level_count_ < row_count;)
      has_more = read_levels(row_count - level_count_);
    const bool has_one_id_each = !has_lists && code_count_ == row_count;
    std::int64_t rows = has_one_id_each ? row_count : 0;
    std::int64_t level = rows;
    auto size = static_cast<std::int32_t>(rows);
    const std::int16_t present = chunk_->descr()->max_definition_level();
    // Only the start of the next list shows that one has ended, so some levels are left over.
    while (level < level_count_ || (has_lists && read_levels(kBlockRows))) {
      if (rows == row_count && repeats_[level] == 0) break;
      // These levels cannot start too many rows. They take no branch, because bags of varying
      // length would mispredict it.
      const std::int64_t end =
          std::min(level_count_, level + std::max<std::int64_t>(row_count - rows, 1));
#pragma GCC unroll 4
      for (; level < end; ++level) {
        offsets[rows] = size;
        rows += repeats_[level] == 0 ? 1 : 0;
        size += definitions_[level] == present ? 1 : 0;
      }
    }
    if (rows < row_count || offsets[0] != 0) throw std::runtime_error("rows are missing");
    offsets[row_count] = size;
    Column ids = std::make_shared<arrow::DictionaryArray>(
        arrow::dictionary(arrow::int32(), dictionary_->type()), take_codes(size), dictionary_);
    for (auto* levels : {&repeats_, &definitions_})
      std::copy(levels->begin() + level, levels->begin() + level_count_, levels->begin());
    level_count_ -= level;
    if (has_one_id_each) return ids;
    return std::make_shared<arrow::ListArray>(arrow::list(ids->type()), row_count,
                                              arrow::Buffer::FromVector(std::move(offsets)), ids);
  }

 private:
  bool read_levels(std::int64_t most) {
    if (count_of(codes_) < level_count_ + most + kGroup) {
      codes_.resize(level_count_ + most + kGroup);
      repeats_.resize(codes_.size());
      definitions_.resize(codes_.size());
    }
    const typename Reader::T* ids = nullptr;
    std::int32_t id_count = 0;
    std::int64_t count = 0;
    const std::int64_t levels =
        chunk_->ReadBatchWithDictionary(most, &definitions_[level_count_], &repeats_[level_count_],
                                        &codes_[code_count_], &count, &ids, &id_count);
    if (!dictionary_) {
      dictionary_ = arrow::MakeArray(arrow::ArrayData::Make(
          type_, id_count, {nullptr, arrow::Buffer::FromVector(std::vector(ids, ids + id_count))}));
    }
    level_count_ += levels;
    code_count_ += count;
    return levels > 0;
  }

  /// Parquet leaves the codes unchecked.
  Column take_codes(std::int32_t count) {
    if (count > code_count_) throw std::runtime_error("codes are missing");
    const auto last = static_cast<std::uint32_t>(dictionary_->length() - 1);
    std::uint32_t margins = 0;
    // Groups of a fixed length are vectorised. The last ends in other codes of the chunk, or in 0.
    for (std::int64_t first = 0; first < count; first += kGroup) {
      for (std::int64_t i = 0; i < kGroup; ++i)
        margins |= codes_[first + i] | (last - codes_[first + i]);
    }
    if (margins > INT32_MAX) throw std::runtime_error("a code is beyond its dictionary");
    std::vector<std::int32_t> taken(codes_.begin(), codes_.begin() + count);
    std::copy(codes_.begin() + count, codes_.begin() + code_count_, codes_.begin());
    code_count_ -= count;
    return std::make_shared<arrow::Int32Array>(count, arrow::Buffer::FromVector(std::move(taken)));
  }

  static constexpr std::int64_t kGroup = 64;

  std::shared_ptr<Reader> chunk_;
  std::shared_ptr<arrow::DataType> type_;
  Column dictionary_;
  // Parquet's levels, which stay 0 in a column that has none. A row starts where repeats are 0.
  std::vector<std::int16_t> definitions_;
  std::vector<std::int16_t> repeats_;
  std::vector<std::int32_t> codes_;
  std::int64_t level_count_ = 0;  ///< Read, and not yet given.
  std::int64_t code_count_ = 0;
};

}  // namespace shardsim::sim::readers
