#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/observer.h"
#include "shardsim/embedding/pool_shard.h"
#include "shardsim/plan/pool_plan.h"

// Every rank makes the same calls in the same order, with no ids if it has none. Where an update
// names an id twice, the highest rank wins, and on that rank the last.
namespace shardsim {

struct PoolOptions {
  std::int32_t local_world_size = 0;  ///< Ranks per host; 0: all on one.
  /// Gives the device that the device map names. Not needed without a map.
  std::function<Device&(DeviceId)> find_device;
  std::shared_ptr<const SplitRule> split_rule = std::make_shared<SplitRule>();
  std::shared_ptr<const PoolKernel> kernel = make_cpu_pool_kernel();
  Observer* observer = nullptr;  ///< Is told the pool's layout.
};

/// What both kinds of pool are underneath: rows of `width` elements, spread over ranks. Both calls
/// are collective, block the host while counts are exchanged, and throw InputError for an id
/// outside the pool before anything is sent.
template <typename T>
class ShardedPool {
 public:
  /// `stream` carries the collectives, and outlives the pool.
  ShardedPool(PoolConfig config, std::int64_t width, Communicator& world, Stream& stream,
              const PoolOptions& options);

  /// Where an id occurs twice, the highest rank wins, and on that rank the last.
  void update(std::span<const std::int64_t> ids, const Tensor<T>& values);
  [[nodiscard]] Tensor<T> lookup(std::span<const std::int64_t> ids);

  [[nodiscard]] const PoolConfig& config() const { return config_; }

 private:
  /// Ids that have been sent to their owners.
  struct Delivery {
    std::vector<std::int64_t> order;  ///< For each id sent, its position among the caller's.
    Splits splits;                    ///< In rows.
    Tensor<std::int64_t> rows;        ///< What arrived, on the shard's device.
  };

  [[nodiscard]] Delivery deliver(std::span<const std::int64_t> ids, Communicator& group);
  [[nodiscard]] Stream& shard_stream() const { return own_stream_ ? *own_stream_ : *stream_; }
  [[nodiscard]] CollectiveName name(const char* label) const { return {label, -1, names_}; }

  PoolConfig config_;
  std::int64_t width_;
  std::shared_ptr<const std::vector<std::string>> names_;
  PoolPlan plan_;
  std::int32_t own_shard_;
  Stream* stream_;
  std::unique_ptr<Stream> own_stream_;  ///< If the shard is on another device than `stream_`.
  std::shared_ptr<const PoolKernel> kernel_;
  PoolShard<T> shard_;
  std::unique_ptr<Communicator> all_copies_;
  std::unique_ptr<Communicator> own_copy_;
};

extern template class ShardedPool<float>;
extern template class ShardedPool<std::int64_t>;

class TensorPool {
 public:
  TensorPool(const PoolConfig& config, Communicator& world, Stream& stream,
             const PoolOptions& options = {});

  /// `values` has `dim` floats for each id, on the stream's device.
  void update(std::span<const std::int64_t> ids, const Tensor<float>& values);
  [[nodiscard]] Tensor<float> lookup(std::span<const std::int64_t> ids);

 private:
  Stream* stream_;
  ShardedPool<float> rows_;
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
  Stream* stream_;
  ShardedPool<std::int64_t> rows_;
};

}  // namespace shardsim
