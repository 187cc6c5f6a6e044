#pragma once

#include <cstdint>
#include <memory_resource>
#include <optional>

#include "shardsim/runtime/simt/machine.h"

namespace shardsim::sim::simt {

/// The memory of every emulated GPU. It is the host's, but its blocks are on record, so that a
/// kernel that is handed an address outside them fails as it would on a GPU.
[[nodiscard]] std::pmr::memory_resource* device_memory();

/// The block of `device_memory` that has all of these bytes.
[[nodiscard]] std::optional<AddressRange> find_allocation(std::uintptr_t address,
                                                          std::size_t size_bytes);

}  // namespace shardsim::sim::simt
