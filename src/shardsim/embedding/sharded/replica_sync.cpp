#include "shardsim/embedding/sharded/replica_sync.h"

namespace shardsim {
namespace {

// Each shard's count of rows, followed by the rows.
std::vector<std::int64_t> take_unsynced_rows(Stream& stream, const TableShards& shards) {
  auto lists = std::make_shared<std::vector<std::int64_t>>();
  stream.enqueue(
      {.label = "list trained rows", .writes = regions_of(shards), .run = [shards, lists] {
         for (const auto& shard : shards) {
           const std::vector<std::int64_t> rows = shard->unsynced_rows().take();
           lists->push_back(count_of(rows));
           lists->insert(lists->end(), rows.begin(), rows.end());
         }
       }});
  stream.synchronize();
  return std::move(*lists);
}

RowsByShard union_of(const std::vector<std::vector<std::int64_t>>& lists_by_rank,
                     std::size_t shard_count) {
  std::vector<RowSet> sets(shard_count);
  for (const std::span<const std::int64_t> lists : lists_by_rank) {
    Range rows;
    for (RowSet& set : sets) {
      const std::int64_t count = part_of(lists, {rows.end, rows.end + 1}).front();
      rows = {rows.end + 1, rows.end + 1 + count};
      set.add(part_of(lists, rows));
    }
  }
  RowsByShard rows;
  for (RowSet& set : sets) rows.push_back(set.take());
  return rows;
}

}  // namespace

void average_replicas(Stream& stream, Communicator& replicas, const ReplicaKernel& kernel,
                      const TableShards& shards, std::int64_t step, bool note_for_reports) {
  const auto rows = std::make_shared<const RowsByShard>(
      union_of(gather_from_all(stream, replicas, {"rows to average", step},
                               take_unsynced_rows(stream, shards)),
               shards.size()));
  std::int64_t size = 0;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const RowStore& store = shards[shard]->store();
    size += count_of((*rows)[shard]) *
            (store.width() + store.momentum1_width() + store.exp_avg_sq_width());
  }

  const Tensor<float> buffer(stream, size, "replica sums");
  kernel.read_rows(stream, shards, rows, buffer, step);
  all_reduce(stream, replicas, {"replica sums", step}, buffer);
  kernel.write_means(stream, shards, rows, buffer, static_cast<float>(replicas.size()), step);
  if (!note_for_reports) return;
  stream.enqueue({.label = "note averaged rows",
                  .writes = regions_of(shards),
                  .run =
                      [shards, rows] {
                        for (std::size_t i = 0; i < shards.size(); ++i) {
                          shards[i]->unreported_rows().add((*rows)[i]);
                        }
                      },
                  .step = step});
}

}  // namespace shardsim
