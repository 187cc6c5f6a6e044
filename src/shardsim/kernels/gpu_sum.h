#pragma once

#include "shardsim/comm/nccl_session.h"

// `add_elements` as a kernel, for NcclOptions::add.
namespace shardsim {

/// Throws EnvironmentError in a build without nvcc.
[[nodiscard]] GpuAdder cuda_adder();

namespace on_emulator {
/// The simulator's library has it.
[[nodiscard]] GpuAdder adder();
}  // namespace on_emulator

}  // namespace shardsim
