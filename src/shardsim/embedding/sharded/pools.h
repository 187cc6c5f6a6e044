#pragma once

#include <cstdint>
#include <span>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/embedding/sharded/sharded_pool.h"

// Every rank makes the same calls in the same order, with no ids if it has none. Where an update
// names an id twice, the highest rank wins, and on that rank the last.
namespace shardsim {

class TensorPool {
 public:
  TensorPool(const PoolConfig& config, Communicator& world, Stream& stream,
             const PoolOptions& options = {});

  /// `values` has `dim` floats for each id, on the stream's device.
  void update(std::span<const std::int64_t> ids, const Tensor<float>& values);
  [[nodiscard]] Tensor<float> lookup(std::span<const std::int64_t> ids);

 private:
  void report(bool is_update, std::span<const std::int64_t> ids, const Tensor<float>& values);

  Stream* stream_;
  Observer* observer_;
  ShardedPool<float> rows_;
  std::int64_t call_count_ = 0;
};

class KeyedJaggedTensorPool {
 public:
  KeyedJaggedTensorPool(const PoolConfig& config, Communicator& world, Stream& stream,
                        const PoolOptions& options = {});

  /// Sample s of `bags` becomes the entry of ids[s]. A missing feature, or a bag over its feature's
  /// length, is an InputError.
  void update(std::span<const std::int64_t> ids, const JaggedBatch& bags);
  /// One sample per id, with the features in the config's order.
  [[nodiscard]] JaggedBatch lookup(std::span<const std::int64_t> ids);

 private:
  void report(bool is_update, std::span<const std::int64_t> ids, const JaggedBatch& bags);

  Stream* stream_;
  Observer* observer_;
  ShardedPool<std::int64_t> rows_;
  std::int64_t call_count_ = 0;
};

}  // namespace shardsim
