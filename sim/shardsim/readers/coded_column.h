#pragma once

#include <parquet/column_reader.h>

#include <span>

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
    if ((level_ < level_count_ || read_levels()) && is_one_a_row_ &&
        level_count_ - level_ == row_count) {
      level_ = level_count_;
      return with_dictionary({codes_.data() + code_, codes_.data() + code_ + row_count});
    }
    const bool has_lists = chunk_->descr()->max_repetition_level() > 0;
    const std::int16_t present = chunk_->descr()->max_definition_level();
    std::vector<std::int32_t> offsets(row_count + 1);
    std::vector<std::int32_t> codes;
    // A list has ended only once the next has begun, or the chunk has ended.
    std::int64_t rows = 0;
    while (rows < row_count + (has_lists ? 1 : 0) && (level_ < level_count_ || read_levels())) {
      const auto before = static_cast<std::int32_t>(codes.size());
      std::int32_t count = before;
      std::int64_t level = level_;
      // Without branches on the levels, because bags of varying length would mispredict them.
      for (; level < level_count_; ++level) {
        offsets[rows] = count;
        rows += repeats_[level] == 0 ? 1 : 0;
        if (rows > row_count) break;
        count += definitions_[level] == present ? 1 : 0;
      }
      codes.insert(codes.end(), codes_.data() + code_, codes_.data() + code_ + count - before);
      code_ += count - before;
      level_ = level;
    }
    if (rows < row_count || offsets[0] != 0) throw std::runtime_error("rows are missing");
    offsets[row_count] = static_cast<std::int32_t>(codes.size());
    const Column values = with_dictionary(std::move(codes));
    return std::make_shared<arrow::ListArray>(arrow::list(values->type()), row_count,
                                              arrow::Buffer::FromVector(std::move(offsets)),
                                              values);
  }

 private:
  [[nodiscard]] Column with_dictionary(std::vector<std::int32_t> codes) const {
    const std::int64_t size = count_of(codes);
    return std::make_shared<arrow::DictionaryArray>(
        arrow::dictionary(arrow::int32(), type_),
        std::make_shared<arrow::Int32Array>(size, arrow::Buffer::FromVector(std::move(codes))),
        dictionary_);
  }

  bool read_levels() {
    const typename Reader::T* ids = nullptr;
    std::int32_t id_count = 0;
    std::int64_t count = 0;
    level_ = code_ = 0;
    level_count_ = chunk_->ReadBatchWithDictionary(kLevels, definitions_.data(), repeats_.data(),
                                                   codes_.data(), &count, &ids, &id_count);
    if (!dictionary_) {
      dictionary_ = arrow::MakeArray(arrow::ArrayData::Make(
          type_, id_count, {nullptr, arrow::Buffer::FromVector(std::vector(ids, ids + id_count))}));
    }
    // Parquet leaves the codes unchecked. Those past `count` were checked before, or are 0, and a
    // loop of a fixed length is vectorised.
    const std::uint32_t last = dictionary_->length() - 1;
    std::uint32_t margins = 0;
    for (const std::uint32_t code : std::span<std::int32_t, kLevels>(codes_))
      margins |= code | (last - code);
    if (count > 0 && margins > INT32_MAX)
      throw std::runtime_error("a code is beyond its dictionary");
    is_one_a_row_ = count == level_count_ && chunk_->descr()->max_repetition_level() == 0;
    return level_count_ > 0;
  }

  static constexpr std::int64_t kLevels = kBlockRows;

  std::shared_ptr<Reader> chunk_;
  std::shared_ptr<arrow::DataType> type_;
  Column dictionary_;
  // Parquet's levels, which stay 0 in a column that has none: 0 repeats start a row.
  std::vector<std::int16_t> definitions_ = std::vector<std::int16_t>(kLevels);
  std::vector<std::int16_t> repeats_ = std::vector<std::int16_t>(kLevels);
  std::vector<std::int32_t> codes_ = std::vector<std::int32_t>(kLevels);
  std::int64_t level_count_ = 0;
  std::int64_t level_ = 0;
  std::int64_t code_ = 0;
  bool is_one_a_row_ = false;  ///< Of the levels that were read last.
};

}  // namespace shardsim::sim::readers
