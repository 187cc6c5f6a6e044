#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/device/cpu_device.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim {
class Gpu;
struct Parts;
}  // namespace shardsim

namespace shardsim::sim {

/// What runs the kernels.
enum class ComputeDevice : std::uint8_t { Cpu, Cuda, CudaEmu };

/// As `--device` spells it.
[[nodiscard]] std::string name_of_device(ComputeDevice device);
/// Throws InputError for another name.
[[nodiscard]] ComputeDevice compute_device_named(std::string_view name);

/// Throws EnvironmentError, which points to cuda-emu, if the machine or the build lacks the device.
void require_device(ComputeDevice device);
[[nodiscard]] Parts parts_of(ComputeDevice device);
/// Null for the CPU. Of several GPUs, the one at `index` modulo their number.
[[nodiscard]] std::shared_ptr<Gpu> open_gpu(ComputeDevice device, std::uint64_t schedule_seed,
                                            std::int32_t index = 0);

class MpiJob;

/// How to start one world of ranks.
struct Launch {
  /// Real processes heed only the world and the seed. The backend opens the GPU.
  SimulationOptions ranks;
  ComputeDevice device = ComputeDevice::Cpu;
  CpuStreams streams = CpuStreams::Inline;  ///< Those of real processes.
};

/// What starts ranks: the simulator, which has all of them in this process, or a job with a process
/// for each. All processes of a job make the same calls, and the first judges and speaks.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Runs `program` on every rank. One rank's error ends them all, and is in the report.
  [[nodiscard]] virtual RuntimeReport run(const Launch& launch, const RankProgram& program) = 0;

  /// As results name it.
  [[nodiscard]] virtual std::string name() const = 0;
  /// The ranks that are in this process, and so can share its memory.
  [[nodiscard]] virtual Range local_ranks(std::int32_t world_size) const = 0;
  [[nodiscard]] bool is_first() const { return local_ranks(1).begin == 0; }
  /// The most that share one.
  [[nodiscard]] virtual std::int32_t processes_per_gpu(ComputeDevice device,
                                                       const World& world) const = 0;
  /// After a failure, a job's processes can agree on nothing more.
  [[nodiscard]] virtual bool has_failed() const = 0;

  [[nodiscard]] virtual std::vector<std::int64_t> sum_over_job(
      const std::vector<std::int64_t>& values) = 0;
  /// The first process's values.
  [[nodiscard]] std::vector<std::int64_t> share(const std::vector<std::int64_t>& values) {
    return sum_over_job(is_first() ? values : std::vector<std::int64_t>(values.size()));
  }
};

[[nodiscard]] Backend& simulator();
/// The job, or the simulator if that is null.
[[nodiscard]] Backend& backend_of(MpiJob* job);

/// For ranks that no judge watches, whose failure is the caller's error and not a finding.
void throw_any_failure(const RuntimeReport& report);

}  // namespace shardsim::sim
