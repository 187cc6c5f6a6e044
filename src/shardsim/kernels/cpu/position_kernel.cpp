#include "shardsim/kernels/position_kernel.h"

#include <utility>

namespace shardsim {
namespace {

// Calls visit(id, weight) with indices into the batch's ids and into all the position weights.
template <typename Visit>
void for_each_position(const std::vector<PositionedIds>& runs, std::span<const float> positions,
                       Visit visit) {
  for (const PositionedIds& run : runs) {
    for (std::int64_t id = run.ids.begin; id < run.ids.end; ++id) {
      SHARDSIM_ASSERT(positions[id] >= 0 && positions[id] < static_cast<float>(run.weights.size()));
      visit(id, run.weights.begin + static_cast<std::int64_t>(positions[id]));
    }
  }
}

class CpuPositionKernel final : public PositionKernel {
 public:
  void weigh(Stream& stream, std::vector<PositionedIds> runs, const Tensor<float>& positions,
             const Tensor<float>& values, const Tensor<float>& id_weights) const override {
    stream.enqueue({.label = "gather position weights",
                    .reads = {positions.region(), values.region()},
                    .writes = {id_weights.region()},
                    .run = [runs = std::move(runs), places = positions.span(), from = values.span(),
                            to = id_weights.span()] {
                      for_each_position(runs, places, [&](std::int64_t id, std::int64_t weight) {
                        to[id] = from[weight];
                      });
                    }});
  }

  void accumulate(Stream& stream, std::vector<PositionedIds> runs, const Tensor<float>& positions,
                  const Tensor<float>& id_gradients, const Tensor<float>& sums) const override {
    stream.enqueue({.label = "sum position gradients",
                    .reads = {positions.region(), id_gradients.region()},
                    .writes = {sums.region()},
                    .run = [runs = std::move(runs), places = positions.span(),
                            terms = id_gradients.span(), to = sums.span()] {
                      for_each_position(runs, places, [&](std::int64_t id, std::int64_t weight) {
                        to[weight] += terms[id];
                      });
                    }});
  }

  void update(Stream& stream, std::vector<LearningRange> ranges, const Tensor<float>& sums,
              float divisor, const Tensor<float>& values) const override {
    stream.enqueue(
        {.label = "update position weights",
         .reads = {sums.region()},
         .writes = {values.region()},
         .run = [ranges = std::move(ranges), from = sums.span(), to = values.span(), divisor] {
           for (const LearningRange& range : ranges) {
             for (std::int64_t i = range.weights.begin; i < range.weights.end; ++i) {
               to[i] -= range.learning_rate * (from[i] / divisor);
             }
           }
         }});
  }
};

}  // namespace

std::shared_ptr<const PositionKernel> make_cpu_position_kernel() {
  return std::make_shared<CpuPositionKernel>();
}

}  // namespace shardsim
