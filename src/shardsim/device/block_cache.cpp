#include "shardsim/device/block_cache.h"

#include <sys/mman.h>

#include <bit>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace shardsim {
namespace {

constexpr std::size_t kCacheLineBytes = 64;
constexpr std::size_t kHugePageBytes = std::size_t{2} << 20U;

std::align_val_t block_alignment(std::size_t capacity) {
  return std::align_val_t{capacity >= kHugePageBytes ? kHugePageBytes : kCacheLineBytes};
}

}  // namespace

std::size_t block_capacity(std::size_t size_bytes) {
  if (size_bytes > static_cast<std::size_t>(PTRDIFF_MAX)) throw std::bad_alloc();
  const std::size_t step = std::max(std::bit_floor(size_bytes) / 4, kCacheLineBytes);
  return std::max((size_bytes + step - 1) / step * step, kCacheLineBytes);
}

Block::Block(std::size_t capacity)
    : data_(static_cast<std::byte*>(::operator new(capacity, block_alignment(capacity)))),
      capacity_(capacity) {
#ifdef MADV_HUGEPAGE
  // Lookups touch rows at random, so small pages would miss the TLB on nearly each. It is only
  // advice, and a refusal changes nothing but speed.
  if (capacity >= kHugePageBytes) ::madvise(data_, capacity, MADV_HUGEPAGE);
#endif
}

Block::~Block() { ::operator delete(data_, block_alignment(capacity_)); }

void Block::fence_off_after([[maybe_unused]] std::size_t size_bytes) const {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(data_, size_bytes);
  ASAN_POISON_MEMORY_REGION(data_ + size_bytes, capacity_ - size_bytes);
#endif
}

}  // namespace shardsim
