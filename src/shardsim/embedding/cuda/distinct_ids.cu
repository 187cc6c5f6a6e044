#include "shardsim/embedding/cuda/distinct_ids.cuh"

#include "shardsim/kernels/cuda/first_occurrences.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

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

}  // namespace

DistinctIds::DistinctIds(Launcher& gpu, const std::vector<ShardRemap>& remaps, const RemapRuns& all)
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
  gpu.launch("count_repeats", count_repeats, grid, first_occurrences(gpu, ids, compacted), repeats,
             firsts_before);
  gpu.exclusive_sum(firsts_before, firsts_before);
  gpu.launch("keep_firsts", keep_firsts, grid, ids, repeats, firsts_before, kept_ids, kept_repeats);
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
        {features[i].feature_index, part_of(std::span(ids_), kept), part_of(std::span(rows_), kept),
         part_of(std::span(repeats_), takes_repeats(features[i]) ? kept : Range{})});
  }
}

}  // namespace shardsim::SHARDSIM_GPU
