#include "shardsim/embedding/replica_kernel.h"

#include "shardsim/embedding/cuda/shard_kernels.cuh"
#include "shardsim/kernels/cuda/whole_rows.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

// Where a cached shard's row now lives is known only to the host.
bool has_cache(const TableShards& shards) {
  return std::any_of(shards.begin(), shards.end(),
                     [](const auto& shard) { return shard->cache() != nullptr; });
}

std::vector<StoreRows> with_stores(const TableShards& shards, const RowsByShard& rows) {
  std::vector<StoreRows> stores;
  stores.reserve(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    stores.push_back({shards[i]->working_store().get(), rows[i]});
  }
  return stores;
}

class GpuReplicaKernel final : public ReplicaKernel {
 public:
  void read_rows(Stream& stream, const TableShards& shards, std::shared_ptr<const RowsByShard> rows,
                 const Tensor<float>& buffer, std::int64_t step) const override {
    if (has_cache(shards)) return on_host_->read_rows(stream, shards, rows, buffer, step);
    enqueue(stream,
            {.label = "read rows to average",
             .reads = regions_of(shards),
             .writes = {buffer.region()},
             .step = step},
            [shards, rows, to = span_of(buffer)](Launcher& gpu) {
              SHARDSIM_GPU::read_rows(gpu, with_stores(shards, *rows), to);
            });
  }

  void write_means(Stream& stream, const TableShards& shards,
                   std::shared_ptr<const RowsByShard> rows, const Tensor<float>& sums,
                   float replica_count, std::int64_t step) const override {
    if (has_cache(shards)) {
      return on_host_->write_means(stream, shards, rows, sums, replica_count, step);
    }
    enqueue(stream,
            {.label = "write averaged rows",
             .reads = {sums.region()},
             .writes = regions_of(shards),
             .step = step},
            [shards, rows, from = span_of(sums), replica_count](Launcher& gpu) {
              write_rows(gpu, with_stores(shards, *rows), from, replica_count);
            });
  }

 private:
  std::shared_ptr<const ReplicaKernel> on_host_ = make_cpu_replica_kernel();
};

}  // namespace

std::shared_ptr<const ReplicaKernel> make_replica_kernel() {
  return std::make_shared<GpuReplicaKernel>();
}

}  // namespace shardsim::SHARDSIM_GPU
