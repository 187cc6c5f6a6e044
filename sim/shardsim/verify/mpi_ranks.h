#pragma once

#include <memory>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/checks/judge/judge.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// A real device, on `gpu` unless that is null. Where the scenario has a pipeline to overlap, each
/// stream has a thread.
[[nodiscard]] std::unique_ptr<Device> make_process_device(const Scenario& scenario,
                                                          std::int32_t index,
                                                          const std::shared_ptr<Gpu>& gpu);

/// Runs this process's rank of the scenario. After each step, what all ranks observed goes to the
/// first process's `sink`. Each process deals from its own `loader`.
[[nodiscard]] RuntimeReport run_mpi_ranks(MpiJob& job, const Scenario& scenario,
                                          const RunOptions& options, BatchLoader& loader,
                                          ObservationSink& sink);

}  // namespace shardsim::sim
