#include "shardsim/verify/ranks.h"

#include <mutex>
#include <utility>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/bugs/substitutes.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/verify/observation_codec.h"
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

// Holds one model's observations, which come from the threads of its streams, until they are sent.
class Outbox final : public Observer {
 public:
  void observe(Observation observation) override {
    const std::scoped_lock lock(mutex_);
    append_encoded(observation, bytes_);
  }

  [[nodiscard]] std::vector<std::byte> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(bytes_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<std::byte> bytes_;
};

// Takes observations to rank 0 on a stream and a communicator of its own, to order nothing else.
class ObservationSender {
 public:
  ObservationSender(std::unique_ptr<Communicator> ranks, ObservationSink& sink)
      : stream_(make_cpu_device()->create_stream("observations")),
        ranks_(std::move(ranks)),
        sink_(sink) {}

  Outbox model;
  Outbox unfused;

  /// Collective. Says whether the judge has seen enough.
  bool deliver() {
    deliver(model, &ObservationSink::observe);
    deliver(unfused, &ObservationSink::observe_unfused);
    return gather(ranks_->rank() == 0 && sink_.has_findings() ? 1 : 0).front() == 1;
  }

 private:
  std::vector<std::int64_t> gather(std::int64_t value) {
    const auto own = upload(*stream_, std::vector{value}, "observation sizes");
    return download(*stream_, all_gather(*stream_, *ranks_, {"observation sizes"}, own));
  }

  void deliver(Outbox& outbox, void (ObservationSink::*receiver)(Rank, Observation)) {
    const std::vector<std::byte> own = outbox.take();
    const std::vector<std::int64_t> sizes = gather(count_of(own));
    Splits splits;
    add_segment(splits.send, 0, -1, count_of(own));
    for (Rank rank = 0; ranks_->rank() == 0 && rank < ranks_->size(); ++rank) {
      add_segment(splits.receive, rank, -1, sizes[rank]);
    }
    const std::vector<std::byte> all =
        download(*stream_, all_to_all(*stream_, *ranks_, {"observations"},
                                      upload(*stream_, own, "observations"), splits));
    Range place;
    for (const Segment& segment : splits.receive) {
      place = {place.end, place.end + segment.count};
      for (auto bytes = part_of(std::span(all), place); !bytes.empty();) {
        (sink_.*receiver)(segment.peer, take_decoded(bytes));
      }
    }
  }

  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Communicator> ranks_;
  ObservationSink& sink_;
};

Launch launch_of(const Scenario& scenario, const RunOptions& options) {
  Launch launch{{.world = world_of(scenario),
                 .schedule_seed = options.schedule_seed,
                 .dropped_waits = options.dropped_waits,
                 .heartbeat = options.heartbeat},
                options.device,
                streams_for(scenario)};
  for (std::string& label : waits_dropped_by(options.inject)) {
    launch.ranks.dropped_waits.push_back(std::move(label));
  }
  const Faults& faults = scenario.faults;
  if (faults.slow_rank >= 0) launch.ranks.slow_rank = SlowRank{faults.slow_rank};
  if (faults.dead_rank >= 0)
    launch.ranks.death = RankDeath{faults.dead_rank, faults.dies_at_operation};
  for (const std::string key : {"faults.slow_rank", "faults.dead_rank"}) {
    if (options.job == nullptr || !scenario.locations.contains(key)) continue;
    throw InputError("faults are for the simulator", "Remove [faults], or use --backend sim.",
                     location_of(scenario, key));
  }
  return launch;
}

}  // namespace

RuntimeReport run_ranks(const Scenario& scenario, const RunOptions& options, BatchLoader& loader,
                        ObservationSink& sink, bool records_timeline) {
  Backend& backend = backend_of(options.job);
  Launch launch = launch_of(scenario, options);
  launch.ranks.record_timeline = records_timeline;
  const EmbeddingsConfig config = embeddings_of(scenario);
  const std::int64_t reader_count =
      (options.runs_unfused ? 2 : 1) * backend.local_ranks(scenario.world_size).size();
  StepFeed feed(loader, reader_count, [&](const auto& step) {
    if (backend.is_first()) sink.expect(step);
    if (options.on_step) options.on_step(step->info.step);
  });
  return backend.run(launch, [&](RankContext& context) {
    const auto run = [&](Observer& model, Observer& unfused, const auto& has_seen_enough) {
      run_rank(scenario, config, options, {context, feed, model, unfused, [&] {
                                             if (has_seen_enough()) context.stop_simulation();
                                           }});
    };
    if (options.job == nullptr) {
      const Rank rank = context.communicator().rank();
      SinkObserver model(sink, &ObservationSink::observe, rank);
      SinkObserver unfused(sink, &ObservationSink::observe_unfused, rank);
      run(model, unfused, [&] { return sink.has_findings(); });
    } else {
      ObservationSender sender(options.job->host_group(scenario.world_size, "observations"), sink);
      run(sender.model, sender.unfused, [&] { return sender.deliver(); });
      sender.deliver();
    }
  });
}

}  // namespace shardsim::sim
