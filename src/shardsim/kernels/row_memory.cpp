#include "shardsim/kernels/row_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

#include "shardsim/device/gpu.h"

namespace shardsim {

constexpr std::size_t kRowAlignmentBytes = 64;

RowMemory::RowMemory(std::size_t size_bytes, const std::shared_ptr<Gpu>& gpu)
    : data_(nullptr, Free{gpu, size_bytes}) {
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20U;
  if (size_bytes == 0) return;
  if (gpu) {
    data_.reset(gpu->allocate(size_bytes));
    return;
  }
  const bool huge = size_bytes >= kHugePageBytes;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePageBytes : kRowAlignmentBytes, size_bytes) != 0) {
    throw std::bad_alloc();
  }
  data_.reset(static_cast<std::byte*>(data));
#ifdef MADV_HUGEPAGE
  // Only advice: where it is refused, small pages serve.
  if (huge) madvise(data, size_bytes - size_bytes % kHugePageBytes, MADV_HUGEPAGE);
#endif
}

void RowMemory::Free::operator()(std::byte* data) const {
  if (gpu) {
    gpu->deallocate(data, size_bytes);
  } else {
    std::free(data);
  }
}

std::size_t physical_memory_bytes() {
  static const std::size_t bytes = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) *
                                   static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

}  // namespace shardsim
