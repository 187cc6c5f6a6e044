#include "shardsim/kernels/pool_kernel.h"

#include <unordered_map>
#include <utility>

namespace shardsim {
namespace {

class CpuPoolRows final : public PoolRows, public std::enable_shared_from_this<CpuPoolRows> {
 public:
  CpuPoolRows(std::int64_t row_count, std::int64_t row_bytes)
      : row_count_(row_count), row_bytes_(row_bytes) {}

  void update(Stream& stream, Region state, const Tensor<std::int64_t>& rows,
              Region values) override {
    stream.enqueue({.label = "update pool",
                    .reads = {rows.region(), values},
                    .writes = {state},
                    .run = [self = shared_from_this(), targets = rows.span(),
                            source = bytes_in(values)] { self->write(targets, source); }});
  }

  void lookup(Stream& stream, Region state, const Tensor<std::int64_t>& rows,
              Region values) override {
    stream.enqueue({.label = "look up pool",
                    .reads = {rows.region(), state},
                    .writes = {values},
                    .run = [self = shared_from_this(), wanted = rows.span(),
                            target = bytes_in(values)] { self->read(wanted, target); }});
  }

 private:
  void write(std::span<const std::int64_t> rows, std::span<const std::byte> values) {
    for (std::int64_t i = 0; i < count_of(rows); ++i) {
      require_within("pool rows", {rows[i], rows[i] + 1}, row_count_);
      written_[rows[i]] = to_vector(values.subspan(i * row_bytes_, row_bytes_));
    }
  }

  void read(std::span<const std::int64_t> rows, std::span<std::byte> values) const {
    std::ranges::fill(values, std::byte{});
    for (std::int64_t i = 0; i < count_of(rows); ++i) {
      require_within("pool rows", {rows[i], rows[i] + 1}, row_count_);
      const auto row = written_.find(rows[i]);
      if (row != written_.end()) std::ranges::copy(row->second, values.begin() + i * row_bytes_);
    }
  }

  std::int64_t row_count_;
  std::int64_t row_bytes_;
  std::unordered_map<std::int64_t, std::vector<std::byte>> written_;
};

class CpuPoolKernel final : public PoolKernel {
 public:
  std::shared_ptr<PoolRows> make_rows(std::int64_t row_count,
                                      std::int64_t row_bytes) const override {
    return std::make_shared<CpuPoolRows>(row_count, row_bytes);
  }

  void pick_rows(Stream& stream, Region from, Region to, std::int64_t row_bytes,
                 std::vector<std::int64_t> picks) const override {
    stream.enqueue({.label = "order pool values",
                    .reads = {from},
                    .writes = {to},
                    .run = [row_bytes, picks = std::move(picks), source = bytes_in(from),
                            target = bytes_in(to)] {
                      auto next = target.begin();
                      for (const std::int64_t row : picks) {
                        const Range bytes{row * row_bytes, (row + 1) * row_bytes};
                        next = std::ranges::copy(part_of(source, bytes), next).out;
                      }
                    }});
  }
};

}  // namespace

std::shared_ptr<const PoolKernel> make_cpu_pool_kernel() {
  return std::make_shared<CpuPoolKernel>();
}

}  // namespace shardsim
