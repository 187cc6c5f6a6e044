#pragma once

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <new>
#include <utility>

#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SHARDSIM_SANITIZER_ALLOCATES
#endif
#elif defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SHARDSIM_SANITIZER_ALLOCATES
#endif

// Replaces `new` and `delete` for a whole program, so only the file with its `main` may include it.
// A verified case makes tens of thousands of small, short-lived objects, and glibc keeps only seven
// freed blocks of a size at hand. This keeps more, in front of malloc and on the main thread alone,
// where the fibers run. The libraries leave the choice of an allocator to their users.
#ifndef SHARDSIM_SANITIZER_ALLOCATES
namespace {

// glibc's blocks hold 8 bytes more than a multiple of 16, so these classes waste nothing.
constexpr std::size_t class_of(std::size_t size_bytes) { return (size_bytes + 7) / 16; }
constexpr std::size_t bytes_of(std::size_t size_class) { return size_class * 16 + 8; }

constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kClassCount = 256;
constexpr std::size_t kLargestKeptBytes = bytes_of(kClassCount - 1);
constexpr std::size_t kKeptBytesPerClass = std::size_t{128} << 10U;

struct FreedBlock {
  FreedBlock* next;
};

/// The freed blocks of one size.
struct FreedBlocks {
  FreedBlock* latest = nullptr;
  std::size_t room_bytes = 0;  ///< Stays 0 on other threads, which so leave nothing as they end.

  /// Null if there is none.
  void* take(std::size_t size_bytes) {
    if (latest == nullptr) return nullptr;
    room_bytes += size_bytes;
    return std::exchange(latest, latest->next);
  }

  void keep_or_free(void* block, std::size_t size_bytes) {
    if (room_bytes < size_bytes) return std::free(block);
    room_bytes -= size_bytes;
    latest = new (block) FreedBlock{latest};
  }
};

constinit thread_local std::array<FreedBlocks, kClassCount> freed_blocks;
/// Tensors' memory, by its number of cache lines.
constinit thread_local std::array<FreedBlocks, kClassCount> freed_lines;

[[gnu::constructor]] void prepare_main_thread() {
  for (FreedBlocks& blocks : freed_blocks) blocks.room_bytes = kKeptBytesPerClass;
  for (FreedBlocks& blocks : freed_lines) blocks.room_bytes = kKeptBytesPerClass;
  // Having freed a block this large, glibc no longer returns each case's pages to the kernel.
  // Saying so with mallopt would stop it from adapting to larger runs.
  void* const volatile block = std::malloc(std::size_t{4} << 20U);
  std::free(block);
}

[[gnu::noinline]] void* allocate_anew(std::size_t size_bytes,
                                      std::size_t alignment = alignof(std::max_align_t)) {
  while (true) {
    if (void* block = ::memalign(alignment, size_bytes)) return block;
    const std::new_handler handler = std::get_new_handler();
    if (handler == nullptr) throw std::bad_alloc();
    handler();
  }
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size_bytes) {
  if (size_bytes > kLargestKeptBytes) return allocate_anew(size_bytes);
  const std::size_t size_class = class_of(size_bytes);
  void* const block = freed_blocks[size_class].take(bytes_of(size_class));
  return block != nullptr ? block : allocate_anew(bytes_of(size_class));
}

[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }

[[gnu::noinline]] void operator delete(void* block, std::size_t size_bytes) noexcept {
  if (size_bytes > kLargestKeptBytes || block == nullptr) return std::free(block);
  const std::size_t size_class = class_of(size_bytes);
  freed_blocks[size_class].keep_or_free(block, bytes_of(size_class));
}

[[gnu::noinline]] void* operator new(std::size_t size_bytes, std::align_val_t alignment) {
  if (alignment != std::align_val_t{kLineBytes} || size_bytes > (kClassCount - 1) * kLineBytes) {
    return allocate_anew(size_bytes, static_cast<std::size_t>(alignment));
  }
  const std::size_t line_count =
      std::max<std::size_t>((size_bytes + kLineBytes - 1) / kLineBytes, 1);
  void* const block = freed_lines[line_count].take(line_count * kLineBytes);
  return block != nullptr ? block : allocate_anew(line_count * kLineBytes, kLineBytes);
}

[[gnu::noinline]] void operator delete(void* block, std::align_val_t alignment) noexcept {
  const std::size_t line_count = ::malloc_usable_size(block) / kLineBytes;
  if (alignment != std::align_val_t{kLineBytes} || line_count == 0 || line_count >= kClassCount) {
    return std::free(block);
  }
  freed_lines[line_count].keep_or_free(block, line_count * kLineBytes);
}
#endif
