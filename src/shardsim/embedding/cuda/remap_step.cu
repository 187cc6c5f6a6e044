// Managed collision on a GPU. Who is admitted and who is evicted depends on order and on rankings,
// and is left to the shard's Remapper, on the host, so that there is one implementation of each
// policy. It sees a training step's distinct ids, and nothing of an evaluation step's. The GPU
// keeps a copy of who is where, and does all that is done once per id or per row.
//
// Under every policy an id's row is that of a lookup made after all the step's admissions.

#include "shardsim/embedding/remap_step.h"

#include "shardsim/collision/collision_index.h"
#include "shardsim/embedding/cuda/distinct_ids.cuh"
#include "shardsim/embedding/cuda/shard_kernels.cuh"
#include "shardsim/kernels/cuda/id_map.cuh"
#include "shardsim/kernels/cuda/whole_rows.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

using RowLists = std::vector<std::vector<std::int64_t>>;

struct ResidentsView {
  IdMapView map;
  collision::ShardRule rule;
};

// Rows of an earlier batch, and where their shard's evicted rows are listed.
struct EarlierRows {
  Span<std::int64_t> rows;
  Range evicted;
};

__global__ void map_ids(RemapRuns all, Span<const ResidentsView> shards, FirstFault fault) {
  for (const std::int64_t item : thread_items(all.item_count)) {
    const std::int64_t index = range_index(all.items, item);
    const RemapRunView run = all.runs.load(index);
    const std::int64_t i = item - all.items.load(index).begin;
    const std::int64_t id = run.ids.load(i);
    const ResidentsView shard = shards.load(run.shard);
    std::int64_t row = kNoRow;
    if (shard.rule.kind != CollisionKind::Hash) row = shard.map.find(id).row;
    if (row == kNoRow) row = shard.rule.miss_row(id);
    if (row == collision::ShardRule::kStray) {
      fault.report(item);
      row = kNoRow;
    }
    run.rows.store(i, row);
  }
}

__global__ void drop_evicted_rows(Span<const EarlierRows> runs, Span<const Range> items,
                                  std::int64_t item_count, Span<const std::int64_t> all_evicted) {
  for (const std::int64_t item : thread_items(item_count)) {
    const std::int64_t index = range_index(items, item);
    const EarlierRows run = runs.load(index);
    const std::int64_t i = item - items.load(index).begin;
    const std::int64_t row = run.rows.load(i);
    const auto evicted = all_evicted.part(run.evicted.begin, run.evicted.size());
    const std::int64_t place = count_below(evicted, row);
    if (place < evicted.size() && evicted.load(place) == row) run.rows.store(i, +kNoRow);
  }
}

void drop_from_earlier_batches(Launcher& gpu, const std::vector<ShardRemap>& remaps,
                               const RowLists& evicted) {
  std::vector<std::int64_t> sorted;
  std::vector<EarlierRows> runs;
  EndToEnd items;
  for (std::size_t shard = 0; shard < remaps.size(); ++shard) {
    if (evicted[shard].empty() || remaps[shard].earlier_rows.empty()) continue;
    const Range own{count_of(sorted), count_of(sorted) + count_of(evicted[shard])};
    sorted.insert(sorted.end(), evicted[shard].begin(), evicted[shard].end());
    std::sort(sorted.begin() + own.begin, sorted.end());
    for (const std::span<std::int64_t> rows : remaps[shard].earlier_rows) {
      runs.push_back({{rows.data(), items.add(count_of(rows)).size()}, own});
    }
  }
  if (items.total() == 0) return;
  gpu.launch("drop_evicted_rows", drop_evicted_rows, gpu.grid_for(items.total()), gpu.upload(runs),
             gpu.upload(items.ranges()), items.total(), gpu.upload(sorted));
}

// The remapper has the words for an id that is not its own.
[[noreturn]] void refuse_stray_id(Remapper& remapper, std::int64_t id) {
  std::int64_t row = kNoRow;
  const RemapRun run{0, {&id, 1}, {&row, 1}, {}};
  StepInfo evaluation;
  evaluation.training = false;
  static_cast<void>(remapper.remap(evaluation, {&run, 1}));
  fail_assertion("an id that belongs to its shard", __FILE__, __LINE__);
}

class GpuRemapStep final : public RemapStep, public std::enable_shared_from_this<GpuRemapStep> {
 public:
  void enqueue(Stream& stream, Work work, std::vector<ShardRemap> remaps, const StepInfo& step,
               std::shared_ptr<std::vector<Eviction>> evictions) override {
    SHARDSIM_GPU::enqueue(stream, std::move(work),
                          [self = shared_from_this(), remaps = std::move(remaps), step, evictions](
                              Launcher& gpu) { self->run(gpu, remaps, step, evictions.get()); });
  }

 private:
  void run(Launcher& gpu, const std::vector<ShardRemap>& remaps, const StepInfo& step,
           std::vector<Eviction>* evictions) {
    std::vector<RemapRunView> runs;
    EndToEnd items;
    for (std::int64_t shard = 0; shard < count_of(remaps); ++shard) {
      for (const RemapRun& run : remaps[shard].runs) {
        const std::int64_t count = items.add(count_of(run.ids)).size();
        runs.push_back({{run.ids.data(), count}, {run.rows.data(), count_of(run.rows)}, shard});
      }
    }
    const RemapRuns all{gpu.upload(runs), gpu.upload(items.ranges()), items.total()};
    const DistinctIds distinct =
        step.training ? DistinctIds(gpu, remaps, all) : DistinctIds(remaps.size());

    RowLists evicted(remaps.size());
    std::vector<StoreRows> to_reset;
    for (std::size_t i = 0; i < remaps.size(); ++i) {
      evicted[i] = remaps[i].shard->remapper()->remap(step, distinct.runs_of(i));
      to_reset.push_back({remaps[i].shard->working_store().get(), evicted[i]});
    }
    const FirstFault fault = gpu.watch();
    gpu.launch("map_ids", map_ids, gpu.grid_for(items.total()), all, follow_remappers(gpu, remaps),
               fault);
    reset_rows(gpu, to_reset);
    drop_from_earlier_batches(gpu, remaps, evicted);

    if (const auto item = gpu.first(fault)) {
      const std::int64_t index = items.index_of(*item);
      refuse_stray_id(*remaps[runs[index].shard].shard->remapper(),
                      gpu.read(runs[index].ids, *item - items.ranges()[index].begin));
    }
    if (evictions == nullptr) return;
    gpu.wait();
    for (std::size_t i = 0; i < remaps.size(); ++i) {
      const TableShard& shard = *remaps[i].shard;
      evictions->push_back(
          {shard.table(), shard.shard(), shard.read(evicted[i]), shard.remapper()->last_counts()});
    }
  }

  // Brings the maps up to date.
  Span<const ResidentsView> follow_remappers(Launcher& gpu, const std::vector<ShardRemap>& remaps) {
    maps_.resize(remaps.size());
    std::vector<IdMapChange> changes;
    std::vector<ResidentsView> views;
    for (std::int64_t i = 0; i < count_of(remaps); ++i) {
      const TableShard& shard = *remaps[i].shard;
      // Under plain hashing a resident reads the same row as any other id.
      if (shard.collision_rule().kind != CollisionKind::Hash) list_changes(gpu, shard, i, changes);
      views.push_back({maps_[i].view(), shard.collision_rule()});
    }
    change_maps(gpu, maps_, changes);
    return gpu.upload(views);
  }

  // Appends the last change to each id.
  void list_changes(Launcher& gpu, const TableShard& shard, std::int64_t map,
                    std::vector<IdMapChange>& changes) {
    const ResidentChanges log = shard.remapper()->take_changes();
    if (log.from_scratch) maps_[map].clear(gpu);
    collision::PositionIndex places;
    std::int64_t leaving_count = 0;
    for (const ResidentChange& change : log.changes) {
      const std::int64_t place = places.insert(change.id, count_of(changes));
      if (place == count_of(changes)) changes.emplace_back();
      changes[place] = {map, change.id, change.row};
      if (change.row == kNoRow) ++leaving_count;
    }
    maps_[map].expect(gpu, memory_beside(shard.store().region()),
                      count_of(log.changes) - leaving_count, leaving_count);
  }

  std::vector<IdMap> maps_;  ///< By shard.
};

}  // namespace

std::shared_ptr<RemapStep> make_remap_step() { return std::make_shared<GpuRemapStep>(); }

}  // namespace shardsim::SHARDSIM_GPU
