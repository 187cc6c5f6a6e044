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

}  // namespace

template <typename Make>
void Reporter::report(Stream& stream, std::int64_t step, std::vector<Region>&& reads,
                      Make make) const {
  stream.enqueue({.label = "observe",
                  .reads = std::move(reads),
                  .run = [observer = observer_,
                          make = std::move(make)]() mutable { observer->observe(make()); },
                  .step = step});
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
          offsets = context.batch.offsets().span(), lookup_count = context.blocks.size()] {
           BatchReceived received{step, read_batch(), to_vector(offsets),
                                  std::vector<std::int64_t>(lookup_count)};
           for (const ReplacedCounts& group : replaced) {
             for (std::size_t route = 0; route < group.counts.size(); ++route) {
               received.replaced_ids[group.routes->lookups[route].lookup] = group.counts[route];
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
          evictions = std::move(evictions)]() mutable {
           LookupDone done{.step = step, .evictions = std::move(*evictions)};
           for (ArrivalBuffers& buffers : exchanges) {
             done.exchanges.push_back({std::move(buffers.runs), to_vector(buffers.lengths),
                                       to_vector(buffers.offsets), to_vector(buffers.ids),
                                       to_vector(buffers.weights), to_vector(buffers.rows)});
           }
           return done;
         });
}

void Reporter::output_produced(Stream& stream, const BatchContext& context,
                               const Tensor<float>& outputs) const {
  if (!wants(ObservationKind::Output)) return;
  report(stream, context.step.step, {outputs.region()},
         [step = context.step.step, blocks = context.blocks, values = outputs.span()] {
           return OutputProduced{step, unpack(values, blocks)};
         });
}

void Reporter::gradient_received(Stream& stream, const BatchContext& context,
                                 const Tensor<float>& gradients) const {
  if (!wants(ObservationKind::Gradient)) return;
  report(stream, context.step.step, {gradients.region()},
         [step = context.step.step, blocks = context.blocks, values = gradients.span()] {
           return GradientReceived{step, unpack(values, blocks)};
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
          weights = position_weights.values().span()] {
           const bool complete = moment != StateMoment::Updated && moment != StateMoment::Synced;
           StateReported state{step, moment};
           for (const auto& shard : shards) {
             state.shards.push_back(shard->report(complete, optimizer_steps));
           }
           for (const Range range : ranges) {
             state.position_weights.push_back(to_vector(part_of(weights, range)));
           }
           return state;
         });
}

}  // namespace shardsim
