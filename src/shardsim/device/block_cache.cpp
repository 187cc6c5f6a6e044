#include "shardsim/device/block_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/device/gpu.h"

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

std::byte* allocate_on(Gpu& gpu, std::size_t size_bytes) try {
  return gpu.allocate(size_bytes);
} catch (const std::bad_alloc&) {
  throw EnvironmentError("the GPU has no room for a tensor of " +
                         as_bytes(static_cast<std::int64_t>(size_bytes)) +
                         "\n  Use a smaller batch, or set storage = \"sparse\" on a large table.");
}

}  // namespace

std::size_t block_capacity(std::size_t size_bytes) {
  if (size_bytes > static_cast<std::size_t>(PTRDIFF_MAX)) throw std::bad_alloc();
  const std::size_t step = std::max(std::bit_floor(size_bytes) / 4, kCacheLineBytes);
  return std::max((size_bytes + step - 1) / step * step, kCacheLineBytes);
}

Block::Block(std::size_t capacity, std::shared_ptr<Gpu> gpu)
    : data_(gpu ? allocate_on(*gpu, capacity)
                : static_cast<std::byte*>(::operator new(capacity, block_alignment(capacity)))),
      capacity_(capacity),
      gpu_(std::move(gpu)) {
#ifdef MADV_HUGEPAGE
  // Lookups touch rows at random, so small pages would miss the TLB on nearly each. It is only
  // advice, and a refusal changes nothing but speed.
  if (!gpu_ && capacity >= kHugePageBytes) ::madvise(data_, capacity, MADV_HUGEPAGE);
#endif
}

Block::~Block() {
  if (gpu_) {
    gpu_->deallocate(data_, capacity_);
  } else {
    ::operator delete(data_, block_alignment(capacity_));
  }
}

void Block::fence_off_after([[maybe_unused]] std::size_t size_bytes) const {
#ifdef __SANITIZE_ADDRESS__
  if (gpu_) return;
  ASAN_UNPOISON_MEMORY_REGION(data_, size_bytes);
  ASAN_POISON_MEMORY_REGION(data_ + size_bytes, capacity_ - size_bytes);
#endif
}

std::shared_ptr<Block> BlockCache::take(std::size_t size_bytes, const Retire& retire) {
  const std::size_t capacity = block_capacity(size_bytes);
  const std::lock_guard lock(mutex_);
  const std::size_t peak_bytes = std::max(peak_bytes_, used_bytes_ + capacity);
  std::shared_ptr<Block> block;
  if (std::vector<Entry>& bin = bins_[capacity]; !bin.empty()) {
    block = std::move(bin.back().block);
    bin.pop_back();
    cached_bytes_ -= capacity;
  } else {
    const std::size_t limit_bytes = limit_.peak_multiple * peak_bytes + limit_.allowance_bytes;
    while (cached_bytes_ > 0 && used_bytes_ + capacity + cached_bytes_ > limit_bytes) {
      retire(remove_oldest());
    }
    block = std::make_shared<Block>(capacity, gpu_);
  }
  used_bytes_ += capacity;
  peak_bytes_ = peak_bytes;
  return block;
}

std::shared_ptr<Block> BlockCache::remove_oldest() {
  const auto order = [](const auto& bin) {
    return bin.second.empty() ? UINT64_MAX : bin.second.front().order;
  };
  std::vector<Entry>& bin = std::ranges::min_element(bins_, {}, order)->second;
  std::shared_ptr<Block> block = std::move(bin.front().block);
  bin.erase(bin.begin());
  cached_bytes_ -= block->capacity();
  return block;
}

void BlockCache::give_back(std::shared_ptr<Block> block) {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  const std::size_t capacity = block->capacity();
  used_bytes_ -= capacity;
  cached_bytes_ += capacity;
  bins_[capacity].push_back({std::move(block), ++returned_count_});
}

void BlockCache::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  bins_.clear();
  cached_bytes_ = 0;
}

std::shared_ptr<void> give_back_later(std::shared_ptr<BlockCache> cache,
                                      std::shared_ptr<Block> block) {
  return {nullptr, [cache = std::move(cache), block = std::move(block)](void* /*none*/) mutable {
            cache->give_back(std::move(block));
          }};
}

}  // namespace shardsim
