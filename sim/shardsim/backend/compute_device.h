#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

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

}  // namespace shardsim::sim
