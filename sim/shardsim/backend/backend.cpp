#include "shardsim/backend/backend.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/runtime/simt/emulated_gpu.h"

namespace shardsim::sim {
namespace {

template <typename Open>
auto pointing_to_emulator(Open open) {
  try {
    return open();
  } catch (const EnvironmentError& error) {
    throw EnvironmentError(
        fmt::format("{}\n  --device cuda-emu runs the same kernels on the CPU, under an emulator",
                    error.what()));
  }
}

class Simulator final : public Backend {
 public:
  RuntimeReport run(const Launch& launch, const RankProgram& program) override {
    SimulationOptions options = launch.ranks;
    options.gpu = open_gpu(launch.device, options.schedule_seed);
    return simulate(options, program);
  }

  std::string name() const override { return "sim"; }
  Range local_ranks(std::int32_t world_size) const override { return {0, world_size}; }
  std::int32_t processes_per_gpu(ComputeDevice /*device*/, const World& /*world*/) const override {
    return 1;
  }
  bool has_failed() const override { return false; }
  std::vector<std::int64_t> sum_over_job(const std::vector<std::int64_t>& values) override {
    return values;
  }
};

}  // namespace

std::string name_of_device(ComputeDevice device) {
  if (device == ComputeDevice::Cpu) return "cpu";
  return device == ComputeDevice::Cuda ? "cuda" : "cuda-emu";
}

ComputeDevice compute_device_named(std::string_view name) {
  for (const auto device : {ComputeDevice::Cpu, ComputeDevice::Cuda, ComputeDevice::CudaEmu}) {
    if (name == name_of_device(device)) return device;
  }
  throw InputError(fmt::format("there is no device \"{}\"", name), "Use cpu, cuda or cuda-emu.");
}

void require_device(ComputeDevice device) {
  if (device != ComputeDevice::Cuda) return;
  static_cast<void>(open_gpu(device, 0));
  static_cast<void>(parts_of(device));
}

Parts parts_of(ComputeDevice device) {
  if (device == ComputeDevice::Cpu) return {};
  if (device == ComputeDevice::CudaEmu) return on_emulator::make_parts();
  return pointing_to_emulator([] { return cuda_kernels().make_parts(); });
}

std::shared_ptr<Gpu> open_gpu(ComputeDevice device, std::uint64_t schedule_seed,
                              std::int32_t index) {
  if (device == ComputeDevice::Cpu) return nullptr;
  if (device == ComputeDevice::CudaEmu) return make_emulated_gpu(schedule_seed);
  return pointing_to_emulator([&] { return open_cuda_gpu(index % std::max(cuda_gpu_count(), 1)); });
}

Backend& simulator() {
  static Simulator stateless;
  return stateless;
}

Backend& backend_of(MpiJob* job) { return job != nullptr ? *job : simulator(); }

void throw_any_failure(const RuntimeReport& report) {
  if (!report.failure) return;
  if (report.failure->error) std::rethrow_exception(report.failure->error);
  throw InvariantError(report.failure->message);
}

}  // namespace shardsim::sim
