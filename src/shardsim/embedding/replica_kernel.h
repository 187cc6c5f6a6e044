#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/embedding/table_shard.h"

namespace shardsim {

/// Distinct local rows of each shard. In a buffer, a shard has the weights of all its rows, then
/// their first optimizer state and then their second.
using RowsByShard = std::vector<std::vector<std::int64_t>>;

/// The kernels that take rows to the sum over 2D replicas, and back.
class ReplicaKernel {
 public:
  virtual ~ReplicaKernel() = default;

  virtual void read_rows(Stream& stream, const TableShards& shards,
                         std::shared_ptr<const RowsByShard> rows, const Tensor<float>& buffer,
                         std::int64_t step) const = 0;
  /// Sets the rows to sums / replica_count. An fp16 store rounds to nearest.
  virtual void write_means(Stream& stream, const TableShards& shards,
                           std::shared_ptr<const RowsByShard> rows, const Tensor<float>& sums,
                           float replica_count, std::int64_t step) const = 0;
};

}  // namespace shardsim
