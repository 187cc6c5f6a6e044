#include "shardsim/oracle/table_update.h"

#include <algorithm>

#include "shardsim/oracle/interval.h"

namespace shardsim::sim::oracle {
namespace {

std::vector<float> floats_if_exact(std::span<const Interval> values) {
  std::vector<float> floats(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i].is_exact() || !values[i].is_finite()) return {};
    floats[i] = static_cast<float>(values[i].low);
  }
  return floats;
}

}  // namespace

TableUpdate::TableUpdate(TableModel& model, const TableStep& step, const Gradients& gradients,
                         const OwnFormula* own_formula)
    : model_(model),
      optimizer_(model.config().optimizer, model.begin_update(), own_formula, model.differences(),
                 model.config().data_type),
      occurrences_(model.replica_count(), std::vector<RowOccurrences>(model.row_shard_count())) {
  const TableConfig& table = model.config();
  for (std::int64_t row = 0; model.updates_all_rows() && row < table.num_embeddings; ++row) {
    occurrences_[0][0].try_emplace(row);
  }
  const bool divides_first = model.differs_in(Difference::GradientDividedFirst);
  // Occurrences point into these lists.
  received_.reserve(step.features.size() * model.world_size());
  received_floats_.reserve(received_.capacity());
  for (std::int32_t feature = 0; feature < count_of(step.features); ++feature) {
    const std::vector<float>& positions = model.position_weights(feature);
    std::vector<Sum> position_sums(positions.size());
    for (Rank rank = 0; rank < model.world_size(); ++rank) {
      const RoutedFeature& routed = step.features[feature][rank];
      const std::int32_t replica = model.replica_of(rank);
      received_.push_back(received_gradients(routed, gradients(feature, rank)));
      const std::vector<float>& floats =
          received_floats_.emplace_back(floats_if_exact(received_.back()));
      for (std::int64_t place = 0; place < count_of(routed.sent); ++place) {
        const SentId& sent = routed.sent[place];
        if (sent.row == kNoRow) continue;
        const std::int64_t vector = routed.pooled ? sent.bag : place;
        const std::int64_t first = vector * table.embedding_dim;
        const Interval* gradient = &received_.back()[first];
        const bool is_plain = !floats.empty() && sent.weight == 1 && !divides_first;
        std::vector<Occurrence>& occurrences = occurrences_[replica][sent.row_shard][sent.row];
        occurrences.push_back({sent.weight, gradient, is_plain ? &floats[first] : nullptr});
        if (table.feature_processor) {
          add_position_gradient(sent, replica, gradient, position_sums[sent.position]);
        }
      }
    }
    std::vector<Interval>& updated = position_weights_.emplace_back();
    for (std::size_t position = 0; position < positions.size(); ++position) {
      const Interval gradient = divided_once(position_sums[position].total(), model.world_size());
      updated.push_back(positions[position] - table.feature_processor->learning_rate * gradient);
    }
  }
}

std::int32_t TableUpdate::group_size() const {
  return model_.world_size() / model_.replica_count();
}

Interval TableUpdate::share_of(Interval gradient) const {
  if (!model_.differs_in(Difference::GradientDividedFirst)) return gradient;
  // The reciprocal's own rounding makes room for a division in two stages.
  return gradient * (Interval(1.0F) / static_cast<float>(group_size()));
}

std::vector<Interval> TableUpdate::received_gradients(const RoutedFeature& routed,
                                                      const Vectors& gradient) const {
  const TableConfig& table = model_.config();
  const std::int64_t width = table.embedding_dim;
  const float limit = table.optimizer.max_gradient * static_cast<float>(group_size());
  const auto ids_of = [&](std::int64_t vector) {
    const Range ids = routed.ids_of(vector);
    return std::span(routed.sent).subspan(ids.begin, ids.size());
  };
  // That division is of each sample's vector, so it comes before the sum over a bag's samples.
  const bool divides_samples = model_.differs_in(Difference::DivisorEpsilon);
  std::vector<Sum> sums(routed.vector_count() * width);
  for (std::int64_t output = 0; output < count_of(routed.vector_of); ++output) {
    const std::int64_t vector = routed.vector_of[output];
    for (std::int64_t column = 0; column < width; ++column) {
      const float given = gradient.values[output * width + column];
      const float value = limit > 0 ? std::clamp(given, -limit, limit) : given;
      model_.clamped_gradient_count += value != given ? 1 : 0;
      Sum& sum = sums[vector * width + column];
      if (divides_samples) {
        sum.add(model_.pooled(value, ids_of(vector)));
      } else {
        sum.add(value);
      }
    }
  }
  const bool divides_sums = !divides_samples && table.pooling == Pooling::Mean;
  std::vector<Interval> received(sums.size());
  for (std::int64_t vector = 0; vector < routed.vector_count(); ++vector) {
    const auto sent = ids_of(vector);
    for (std::int64_t i = vector * width; i < (vector + 1) * width; ++i) {
      const Interval total = sums[i].total();
      received[i] = model_.sent_backward(divides_sums ? model_.pooled(total, sent) : total);
    }
  }
  return received;
}

void TableUpdate::add_position_gradient(const SentId& sent, std::int32_t replica,
                                        const Interval* gradient, Sum& sum) const {
  for (std::int32_t block = 0; block < model_.block_count(); ++block) {
    ShardModel& shard = model_.shard({replica, block, sent.row_shard});
    const ModelRow& row = shard.touch(sent.row);
    Sum dot;
    for (std::int64_t column = 0; column < shard.columns().size(); ++column) {
      dot.add_product(row.values[column], share_of(gradient[shard.columns().begin + column]));
    }
    // What was divided is multiplied back, and divided again as the ranks average it.
    const bool was_divided = model_.differs_in(Difference::GradientDividedFirst);
    const auto count = static_cast<float>(group_size());
    sum.add(was_divided ? count * share_of(count * dot.total()) : dot.total());
  }
}

ShardPrediction TableUpdate::predict_shard(ShardKey key) const {
  ShardPrediction prediction;
  std::vector<const RowOccurrences::value_type*> rows;
  rows.reserve(occurrences_[key.replica][key.row_shard].size());
  prediction.rows.reserve(rows.capacity());
  for (const auto& row : occurrences_[key.replica][key.row_shard]) {
    prediction.rows.push_back(row.first);
    rows.push_back(&row);
    model_.note_trained(key, row.first);
  }
  prediction.predict = [this, key, rows = std::move(rows)](std::size_t index,
                                                           std::vector<Interval>& values) {
    predict_row(key, *rows[index], values);
  };
  return prediction;
}

void TableUpdate::sum_gradients(std::span<const Occurrence> occurrences, Range columns,
                                std::span<Interval> sums) const {
  terms_.clear();
  for (const Occurrence& occurrence : occurrences) {
    if (occurrence.terms != nullptr) terms_.push_back(occurrence.terms);
  }
  if (terms_.size() == occurrences.size()) return sum_columns(terms_, columns.begin, sums);
  for (std::int64_t column = columns.begin; column < columns.end; ++column) {
    Sum sum;
    for (const Occurrence& occurrence : occurrences) {
      sum.add_product(occurrence.weight, share_of(occurrence.gradient[column]));
    }
    sums[column - columns.begin] = sum.total();
  }
}

void TableUpdate::predict_row(ShardKey key, const RowOccurrences::value_type& row,
                              std::vector<Interval>& values) const {
  ShardModel& shard = model_.shard(key);
  const Range columns = shard.columns();
  const std::int32_t divisor =
      model_.differs_in(Difference::GradientDividedFirst) ? 1 : group_size();
  gradient_.resize(columns.size());
  sum_gradients(row.second, columns, gradient_);
  for (Interval& sum : gradient_) sum = divided_once(sum, divisor);
  const std::vector<float>& before = shard.touch(row.first).values;
  values.assign(before.begin(), before.end());
  const TableConfig& table = model_.config();
  const bool rounds_step = table.data_type == Precision::Fp16 &&
                           (table.optimizer.type == OptimizerType::Sgd ||
                            table.optimizer.type == OptimizerType::Adagrad) &&
                           model_.differs_in(Difference::Fp16StepRounded);
  // SGD's and Adagrad's steps do not depend on the weights, so from zero they give the step itself.
  if (rounds_step) std::fill_n(values.begin(), columns.size(), Interval());
  optimizer_.apply(gradient_, values);
  if (const double most = table.optimizer.max_norm; most > 0) {
    // A row that was scaled down lies on the limit, but for rounding.
    double squares = 0;
    for (std::int64_t i = 0; i < columns.size(); ++i) squares += values[i].low * values[i].low;
    model_.limited_norm_count += squares > 0.999 * most * most ? 1 : 0;
  }
  for (std::int64_t i = 0; table.data_type == Precision::Fp16 && i < columns.size(); ++i) {
    if (rounds_step) values[i] = before[i] + stored_as_fp16(values[i], false);
    values[i] = stored_as_fp16(values[i], table.optimizer.stochastic_rounding);
  }
}

}  // namespace shardsim::sim::oracle
