#pragma once

#include <cstdint>
#include <memory>

#include "shardsim/kernels/pool_kernel.h"

namespace shardsim {

/// Rows of `width` elements on one device. A row reads as zeros, and takes no memory, until it is
/// written.
template <typename T>
class PoolShard {
 public:
  static constexpr std::int64_t kElementBytes = sizeof(T);

  PoolShard(Stream& stream, const PoolKernel& kernel, std::int64_t row_count, std::int64_t width)
      : row_count_(row_count),
        width_(width),
        token_(stream, "pool rows"),
        rows_(kernel.make_rows(row_count, width * kElementBytes)) {}

  [[nodiscard]] std::int64_t row_count() const { return row_count_; }
  /// Where the rows really are.
  [[nodiscard]] DeviceId device() const { return token_.region().allocation->device(); }

  /// Where a row occurs twice, the later one wins.
  void update(Stream& stream, const Tensor<std::int64_t>& rows, const Tensor<T>& values) const {
    require_size("pool values", values.size(), rows.size() * width_);
    rows_->update(stream, token_.region(), rows, values.region());
  }

  [[nodiscard]] Tensor<T> lookup(Stream& stream, const Tensor<std::int64_t>& rows) const {
    Tensor<T> values(stream, rows.size() * width_, "pool values");
    rows_->lookup(stream, token_.region(), rows, values.region());
    return values;
  }

 private:
  std::int64_t row_count_;
  std::int64_t width_;
  StateToken token_;
  std::shared_ptr<PoolRows> rows_;
};

}  // namespace shardsim
