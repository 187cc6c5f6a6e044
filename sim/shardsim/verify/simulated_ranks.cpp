#include "shardsim/verify/simulated_ranks.h"

#include <utility>

#include "shardsim/bugs/substitutes.h"
#include "shardsim/verify/rank_program.h"

namespace shardsim::sim {
namespace {

class SinkObserver final : public Observer {
 public:
  using Receiver = void (ObservationSink::*)(Rank, Observation);

  SinkObserver(ObservationSink& sink, Receiver receiver, Rank rank)
      : sink_(&sink), receiver_(receiver), rank_(rank) {}

  void observe(Observation observation) override {
    (sink_->*receiver_)(rank_, std::move(observation));
  }

 private:
  ObservationSink* sink_;
  Receiver receiver_;
  Rank rank_;
};

}  // namespace

RuntimeReport simulate_ranks(const Scenario& scenario, const RunOptions& options,
                             BatchLoader& loader, ObservationSink& sink) {
  const EmbeddingsConfig config = embeddings_of(scenario);
  const World world = world_of(scenario);
  StepFeed feed(loader, feed_readers_per_rank(options) * world.size, [&](const auto& step) {
    sink.expect(step);
    if (options.on_step) options.on_step(step->info.step);
  });
  SimulationOptions simulation{.world = world,
                               .schedule_seed = options.schedule_seed,
                               .dropped_waits = options.dropped_waits,
                               .record_timeline = options.timeline != nullptr,
                               .gpu = open_gpu(options.device, options.schedule_seed),
                               .heartbeat = options.heartbeat};
  for (std::string& label : waits_dropped_by(options.inject)) {
    simulation.dropped_waits.push_back(std::move(label));
  }
  const Faults& faults = scenario.faults;
  if (faults.slow_rank >= 0) simulation.slow_rank = SlowRank{faults.slow_rank};
  if (faults.dead_rank >= 0) {
    simulation.death = RankDeath{faults.dead_rank, faults.dies_at_operation};
  }
  return simulate(simulation, [&](RankContext& context) {
    const Rank rank = context.communicator().rank();
    SinkObserver observer(sink, &ObservationSink::observe, rank);
    SinkObserver unfused_observer(sink, &ObservationSink::observe_unfused, rank);
    run_rank(scenario, config, options,
             {.world = &context.communicator(),
              .device = &context.device(),
              .find_device = [&](DeviceId id) -> Device& { return context.device(id); },
              .feed = &feed,
              .observer = &observer,
              .unfused_observer = &unfused_observer,
              .between_steps =
                  [&] {
                    if (sink.has_findings()) context.stop_simulation();
                  }});
  });
}

}  // namespace shardsim::sim
