// Managed collision on a GPU. Who is admitted and who is evicted depends on order and on rankings,
// and is left to the shard's Remapper, on the host, so that there is one implementation of each
// policy. It sees a training step's distinct ids, and nothing of an evaluation step's. The GPU
// keeps a copy of who is where, and does all that is done once per id or per row.
//
// Under every policy an id's row is that of a lookup made after all the step's admissions.

#include <cstdint>
#include <vector>

#include "shardsim/collision/collision_index.h"
#include "shardsim/embedding/cuda/shard_kernels.cuh"
#include "shardsim/embedding/remap_step.h"
#include "shardsim/kernels/cuda/id_map.cuh"
#include "shardsim/kernels/cuda/ranges.cuh"
#include "shardsim/kernels/cuda/whole_rows.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

/// A RemapRun, for kernels.
struct RemapRunView {
  Span<const std::int64_t> ids;
  Span<std::int64_t> rows;
  std::int64_t shard = 0;
};

/// The runs of all shards, end to end.
struct RemapRuns {
  Span<const RemapRunView> runs;
  Span<const Range> items;
  std::int64_t item_count = 0;
};

// The items of one feature of one shard.
struct FeatureItems {
  std::size_t shard;
  std::int32_t feature_index;
  Range items;
};

std::vector<FeatureItems> items_by_feature(const std::vector<ShardRemap>& remaps) {
  std::vector<FeatureItems> features;
  std::int64_t end = 0;
  for (std::size_t shard = 0; shard < remaps.size(); ++shard) {
    for (const RemapRun& run : remaps[shard].runs) {
      if (features.empty() || features.back().shard != shard ||
          features.back().feature_index != run.feature_index) {
        features.push_back({shard, run.feature_index, {end, end}});
      }
      end += count_of(run.ids);
      features.back().items.end = end;
    }
  }
  return features;
}

__global__ void line_up_ids(RemapRuns all, Span<std::int64_t> ids) {
  for (const std::int64_t item : thread_items(ids.size())) {
    const std::int64_t run = range_index(all.items, item);
    ids.store(item, all.runs.load(run).ids.load(item - all.items.load(run).begin));
  }
}

__global__ void count_repeats(Span<const std::int64_t> firsts, Span<std::int64_t> repeats,
                              Span<std::int64_t> is_first) {
  for (const std::int64_t item : thread_items(is_first.size())) {
    const std::int64_t first = item < firsts.size() ? firsts.load(item) : -1;
    is_first.store(item, first == item ? 1 : 0);
    if (first >= 0) repeats.atomic_add(first, 1);
  }
}

__global__ void keep_firsts(Span<const std::int64_t> ids, Span<const std::int64_t> repeats,
                            Span<const std::int64_t> firsts_before, Span<std::int64_t> kept_ids,
                            Span<std::int64_t> kept_repeats) {
  for (const std::int64_t item : thread_items(ids.size())) {
    const std::int64_t count = repeats.load(item);
    if (count == 0) continue;
    const std::int64_t place = firsts_before.load(item);
    kept_ids.store(place, ids.load(item));
    kept_repeats.store(place, count);
  }
}

__global__ void pick_ends(Span<const std::int64_t> firsts_before, Span<const std::int64_t> ends,
                          Span<std::int64_t> kept_ends) {
  for (const std::int64_t i : thread_items(ends.size())) {
    kept_ends.store(i, firsts_before.load(ends.load(i)));
  }
}

/// What each shard's remapper must see of a step, brought to the host: a run for each feature, with
/// its distinct ids in the order of their first occurrence, and how often each occurred.
class DistinctIds {
 public:
  /// No runs at all.
  explicit DistinctIds(std::size_t shard_count) : runs_(shard_count) {}

  /// Waits for the GPU.
  DistinctIds(Launcher& gpu, const std::vector<ShardRemap>& remaps, const RemapRuns& all)
      : runs_(remaps.size()) {
    const std::vector<FeatureItems> features = items_by_feature(remaps);
    if (features.empty()) return;
    const auto takes_repeats = [&](const FeatureItems& feature) {
      return remaps[feature.shard].shard->collision_rule().takes_repeats;
    };
    std::vector<Range> compacted;
    std::vector<std::int64_t> ends;
    for (const FeatureItems& feature : features) {
      if (takes_repeats(feature)) compacted.push_back(feature.items);
      ends.push_back(feature.items.end);
    }

    const std::int64_t count = all.item_count;
    const Grid grid = gpu.grid_for(count + 1);
    const auto ids = gpu.scratch<std::int64_t>(count);
    const auto repeats = gpu.scratch<std::int64_t>(count);
    const auto firsts_before = gpu.scratch<std::int64_t>(count + 1);
    const auto kept_ids = gpu.scratch<std::int64_t>(count);
    const auto kept_repeats = gpu.scratch<std::int64_t>(count);
    const auto kept_ends = gpu.scratch<std::int64_t>(count_of(ends));
    gpu.launch("line_up_ids", line_up_ids, grid, all, ids);
    gpu.fill_bytes(repeats, 0);
    gpu.launch("count_repeats", count_repeats, grid, first_occurrences(gpu, ids, compacted),
               repeats, firsts_before);
    gpu.exclusive_sum(firsts_before, firsts_before);
    gpu.launch("keep_firsts", keep_firsts, grid, ids, repeats, firsts_before, kept_ids,
               kept_repeats);
    gpu.launch("pick_ends", pick_ends, gpu.grid_for(kept_ends.size()), firsts_before,
               gpu.upload(ends), kept_ends);

    ends = gpu.read(kept_ends);
    ids_ = gpu.read(kept_ids.part(0, ends.back()));
    repeats_ = gpu.read(kept_repeats.part(0, ends.back()));
    rows_.resize(ids_.size());
    Range kept;
    for (std::size_t i = 0; i < features.size(); ++i) {
      kept = {kept.end, ends[i]};
      runs_[features[i].shard].push_back(
          {features[i].feature_index, part_of(std::span(ids_), kept),
           part_of(std::span(rows_), kept),
           part_of(std::span(repeats_), takes_repeats(features[i]) ? kept : Range{})});
    }
  }

  DistinctIds(const DistinctIds&) = delete;
  DistinctIds& operator=(const DistinctIds&) = delete;

  [[nodiscard]] std::span<const RemapRun> runs_of(std::size_t shard) const { return runs_[shard]; }

 private:
  std::vector<std::int64_t> ids_;
  std::vector<std::int64_t> repeats_;
  std::vector<std::int64_t> rows_;
  std::vector<std::vector<RemapRun>> runs_;
};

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
    std::vector<PlacedRows> to_reset;
    for (std::size_t i = 0; i < remaps.size(); ++i) {
      evicted[i] = remaps[i].shard->remapper()->remap(step, distinct.runs_of(i));
      to_reset.push_back(remaps[i].shard->working_store()->place(evicted[i]));
    }
    const FirstFault fault = gpu.watch();
    gpu.launch("map_ids", map_ids, gpu.grid_for(items.total()), all, follow_remappers(gpu, remaps),
               fault);
    move_rows(gpu.queue(), RowAction::Reset, to_reset);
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
    maps_[map].expect(gpu, shard.store().region().allocation->gpu(),
                      count_of(log.changes) - leaving_count, leaving_count);
  }

  std::vector<IdMap> maps_;  ///< By shard.
};

}  // namespace

std::shared_ptr<RemapStep> make_remap_step() { return std::make_shared<GpuRemapStep>(); }

}  // namespace shardsim::SHARDSIM_GPU
