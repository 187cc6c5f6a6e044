#include "shardsim/embedding/replica_kernel.h"

#include "shardsim/device/host_work.h"

#include <array>

namespace shardsim {
namespace {

std::array<std::vector<float>*, 3> fields_of(RowValues& values) {
  return {&values.weights, &values.momentum1, &values.exp_avg_sq};
}

std::array<std::int64_t, 3> field_widths(const RowStore& store) {
  return {store.width(), store.momentum1_width(), store.exp_avg_sq_width()};
}

void copy_shard_rows(const TableShards& shards, const RowsByShard& rows, std::span<float> buffer) {
  auto next = buffer.begin();
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    RowValues values = shards[shard]->read(rows[shard]);
    for (const auto* field : fields_of(values)) next = std::ranges::copy(*field, next).out;
  }
}

void write_shard_means(const TableShards& shards, const RowsByShard& rows,
                       std::span<const float> sums, float replica_count) {
  auto next = sums.begin();
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    RowValues values{.rows = rows[shard]};
    const auto widths = field_widths(shards[shard]->store());
    for (std::size_t field = 0; field < widths.size(); ++field) {
      std::vector<float>& means = *fields_of(values)[field];
      means.resize(count_of(values.rows) * widths[field]);
      for (float& mean : means) mean = *next++ / replica_count;
    }
    shards[shard]->write(values);
  }
}

class CpuReplicaKernel final : public ReplicaKernel {
 public:
  void read_rows(Stream& stream, const TableShards& shards, std::shared_ptr<const RowsByShard> rows,
                 const Tensor<float>& buffer, std::int64_t step) const override {
    enqueue_on_host(stream,
                    {.label = "read rows to average",
                     .reads = regions_of(shards),
                     .writes = {buffer.region()},
                     .step = step},
                    [shards, rows, to = buffer.span()](HostAccess& host) {
                      copy_shard_rows(shards, *rows, host.modify(to));
                    });
  }

  void write_means(Stream& stream, const TableShards& shards,
                   std::shared_ptr<const RowsByShard> rows, const Tensor<float>& sums,
                   float replica_count, std::int64_t step) const override {
    enqueue_on_host(stream,
                    {.label = "write averaged rows",
                     .reads = {sums.region()},
                     .writes = regions_of(shards),
                     .step = step},
                    [shards, rows, from = sums.span(), replica_count](HostAccess& host) {
                      write_shard_means(shards, *rows, host.read(from), replica_count);
                    });
  }
};

}  // namespace

std::shared_ptr<const ReplicaKernel> make_cpu_replica_kernel() {
  return std::make_shared<CpuReplicaKernel>();
}

}  // namespace shardsim
