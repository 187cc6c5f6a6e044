#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "shardsim/tensor/tensor.h"

namespace shardsim {

/// Rows of `width` elements on one device. A row reads as zeros, and takes no memory, until it is
/// written.
template <typename T>
class PoolShard {
 public:
  PoolShard(Stream& stream, std::int64_t row_count, std::int64_t width)
      : row_count_(row_count), width_(width), token_(stream, "pool rows") {}

  [[nodiscard]] std::int64_t row_count() const { return row_count_; }
  /// Where the rows really are.
  [[nodiscard]] DeviceId device() const { return token_.region().allocation->device(); }

  /// Where a row occurs twice, the later one wins.
  void update(Stream& stream, const Tensor<std::int64_t>& rows, const Tensor<T>& values) const {
    require_size("pool values", values.size(), rows.size() * width_);
    stream.enqueue({.label = "update pool",
                    .reads = {rows.region(), values.region()},
                    .writes = {token_.region()},
                    .run = [written = written_, count = row_count_, width = width_,
                            targets = rows.span(), source = values.span()] {
                      for (std::int64_t i = 0; i < count_of(targets); ++i) {
                        require_within("pool rows", {targets[i], targets[i] + 1}, count);
                        (*written)[targets[i]] = to_vector(source.subspan(i * width, width));
                      }
                    }});
  }

  [[nodiscard]] Tensor<T> lookup(Stream& stream, const Tensor<std::int64_t>& rows) const {
    Tensor<T> values(stream, rows.size() * width_, "pool values");
    stream.enqueue({.label = "look up pool",
                    .reads = {rows.region(), token_.region()},
                    .writes = {values.region()},
                    .run = [written = written_, count = row_count_, width = width_,
                            wanted = rows.span(), target = values.span()] {
                      std::ranges::fill(target, T{});
                      for (std::int64_t i = 0; i < count_of(wanted); ++i) {
                        require_within("pool rows", {wanted[i], wanted[i] + 1}, count);
                        const auto row = written->find(wanted[i]);
                        if (row == written->end()) continue;
                        std::ranges::copy(row->second, target.begin() + i * width);
                      }
                    }});
    return values;
  }

 private:
  using Rows = std::unordered_map<std::int64_t, std::vector<T>>;

  std::int64_t row_count_;
  std::int64_t width_;
  StateToken token_;
  std::shared_ptr<Rows> written_ = std::make_shared<Rows>();
};

}  // namespace shardsim
