#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/device/cpu_device.h"
#include "shardsim/device/device.h"

// The little that streams need of a GPU's runtime. CUDA provides it, and so can an emulator. The
// host can reach a GPU's memory only through a queue's copies.
namespace shardsim {

struct GpuKernels;

/// A point in a queue's order: a CUDA event.
class GpuMark {
 public:
  virtual ~GpuMark() = default;

  [[nodiscard]] virtual bool has_passed() const = 0;
  virtual void await() const = 0;
};

/// What a kernel found wrong with its operands, while the host was not waiting for it.
struct GpuFault {
  /// A function of the host's, which throws the error. Null until the rest has been written.
  void (*refuse)(const GpuFault&) = nullptr;
  const char* subject = nullptr;  ///< A string of the host's that lasts as long as the process.
  std::int64_t numbers[6] = {};
};

/// Where a GPU's kernels report. As with CUDA's own errors, the first stays, and ends all its work.
struct GpuFaultSlot {
  std::uint32_t* is_taken = nullptr;  ///< In the GPU's memory.
  GpuFault* fault = nullptr;          ///< In host memory that kernels can write.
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
  /// A copy of `bytes` that lasts as long, and that no command may change. A queue may keep it for
  /// the next call with the same bytes.
  [[nodiscard]] virtual const std::byte* constant(std::string_view bytes);
  virtual void release_scratch() = 0;

  virtual void fill(void* to, std::uint8_t byte, std::size_t size_bytes) = 0;
  /// Within device memory. The two ranges may not overlap.
  virtual void copy(void* to, const void* from, std::size_t size_bytes) = 0;
  /// `from` is host memory, which is free again when the call returns.
  virtual void upload(void* to, const void* from, std::size_t size_bytes) = 0;
  /// `to` is host memory, which is filled when the call returns.
  virtual void download(void* to, const void* from, std::size_t size_bytes) = 0;
  /// Host memory that is filled once the command is done, and must be kept until then.
  [[nodiscard]] virtual std::shared_ptr<const std::byte[]> start_download(const void* from,
                                                                          std::size_t size_bytes);

  [[nodiscard]] virtual std::shared_ptr<const GpuMark> mark() = 0;
  /// Later commands run after `mark`.
  virtual void follow(const GpuMark& mark) = 0;
  /// Blocks until every command is done.
  virtual void drain() = 0;
  /// Called by a thread before it gives commands, since CUDA's current device is per thread.
  virtual void make_current() = 0;

  /// The same for all the queues of a GPU.
  [[nodiscard]] virtual GpuFaultSlot fault_slot() = 0;
  /// Throws what a kernel has reported so far. It does not wait.
  void throw_any_fault();
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  /// Those that its queues can run.
  [[nodiscard]] virtual const GpuKernels& kernels() const = 0;
  /// It may outlive the GPU.
  [[nodiscard]] virtual std::unique_ptr<GpuQueue> create_queue() = 0;

  [[nodiscard]] virtual std::size_t free_bytes() = 0;
  /// Unset, and aligned to 64 bytes. Throws std::bad_alloc.
  [[nodiscard]] virtual std::byte* allocate(std::size_t size_bytes) = 0;
  /// Requires that no command is using it.
  virtual void deallocate(std::byte* data, std::size_t size_bytes) noexcept = 0;

  /// For the host's own work: gives commands to a queue that no stream has, and waits for them.
  void run_now(const std::function<void(GpuQueue&)>& launch);

 private:
  std::mutex mutex_;
  std::unique_ptr<GpuQueue> own_queue_;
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
/// The UUID of each GPU that this process sees, by its index. None if `why_no_cuda` has a reason.
[[nodiscard]] std::vector<std::string> cuda_gpu_ids();
[[nodiscard]] std::int32_t cuda_gpu_count();
/// What nvcc compiled. Throws EnvironmentError if it had no part in the build.
[[nodiscard]] const GpuKernels& cuda_kernels();
/// Throws EnvironmentError if there is no such GPU, or it is not fit for use. No context is opened
/// on it until it is used.
[[nodiscard]] std::shared_ptr<Gpu> open_cuda_gpu(std::int32_t index = 0,
                                                 const GpuKernels& (*kernels)() = cuda_kernels);

}  // namespace shardsim
