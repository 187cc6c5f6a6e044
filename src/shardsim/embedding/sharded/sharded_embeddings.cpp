#include "shardsim/embedding/sharded/sharded_embeddings.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/embedding/replica_kernel.h"
#include "shardsim/embedding/sharded/batch_context.h"
#include "shardsim/embedding/sharded/output_dist.h"
#include "shardsim/embedding/sharded/reporter.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/replication.h"

namespace shardsim {
namespace {

// Each shard's count of rows, followed by the rows.
std::vector<std::int64_t> take_unsynced_rows(Stream& stream, const TableShards& shards) {
  auto lists = std::make_shared<std::vector<std::int64_t>>();
  enqueue_on_host(stream, {.label = "list trained rows", .writes = regions_of(shards)},
                  [shards, lists](HostAccess&) {
                    for (const auto& shard : shards) {
                      const std::vector<std::int64_t> rows = shard->unsynced_rows().take();
                      lists->push_back(count_of(rows));
                      lists->insert(lists->end(), rows.begin(), rows.end());
                    }
                  });
  stream.synchronize();
  return std::move(*lists);
}

RowsByShard union_of(const std::vector<std::vector<std::int64_t>>& lists_by_rank,
                     std::size_t shard_count) {
  std::vector<RowSet> sets(shard_count);
  for (const std::span<const std::int64_t> lists : lists_by_rank) {
    Range rows;
    for (RowSet& set : sets) {
      const std::int64_t count = part_of(lists, {rows.end, rows.end + 1}).front();
      rows = {rows.end + 1, rows.end + 1 + count};
      set.add(part_of(lists, rows));
    }
  }
  RowsByShard rows;
  for (RowSet& set : sets) rows.push_back(set.take());
  return rows;
}

/// 2D parallel: averages, over the ranks that hold the same shards, the weights and all optimizer
/// state of every row that any of them has trained since the last time. Other rows are equal
/// already, and averaging could only round them. Blocks the host while the rows are agreed on.
void average_replicas(Stream& stream, Communicator& replicas, const ReplicaKernel& kernel,
                      const TableShards& shards, std::int64_t step, bool note_for_reports) {
  const auto rows = std::make_shared<const RowsByShard>(
      union_of(gather_from_all(stream, replicas, {"rows to average", step},
                               take_unsynced_rows(stream, shards)),
               shards.size()));
  std::int64_t size = 0;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const RowStore& store = shards[shard]->store();
    size += count_of((*rows)[shard]) *
            (store.width() + store.momentum1_width() + store.exp_avg_sq_width());
  }

  const Tensor<float> buffer(stream, size, "replica sums");
  kernel.read_rows(stream, shards, rows, buffer, step);
  all_reduce(stream, replicas, {"replica sums", step}, buffer);
  kernel.write_means(stream, shards, rows, buffer, static_cast<float>(replicas.size()), step);
  if (!note_for_reports) return;
  enqueue_on_host(stream,
                  {.label = "note averaged rows", .writes = regions_of(shards), .step = step},
                  [shards, rows](HostAccess&) {
                    for (std::size_t i = 0; i < shards.size(); ++i) {
                      shards[i]->unreported_rows().add((*rows)[i]);
                    }
                  });
}

}  // namespace

/// Input distribution runs ahead on a stream of its own, so it has communicators of its own.
struct Channels {
  std::unique_ptr<Communicator> self = make_single_rank_communicator();
  std::unique_ptr<Communicator> group_input;
  std::unique_ptr<Communicator> group_output;
  std::unique_ptr<Communicator> world_input;
  std::unique_ptr<Communicator> world_output;
  std::unique_ptr<Communicator> host;
  std::unique_ptr<Communicator> replicas;

  [[nodiscard]] Communicator& input_of(const PieceLayout& layout) const {
    return layout.data_parallel ? *self : *group_input;
  }
  [[nodiscard]] VectorChannels vectors() const { return {group_output.get(), host.get()}; }
};

namespace {

/// Collective. `host` and `replicas` stay null where the model has no use for them.
Channels open_channels(Communicator& world, const RankModel& model,
                       const std::vector<TableGroup>& groups) {
  Channels channels;
  channels.group_input = world.subgroup(model.sharding_group, "input");
  channels.group_output = world.subgroup(model.sharding_group, "output");
  channels.world_input = duplicate(world, "data-parallel input");
  channels.world_output = duplicate(world, "data-parallel output");
  if (std::ranges::any_of(groups, [](const auto& group) { return group.layout.has_relays; })) {
    const std::int32_t host_size = model.plan.group.local_size;
    const auto first =
        model.sharding_group.begin() + (model.group_rank - model.group_rank % host_size);
    channels.host = world.subgroup({first, first + host_size}, "host");
  }
  if (model.plan.group.size < model.plan.world.size &&
      model.config->replication.sync_interval > 0) {
    channels.replicas = world.subgroup(
        replica_group_of(model.config->replication, model.plan.world, WorldRank{model.world_rank}),
        "replicas");
  }
  return channels;
}

RankModel model_for_rank(std::shared_ptr<const PlannedModel> planned, const Communicator& ranks,
                         const ShardingOptions& options) {
  const ReplicationConfig replication = planned->config->replication;
  const World world = planned->plan.world;
  require_size("ranks of the plan", world.size, ranks.size());
  const WorldRank rank{ranks.rank()};
  return {.planned = std::move(planned),
          .parts = options.parts,
          .world_rank = ranks.rank(),
          .group_rank = to_underlying(rank_in_sharding_group(replication, world, rank))};
}

/// How much is held flat depends on the rank's own GPU.
void fit_storage(Stream& stream, const GpuUse& use, RankModel& model) {
  const std::shared_ptr<Gpu> gpu = gpu_of(stream);
  if (!gpu) return;
  auto config = std::make_shared<EmbeddingsConfig>(*model.config);
  config->flat_shard_limit_bytes =
      flat_limit_on_gpu(*config, model.plan, {model.world_rank, model.world_rank + 1}, *gpu, use);
  model.config = std::move(config);
}

TableShards make_held_shards(Stream& stream, const RankModel& model) {
  TableShards held;
  for (std::int32_t table = 0; table < count_of(model.plan.tables); ++table) {
    const std::vector<Shard>& shards = model.plan.tables[table].shards;
    const Rank rank = model.rank_in(table);
    for (std::int32_t shard = 0; shard < count_of(shards); ++shard) {
      if (shards[shard].rank != rank) continue;
      held.push_back(std::make_shared<TableShard>(stream, *model.config, model.plan, table, shard,
                                                  model.parts));
    }
  }
  return held;
}

std::vector<TableGroup> make_groups(const RankModel& model, const TableShards& held,
                                    bool observed) {
  std::vector<TableGroup> groups;
  for (const GroupPieces& group : model.planned->groups) {
    TableShards shards = held;
    std::erase_if(shards, [&](const auto& shard) {
      return !std::ranges::binary_search(group.tables, shard->table());
    });
    PieceLayout layout(model, group, shards);
    // Even where replicas are never averaged, a checkpoint must know the rows in which they differ.
    const bool replicated = model.plan.group.size < model.plan.world.size;
    const TableBatch::Tracking tracking{observed, replicated && !layout.data_parallel};
    groups.push_back({std::move(layout), TableBatch(model.config, std::move(shards), model.parts,
                                                    tracking, group.frozen)});
  }
  return groups;
}

// Moves the context on by one phase. On a change of stream, what the earlier phases allocated is
// kept from reuse until the new stream is done with it.
void enter(Stream& stream, BatchContext& context, Phase previous, Phase next) {
  if (context.done != previous) {
    throw InvariantError("the phases of step " + std::to_string(context.step.step) +
                         " were called out of order, or one of them twice");
  }
  context.done = next;
  if (std::exchange(context.last_stream, &stream) == &stream) return;
  context.batch.record_stream(stream);
  for (const GroupContext& group : context.groups) {
    group.input.record_stream(stream);
    group.partial_outputs.record_stream(stream);
    if (group.local) group.local->record_stream(stream);
  }
}

std::int64_t size_of(const std::vector<VectorBlock>& blocks) {
  return std::accumulate(
      blocks.begin(), blocks.end(), std::int64_t{0},
      [](std::int64_t size, const VectorBlock& block) { return size + block.count * block.width; });
}

OutputAssembly assembly_of(const RankModel& model, const BatchContext& context,
                           const GroupContext& group) {
  return {model, group.group->layout, group.input, *group.exchange, context.batch, context.blocks};
}

}  // namespace

struct ShardedEmbeddings::State {
  RankModel model;
  TableShards held;
  PositionWeights position_weights;
  Reporter reporter;
  std::vector<TableGroup> groups;
  Channels channels;
  std::int64_t update_count = 0;
  bool has_row_caches = false;

  void report_state(Stream& stream, StateMoment moment, std::int64_t step) const {
    reporter.state(stream, step, moment, held, position_weights, update_count);
  }

  void backward(Stream& stream, const BatchContext& context, const GroupContext& group,
                const Tensor<float>& output_gradients,
                const Tensor<float>& position_gradient) const {
    const VectorExchange& exchange = *group.exchange;
    const Tensor<float> buffer(stream, exchange.buffer_size(), "exchanged gradients");
    assembly_of(model, context, group)
        .backward(stream, output_gradients, exchange.sender_part(buffer));
    exchange.send_gradients(stream, channels.vectors(), buffer);
    const Tensor<float> gradients = exchange.owner_part(buffer);

    const TableBatch& tables = group.group->tables;
    LocalBatch& local = *group.local;
    if (position_weights.applies_to(local)) {
      position_weights.accumulate(stream, local, tables.weight_gradients(stream, local, gradients),
                                  position_gradient);
    }
    if (group.data_parallel_update) {
      group.data_parallel_update->apply(stream, *channels.world_output, tables, local, gradients,
                                        update_count);
    } else {
      tables.update(stream, local, gradients, update_count, model.plan.group.size);
    }
    local.awaits_backward = false;
  }

  void sync_replicas(Stream& stream, std::int64_t step) const {
    TableShards shards = held;
    std::erase_if(shards,
                  [&](const auto& shard) { return model.is_data_parallel(shard->table()); });
    average_replicas(stream, *channels.replicas, *model.parts.replica_kernel, shards, step,
                     reporter.wants(ObservationKind::State));
    report_state(stream, StateMoment::Synced, step);
  }
};

std::shared_ptr<const PlannedModel> plan_model(EmbeddingsConfig config, const Communicator& ranks,
                                               const ShardingOptions& options) {
  const World world{ranks.size(),
                    options.local_world_size > 0 ? options.local_world_size : ranks.size()};
  ShardingPlan plan =
      options.plan ? *options.plan : make_plan(config, world, *options.parts.split_rule);
  return std::make_shared<const PlannedModel>(std::move(config), std::move(plan),
                                              options.frozen_tables);
}

ShardedEmbeddings::ShardedEmbeddings(EmbeddingsConfig config, Communicator& world, Stream& stream,
                                     const ShardingOptions& options)
    : ShardedEmbeddings(plan_model(std::move(config), world, options), world, stream, options) {}

ShardedEmbeddings::ShardedEmbeddings(std::shared_ptr<const PlannedModel> planned,
                                     Communicator& world, Stream& stream,
                                     const ShardingOptions& options) {
  RankModel model = model_for_rank(std::move(planned), world, options);
  fit_storage(stream, options.gpu_use, model);
  TableShards held = make_held_shards(stream, model);
  const Reporter reporter(options.observer);
  if (reporter.wants(ObservationKind::Layout)) {
    options.observer->observe(describe_layout(model, held));
  }
  PositionWeights position_weights(stream, model.config->tables, model.lookups,
                                   model.parts.position_kernel);
  std::vector<TableGroup> groups = make_groups(model, held, reporter.wants(ObservationKind::State));
  Channels channels = open_channels(world, model, groups);
  state_ =
      std::make_unique<State>(State{std::move(model), std::move(held), std::move(position_weights),
                                    reporter, std::move(groups), std::move(channels)});
}

ShardedEmbeddings::~ShardedEmbeddings() = default;

std::shared_ptr<BatchContext> ShardedEmbeddings::start_splits(Stream& stream,
                                                              KeyedJaggedTensor batch,
                                                              const StepInfo& step) {
  const RankModel& model = state_->model;
  auto context = std::make_shared<BatchContext>(
      BatchContext{.step = step, .last_stream = &stream, .batch = std::move(batch)});
  context->batch.record_stream(stream);
  context->blocks = output_blocks(model, context->batch);
  for (TableGroup& group : state_->groups) {
    context->groups.push_back(
        {&group, InputDist(stream, model, group.layout, context->batch, step)});
  }
  state_->reporter.batch_received(stream, *context);
  for (GroupContext& group : context->groups) {
    const PieceLayout& layout = group.group->layout;
    group.input.start_splits(stream, state_->channels.input_of(layout));
    if (layout.data_parallel && step.training && !group.group->tables.frozen()) {
      group.data_parallel_update.emplace(stream, *state_->channels.world_input, model, layout,
                                         group.input, group.group->tables, step);
    }
  }
  return context;
}

void ShardedEmbeddings::distribute_ids(Stream& stream, BatchContext& context) {
  enter(stream, context, Phase::Splits, Phase::Ids);
  // The last copy is taken first, so that the host waits once.
  for (auto group = context.groups.rbegin(); group != context.groups.rend(); ++group) {
    if (group->data_parallel_update) group->data_parallel_update->finish_sizes();
    group->input.finish_splits();
  }
  for (GroupContext& group : context.groups) {
    const PieceLayout& layout = group.group->layout;
    group.local = group.input.exchange_ids(stream, state_->channels.input_of(layout));
    group.exchange.emplace(state_->model, layout, group.input, *group.local, context.step);
  }
}

void ShardedEmbeddings::prefetch(Stream& stream, BatchContext& context) {
  SHARDSIM_ASSERT(!context.prefetched);
  enter(stream, context, Phase::Ids, Phase::Ids);
  context.prefetched = true;
  for (GroupContext& group : context.groups) {
    group.prefetch.emplace(stream, group.group->tables.shards(), *group.local, context.step.step);
  }
}

void ShardedEmbeddings::lookup(Stream& stream, BatchContext& context) {
  if (state_->has_row_caches && !context.prefetched) prefetch(stream, context);
  enter(stream, context, Phase::Ids, Phase::Lookup);
  const auto evictions = state_->reporter.wants(ObservationKind::Lookup)
                             ? std::make_shared<std::vector<Eviction>>()
                             : nullptr;
  for (GroupContext& group : context.groups) {
    TableBatch& tables = group.group->tables;
    if (group.prefetch) {
      // Installing could evict rows that the earlier batch has yet to train.
      SHARDSIM_ASSERT(!state_->has_row_caches || tables.awaiting_backward().empty());
      group.prefetch->install(stream);
    }
    tables.remap(stream, context.step, group.local, evictions);
    state_->position_weights.weigh(stream, *group.local);
  }
  // Reported first, so that a row which stops the kernel can still be traced to its id.
  state_->reporter.lookup_done(stream, context, evictions);
  for (GroupContext& group : context.groups) {
    group.partial_outputs = {stream, group.exchange->buffer_size(), "partial outputs"};
    group.group->tables.forward(stream, *group.local,
                                group.exchange->owner_part(group.partial_outputs));
  }
}

Embeddings ShardedEmbeddings::distribute_output(Stream& stream, BatchContext& context) {
  enter(stream, context, Phase::Lookup, Phase::Output);
  Embeddings outputs{{stream, size_of(context.blocks), "outputs"}, context.blocks};
  std::vector<std::vector<VectorMove>> moves;
  std::int64_t replaced_size = 0;
  for (const GroupContext& group : context.groups) {
    moves.push_back(assembly_of(state_->model, context, group).forward_moves());
    for (const VectorMove& move : moves.back())
      replaced_size += move.add ? 0 : move.count * move.width;
  }
  if (replaced_size != outputs.values.size()) {
    state_->model.parts.exchange_kernel->fill(stream, outputs.values, 0);
  }
  for (std::size_t i = 0; i < moves.size(); ++i) {
    GroupContext& group = context.groups[i];
    const Tensor<float> buffer = std::exchange(group.partial_outputs, {});
    group.exchange->send_outputs(stream, state_->channels.vectors(), buffer);
    assembly_of(state_->model, context, group)
        .forward(stream, moves[i], group.exchange->sender_part(buffer), outputs.values);
  }
  state_->reporter.output_produced(stream, context, outputs.values);
  return outputs;
}

void ShardedEmbeddings::backward(Stream& stream, BatchContext& context,
                                 const Tensor<float>& gradients) {
  SHARDSIM_ASSERT(context.step.training);
  require_size("output gradients", gradients.size(), size_of(context.blocks));
  enter(stream, context, Phase::Output, Phase::End);
  State& state = *state_;
  gradients.record_stream(stream);
  state.reporter.gradient_received(stream, context, gradients);
  ++state.update_count;

  const PositionWeights& position_weights = state.position_weights;
  Tensor<float> position_gradient;
  if (!position_weights.empty()) {
    position_gradient = {stream, position_weights.values().size(), "position gradient"};
    state.model.parts.exchange_kernel->fill(stream, position_gradient, 0);
  }
  for (const GroupContext& group : context.groups) {
    if (group.group->tables.frozen()) continue;
    state.backward(stream, context, group, gradients, position_gradient);
  }
  if (!position_weights.empty()) {
    all_reduce(stream, *state.channels.world_output,
               state.model.collective("position gradient", context.step), position_gradient);
    position_weights.update(stream, position_gradient, state.model.plan.world.size);
  }
  state.report_state(stream, StateMoment::Updated, context.step.step);

  if (state.channels.replicas &&
      (state.update_count - 1) % state.model.config->replication.sync_interval == 0) {
    state.sync_replicas(stream, context.step.step);
  }
}

void ShardedEmbeddings::finish_evaluation(Stream& stream, BatchContext& context) {
  SHARDSIM_ASSERT(!context.step.training);
  enter(stream, context, Phase::Output, Phase::End);
  state_->report_state(stream, StateMoment::Evaluated, context.step.step);
}

void ShardedEmbeddings::enable_row_caches(Stream& stream) {
  const RankModel& model = state_->model;
  const auto asks_for_cache = [](const TableConfig& table) {
    return table.compute_kernel == ComputeKernel::FusedUvmCaching;
  };
  const bool cache_all = std::ranges::none_of(model.config->tables, asks_for_cache);
  for (const auto& shard : state_->held) {
    if (shard->remapper() != nullptr || model.is_data_parallel(shard->table())) continue;
    if (cache_all || asks_for_cache(model.config->tables[shard->table()])) {
      shard->add_cache(stream, *model.config, model.plan);
    }
  }
  state_->has_row_caches = true;
}

void ShardedEmbeddings::report_state(Stream& stream, StateMoment moment, std::int64_t step) {
  state_->report_state(stream, moment, step);
}

const EmbeddingsConfig& ShardedEmbeddings::config() const { return *state_->model.config; }
const ShardingPlan& ShardedEmbeddings::plan() const { return state_->model.plan; }
const std::vector<Lookup>& ShardedEmbeddings::lookups() const { return state_->model.lookups; }
const TableShards& ShardedEmbeddings::held_shards() const { return state_->held; }
const PositionWeights& ShardedEmbeddings::position_weights() const {
  return state_->position_weights;
}
std::int64_t ShardedEmbeddings::update_count() const { return state_->update_count; }
void ShardedEmbeddings::set_update_count(std::int64_t count) { state_->update_count = count; }
const Parts& ShardedEmbeddings::parts() const { return state_->model.parts; }

}  // namespace shardsim
