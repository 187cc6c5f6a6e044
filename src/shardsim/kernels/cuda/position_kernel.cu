// A weight's gradient is a sum over every id at its position. The ids are sorted by weight, which
// takes one pass for up to 255 weights, and a block then sums each weight's ids in a fixed order.

#include "shardsim/kernels/cuda/block_sum.cuh"
#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace positioning {
namespace {

constexpr int kSummingThreads = 128;

struct PositionRuns {
  Span<const PositionedIds> runs;
  Span<const Range> items;
  std::int64_t item_count;
  Span<const float> positions;
  LateFault fault;

  struct Positioned {
    std::int64_t id;
    std::int64_t weight;
  };

  // An id with no such weight is reported, and gets -1.
  __device__ __forceinline__ Positioned at(std::int64_t item) const {
    const std::int64_t index = range_index(items, item);
    const PositionedIds run = runs.load(index);
    const std::int64_t id = run.ids.begin + item - items.load(index).begin;
    const float position = positions.load(id);
    if (position >= 0 && position < static_cast<float>(run.weights.size())) {
      return {id, run.weights.begin + static_cast<std::int64_t>(position)};
    }
    fault.report(nullptr);
    return {id, -1};
  }
};

[[noreturn]] void refuse_position(const GpuFault& /*fault*/) {
  fail_assertion("each position has a weight", __FILE__, __LINE__);
}

PositionRuns upload_runs(Launcher& gpu, const std::vector<PositionedIds>& runs,
                         Span<const float> positions) {
  EndToEnd items;
  for (const PositionedIds& run : runs) items.add(run.ids.size());
  return {gpu.upload(runs), gpu.upload(items.ranges()), items.total(), positions,
          gpu.watch_later(refuse_position)};
}

__global__ void gather_weights(PositionRuns runs, Span<const float> values,
                               Span<float> id_weights) {
  for (const std::int64_t item : thread_items(runs.item_count)) {
    const auto [id, weight] = runs.at(item);
    if (weight >= 0) id_weights.store(id, values.load(weight));
  }
}

__global__ void key_by_weight(PositionRuns runs, Span<std::uint64_t> weights,
                              Span<std::int64_t> ids) {
  for (const std::int64_t item : thread_items(runs.item_count)) {
    const auto [id, weight] = runs.at(item);
    weights.store(item, weight < 0 ? 0 : weight);
    ids.store(item, id);
  }
}

__global__ void __launch_bounds__(kSummingThreads)
    sum_by_weight(Span<const std::uint64_t> weights, Span<const std::int64_t> ids,
                  Span<const float> terms, Span<float> sums) {
  for (const std::int64_t weight : block_items(sums.size())) {
    const std::int64_t begin = count_below(weights, static_cast<std::uint64_t>(weight));
    const std::int64_t end = count_below(weights, static_cast<std::uint64_t>(weight + 1));
    if (begin == end) continue;
    double sum = 0;
    for (std::int64_t i = begin + threadIdx.x; i < end; i += kSummingThreads) {
      sum += terms.load(ids.load(i));
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums.store(weight, static_cast<float>(sums.load(weight) + sum));
  }
}

__global__ void descend(Span<const LearningRange> ranges, Span<const Range> items,
                        std::int64_t item_count, Span<const float> sums, float divisor,
                        Span<float> values, LateFault fault) {
  if (fault.is_raised()) return;
  for (const std::int64_t item : thread_items(item_count)) {
    const std::int64_t index = range_index(items, item);
    const LearningRange range = ranges.load(index);
    const std::int64_t i = range.weights.begin + item - items.load(index).begin;
    values.store(i, values.load(i) - range.learning_rate * (sums.load(i) / divisor));
  }
}

void accumulate_by_weight(Launcher& gpu, const PositionRuns& runs, Span<const float> terms,
                          Span<float> sums) {
  const std::int64_t count = runs.item_count;
  if (count == 0) return;
  const auto weights = gpu.scratch<std::uint64_t>(count);
  const auto ids = gpu.scratch<std::int64_t>(count);
  const auto sorted_weights = gpu.scratch<std::uint64_t>(count);
  const auto sorted_ids = gpu.scratch<std::int64_t>(count);
  gpu.launch("key_by_weight", key_by_weight, gpu.grid_for(count), runs, weights, ids);
  gpu.sort_pairs(weights, sorted_weights, ids, sorted_ids, bits_for(sums.size()));
  gpu.launch("sum_by_weight", sum_by_weight, gpu.blocks_for(sums.size(), kSummingThreads),
             sorted_weights, sorted_ids, terms, sums);
}

class GpuPositionKernel final : public PositionKernel {
 public:
  void weigh(Stream& stream, std::vector<PositionedIds> runs, const Tensor<float>& positions,
             const Tensor<float>& values, const Tensor<float>& id_weights) const override {
    enqueue(stream,
            {.label = "gather position weights",
             .reads = {positions.region(), values.region()},
             .writes = {id_weights.region()}},
            [runs = std::move(runs), places = span_of(positions), from = span_of(values),
             to = span_of(id_weights)](Launcher& gpu) {
              const PositionRuns listed = upload_runs(gpu, runs, places);
              gpu.launch("gather_weights", gather_weights, gpu.grid_for(listed.item_count), listed,
                         from, to);
            });
  }

  void accumulate(Stream& stream, std::vector<PositionedIds> runs, const Tensor<float>& positions,
                  const Tensor<float>& id_gradients, const Tensor<float>& sums) const override {
    enqueue(stream,
            {.label = "sum position gradients",
             .reads = {positions.region(), id_gradients.region()},
             .writes = {sums.region()}},
            [runs = std::move(runs), places = span_of(positions), terms = span_of(id_gradients),
             to = span_of(sums)](Launcher& gpu) {
              accumulate_by_weight(gpu, upload_runs(gpu, runs, places), terms, to);
            });
  }

  void update(Stream& stream, std::vector<LearningRange> ranges, const Tensor<float>& sums,
              float divisor, const Tensor<float>& values) const override {
    enqueue(
        stream,
        {.label = "update position weights", .reads = {sums.region()}, .writes = {values.region()}},
        [ranges = std::move(ranges), from = span_of(sums), divisor,
         to = span_of(values)](Launcher& gpu) {
          EndToEnd items;
          for (const LearningRange& range : ranges) items.add(range.weights.size());
          gpu.launch("descend", descend, gpu.grid_for(items.total()), gpu.constant(ranges),
                     gpu.constant(items.ranges()), items.total(), from, divisor, to,
                     gpu.watch_later());
        });
  }
};

}  // namespace
}  // namespace positioning

std::shared_ptr<const PositionKernel> make_position_kernel() {
  return std::make_shared<positioning::GpuPositionKernel>();
}

}  // namespace shardsim::SHARDSIM_GPU
