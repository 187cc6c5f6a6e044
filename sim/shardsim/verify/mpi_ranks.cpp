#include "shardsim/verify/mpi_ranks.h"

#include <map>
#include <mutex>
#include <utility>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/names.h"
#include "shardsim/device/gpu.h"
#include "shardsim/verify/observation_codec.h"
#include "shardsim/verify/rank_program.h"

namespace shardsim::sim {
namespace {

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

// Takes observations to rank 0 on a stream and a communicator of its own, so it orders nothing
// else.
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

// Every rank throws it at the same point of the program, so all that is enqueued can still finish.
struct JudgeHasSeenEnough {};

DeviceKind kind_of(const std::shared_ptr<Gpu>& gpu) {
  return gpu ? DeviceKind::Cuda : DeviceKind::Cpu;
}

std::unique_ptr<Device> make_device(const Scenario& scenario, DeviceId id,
                                    const std::shared_ptr<Gpu>& gpu) {
  const CpuStreams streams =
      scenario.pipeline == PipelineType::None ? CpuStreams::Inline : CpuStreams::Threaded;
  return gpu ? make_gpu_device(gpu, id, streams) : make_cpu_device(streams, id.index);
}

}  // namespace

std::unique_ptr<Device> make_process_device(const Scenario& scenario, std::int32_t index,
                                            const std::shared_ptr<Gpu>& gpu) {
  return make_device(scenario, {kind_of(gpu), index}, gpu);
}

RuntimeReport run_mpi_ranks(MpiJob& job, const Scenario& scenario, const RunOptions& options,
                            BatchLoader& loader, ObservationSink& sink) {
  for (const std::string key : {"faults.slow_rank", "faults.dead_rank"}) {
    if (!scenario.locations.contains(key)) continue;
    throw InputError("faults are for the simulator", "Remove [faults], or use --backend sim.",
                     location_of(scenario, key));
  }
  bool stopped = false;
  RuntimeReport report = job.run(scenario.world_size, [&](Communicator& world) {
    StepFeed feed(loader, feed_readers_per_rank(options), [&](const auto& step) {
      if (job.is_first()) sink.expect(step);
      if (options.on_step) options.on_step(step->info.step);
    });
    const std::shared_ptr<Gpu> gpu = job.gpu(options.device, options.schedule_seed);
    std::map<std::pair<DeviceKind, std::int32_t>, std::unique_ptr<Device>> devices;
    const auto find_device = [&](DeviceId id) -> Device& {
      if (!gpu && id.kind != DeviceKind::Cpu) {
        throw EnvironmentError("real processes have no " + to_string(id) +
                               " without --device cuda; --backend sim simulates one");
      }
      std::unique_ptr<Device>& device = devices[{id.kind, id.index}];
      if (!device) device = make_device(scenario, id, gpu);
      return *device;
    };
    ObservationSender sender(job.host_group(world.size(), "observations"), sink);
    try {
      run_rank(
          scenario, embeddings_of(scenario), options,
          {.world = &world,
           .device = &find_device({kind_of(gpu), world.rank() % world_of(scenario).local_size}),
           .find_device = find_device,
           .feed = &feed,
           .observer = &sender.model,
           .unfused_observer = &sender.unfused,
           .between_steps =
               [&] {
                 if (sender.deliver()) throw JudgeHasSeenEnough();
               },
           .on_error = [&](const std::exception& error) { job.fail(error); }});
      sender.deliver();
    } catch (const JudgeHasSeenEnough&) {
      stopped = true;
    }
  });
  report.stopped = stopped;
  return report;
}

}  // namespace shardsim::sim
