#include "shardsim/modules/position_weights.h"

#include <algorithm>

namespace shardsim {
namespace {

// Ids of one feature, and the weights that their positions index.
struct PositionedIds {
  Range ids;
  Range weights;
};

std::vector<PositionedIds> positioned_ids(const LocalBatch& batch,
                                          const std::vector<Range>& ranges) {
  std::vector<PositionedIds> result;
  for (const LocalRun& run : batch.runs) {
    if (ranges[run.lookup].size() == 0) continue;
    require_within("positions", run.bags.ids, batch.id_weights.size());
    result.push_back({run.bags.ids, ranges[run.lookup]});
  }
  return result;
}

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

}  // namespace

PositionWeights::PositionWeights(Stream& stream, const std::vector<TableConfig>& tables,
                                 const std::vector<Lookup>& lookups) {
  std::int64_t size = 0;
  for (const Lookup& lookup : lookups) {
    const auto processor =
        tables[lookup.table].feature_processor.value_or(FeatureProcessorConfig{});
    ranges_.push_back({size, size + processor.max_length});
    learning_rates_.push_back(processor.learning_rate);
    size += processor.max_length;
  }
  if (size > 0) values_ = upload(stream, std::vector<float>(size, 1.0F), "position weights");
}

bool PositionWeights::applies_to(const LocalBatch& batch) const {
  return !empty() && std::ranges::any_of(batch.runs, [&](const LocalRun& run) {
    return ranges_[run.lookup].size() > 0;
  });
}

void PositionWeights::weigh(Stream& stream, LocalBatch& batch) const {
  if (!applies_to(batch)) {
    batch.weights = batch.id_weights;
    return;
  }
  batch.weights = batch.id_weights.to(stream);
  stream.enqueue(
      {.label = "gather position weights",
       .reads = {batch.id_weights.region(), values_.region()},
       .writes = {batch.weights.region()},
       .run = [runs = positioned_ids(batch, ranges_), positions = batch.id_weights.span(),
               values = values_.span(), weights = batch.weights.span()] {
         for_each_position(runs, positions, [&](std::int64_t id, std::int64_t weight) {
           weights[id] = values[weight];
         });
       }});
}

void PositionWeights::accumulate(Stream& stream, const LocalBatch& batch,
                                 const Tensor<float>& id_gradients,
                                 const Tensor<float>& gradient) const {
  require_size("gradients of id weights", id_gradients.size(), batch.id_weights.size());
  require_size("position gradient", gradient.size(), values_.size());
  stream.enqueue(
      {.label = "sum position gradients",
       .reads = {batch.id_weights.region(), id_gradients.region()},
       .writes = {gradient.region()},
       .run = [runs = positioned_ids(batch, ranges_), positions = batch.id_weights.span(),
               terms = id_gradients.span(), sums = gradient.span()] {
         for_each_position(runs, positions, [&](std::int64_t id, std::int64_t weight) {
           sums[weight] += terms[id];
         });
       }});
}

void PositionWeights::update(Stream& stream, const Tensor<float>& gradient,
                             std::int32_t divisor) const {
  require_size("position gradient", gradient.size(), values_.size());
  stream.enqueue({.label = "update position weights",
                  .reads = {gradient.region()},
                  .writes = {values_.region()},
                  .run = [ranges = ranges_, rates = learning_rates_, sums = gradient.span(),
                          values = values_.span(), count = static_cast<float>(divisor)] {
                    for (std::size_t lookup = 0; lookup < ranges.size(); ++lookup) {
                      for (auto i = ranges[lookup].begin; i < ranges[lookup].end; ++i) {
                        values[i] -= rates[lookup] * (sums[i] / count);
                      }
                    }
                  }});
}

}  // namespace shardsim
