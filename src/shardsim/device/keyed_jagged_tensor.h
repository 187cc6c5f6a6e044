#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/device/host_work.h"
#include "shardsim/device/tensor.h"

namespace shardsim {

/// A JaggedBatch on a device. Where each key's bags and ids lie is known on the host, so nothing
/// has to wait for the device to size its work.
class KeyedJaggedTensor {
 public:
  struct Bounds {
    std::uint64_t largest_id = 0;  ///< A negative id counts as huge.
    std::int32_t longest_bag = 0;
  };
  struct Key {
    std::string name;
    Range bags;     ///< In `lengths`.
    Range ids;      ///< In `values` and `weights`.
    Range inverse;  ///< In `inverse_indices`; empty if the key has one bag per sample.
    /// Measured as the batch leaves the host for a GPU, so that the host need not ask the GPU
    /// whether it is legal.
    std::optional<Bounds> bounds;
  };

  /// No samples and no keys, which any model accepts.
  KeyedJaggedTensor() = default;

  /// Throws InputError if the batch's fields disagree with each other.
  [[nodiscard]] static KeyedJaggedTensor on_host(const JaggedBatch& batch);
  /// Enqueues a copy to the stream's device.
  [[nodiscard]] KeyedJaggedTensor to(Stream& stream) const;
  void record_stream(Stream& stream) const;

  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }
  [[nodiscard]] std::optional<Key> find(std::string_view name) const;
  /// The number of samples.
  [[nodiscard]] std::int64_t stride() const { return stride_; }
  [[nodiscard]] const Tensor<std::int32_t>& lengths() const { return lengths_; }
  /// One per bag, and the total.
  [[nodiscard]] const Tensor<std::int64_t>& offsets() const { return offsets_; }
  [[nodiscard]] const Tensor<std::int64_t>& values() const { return values_; }
  [[nodiscard]] const Tensor<float>& weights() const { return weights_; }
  [[nodiscard]] const Tensor<std::int64_t>& inverse_indices() const { return inverse_indices_; }
  [[nodiscard]] std::vector<Region> regions() const;

  /// A function that copies the contents out, for work that declares `regions()`.
  [[nodiscard]] std::function<JaggedBatch(HostAccess&)> reader() const;

 private:
  std::vector<Key> keys_;
  std::int64_t stride_ = 0;
  Tensor<std::int32_t> lengths_;
  Tensor<std::int64_t> offsets_;
  Tensor<std::int64_t> values_;
  Tensor<float> weights_;
  Tensor<std::int64_t> inverse_indices_;
};

}  // namespace shardsim
