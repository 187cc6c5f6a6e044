#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/comm/mpi_session.h"
#include "shardsim/device/gpu.h"

namespace shardsim {

/// Gives the queue what `add_elements` does on the host. kernels/gpu_sum.h has such functions.
using GpuAdder = void (*)(GpuQueue& queue, ElementType type, std::byte* sums,
                          const std::byte* terms, std::size_t size_bytes);

struct NcclOptions {
  GpuAdder add = nullptr;  ///< Required. NCCL's own sums have no fixed order.
  std::vector<std::string> gpu_ids = cuda_gpu_ids();
  std::function<std::shared_ptr<Gpu>(std::int32_t index)> open_gpu = [](std::int32_t index) {
    return open_cuda_gpu(index);
  };
};

/// This process as one rank, with one GPU, of a job whose payloads NCCL moves.
class NcclSession {
 public:
  /// Collective unless the job has failed. Destroy the streams first, and the MPI session after.
  virtual ~NcclSession() = default;

  [[nodiscard]] virtual const std::shared_ptr<Gpu>& gpu() const = 0;
  /// For streams and memory of `gpu`. Collectives of all its groups run one at a time, in the order
  /// of `enqueue`, so ranks that share two of them must enqueue them in the same order.
  [[nodiscard]] virtual Communicator& world() = 0;
};

struct NcclLibrary {
  std::string version;       ///< Such as "2.28.9".
  bool is_stand_in = false;  ///< It says that it only imitates NCCL, as the tests' does.
};

/// Opens $SHARDSIM_NCCL_LIBRARY or else libnccl.so.2, once. Throws EnvironmentError, with a remedy,
/// if this build or this machine has no usable NCCL.
NcclLibrary require_nccl();

/// Throws EnvironmentError, which points to the simulator, unless each rank can have its own GPU.
void require_gpu_per_rank(std::int32_t rank_count, std::int32_t gpu_count);

/// Collective. Each rank takes one of the GPUs that it sees, and no two take the same.
[[nodiscard]] std::unique_ptr<NcclSession> start_nccl(MpiSession& mpi, const NcclOptions& options);

}  // namespace shardsim
