#include "shardsim/device/device.h"

#include <fmt/core.h>

#include <new>
#include <string>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/tuning.h"
#include "shardsim/device/gpu.h"
#include "shardsim/device/host_work.h"
#include "shardsim/device/tensor.h"

namespace shardsim {
namespace {

class HostAllocation final : public Allocation {
 public:
  HostAllocation(std::size_t size_bytes, const char* label)
      : Allocation(static_cast<std::byte*>(::operator new(size_bytes, kAlignment)), size_bytes,
                   DeviceId{}, label) {}
  ~HostAllocation() override { ::operator delete(data(), kAlignment); }

  // Transfers hold a reference to host memory, so there is no reuse to delay.
  void record_stream(Stream& /*stream*/) override {}

 private:
  static constexpr std::align_val_t kAlignment{64};
};

}  // namespace

std::shared_ptr<Allocation> allocate_host(std::size_t size_bytes, const char* label) {
  return std::make_shared<HostAllocation>(size_bytes, label);
}

std::function<void()> host_part_of(Work work) {
  if (work.launch && !work.run) {
    throw InvariantError('"' + std::string(work.label) + "\" needs a stream of a GPU");
  }
  if (work.run && !work.copies_operands && gpu_of(work)) {
    throw InvariantError('"' + std::string(work.label) +
                         "\" is a CPU's work, but its operands are in a GPU's memory");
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

std::shared_ptr<const std::byte[]> download_from(GpuQueue& queue, const void* from,
                                                 std::size_t size_bytes,
                                                 const std::function<void*()>& room) {
  if (std::cmp_less_equal(size_bytes, tuning().gpu_pinned_bytes))
    return queue.start_download(from, size_bytes);
  queue.download(room(), from, size_bytes);
  return nullptr;
}

std::shared_ptr<Gpu> gpu_of(Stream& stream) { return stream.allocate(1, "probe")->gpu(); }

void require_within(const char* what, Range range, std::int64_t size) {
  if (0 <= range.begin && range.begin <= range.end && range.end <= size) return;
  throw ShapeError(fmt::format("{}: elements {} to {} are needed, but there are {}", what,
                               range.begin, range.end, size));
}

}  // namespace shardsim
