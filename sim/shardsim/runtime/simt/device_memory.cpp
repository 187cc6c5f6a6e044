#include "shardsim/runtime/simt/device_memory.h"

#include <map>
#include <mutex>

namespace shardsim::sim::simt {
namespace {

class RecordedMemory final : public std::pmr::memory_resource {
 public:
  std::optional<AddressRange> find(std::uintptr_t address, std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    const auto block = begins_by_end_.upper_bound(address);
    if (block == begins_by_end_.end() || address < block->second ||
        size_bytes > block->first - address) {
      return std::nullopt;
    }
    return AddressRange{block->second, block->first};
  }

 private:
  void* do_allocate(std::size_t size_bytes, std::size_t alignment) override {
    void* const data = std::pmr::new_delete_resource()->allocate(size_bytes, alignment);
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    const std::lock_guard lock(mutex_);
    begins_by_end_[begin + size_bytes] = begin;
    return data;
  }

  void do_deallocate(void* data, std::size_t size_bytes, std::size_t alignment) override {
    const std::lock_guard lock(mutex_);
    begins_by_end_.erase(reinterpret_cast<std::uintptr_t>(data) + size_bytes);
    std::pmr::new_delete_resource()->deallocate(data, size_bytes, alignment);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::mutex mutex_;
  std::map<std::uintptr_t, std::uintptr_t> begins_by_end_;
};

RecordedMemory& recorded_memory() {
  // Never destroyed, since a static tensor may outlive any other static.
  static auto& memory = *new RecordedMemory;
  return memory;
}

}  // namespace

std::pmr::memory_resource* device_memory() { return &recorded_memory(); }

std::optional<AddressRange> find_allocation(std::uintptr_t address, std::size_t size_bytes) {
  return recorded_memory().find(address, size_bytes);
}

}  // namespace shardsim::sim::simt
