// The fused kernel: first the routines that sum gradients by row, then those that read rows id by
// id.
//
// A lookup is bound by how many bytes are on their way from memory at once. So a team asks for
// several rows before it adds the first, and goes on across the ends of its bags while it does.

#include <vector>

#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/lookup/fused_optimizers.cuh"
#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"
#include "shardsim/kernels/cuda/lookup/occurrences.cuh"
#include "shardsim/kernels/stochastic_rounding.h"

namespace shardsim::SHARDSIM_GPU::table_lookup {
namespace {

// After the sort, one team owns each row: it sums the row's gradients and applies the optimizer, so
// no float is added atomically and no gradient tensor is written.
//
// A hot row would keep one team busy while the rest of the GPU idles. So a row's occurrences are
// cut into *chunks* of a fixed size, counted from the row's first, which makes the order of its sum
// independent of the other rows. A launch beforehand sums every chunk but a row's first, and the
// owner adds those sums to its own in order. Cut the sorted occurrences into *windows* of the same
// length: such a chunk starts a whole window or more into its row, so no two start in one window,
// and the window's number can say both which team sums the chunk and where the sum goes.

/// For neighbouring stores whose rows take teams of one size. Each such set has launches of its
/// own, so that a narrow table leaves no lanes of a wide one's team idle.
struct RowSums {
  SortedRows sorted;
  Range stores;
  Span<const float> gradients;
  Span<Quad> chunk_sums;  ///< By window, then by quad.
  std::int64_t window_count;
  std::int64_t quads_per_window;
  Team team;
  /// Whether each quad of each of their gradients is whole and aligned.
  bool has_whole_quads;

  /// Those of the stores' sorted rows that fall to this team.
  [[nodiscard]] __device__ Strided own_rows() const {
    Strided rows = team.items(sorted.first_row_of(stores.end));
    rows.first += sorted.first_row_of(stores.begin);
    return rows;
  }

  [[nodiscard]] __device__ __forceinline__ float weight_of(std::int64_t occurrence) const {
    return sorted.weights.empty() ? 1.0F : sorted.weights.load(occurrence);
  }

  /// Most rows occur once or twice, so a short sum must not pay for the loads of a long one.
  template <bool kWhole, int kInFlight>
  [[nodiscard]] __device__ __forceinline__ Quad sum_as(Range summed, int column, int count) const {
    const auto term_of = [&](std::int64_t i) {
      return load_as_known<kWhole>(gradients, sorted.vector_offsets.load(i) + column, count);
    };
    Quad sum{};
    std::int64_t next = summed.begin;
    int left = static_cast<int>(summed.size());
#pragma unroll 1
    for (; kInFlight > 1 && left >= kInFlight; left -= kInFlight, next += kInFlight) {
      Quad terms[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) terms[i] = term_of(next + i);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sum = sum + weight_of(next + i) * terms[i];
    }
#pragma unroll 1
    for (; left > 0; --left, ++next) sum = sum + weight_of(next) * term_of(next);
    return sum;
  }

  /// With `kWhole`, the caller knows that `has_whole_quads` holds.
  template <bool kWhole, int kInFlight>
  [[nodiscard]] __device__ __forceinline__ Quad of_chunk(const RowOccurrences& row,
                                                         std::int64_t first, int column,
                                                         int count) const {
    const Range chunk{first, std::min(first + sorted.chunk_ids(), row.occurrences.end)};
    return kWhole || has_whole_quads ? sum_as<true, kInFlight>(chunk, column, count)
                                     : sum_as<false, kInFlight / 4>(chunk, column, count);
  }

  [[nodiscard]] __device__ __forceinline__ std::int64_t place_of(std::int64_t chunk_start,
                                                                 int column) const {
    return (chunk_start >> sorted.chunk_bits) * quads_per_window + column / kQuad;
  }

  /// Requires a count above 0.
  template <bool kWhole = false>
  [[nodiscard]] __device__ __forceinline__ Quad of_row(const RowOccurrences& row, int column,
                                                       int count) const {
    Quad sum = of_chunk<kWhole, 4>(row, row.occurrences.begin, column, count);
#pragma unroll 1
    for (std::int64_t first = row.occurrences.begin + sorted.chunk_ids();
         first < row.occurrences.end; first += sorted.chunk_ids()) {
      sum = sum + chunk_sums.load(place_of(first, column));
    }
    return sum;
  }
};

// Few teams find a chunk, so each needs many loads on their way, and has the registers for them.
__global__ void __launch_bounds__(Launcher::kBlockThreads, 2)
    sum_later_chunks(RowSums sums, Span<const RowAccessor> stores) {
  for (const std::int64_t window : sums.team.items(sums.window_count)) {
    const std::int64_t start = window * sums.sorted.chunk_ids();
    const std::int64_t rows_begun = sums.sorted.rows_before.load(start + 1);
    if (rows_begun == 0) continue;
    const RowOccurrences row = sums.sorted.row_at(rows_begun - 1);
    const std::int64_t chunk =
        units_covering(start - row.occurrences.begin, sums.sorted.chunk_ids());
    const std::int64_t first = row.occurrences.begin + chunk * sums.sorted.chunk_ids();
    if (chunk == 0 || first >= row.occurrences.end || !sums.stores.contains(row.store)) continue;
    const int width = static_cast<int>(stores[row.store].width);
    for (int column = sums.team.first_column(); column < width; column += sums.team.tile_width()) {
      sums.chunk_sums.store(
          sums.place_of(first, column),
          sums.of_chunk<false, 16>(row, first, column, columns_within(width, column)));
    }
  }
}

/// Starts a row's way into the second-level cache, without holding a register for it.
template <typename T>
__device__ __forceinline__ void prefetch_row([[maybe_unused]] Span<T> row,
                                             [[maybe_unused]] Team team) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
  for (int column = team.first_column(); column < row.size(); column += team.tile_width()) {
    asm volatile("prefetch.L2 [%0];" : : "l"(row.data() + column));
  }
#endif
}

template <typename Weight>
__device__ __forceinline__ Span<Weight> row_of(const RowAccessor& store, std::int64_t slot) {
  return weights_of<Weight>(store).part(slot * store.width, store.width);
}

__device__ __forceinline__ void store_fp16(const RowAccessor& store, const StoreStep& step,
                                           RowSlot place, LaneTile tile, const Quad& weights) {
  Pack<std::uint16_t, kQuad> halves;
  if (step.optimizer.stochastic_rounding) {
    const Random draws = store.rounding_of(step.number, place.row);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      halves[i] =
          to_fp16_stochastically(weights[i], draws.at(store.first_column + tile.column + i));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) halves[i] = narrow_fp16(weights[i]);
  }
  store_quad(row_of<std::uint16_t>(store, place.slot), tile.column, tile.count, halves);
}

// It is bound by its instructions and by how many rows are under way, not by bandwidth. So the
// usual table, whose rows are one tile of whole quads, has a form of its own with fewer
// instructions and registers. The bounds are the most blocks to a multiprocessor that need no
// spill.
template <bool kWholeTile>
__global__ void __launch_bounds__(Launcher::kBlockThreads, kWholeTile ? 4 : 3)
    update_rows(RowSums sums, Span<const RowAccessor> stores, Span<const StoreStep> steps,
                Span<Quad> gradient_tiles, Span<Quad> weight_tiles, LateFault fault) {
  __shared__ TeamBoard board;
  if (fault.is_raised()) return;
  for (const std::int64_t i : sums.own_rows()) {
    const RowOccurrences found = sums.sorted.row_at(i);
    const RowAccessor& store = stores[found.store];
    const StoreStep& step = steps[found.store];
    const std::int64_t slot = slot_of(store, found.row);
    if (step.optimizer.type != OptimizerType::Sgd) {
      prefetch_row(momentum1_of(store, slot), sums.team);
      prefetch_row(exp_avg_sq_of(store, slot), sums.team);
    }

    FusedRow row{sums.team,
                 &board,
                 static_cast<int>(store.width),
                 kWholeTile,
                 LaneVector(gradient_tiles),
                 LaneVector(weight_tiles)};
    row.for_tiles([&](LaneTile tile) {
      // The weights are asked for first and used last, so that they come while gradients are
      // summed.
      Pack<std::uint16_t, kQuad> halves{};
      Quad floats{};
      if (store.fp16) {
        if (tile.count > 0) {
          halves = load_as_known<kWholeTile>(row_of<std::uint16_t>(store, slot), tile.column,
                                             tile.count);
        }
      } else if (tile.count > 0) {
        floats = load_as_known<kWholeTile>(row_of<float>(store, slot), tile.column, tile.count);
      }
      const Quad g =
          tile.count > 0 ? sums.of_row<kWholeTile>(found, tile.column, tile.count) : Quad{};
      row.g.set(tile, step.gradient_divisor == 1 ? g : g / step.gradient_divisor);
      row.w.set(tile, store.fp16 ? as_floats(halves) : floats);
    });
    row.momentum1 = momentum1_of(store, slot);
    row.exp_avg_sq = exp_avg_sq_of(store, slot);
    optimizer_step(step, row);
    row.for_tiles([&](LaneTile tile) {
      if (tile.count == 0) return;
      if (store.fp16) return store_fp16(store, step, {found.row, slot}, tile, row.w.at(tile));
      if (kWholeTile) return row_of<float>(store, slot).store_pack(tile.column, row.w.at(tile));
      store_quad(row_of<float>(store, slot), tile.column, tile.count, row.w.at(tile));
    });
  }
}

__global__ void __launch_bounds__(Launcher::kBlockThreads)
    write_row_sums(RowSums sums, Span<const RowAccessor> stores,
                   Span<const std::int64_t> first_rows, Span<const GradientList> lists) {
  for (const std::int64_t i : sums.own_rows()) {
    const RowOccurrences row = sums.sorted.row_at(i);
    const GradientList& list = lists[row.store];
    const int width = static_cast<int>(stores[row.store].width);
    const std::int64_t place = i - first_rows.load(row.store - sums.sorted.stores.begin);
    if (sums.team.lane() == 0) list.rows.store(place, row.row);
    for (int column = sums.team.first_column(); column < width; column += sums.team.tile_width()) {
      const int count = columns_within(width, column);
      store_quad(list.vectors, place * width + column, count, sums.of_row(row, column, count));
    }
  }
}

/// One for each size of team that has ids.
std::vector<RowSums> sum_hot_rows(Launcher& gpu, const PlacedBatch& batch, const SortedRows& sorted,
                                  Span<const float> gradients) {
  const std::int64_t windows = sorted.id_count() > sorted.chunk_ids()
                                   ? units_covering(sorted.id_count(), sorted.chunk_ids())
                                   : 0;
  std::vector<RowSums> sets;
  for (std::int64_t store = sorted.stores.begin; store < sorted.stores.end; ++store) {
    if (batch.id_counts[store] == 0) continue;
    const std::int64_t width = batch.stores[store].width;
    if (sets.empty() || sets.back().team.size != row_team_size(width)) {
      sets.push_back(
          {sorted, {store, store}, gradients, {}, windows, 0, {row_team_size(width)}, true});
    }
    RowSums& sums = sets.back();
    sums.stores.end = store + 1;
    sums.quads_per_window = std::max(sums.quads_per_window, units_covering(width, kQuad));
  }
  for (RowSums& sums : sets) {
    for (const BagRun& run : batch.runs) {
      if (run.ids.size() == 0 || !sums.stores.contains(run.store)) continue;
      sums.has_whole_quads &= gradients.is_aligned<kQuad>(run.vector_offset) &&
                              run.vector_stride % kQuad == 0 &&
                              batch.stores[run.store].width % kQuad == 0;
    }
    sums.chunk_sums = gpu.scratch<Quad>(windows * sums.quads_per_window);
    gpu.launch("sum_later_chunks", sum_later_chunks, gpu.grid_for(windows, sums.team.size), sums,
               batch.device.stores);
  }
  return sets;
}

void fused_update(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                  Span<const StoreStep> steps) {
  if (batch.totals().first_id == 0) return check_batch(gpu, batch);
  for (const SortedRows& sorted : sort_rows(gpu, batch)) {
    for (const RowSums& sums : sum_hot_rows(gpu, batch, sorted, gradients)) {
      const std::int64_t later_tiles =
          std::max<std::int64_t>(units_covering(sums.quads_per_window, sums.team.size) - 1, 0);
      const Grid grid = grid_for_rows(gpu, sorted, sums.team.size, later_tiles > 0);
      const auto gradient_tiles = gpu.scratch<Quad>(later_tiles * grid.blocks * grid.threads);
      const auto weight_tiles = gpu.scratch<Quad>(gradient_tiles.size());
      const bool is_whole_tile = later_tiles == 0 && sums.has_whole_quads;
      gpu.launch("update_rows", is_whole_tile ? update_rows<true> : update_rows<false>, grid, sums,
                 batch.device.stores, steps, gradient_tiles, weight_tiles, batch.device.fault);
    }
  }
}

void fused_row_gradients(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                         const std::vector<GradientList>& results) {
  const Span<const GradientList> lists = gpu.upload(results);
  for (const SortedRows& sorted : sort_rows(gpu, batch)) {
    const Span<const std::int64_t> first_rows = first_rows_of(gpu, sorted);
    for (const RowSums& sums : sum_hot_rows(gpu, batch, sorted, gradients)) {
      gpu.launch("write_row_sums", write_row_sums,
                 grid_for_rows(gpu, sorted, sums.team.size, false), sums, batch.device.stores,
                 first_rows, lists);
    }
    pad_lists(gpu, sorted, first_rows, results, lists);
  }
}

/// Collects one quad of each of a team's vectors, from terms that come in the order of their ids.
class BagSums {
 public:
  __device__ BagSums(const DeviceBatch& batch, const BagRun& run, Range vectors, Span<float> output,
                     int column, int count)
      : batch_(&batch),
        run_(&run),
        output_(output),
        vector_(vectors.begin),
        bag_end_(batch.first_id_of(run, vectors.begin + 1)),
        column_(column),
        count_(count) {}

  __device__ __forceinline__ void add(std::int64_t id, const Quad& term) {
    while (id == bag_end_) {
      write();
      bag_end_ = batch_->first_id_of(*run_, vector_ + 1);
    }
    sum_ = sum_ + term;
  }
  __device__ __forceinline__ void finish(std::int64_t vector_end) {
    while (vector_ < vector_end) write();
  }

 private:
  __device__ __forceinline__ void write() {
    store_quad(output_, run_->vector_offset + vector_ * run_->vector_stride + column_, count_,
               sum_);
    sum_ = {};
    ++vector_;
  }

  const DeviceBatch* batch_;
  const BagRun* run_;
  Span<float> output_;
  std::int64_t vector_;
  std::int64_t bag_end_;
  int column_;
  int count_;
  Quad sum_{};
};

template <typename Weight, bool kWhole>
__device__ __forceinline__ void pool_as(const DeviceBatch& batch, const RunPlace& run,
                                        const RowAccessor& store, Range vectors,
                                        Span<float> output) {
  constexpr int kInFlight = kWhole ? 8 : 4;
  const Team team{run.team_size};
  const Span<const Weight> table = weights_of<Weight>(store);
  const int width = static_cast<int>(store.width);
  const Range ids{batch.first_id_of(run, vectors.begin), batch.first_id_of(run, vectors.end)};
  for (int column = team.first_column(); column < width; column += team.tile_width()) {
    const int count = kWhole ? kQuad : columns_within(width, column);
    BagSums sums(batch, run, vectors, output, column, count);
    for (std::int64_t first = ids.begin; first < ids.end; first += kInFlight) {
      std::int64_t slots[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        slots[i] = first + i < ids.end ? batch.rows.load(first + i) : +kNoRow;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (!run.has_row(slots[i])) slots[i] = kNoRow;
      }
      if (store.indexed()) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) slots[i] = slot_of(store, slots[i]);
      }
      // A sum that starts from zero is never -0, so adding zeros for kNoRow changes nothing.
      Pack<Weight, kQuad> terms[kInFlight] = {};
      float weights[kInFlight];
      const bool weighted = run.weighted;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool reads = slots[i] != kNoRow;
        if (reads) terms[i] = load_as_known<kWhole>(table, slots[i] * width + column, count);
        weights[i] = reads && weighted ? batch.weights.load(first + i) : 1.0F;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < ids.end) sums.add(first + i, weights[i] * as_floats(terms[i]));
      }
    }
    sums.finish(vectors.end);
  }
}

/// Reports what is wrong in a team's vectors, and gives whether their bags may be walked. It stands
/// apart from the loop that adds rows, which has no register to spare.
__device__ __forceinline__ bool check_share(const DeviceBatch& batch, const RunPlace& run,
                                            Range vectors) {
  bool is_legal = true;
  for (std::int64_t vector = vectors.begin; run.pooled && vector < vectors.end; ++vector) {
    is_legal &= batch.accepts_bag(run, vector);
  }
  if (!is_legal) return false;
  const std::int64_t end = batch.first_id_of(run, vectors.end);
  for (std::int64_t id = batch.first_id_of(run, vectors.begin) + Team{run.team_size}.lane();
       id < end; id += run.team_size) {
    static_cast<void>(batch.accepts_row(run, batch.rows.load(id)));
  }
  return true;
}

__global__ void __launch_bounds__(Launcher::kBlockThreads, 3)
    pool_bags(DeviceBatch batch, std::int64_t warp_count, Span<float> output) {
  for (const std::int64_t warp : warp_items(warp_count)) {
    const RunPlace& run = batch.run_with(&RunPlace::first_warp, warp);
    const std::int64_t team =
        (warp - run.first_warp) * (kWarpSize / run.team_size) + lane_index() / run.team_size;
    const Range vectors{team * run.vectors_per_team,
                        std::min((team + 1) * run.vectors_per_team, run.vector_count())};
    if (vectors.size() <= 0 || !check_share(batch, run, vectors)) continue;
    const RowAccessor& store = batch.stores[run.store];
    // A store's memory is aligned, so its width decides for every row.
    const bool whole = store.width % kQuad == 0;
    if (store.fp16 && whole) {
      pool_as<std::uint16_t, true>(batch, run, store, vectors, output);
    } else if (store.fp16) {
      pool_as<std::uint16_t, false>(batch, run, store, vectors, output);
    } else if (whole) {
      pool_as<float, true>(batch, run, store, vectors, output);
    } else {
      pool_as<float, false>(batch, run, store, vectors, output);
    }
  }
}

template <typename Weight, bool kWhole>
__device__ __forceinline__ void add_products(const RowAccessor& store, std::int64_t slot,
                                             Span<const float> gradient, ColumnSum& sum) {
  constexpr int kInFlight = kWhole ? 4 : 1;
  constexpr int kTile = kQuad * ColumnSum::kLeastLanes;
  const int width = static_cast<int>(store.width);
  const Span<const Weight> row = weights_of<Weight>(store).part(slot * width, width);
  for (int first = Team{ColumnSum::kLeastLanes}.first_column(); first < width;
       first += kInFlight * kTile) {
    Pack<Weight, kQuad> weights[kInFlight] = {};
    Quad gradients[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = first + i * kTile;
      if (column >= width) continue;
      weights[i] = load_as_known<kWhole>(row, column, columns_within(width, column));
      gradients[i] = load_as_known<kWhole>(gradient, column, columns_within(width, column));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum.add(as_floats(weights[i]) * gradients[i]);
  }
}

/// The smallest team holds the CPU's sixteen partial sums as its columns come, so its lanes meet
/// only once, at the end of the row.
__global__ void __launch_bounds__(Launcher::kBlockThreads)
    multiply_rows_and_gradients(DeviceBatch batch, std::int64_t id_count,
                                Span<const float> gradients, Span<float> result) {
  __shared__ TeamBoard board;
  if (batch.fault.is_raised()) return;
  const Team team{ColumnSum::kLeastLanes};
  for (const std::int64_t position : team.items(id_count)) {
    const IdPlace place = batch.id_at(position);
    if (!place.run->weighted) continue;
    const RowAccessor& store = batch.stores[place.run->store];
    const std::int64_t slot = slot_of(store, batch.rows.load(place.id));
    const Span<const float> gradient = gradients.part(place.vector_offset, store.width);
    const bool whole = store.width % kQuad == 0 && gradient.is_aligned<kQuad>();
    ColumnSum sum(team, board);
    if (slot != kNoRow && store.fp16) {
      whole ? add_products<std::uint16_t, true>(store, slot, gradient, sum)
            : add_products<std::uint16_t, false>(store, slot, gradient, sum);
    } else if (slot != kNoRow) {
      whole ? add_products<float, true>(store, slot, gradient, sum)
            : add_products<float, false>(store, slot, gradient, sum);
    }
    const float product = sum.total();
    if (team.lane() == 0) result.store(place.id, product);
  }
}

void fused_forward(Launcher& gpu, const PlacedBatch& batch, Span<float> output) {
  const std::int64_t warp_count = batch.totals().first_warp;
  gpu.launch("pool_bags", pool_bags, gpu.grid_for(warp_count, kWarpSize), batch.device, warp_count,
             output);
}

void fused_weight_gradients(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                            Span<float> result) {
  const std::int64_t id_count = batch.totals().first_id;
  check_batch(gpu, batch);
  gpu.launch("multiply_rows_and_gradients", multiply_rows_and_gradients,
             gpu.grid_for(id_count, ColumnSum::kLeastLanes), batch.device, id_count, gradients,
             result);
}

}  // namespace

}  // namespace shardsim::SHARDSIM_GPU::table_lookup

std::shared_ptr<const shardsim::LookupKernel> shardsim::SHARDSIM_GPU::make_fused_kernel() {
  using namespace table_lookup;
  return make_lookup_kernel({.forward = fused_forward,
                             .update = fused_update,
                             .row_gradients = fused_row_gradients,
                             .weight_gradients = fused_weight_gradients});
}
