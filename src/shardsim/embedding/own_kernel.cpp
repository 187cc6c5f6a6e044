// A LookupKernel made of a user's BagKernel and optimizer. They see copies of the rows in use, so
// they need know nothing of streams, sparse storage, fp16 or dropped ids.
#include "shardsim/embedding/own_kernel.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "shardsim/device/host_work.h"
#include "shardsim/kernels/lookup_work.h"
#include "shardsim/kernels/stochastic_rounding.h"
#include "shardsim/kernels/unfused_optimizers.h"

namespace shardsim {
namespace {

/// A LookupBatch as work keeps it, which is without its tensors.
class GatheredBatch {
 public:
  explicit GatheredBatch(const LookupBatch& batch)
      : stores_(batch.stores),
        runs_(batch.runs),
        offsets_(batch.offsets.span()),
        rows_(batch.rows.span()),
        weights_(batch.weights.span()) {}

  /// For work to call before all else.
  void bring_to(HostAccess& host) {
    offsets_ = host.read(offsets_);
    rows_ = host.read(rows_);
    weights_ = host.read(weights_);
  }

  [[nodiscard]] std::int32_t store_count() const {
    return static_cast<std::int32_t>(stores_.size());
  }
  /// Work declares no other store.
  [[nodiscard]] bool uses(std::int32_t store) const {
    return std::ranges::count(runs_, store, &BagRun::store) > 0;
  }
  [[nodiscard]] RowStore& store(std::int32_t store) const { return *stores_[store]; }

  /// Distinct and ascending.
  [[nodiscard]] std::vector<std::int64_t> used_rows(std::int32_t store) const {
    std::vector<std::int64_t> used;
    for (const BagRun& run : runs_) {
      if (run.store != store) continue;
      require_bags_tile_ids(run, *stores_[store], offsets_.data());
      const std::span<const std::int64_t> rows = part_of(rows_, run.ids);
      stores_[store]->require_rows_or_none(rows);
      used.insert(used.end(), rows.begin(), rows.end());
    }
    std::erase(used, kNoRow);
    std::ranges::sort(used);
    used.erase(std::ranges::unique(used).begin(), used.end());
    return used;
  }

  /// Calls `visit(run, bags)` on the store's runs, with rows as positions in `used`.
  template <typename Visit>
  void for_each_run(std::int32_t store, const std::vector<std::int64_t>& used,
                    const Visit& visit) const {
    for (const BagRun& run : runs_) {
      if (run.store != store) continue;
      std::vector<std::int64_t> offsets = {0};
      std::vector<std::int64_t> rows;
      std::vector<float> weights;
      for (std::int64_t bag = 0; bag < run.vector_count(); ++bag) {
        const Range ids = ids_of(run, bag);
        for (std::int64_t id = ids.begin; id < ids.end; ++id) {
          if (rows_[id] == kNoRow) continue;
          rows.push_back(std::ranges::lower_bound(used, rows_[id]) - used.begin());
          if (run.weighted) weights.push_back(weights_[id]);
        }
        offsets.push_back(count_of(rows));
      }
      visit(run, Bags{run.vector_count(), stores_[store]->width(), offsets, rows, weights});
    }
  }

 private:
  [[nodiscard]] Range ids_of(const BagRun& run, std::int64_t bag) const {
    if (!run.pooled) return {run.ids.begin + bag, run.ids.begin + bag + 1};
    return {offsets_[run.bags.begin + bag], offsets_[run.bags.begin + bag + 1]};
  }

  std::vector<std::shared_ptr<RowStore>> stores_;
  std::vector<BagRun> runs_;
  std::span<const std::int64_t> offsets_;
  std::span<const std::int64_t> rows_;
  std::span<const float> weights_;
};

void pool_store(const BagKernel& kernel, const GatheredBatch& batch, std::int32_t store,
                float* output) {
  const std::vector<std::int64_t> used = batch.used_rows(store);
  batch.store(store).hold(used);
  const std::vector<float> table = batch.store(store).read(used).weights;
  batch.for_each_run(store, used, [&](const BagRun& run, const Bags& bags) {
    // An element that the kernel forgets then shows, as it would not among zeros.
    std::vector<float> vectors(bags.count * bags.width, std::numeric_limits<float>::quiet_NaN());
    kernel.pool(bags, table, vectors);
    for (std::int64_t bag = 0; bag < bags.count; ++bag) {
      std::copy_n(vectors.begin() + bag * bags.width, bags.width,
                  output + run.vector_offset + bag * run.vector_stride);
    }
  });
}

std::vector<float> summed_gradients(const BagKernel& kernel, const GatheredBatch& batch,
                                    std::int32_t store, const std::vector<std::int64_t>& used,
                                    const float* gradients) {
  std::vector<float> sums(count_of(used) * batch.store(store).width());
  batch.for_each_run(store, used, [&](const BagRun& run, const Bags& bags) {
    std::vector<float> vectors(bags.count * bags.width);
    for (std::int64_t bag = 0; bag < bags.count; ++bag) {
      std::copy_n(gradients + run.vector_offset + bag * run.vector_stride, bags.width,
                  vectors.begin() + bag * bags.width);
    }
    kernel.add_gradients(bags, vectors, sums);
  });
  return sums;
}

bool takes_over(const OwnOptimizer& optimizer, const UpdateStep& step) {
  return optimizer.update && optimizer.replaces == step.optimizer.type;
}

void update_gathered_rows(const OwnOptimizer& optimizer, const UpdateStep& step, RowStore& store,
                          const std::vector<std::int64_t>& used, std::vector<float> gradients) {
  for (float& value : gradients) value /= step.gradient_divisor;
  const StoreStep corrected = with_bias_corrections(step);
  RowValues values = store.read(used);
  const RowAccessor& accessor = store.accessor();
  for (std::int64_t i = 0; i < count_of(used); ++i) {
    const auto row_of = [&](std::vector<float>& all) {
      const std::size_t width = all.size() / used.size();
      return std::span(all).subspan(i * width, width);
    };
    const unfused::Row<unfused::HostFloats> row{{row_of(gradients)},
                                                {row_of(values.weights)},
                                                {row_of(values.momentum1)},
                                                {row_of(values.exp_avg_sq)}};
    if (takes_over(optimizer, step)) {
      optimizer.update(
          {step.optimizer, step.number, row.g.values, row.w.values, row.m.values, row.v.values});
    } else {
      unfused::optimizer_step(corrected, row);
    }
    if (!accessor.fp16 || !step.optimizer.stochastic_rounding) continue;
    const Random draws = accessor.rounding_of(step.number, used[i]);
    std::int64_t column = accessor.first_column;
    for (float& weight : row.w.values) {
      weight = from_fp16(to_fp16_stochastically(weight, draws.at(column++)));
    }
  }
  store.write(values);
}

class OwnLookupKernel final : public LookupKernel {
 public:
  OwnLookupKernel(OwnParts own, std::shared_ptr<const LookupKernel> library)
      : own_(std::move(own)), library_(std::move(library)) {}

  void forward(Stream& stream, const LookupBatch& batch,
               const Tensor<float>& output) const override {
    if (!own_.kernel) return library_->forward(stream, batch, output);
    enqueue_on_host(stream, declare_forward(batch, output),
                    [kernel = own_.kernel, in = GatheredBatch(batch),
                     to = output.span()](HostAccess& host) mutable {
                      in.bring_to(host);
                      float* const out = host.modify(to).data();
                      for (std::int32_t store = 0; store < in.store_count(); ++store) {
                        if (in.uses(store)) pool_store(*kernel, in, store, out);
                      }
                    });
  }

  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    require_runs_fit(batch, gradients);
    require_steps_fit(batch, steps);
    const auto is_own = [&](const BagRun& run) {
      return own_.kernel || takes_over(own_.optimizer, steps[run.store]);
    };
    LookupBatch others = batch;
    std::erase_if(others.runs, is_own);
    if (!others.runs.empty()) library_->backward_update(stream, others, gradients, steps);

    LookupBatch own = batch;
    std::erase_if(own.runs, std::not_fn(is_own));
    enqueue_on_host(stream, declare_backward_update(own, gradients, steps),
                    [kernel = own_.kernel ? own_.kernel : std::make_shared<const BagKernel>(),
                     optimizer = own_.optimizer, in = GatheredBatch(own), steps,
                     from = gradients.span()](HostAccess& host) mutable {
                      in.bring_to(host);
                      const float* const values = host.read(from).data();
                      for (std::int32_t store = 0; store < in.store_count(); ++store) {
                        const std::vector<std::int64_t> used = in.used_rows(store);
                        if (used.empty()) continue;
                        update_gathered_rows(optimizer, steps[store], in.store(store), used,
                                             summed_gradients(*kernel, in, store, used, values));
                      }
                    });
  }

  void row_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                     const std::vector<RowGradients>& results) const override {
    if (!own_.kernel) return library_->row_gradients(stream, batch, gradients, results);
    Work work = declare_row_gradients(batch, gradients, results);
    std::vector<std::span<std::int64_t>> rows;
    std::vector<std::span<float>> vectors;
    for (const RowGradients& result : results) {
      rows.push_back(result.rows.span());
      vectors.push_back(result.vectors.span());
    }
    enqueue_on_host(stream, std::move(work),
                    [kernel = own_.kernel, in = GatheredBatch(batch), rows, vectors,
                     from = gradients.span()](HostAccess& host) mutable {
                      in.bring_to(host);
                      const float* const values = host.read(from).data();
                      for (std::int32_t store = 0; store < in.store_count(); ++store) {
                        const std::vector<std::int64_t> used = in.used_rows(store);
                        rows[store] = host.modify(rows[store]);
                        vectors[store] = host.modify(vectors[store]);
                        std::ranges::fill(rows[store], kNoRow);
                        std::ranges::copy(used, rows[store].begin());
                        std::ranges::fill(vectors[store], 0.0F);
                        std::ranges::copy(summed_gradients(*kernel, in, store, used, values),
                                          vectors[store].begin());
                      }
                    });
  }

  void weight_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                        const Tensor<float>& result) const override {
    library_->weight_gradients(stream, batch, gradients, result);
  }

 private:
  OwnParts own_;
  std::shared_ptr<const LookupKernel> library_;
};

/// Calls `visit(weight, element of the table, element of the bag's vector)` in the order of ids.
template <typename Visit>
void for_each_term(const Bags& bags, const Visit& visit) {
  for (std::int64_t bag = 0; bag < bags.count; ++bag) {
    for (std::int64_t id = bags.offsets[bag]; id < bags.offsets[bag + 1]; ++id) {
      const float weight = bags.weights.empty() ? 1.0F : bags.weights[id];
      for (std::int64_t column = 0; column < bags.width; ++column) {
        visit(weight, bags.rows[id] * bags.width + column, bag * bags.width + column);
      }
    }
  }
}

}  // namespace

void BagKernel::pool(const Bags& bags, std::span<const float> table,
                     std::span<float> outputs) const {
  std::ranges::fill(outputs, 0.0F);
  for_each_term(bags, [&](float weight, std::int64_t in_table, std::int64_t in_vectors) {
    outputs[in_vectors] += weight * table[in_table];
  });
}

void BagKernel::add_gradients(const Bags& bags, std::span<const float> output_gradients,
                              std::span<float> table_gradients) const {
  for_each_term(bags, [&](float weight, std::int64_t in_table, std::int64_t in_vectors) {
    table_gradients[in_table] += weight * output_gradients[in_vectors];
  });
}

void use_own_parts(const OwnParts& own, Parts& parts) {
  if (own.split_rule) parts.split_rule = own.split_rule;
  if (!own.kernel && !own.optimizer.update) return;
  parts.fused_kernel = std::make_shared<OwnLookupKernel>(own, parts.fused_kernel);
  parts.dense_kernel = std::make_shared<OwnLookupKernel>(own, parts.dense_kernel);
}

}  // namespace shardsim
