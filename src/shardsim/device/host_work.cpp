#include "shardsim/device/host_work.h"

#include "shardsim/device/gpu.h"

namespace shardsim {

void* HostAccess::fetch(const void* from, std::size_t size_bytes, void* target) {
  if (size_bytes == 0) return nullptr;
  void* const to =
      copies_.emplace_back(Copy{std::vector<std::byte>(size_bytes), target}).bytes.data();
  gpu_->run_now([&](GpuQueue& queue) { queue.download(to, from, size_bytes); });
  return to;
}

void HostAccess::write_back() {
  for (const Copy& copy : std::exchange(copies_, {})) {
    if (copy.target == nullptr) continue;
    gpu_->run_now(
        [&](GpuQueue& queue) { queue.upload(copy.target, copy.bytes.data(), copy.bytes.size()); });
  }
}

std::shared_ptr<Gpu> gpu_of(const Work& work) {
  for (const auto* regions : {&work.reads, &work.writes}) {
    for (const Region& region : *regions) {
      if (region.allocation != nullptr) return region.allocation->gpu();
    }
  }
  return nullptr;
}

}  // namespace shardsim
