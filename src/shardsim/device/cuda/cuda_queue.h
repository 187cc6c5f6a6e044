#pragma once

#include <cstdint>
#include <memory>

#include "shardsim/device/gpu.h"

namespace shardsim {

[[nodiscard]] std::unique_ptr<GpuQueue> make_cuda_queue(std::int32_t gpu_index,
                                                        std::int64_t filling_block_count);

}  // namespace shardsim
