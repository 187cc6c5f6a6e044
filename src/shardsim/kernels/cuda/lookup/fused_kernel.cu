// The routines of the fused kernel that read rows id by id.
//
// A lookup is bound by how many bytes are on their way from memory at once. So a team asks for
// several rows before it adds the first, and goes on across the ends of its bags while it does.

#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/lookup/fused_backward.cuh"

namespace shardsim::SHARDSIM_GPU::table_lookup {
namespace {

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
      if (store.indexed()) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) slots[i] = store.slot_of(slots[i]);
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

__global__ void __launch_bounds__(Launcher::kBlockThreads)
    pool_bags(DeviceBatch batch, std::int64_t warp_count, Span<float> output) {
  for (const std::int64_t warp : warp_items(warp_count)) {
    const RunPlace& run = batch.run_with(&RunPlace::first_warp, warp);
    const std::int64_t team =
        (warp - run.first_warp) * (kWarpSize / run.team_size) + lane_index() / run.team_size;
    const Range vectors{team * run.vectors_per_team,
                        std::min((team + 1) * run.vectors_per_team, run.vector_count())};
    if (vectors.size() <= 0) continue;
    const RowAccessor& store = in_place(batch.stores, run.store);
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
  const Team team{ColumnSum::kLeastLanes};
  for (const std::int64_t position : team.items(id_count)) {
    const IdPlace place = batch.id_at(position);
    if (!place.run->weighted) continue;
    const RowAccessor& store = in_place(batch.stores, place.run->store);
    const std::int64_t slot = store.slot_of(batch.rows.load(place.id));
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

void fused_forward(Launcher& gpu, const CheckedBatch& batch, Span<float> output) {
  const std::int64_t warp_count = batch.totals().first_warp;
  gpu.launch("pool_bags", pool_bags, gpu.grid_for(warp_count, kWarpSize), batch.device, warp_count,
             output);
}

void fused_weight_gradients(Launcher& gpu, const CheckedBatch& batch, Span<const float> gradients,
                            Span<float> result) {
  const std::int64_t id_count = batch.totals().first_id;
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
