#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/device/tensor.h"

// A pool never computes with its values, so its kernels move rows of bytes, four or more at a time.
namespace shardsim {

/// The rows of one shard of a pool. A row reads as zeros, and takes no memory, until it is written.
/// A row outside the shard is a ShapeError. Both calls declare `state` along with their operands.
class PoolRows {
 public:
  virtual ~PoolRows() = default;

  /// Where a row occurs twice, the later one wins.
  virtual void update(Stream& stream, Region state, const Tensor<std::int64_t>& rows,
                      Region values) = 0;
  virtual void lookup(Stream& stream, Region state, const Tensor<std::int64_t>& rows,
                      Region values) = 0;
};

class PoolKernel {
 public:
  virtual ~PoolKernel() = default;

  [[nodiscard]] virtual std::shared_ptr<PoolRows> make_rows(std::int64_t row_count,
                                                            std::int64_t row_bytes) const = 0;
  /// Makes row i of `to` row picks[i] of `from`.
  virtual void pick_rows(Stream& stream, Region from, Region to, std::int64_t row_bytes,
                         std::vector<std::int64_t> picks) const = 0;
};

/// For work that declares the region.
[[nodiscard]] inline std::span<std::byte> bytes_in(Region region) {
  if (region.allocation == nullptr) return {};
  return {region.allocation->data() + region.offset_bytes, region.size_bytes};
}

[[nodiscard]] std::shared_ptr<const PoolKernel> make_cpu_pool_kernel();

}  // namespace shardsim
