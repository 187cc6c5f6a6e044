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

std::vector<PlacedRows> placed_rows(const TableShards& shards, const RowsByShard& rows) {
  std::vector<PlacedRows> stores;
  stores.reserve(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i)
    stores.push_back(shards[i]->store().place(rows[i]));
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
            [shards, rows, to = buffer.span()](Launcher& gpu) {
              move_rows(gpu.queue(), RowAction::Read, placed_rows(shards, *rows), to);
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
            [shards, rows, from = sums.span(), replica_count](Launcher& gpu) {
              gpu.wait();
              for (std::size_t i = 0; i < shards.size(); ++i) {
                shards[i]->working_store()->hold((*rows)[i]);
              }
              move_rows(gpu.queue(), RowAction::Write, placed_rows(shards, *rows), from,
                        replica_count);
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
