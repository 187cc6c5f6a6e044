#include "shardsim/sharded/replica_sync.h"

#include <array>

namespace shardsim {
namespace {

using RowsByShard = std::vector<std::vector<std::int64_t>>;

std::array<std::vector<float>*, 3> fields_of(RowValues& values) {
  return {&values.weights, &values.momentum1, &values.exp_avg_sq};
}

std::array<std::int64_t, 3> field_widths(const RowStore& store) {
  return {store.width(), store.momentum1_width(), store.exp_avg_sq_width()};
}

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

void read_rows(const TableShards& shards, const RowsByShard& rows, std::span<float> buffer) {
  auto next = buffer.begin();
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    RowValues values = shards[shard]->read(rows[shard]);
    for (const auto* field : fields_of(values)) next = std::ranges::copy(*field, next).out;
  }
}

void write_means(const TableShards& shards, const RowsByShard& rows, std::span<const float> sums,
                 float replica_count) {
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

}  // namespace

void average_replicas(Stream& stream, Communicator& replicas, const TableShards& shards,
                      std::int64_t step, bool note_for_reports) {
  const auto rows = std::make_shared<const RowsByShard>(
      union_of(gather_from_all(stream, replicas, {"rows to average", step},
                               take_unsynced_rows(stream, shards)),
               shards.size()));
  std::int64_t size = 0;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    for (const std::int64_t width : field_widths(shards[shard]->store())) {
      size += count_of((*rows)[shard]) * width;
    }
  }

  const Tensor<float> buffer(stream, size, "replica sums");
  stream.enqueue({.label = "read rows to average",
                  .reads = regions_of(shards),
                  .writes = {buffer.region()},
                  .run = [shards, rows, to = buffer.span()] { read_rows(shards, *rows, to); },
                  .step = step});
  all_reduce(stream, replicas, {"replica sums", step}, buffer);
  stream.enqueue({.label = "write averaged rows",
                  .reads = {buffer.region()},
                  .writes = regions_of(shards),
                  .run =
                      [shards, rows, note_for_reports, sums = buffer.span(),
                       count = static_cast<float>(replicas.size())] {
                        write_means(shards, *rows, sums, count);
                        for (std::size_t i = 0; note_for_reports && i < shards.size(); ++i) {
                          shards[i]->unreported_rows().add((*rows)[i]);
                        }
                      },
                  .step = step});
}

}  // namespace shardsim
