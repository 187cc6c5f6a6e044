#pragma once

#include "shardsim/checks/judge/judge.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// Runs the library on the scenario's ranks, and hands all that they observe to `sink`. In a job,
/// each process reads its own `loader`, and the first process's sink gets everything after each
/// step.
[[nodiscard]] RuntimeReport run_ranks(const Scenario& scenario, const RunOptions& options,
                                      BatchLoader& loader, ObservationSink& sink,
                                      bool records_timeline = false);

/// For a real process. Where the scenario has a pipeline to overlap, each stream has a thread.
[[nodiscard]] inline CpuStreams streams_for(const Scenario& scenario) {
  return scenario.pipeline == PipelineType::None ? CpuStreams::Inline : CpuStreams::Threaded;
}

}  // namespace shardsim::sim
