#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>

#include "shardsim/device/cpu_device.h"
#include "shardsim/device/device.h"

// The little that streams need of a GPU's runtime. CUDA provides it, and so can an emulator.
namespace shardsim {

/// A point in a queue's order: a CUDA event.
class GpuMark {
 public:
  virtual ~GpuMark() = default;

  [[nodiscard]] virtual bool has_passed() const = 0;
  virtual void await() const = 0;
};

/// A CUDA stream. Commands run in order, and may still be running when their call returns.
class GpuQueue {
 public:
  virtual ~GpuQueue() = default;

  /// The cudaStream_t, for kernels and for libraries.
  [[nodiscard]] virtual void* native() = 0;
  /// A grid of this many blocks keeps the whole GPU busy.
  [[nodiscard]] virtual std::int64_t filling_block_count() = 0;

  /// Unset memory for the commands that are given before the next `release_scratch`.
  [[nodiscard]] virtual std::byte* scratch(std::size_t size_bytes) = 0;
  virtual void release_scratch() = 0;

  virtual void fill(void* to, std::uint8_t byte, std::size_t size_bytes) = 0;
  /// Within device memory. The two ranges may not overlap.
  virtual void copy(void* to, const void* from, std::size_t size_bytes) = 0;
  /// `from` is host memory, which is free again when the call returns.
  virtual void upload(void* to, const void* from, std::size_t size_bytes) = 0;
  /// `to` is host memory, which is filled when the call returns.
  virtual void download(void* to, const void* from, std::size_t size_bytes) = 0;

  [[nodiscard]] virtual std::shared_ptr<const GpuMark> mark() = 0;
  /// Later commands run after `mark`.
  virtual void follow(const GpuMark& mark) = 0;
  /// Blocks until every command is done. The host may then touch the memory that they used.
  virtual void drain() = 0;
  /// Called by a thread before it gives commands, since CUDA's current device is per thread.
  virtual void make_current() = 0;
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  /// Memory that kernels and the host can both address. The resource lasts as long as the process.
  [[nodiscard]] virtual std::pmr::memory_resource* memory() = 0;
  [[nodiscard]] virtual std::unique_ptr<GpuQueue> create_queue() = 0;
};

/// Unset memory is filled with this where it is checked: far out of range as a float or an integer.
inline constexpr std::uint8_t kUnsetByte = 0xFA;

/// Calls a piece of work's `launch`, and releases its scratch memory.
void run_launch(GpuQueue& queue, const std::function<void(GpuQueue&)>& launch);

/// A device whose streams give launches to a queue of `gpu`, and drain it before host work.
[[nodiscard]] std::unique_ptr<Device> make_gpu_device(std::shared_ptr<Gpu> gpu,
                                                      DeviceId id = {DeviceKind::Cuda, 0},
                                                      CpuStreams streams = CpuStreams::Threaded);

/// Why no CUDA GPU can be used here, or nothing if one can.
[[nodiscard]] std::optional<std::string> why_no_cuda();
/// 0 if `why_no_cuda` has a reason.
[[nodiscard]] std::int32_t cuda_gpu_count();
/// Throws EnvironmentError if there is no such GPU, or it is not fit for use.
[[nodiscard]] std::shared_ptr<Gpu> open_cuda_gpu(std::int32_t index = 0);

}  // namespace shardsim
