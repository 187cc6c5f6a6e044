#include "shardsim/embedding/sharded/reporter.h"

#include <utility>

namespace shardsim {
namespace {

struct ArrivalBuffers {
  std::vector<ArrivedRun> runs;
  std::span<const std::int32_t> lengths;
  std::span<const std::int64_t> offsets;
  std::span<const std::int64_t> ids;
  std::span<const float> weights;
  std::span<const std::int64_t> rows;
};

struct ReplacedCounts {
  std::shared_ptr<const RouteTable> routes;
  std::span<const std::int64_t> counts;
};

// Describes the tensors of one table.
class TableDescription {
 public:
  TableDescription(const RankModel& model, std::int32_t table, const TableShards& held,
                   std::vector<TensorLayout>& tensors)
      : model_(model), table_(table), plan_(model.plan.tables[table]), tensors_(tensors) {
    for (const auto& shard : held) {
      if (shard->table() == table) held_.push_back(shard.get());
    }
  }

  void add_all() {
    const TableConfig& config = model_.config->tables[table_];
    add_per_element("weight", &RowStore::width);
    const OptimizerState state = state_of(config.optimizer.type);
    add_state("momentum1", state.momentum1, &RowStore::momentum1_width);
    add_state("exp_avg_sq", state.exp_avg_sq, &RowStore::exp_avg_sq_width);
    if (!config.managed_collision) return;
    add_stacked("zch_slots", plan_.zch_size, &Shard::zch_slots, [](const TableShard& shard) {
      return Sizes{shard.remapper()->slot_count(), 1};
    });
    if (config.managed_collision->kind != CollisionKind::Mpzch) return;
    add_stacked("buckets", plan_.bucket_count, &Shard::buckets, [&](const TableShard& shard) {
      return Sizes{plan_.shards[shard.shard()].buckets.size(), 1};
    });
  }

 private:
  using Sizes = std::array<std::int64_t, 2>;
  using Width = std::int64_t (RowStore::*)() const;

  template <typename HeldSizes>
  TensorLayout& add(const char* name, Sizes global_size, HeldSizes held_sizes) {
    TensorLayout& tensor =
        tensors_.emplace_back(TensorLayout{table_, name, plan_.sharding_type, global_size});
    tensor.shards.reserve(plan_.shards.size());
    for (const TableShard* shard : held_)
      tensor.held.push_back({shard->shard(), held_sizes(*shard)});
    return tensor;
  }

  [[nodiscard]] Rank world_rank_of(const Shard& shard) const {
    return model_.is_data_parallel(table_) ? shard.rank : model_.sharding_group.at(shard.rank);
  }

  static auto stored_sizes(Width width) {
    return [width](const TableShard& shard) {
      return Sizes{shard.store().row_count(), (shard.store().*width)()};
    };
  }

  void add_per_element(const char* name, Width width) {
    TensorLayout& tensor = add(name, {plan_.row_count, plan_.column_count}, stored_sizes(width));
    for (const Shard& shard : plan_.shards) {
      tensor.shards.push_back({world_rank_of(shard),
                               {shard.rows.begin, shard.columns.begin},
                               {shard.rows.size(), shard.columns.size()}});
    }
  }

  // A column vector in which each column block has its own `block_size` entries.
  template <typename HeldSizes>
  void add_stacked(const char* name, std::int64_t block_size, Range Shard::*part,
                   HeldSizes held_sizes) {
    TensorLayout& tensor = add(name, {plan_.column_block_count() * block_size, 1}, held_sizes);
    for (std::int64_t index = 0; index < count_of(plan_.shards); ++index) {
      const Shard& shard = plan_.shards[index];
      const std::int64_t block =
          model_.is_data_parallel(table_) ? 0 : index / plan_.row_shard_count;
      tensor.shards.push_back({world_rank_of(shard),
                               {block * block_size + (shard.*part).begin, 0},
                               {(shard.*part).size(), 1}});
    }
  }

  void add_state(const char* name, StateShape shape, Width width) {
    if (shape == StateShape::PerElement) add_per_element(name, width);
    if (shape == StateShape::PerRow) {
      add_stacked(name, plan_.row_count, &Shard::rows, stored_sizes(width));
    }
  }

  const RankModel& model_;
  std::int32_t table_;
  const TablePlan& plan_;
  std::vector<TensorLayout>& tensors_;
  std::vector<const TableShard*> held_;
};

}  // namespace

template <typename Make>
void Reporter::report(Stream& stream, std::int64_t step, std::vector<Region>&& reads,
                      Make make) const {
  enqueue_on_host(stream, {.label = "observe", .reads = std::move(reads), .step = step},
                  [observer = observer_, make = std::move(make)](HostAccess& host) mutable {
                    observer->observe(make(host));
                  });
}

void Reporter::batch_received(Stream& stream, const BatchContext& context) const {
  if (!wants(ObservationKind::Batch)) return;
  std::vector<Region> reads = context.batch.regions();
  std::vector<ReplacedCounts> replaced;
  for (const GroupContext& group : context.groups) {
    reads.push_back(group.input.replaced_ids().region());
    replaced.push_back({group.group->layout.routes, group.input.replaced_ids().span()});
  }
  report(stream, context.step.step, std::move(reads),
         [step = context.step, read_batch = context.batch.reader(), replaced = std::move(replaced),
          offsets = context.batch.offsets().span(),
          lookup_count = context.blocks.size()](HostAccess& host) {
           BatchReceived received{step, read_batch(host), host.copy_of(offsets),
                                  std::vector<std::int64_t>(lookup_count)};
           for (const ReplacedCounts& group : replaced) {
             const auto counts = host.read(group.counts);
             for (std::size_t route = 0; route < counts.size(); ++route) {
               received.replaced_ids[group.routes->lookups[route].lookup] = counts[route];
             }
           }
           return received;
         });
}

void Reporter::lookup_done(Stream& stream, const BatchContext& context,
                           std::shared_ptr<std::vector<Eviction>> evictions) const {
  if (!wants(ObservationKind::Lookup)) return;
  std::vector<Region> reads;
  std::vector<ArrivalBuffers> exchanges;
  for (const GroupContext& group : context.groups) {
    const LocalBatch& local = *group.local;
    reads.insert(reads.end(), {local.lengths.region(), local.offsets.region(), local.ids.region(),
                               local.id_weights.region(), local.rows.region()});
    exchanges.push_back({{},
                         local.lengths.span(),
                         local.offsets.span(),
                         local.ids.span(),
                         local.id_weights.span(),
                         local.rows.span()});
    for (const LocalRun& run : local.runs) {
      const std::int32_t shard = group.group->tables.shards()[run.bags.store]->shard();
      exchanges.back().runs.push_back(
          {run.source, run.lookup, shard, run.arrived_bags, run.bags.ids});
    }
  }
  report(stream, context.step.step, std::move(reads),
         [step = context.step.step, exchanges = std::move(exchanges),
          evictions = std::move(evictions)](HostAccess& host) mutable {
           LookupDone done{.step = step, .evictions = std::move(*evictions)};
           for (ArrivalBuffers& buffers : exchanges) {
             done.exchanges.push_back({std::move(buffers.runs), host.copy_of(buffers.lengths),
                                       host.copy_of(buffers.offsets), host.copy_of(buffers.ids),
                                       host.copy_of(buffers.weights), host.copy_of(buffers.rows)});
           }
           return done;
         });
}

void Reporter::output_produced(Stream& stream, const BatchContext& context,
                               const Tensor<float>& outputs) const {
  if (!wants(ObservationKind::Output)) return;
  report(stream, context.step.step, {outputs.region()},
         [step = context.step.step, blocks = context.blocks,
          values = outputs.span()](HostAccess& host) {
           return OutputProduced{step, unpack(host.read(values), blocks)};
         });
}

void Reporter::gradient_received(Stream& stream, const BatchContext& context,
                                 const Tensor<float>& gradients) const {
  if (!wants(ObservationKind::Gradient)) return;
  report(stream, context.step.step, {gradients.region()},
         [step = context.step.step, blocks = context.blocks,
          values = gradients.span()](HostAccess& host) {
           return GradientReceived{step, unpack(host.read(values), blocks)};
         });
}

void Reporter::state(Stream& stream, std::int64_t step, StateMoment moment,
                     const TableShards& shards, const PositionWeights& position_weights,
                     std::int64_t optimizer_steps) const {
  if (!wants(ObservationKind::State)) return;
  std::vector<Region> reads = regions_of(shards);
  reads.push_back(position_weights.values().region());
  report(stream, step, std::move(reads),
         [step, moment, shards, optimizer_steps, ranges = position_weights.ranges(),
          weights = position_weights.values().span()](HostAccess& host) {
           const bool complete = moment != StateMoment::Updated && moment != StateMoment::Synced;
           StateReported state{step, moment};
           for (const auto& shard : shards) {
             state.shards.push_back(shard->report(complete, optimizer_steps));
           }
           for (const Range range : ranges) {
             state.position_weights.push_back(host.copy_of(part_of(weights, range)));
           }
           return state;
         });
}

LayoutPublished describe_layout(const RankModel& model, const TableShards& held) {
  LayoutPublished layout{.sharding_group = model.sharding_group};
  layout.tensors.reserve(model.plan.tables.size());
  for (std::int32_t table = 0; table < count_of(model.plan.tables); ++table) {
    TableDescription(model, table, held, layout.tensors).add_all();
  }
  return layout;
}

}  // namespace shardsim
