#include <new>

#include "shardsim/device/device.h"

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

}  // namespace shardsim
