#include <string>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/device/gpu.h"

namespace shardsim {

std::function<void()> host_part_of(Work work) {
  if (work.launch && !work.run) {
    throw InvariantError('"' + std::string(work.label) + "\" needs a stream of a GPU");
  }
  return std::move(work.run);
}

std::function<void(GpuQueue&)> launch_of_copy(void* to, const void* from, std::size_t size_bytes,
                                              std::shared_ptr<Allocation> host_memory) {
  return [=, host_memory = std::move(host_memory)](GpuQueue& queue) {
    if (host_memory) {
      queue.upload(to, from, size_bytes);
    } else {
      queue.copy(to, from, size_bytes);
    }
  };
}

void download_from(GpuQueue& queue, void* to, const void* from, std::size_t size_bytes) {
  queue.download(to, from, size_bytes);
}

}  // namespace shardsim
