#pragma once

#include <cstdint>
#include <memory>

#include "shardsim/device/device.h"

namespace shardsim {

/// `Inline` runs work inside `enqueue`. `Threaded` gives each stream a thread, so streams overlap.
enum class CpuStreams : std::uint8_t { Inline, Threaded };

[[nodiscard]] std::unique_ptr<Device> make_cpu_device(CpuStreams streams = CpuStreams::Inline,
                                                      std::int32_t index = 0);

}  // namespace shardsim
