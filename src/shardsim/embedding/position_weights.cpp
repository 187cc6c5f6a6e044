#include "shardsim/embedding/position_weights.h"

#include <algorithm>
#include <utility>

namespace shardsim {
namespace {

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

}  // namespace

PositionWeights::PositionWeights(Stream& stream, const std::vector<TableConfig>& tables,
                                 const std::vector<Lookup>& lookups,
                                 std::shared_ptr<const PositionKernel> kernel)
    : kernel_(std::move(kernel)) {
  std::int64_t size = 0;
  for (const Lookup& lookup : lookups) {
    const auto processor =
        tables[lookup.table].feature_processor.value_or(FeatureProcessorConfig{});
    ranges_.push_back({size, size + processor.max_length});
    learning_.push_back({ranges_.back(), processor.learning_rate});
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
  kernel_->weigh(stream, positioned_ids(batch, ranges_), batch.id_weights, values_, batch.weights);
}

void PositionWeights::accumulate(Stream& stream, const LocalBatch& batch,
                                 const Tensor<float>& id_gradients,
                                 const Tensor<float>& gradient) const {
  require_size("gradients of id weights", id_gradients.size(), batch.id_weights.size());
  require_size("position gradient", gradient.size(), values_.size());
  kernel_->accumulate(stream, positioned_ids(batch, ranges_), batch.id_weights, id_gradients,
                      gradient);
}

void PositionWeights::update(Stream& stream, const Tensor<float>& gradient,
                             std::int32_t divisor) const {
  require_size("position gradient", gradient.size(), values_.size());
  kernel_->update(stream, learning_, gradient, static_cast<float>(divisor), values_);
}

}  // namespace shardsim
