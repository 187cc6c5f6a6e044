// Faulty lookup kernels, and the optimizers inside them.
#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "shardsim/bugs/faults.h"

namespace shardsim::sim::faults {
namespace {

/// What a kernel is not told about the table of a run.
struct TableFacts {
  std::int64_t position = 0;  ///< In the config.
  TableConfig config;
  TablePlan plan;

  [[nodiscard]] bool is_data_parallel() const {
    return plan.sharding_type == ShardingType::DataParallel;
  }
  /// Tables that differ in this cannot share one of the original's kernels.
  [[nodiscard]] std::pair<Pooling, Precision> kernel_group() const {
    return {config.pooling, config.data_type};
  }
};

class Catalogue {
 public:
  explicit Catalogue(const RankParts& parts) : note_run_(parts.note_run) {
    const ShardingPlan plan = plan_of(parts);
    for (std::int64_t table = 0; table < count_of(plan.tables); ++table) {
      const TableConfig& config = parts.config.tables[table];
      (*tables_)[config.name] = {table, config, plan.tables[table]};
    }
  }

  [[nodiscard]] const TableFacts& of(const LookupBatch& batch, const BagRun& run) const {
    return tables_->at(batch.stores[run.store]->table_name());
  }

  /// Notes that the fault has run if the batch has a table that it is about.
  template <typename Predicate>
  void note_run_on(const LookupBatch& batch, Predicate is_about) const {
    if (!runs_where(batch, is_about).empty()) note_run_();
  }

  template <typename Predicate>
  [[nodiscard]] std::vector<BagRun> runs_where(const LookupBatch& batch, Predicate holds) const {
    std::vector<BagRun> runs = batch.runs;
    std::erase_if(runs, [&](const BagRun& run) { return !holds(of(batch, run)); });
    return runs;
  }

 private:
  using Tables = std::map<std::string, TableFacts>;

  std::shared_ptr<Tables> tables_ = std::make_shared<Tables>();
  std::function<void()> note_run_;
};

Range floats_of(const BagRun& run) {
  return {run.vector_offset, run.vector_offset + run.vector_count() * run.vector_stride};
}

/// Enqueues `change(vector, ids in its bag)` for each vector of the runs.
template <typename Change>
void change_vectors(Stream& stream, const LookupBatch& batch, std::vector<BagRun> runs,
                    const Tensor<float>& vectors, Change change) {
  auto run_all = [change, runs = std::move(runs), from = batch.offsets.span(),
                  to = vectors.span()](HostAccess& host) {
    const auto offsets = host.read(from);
    const auto all = host.modify(to);
    for (const BagRun& run : runs) {
      for (std::int64_t i = 0; i < run.vector_count(); ++i) {
        const std::int64_t bag = run.bags.begin + i;
        const std::int64_t first = run.vector_offset + i * run.vector_stride;
        change(part_of(all, {first, first + run.vector_stride}),
               run.pooled ? offsets[bag + 1] - offsets[bag] : 1);
      }
    }
  };
  enqueue_on_host(
      stream,
      {.label = "scale vectors", .reads = {batch.offsets.region()}, .writes = {vectors.region()}},
      std::move(run_all));
}

/// A hook that changes a copy of the gradients of the tables for which `holds`.
template <typename Predicate, typename Change>
KernelHooks::Gradients changing_gradients(const Catalogue& tables, Predicate holds, Change change) {
  return [=](Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients) {
    tables.note_run_on(batch, holds);
    Tensor<float> copy = gradients.to(stream);
    change_vectors(stream, batch, tables.runs_where(batch, holds), copy, change);
    return copy;
  };
}

void divide_vector(std::span<float> vector, std::int64_t divisor) {
  for (float& value : vector) value /= static_cast<float>(std::max<std::int64_t>(divisor, 1));
}

// The kernel takes the mean of what it sees, and the module only adds up what the kernels give.
void take_means_on_each_shard(RankParts& parts) {
  const Catalogue tables(parts);
  const auto is_split_mean = [](const TableFacts& table) {
    return table.config.pooling == Pooling::Mean && table.plan.row_shard_count > 1;
  };
  const ShardingPlan plan = plan_of(parts);
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    TableConfig& config = parts.config.tables[table];
    if (is_split_mean({0, config, plan.tables[table]})) config.pooling = Pooling::Sum;
  }
  const auto forward = [=](const LookupKernel& kernel, Stream& stream, const LookupBatch& batch,
                           const Tensor<float>& output) {
    kernel.forward(stream, batch, output);
    tables.note_run_on(
        batch, [](const TableFacts& table) { return table.config.pooling == Pooling::Mean; });
    change_vectors(stream, batch, tables.runs_where(batch, is_split_mean), output, divide_vector);
  };
  const auto backward = changing_gradients(tables, is_split_mean, divide_vector);
  wrap_kernels(parts, {forward, backward, backward});
}

// The optimizer is linear in the gradient up to the squaring, so averaging each term does it.
void average_gradient_before_squaring(RankParts& parts) {
  const auto is_rowwise = [](const TableFacts& table) {
    return table.config.optimizer.type == OptimizerType::RowwiseAdagrad;
  };
  const auto average = [](std::span<float> vector, std::int64_t /*bag_length*/) {
    std::ranges::fill(vector, std::accumulate(vector.begin(), vector.end(), 0.0F));
    divide_vector(vector, count_of(vector));
  };
  wrap_kernels(parts, {.before_update = changing_gradients(Catalogue(parts), is_rowwise, average)});
}

// The gradients that cross the all-to-all are divided on the way, and the all-reduce divides again.
void divide_position_gradients_twice(RankParts& parts) {
  const auto is_sharded = [](const TableFacts& table) { return !table.is_data_parallel(); };
  const auto divide = [ranks = plan_of(parts).group.size](std::span<float> vector, std::int64_t) {
    divide_vector(vector, ranks);
  };
  wrap_kernels(
      parts, {.before_weight_gradients = changing_gradients(Catalogue(parts), is_sharded, divide)});
}

/// The runs of each source, sorted by kernel group in order of first appearance.
std::vector<BagRun> in_kernel_group_order(const Catalogue& tables, const LookupBatch& batch) {
  std::map<std::pair<Pooling, Precision>, std::size_t> group_numbers;
  std::multimap<std::pair<std::int64_t, std::size_t>, BagRun> sorted;
  std::int64_t source = 0;
  std::int64_t previous_table = 0;
  for (const BagRun& run : batch.runs) {
    const TableFacts& table = tables.of(batch, run);
    if (table.position < std::exchange(previous_table, table.position)) ++source;
    const auto group = group_numbers.try_emplace(table.kernel_group(), group_numbers.size()).first;
    sorted.emplace(std::pair(source, group->second), run);
  }
  std::vector<BagRun> runs;
  for (const auto& entry : sorted) runs.push_back(entry.second);
  return runs;
}

void relabel_vectors(const std::vector<BagRun>& computed, const std::vector<BagRun>& labelled,
                     std::span<float> output) {
  std::vector<float> joined;
  for (const BagRun& run : computed) {
    std::ranges::copy(part_of(output, floats_of(run)), std::back_inserter(joined));
  }
  auto next = joined.begin();
  for (const BagRun& run : labelled) {
    for (float& value : part_of(output, floats_of(run))) value = *next++;
  }
}

void label_grouped_outputs_in_config_order(RankParts& parts) {
  const auto forward = [tables = Catalogue(parts)](const LookupKernel& kernel, Stream& stream,
                                                   const LookupBatch& batch,
                                                   const Tensor<float>& output) {
    kernel.forward(stream, batch, output);
    if (batch.runs.empty() || !batch.runs.front().pooled) return;
    tables.note_run_on(batch, [](const TableFacts&) { return true; });
    enqueue_on_host(stream, {.label = "join kernel groups", .writes = {output.region()}},
                    [computed = in_kernel_group_order(tables, batch), labelled = batch.runs,
                     all = output.span()](HostAccess& host) {
                      relabel_vectors(computed, labelled, host.modify(all));
                    });
  };
  wrap_kernels(parts, {.forward = forward});
}

// Under a variable batch the groups are to share one buffer, but each makes its own, and the last
// one's is taken for it.
void keep_last_dense_group_only(RankParts& parts) {
  const auto forward = [tables = Catalogue(parts)](const LookupKernel& kernel, Stream& stream,
                                                   const LookupBatch& batch,
                                                   const Tensor<float>& output) {
    kernel.forward(stream, batch, output);
    std::set<std::int64_t> batch_sizes;
    for (const BagRun& run : batch.runs) batch_sizes.insert(run.bags.size());
    if (batch_sizes.size() < 2 || !batch.runs.back().pooled) return;
    tables.note_run_on(batch, std::mem_fn(&TableFacts::is_data_parallel));
    const TableFacts& last = tables.of(batch, batch.runs.back());
    const auto is_lost = [&](const TableFacts& table) {
      return table.is_data_parallel() && table.kernel_group() != last.kernel_group();
    };
    change_vectors(stream, batch, tables.runs_where(batch, is_lost), output,
                   [](std::span<float> vector, std::int64_t) { std::ranges::fill(vector, 0); });
  };
  wrap_kernels(parts, {.forward = forward});
}

bool drops_misses(const TableFacts& table) {
  return table.config.managed_collision && table.config.managed_collision->disable_fallback;
}

// As in the original, a mask's result has a size that the host must wait for.
void drop_misses_but_keep_offsets(RankParts& parts) {
  const auto forward = [tables = Catalogue(parts)](const LookupKernel& kernel, Stream& stream,
                                                   LookupBatch batch, const Tensor<float>& output) {
    tables.note_run_on(batch, drops_misses);
    if (!tables.runs_where(batch, drops_misses).empty()) {
      std::vector<std::int64_t> rows = download(stream, batch.rows);
      std::erase(rows, kNoRow);
      batch.rows = upload(stream, rows, "rows that hit");
    }
    kernel.forward(stream, batch, output);
  };
  wrap_kernels(parts, {.forward = forward});
}

// Entry i of the mask is about id i, but it empties bag i.
void mask_bags_by_ids(const std::vector<BagRun>& runs, std::span<const std::int64_t> offsets,
                      std::span<const std::int64_t> hits, std::span<std::int64_t> rows) {
  std::vector<bool> mask;
  std::vector<Range> bags;
  for (const BagRun& run : runs) {
    for (const std::int64_t row : part_of(hits, run.ids)) mask.push_back(row != kNoRow);
    for (std::int64_t bag = run.bags.begin; bag < run.bags.end; ++bag) {
      bags.push_back({offsets[bag], offsets[bag + 1]});
    }
  }
  require_size("entries of the hit mask over the lengths", count_of(mask), count_of(bags));
  for (std::size_t bag = 0; bag < bags.size(); ++bag) {
    if (!mask[bag]) std::ranges::fill(part_of(rows, bags[bag]), kNoRow);
  }
}

void apply_hit_mask_to_lengths(RankParts& parts) {
  const auto forward = [tables = Catalogue(parts)](const LookupKernel& kernel, Stream& stream,
                                                   LookupBatch batch, const Tensor<float>& output) {
    tables.note_run_on(batch, drops_misses);
    const std::vector<BagRun> runs = tables.runs_where(batch, drops_misses);
    if (runs.empty()) return kernel.forward(stream, batch, output);
    const Tensor<std::int64_t> hits = std::exchange(batch.rows, batch.rows.to(stream));
    enqueue_on_host(stream,
                    {.label = "drop misses",
                     .reads = {batch.offsets.region(), hits.region()},
                     .writes = {batch.rows.region()}},
                    [runs, offsets = batch.offsets.span(), from = hits.span(),
                     to = batch.rows.span()](HostAccess& host) {
                      mask_bags_by_ids(runs, host.read(offsets), host.read(from), host.modify(to));
                    });
    kernel.forward(stream, batch, output);
  };
  wrap_kernels(parts, {.forward = forward});
}

}  // namespace

std::vector<Fault> kernel_faults() {
  return {{"mean-divided-per-shard", take_means_on_each_shard},
          {"rowwise-adagrad-squares-the-mean", average_gradient_before_squaring},
          {"fp-weight-gradient-divided-twice", divide_position_gradients_twice},
          {"grouped-outputs-labelled-in-config-order", label_grouped_outputs_in_config_order},
          {"vbe-dense-groups-ignore-shared-output", keep_last_dense_group_only},
          {"mch-offsets-stale-after-dropping-misses", drop_misses_but_keep_offsets},
          {"mch-miss-mask-per-id-applied-per-sample", apply_hit_mask_to_lengths}};
}

}  // namespace shardsim::sim::faults
