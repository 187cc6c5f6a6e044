#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "workload.h"

namespace shardsim::gpu_bench {

enum class LookupCall : std::uint8_t { Forward, Update, RowGradients, WeightGradients };

struct LookupShape {
  LookupCall call = LookupCall::Forward;
  std::int64_t width = Sizes::kWidth;
  std::int64_t bag_length = Sizes::kBagLength;  ///< 0 for sequence embeddings.
  bool fp16 = false;
  OptimizerType optimizer = OptimizerType::Sgd;
  double exponent = 0;  ///< Of the ids' power law.
  bool dense = false;
  bool is_published = false;

  [[nodiscard]] std::int64_t table_count(const Sizes& sizes) const {
    return is_published ? 10 : sizes.tables;
  }
  /// A narrow table has more rows, so that it too is larger than the cache.
  [[nodiscard]] std::int64_t row_count(const Sizes& sizes) const {
    if (is_published) return sizes.published_rows;
    return sizes.rows * std::max<std::int64_t>(Sizes::kWidth / width, 1);
  }
  [[nodiscard]] std::int64_t bag_count(const Sizes& sizes) const {
    return is_published ? sizes.published_ids : sizes.bags * (bag_length > 1 ? 1 : 8);
  }
  /// For bench/embedding_bag.py.
  [[nodiscard]] std::string as_json(const Sizes& sizes, const char* part) const {
    return fmt::format(R"({{"tables":{},"rows":{},"width":{},"bags":{},"bag_length":{},)"
                       R"("exponent":{},"fp16":{},"part":"{}"}})",
                       table_count(sizes), row_count(sizes), width, bag_count(sizes), bag_length,
                       exponent, fp16, part);
  }
};

/// The shape on which NVIDIA's recsys-examples time FBGEMM.
inline constexpr LookupShape kPublishedShape{
    .bag_length = 0, .exponent = 1.05, .is_published = true};

/// One run for each table, with the vectors of all the tables side by side.
class LookupOperands {
 public:
  LookupOperands(const Site& site, const LookupShape& shape)
      : site_(site),
        shape_(shape),
        kernel_(shape.dense ? site.parts.dense_kernel : site.parts.fused_kernel),
        table_count_(shape.table_count(site.sizes)),
        row_count_(shape.row_count(site.sizes)),
        bag_count_(shape.bag_count(site.sizes)),
        ids_per_table_(bag_count_ * std::max<std::int64_t>(shape.bag_length, 1)),
        vectors_(some_floats(site, table_count_ * bag_count_ * shape.width)) {
    std::vector<std::int64_t> rows;
    for (std::int32_t table = 0; table < table_count_; ++table) add_table(table, rows);
    std::vector<std::int64_t> offsets(table_count_ * bag_count_ + 1);
    for (std::int64_t bag = 0; bag < count_of(offsets); ++bag)
      offsets[bag] = bag * shape.bag_length;
    batch_.offsets = upload(site.stream, offsets, "offsets");
    batch_.rows = upload(site.stream, rows, "rows");
    if (shape.call == LookupCall::WeightGradients) {
      batch_.weights = some_floats(site, count_of(rows));
      products_ = {site.stream, count_of(rows), "weight gradients"};
    }
  }

  void call() const {
    switch (shape_.call) {
      case LookupCall::Forward:
        return kernel_->forward(site_.stream, batch_, vectors_);
      case LookupCall::Update:
        return kernel_->backward_update(site_.stream, batch_, vectors_, steps_);
      case LookupCall::RowGradients:
        return kernel_->row_gradients(site_.stream, batch_, vectors_, sums_);
      case LookupCall::WeightGradients:
        return kernel_->weight_gradients(site_.stream, batch_, vectors_, products_);
    }
  }

  /// Of rows and their gradients, the last table's.
  [[nodiscard]] std::vector<double> result() const {
    if (shape_.call == LookupCall::Forward) return reader_of(site_, vectors_)();
    if (shape_.call == LookupCall::WeightGradients) return reader_of(site_, products_)();
    if (shape_.call == LookupCall::RowGradients) return reader_of(site_, sums_.back().vectors)();
    site_.stream.synchronize();
    return as_doubles(batch_.stores.back()->read(batch_.stores.back()->held_rows()).weights);
  }

  [[nodiscard]] std::int64_t bytes() const {
    const RowStore& store = *batch_.stores.back();
    const std::int64_t row = shape_.width * (shape_.fp16 ? 2 : 4);
    const std::int64_t state = 4 * (store.momentum1_width() + store.exp_avg_sq_width());
    const std::int64_t ids = batch_.rows.size();
    const std::int64_t operands = 8 * ids + 4 * vectors_.size() + 4 * products_.size() +
                                  (shape_.bag_length > 0 ? 8 * batch_.offsets.size() : 0);
    if (shape_.call == LookupCall::Update) return operands + 2 * distinct_rows_ * (row + state);
    if (shape_.call != LookupCall::RowGradients) return operands + ids * row;
    return operands + count_of(sums_) * sums_.back().rows.size() * (8 + 4 * shape_.width);
  }

  [[nodiscard]] std::string embedding_bag() const {
    const bool backward = shape_.call == LookupCall::Update;
    if ((!backward && shape_.call != LookupCall::Forward) ||
        shape_.optimizer != OptimizerType::Sgd || (backward && shape_.fp16)) {
      return "null";
    }
    return shape_.as_json(site_.sizes, backward ? "backward" : "forward");
  }

 private:
  void add_table(std::int32_t number, std::vector<std::int64_t>& rows) {
    const TableConfig table{.name = std::to_string(number),
                            .num_embeddings = row_count_,
                            .embedding_dim = shape_.width,
                            .data_type = shape_.fp16 ? Precision::Fp16 : Precision::Fp32,
                            .optimizer = {.type = shape_.optimizer, .learning_rate = 0x1p-10F},
                            .storage = RowStorage::Flat};
    batch_.stores.push_back(
        std::make_shared<RowStore>(site_.stream, EmbeddingsConfig{.dyadic_weights = true}, table,
                                   Range{0, row_count_}, Range{0, shape_.width}));
    batch_.runs.push_back({.store = number,
                           .bags = {number * bag_count_, (number + 1) * bag_count_},
                           .ids = {number * ids_per_table_, (number + 1) * ids_per_table_},
                           .pooled = shape_.bag_length > 0,
                           .weighted = shape_.call == LookupCall::WeightGradients,
                           .vector_offset = number * shape_.width,
                           .vector_stride = table_count_ * shape_.width});
    steps_.push_back({table.optimizer});
    for (std::int64_t i = 0; i < ids_per_table_; ++i) {
      rows.push_back(draw_row(Random(number).at(i), row_count_, shape_.exponent));
    }
    distinct_rows_ += count_of(std::set(rows.end() - ids_per_table_, rows.end()));
    if (shape_.call != LookupCall::RowGradients) return;
    const std::int64_t room = std::min(row_count_, ids_per_table_);
    sums_.push_back({{site_.stream, room, "rows"}, {site_.stream, room * shape_.width, "sums"}});
  }

  Site site_;
  LookupShape shape_;
  std::shared_ptr<const LookupKernel> kernel_;
  std::int64_t table_count_;
  std::int64_t row_count_;
  std::int64_t bag_count_;
  std::int64_t ids_per_table_;
  std::int64_t distinct_rows_ = 0;
  Tensor<float> vectors_;
  Tensor<float> products_;
  LookupBatch batch_;
  std::vector<UpdateStep> steps_;
  std::vector<RowGradients> sums_;
};

inline void add_lookup_workloads(std::vector<NamedWorkload>& workloads) {
  const auto add = [&](const char* name, LookupShape shape) {
    workloads.push_back({name, [shape](const Site& site) {
                           const auto operands = std::make_shared<LookupOperands>(site, shape);
                           return Workload{operands->bytes(), [operands] { operands->call(); },
                                           [operands] { return operands->result(); },
                                           operands->embedding_bag()};
                         }});
  };
  constexpr LookupCall kUpdate = LookupCall::Update;
  LookupShape published = kPublishedShape;
  add("published shape, forward", published);
  published.call = kUpdate;
  add("published shape, backward and sgd", published);
  add("forward", {});
  add("forward, bags of 1", {.bag_length = 1});
  add("forward, sequence", {.bag_length = 0});
  add("forward, fp16", {.fp16 = true});
  add("forward, width 16", {.width = 16});
  add("forward, width 50", {.width = 50});
  add("forward, dense kernel", {.dense = true});
  add("backward and sgd", {.call = kUpdate});
  add("backward and sgd, width 256", {.call = kUpdate, .width = 256});
  add("backward and sgd, fp16", {.call = kUpdate, .fp16 = true});
  add("backward and sgd, hot rows", {.call = kUpdate, .exponent = 1.05});
  add("backward and sgd, dense kernel", {.call = kUpdate, .dense = true});
  add("backward and rowwise_adagrad",
      {.call = kUpdate, .optimizer = OptimizerType::RowwiseAdagrad});
  add("backward and adam", {.call = kUpdate, .optimizer = OptimizerType::Adam});
  add("backward and lamb", {.call = kUpdate, .optimizer = OptimizerType::Lamb});
  add("row gradients", {.call = LookupCall::RowGradients});
  add("weight gradients", {.call = LookupCall::WeightGradients});
}

}  // namespace shardsim::gpu_bench
