#pragma once

#include <cstdint>
#include <memory>

#include "shardsim/core/error.h"
#include "shardsim/device/gpu.h"

namespace shardsim {
struct Parts;

namespace on_emulator {
/// The library's CUDA kernels, for streams of an emulated GPU.
[[nodiscard]] Parts make_parts();
[[nodiscard]] const GpuKernels& kernels();
}  // namespace on_emulator

namespace sim {

/// A kernel did what CUDA leaves undefined. The message names the kernel, the block and the thread.
class KernelFault : public InvariantError {
 public:
  enum class Kind : std::uint8_t {
    Access,      ///< Out of bounds or misaligned.
    Order,       ///< A race, a read of unset shared memory, or an undeclared use.
    Divergence,  ///< A barrier, shuffle or vote that not all its threads reach alike.
  };

  explicit KernelFault(const std::string& message, Kind kind = Kind::Access)
      : InvariantError(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

inline constexpr std::size_t kEmulatedGpuBytes = std::size_t{4} << 30U;

/// Host code that touches its memory faults. A command runs when the host waits for it, or when its
/// work ends. The seed decides the order of blocks, warps and lanes, and how few blocks a striding
/// kernel gets.
[[nodiscard]] std::shared_ptr<Gpu> make_emulated_gpu(std::uint64_t seed,
                                                     std::size_t size_bytes = kEmulatedGpuBytes);

/// Lets emulated kernels run as commands of another runtime's streams, given by `GpuQueue::native`.
/// That runtime must take its memory from `simt::allocate_device`.
void set_foreign_launcher(void (*launch)(void* stream, std::function<void()> command));

}  // namespace sim
}  // namespace shardsim
