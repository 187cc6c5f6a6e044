#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <thread>
#include <vector>

#include "program_allocator.h"

namespace {

using Bytes = std::vector<std::uint8_t>;

std::uint8_t mark_of(std::size_t size) { return static_cast<std::uint8_t>(size % 251); }

std::vector<Bytes> one_of_every_size(bool ascending) {
  constexpr std::size_t kSizeCount = 4200;
  std::vector<Bytes> blocks;
  for (std::size_t i = 0; i < kSizeCount; ++i) {
    const std::size_t size = ascending ? i : kSizeCount - i;
    blocks.emplace_back(size, mark_of(size));
  }
  return blocks;
}

bool are_intact(const std::vector<Bytes>& blocks) {
  return std::ranges::all_of(blocks, [](const Bytes& block) {
    return block == Bytes(block.size(), mark_of(block.size()));
  });
}

TEST(ProgramAllocator, reused_blocks_hold_their_new_size_and_never_overlap) {
  for (const bool ascending : {true, false, true}) {
    EXPECT_TRUE(are_intact(one_of_every_size(ascending)));
  }
}

TEST(ProgramAllocator, blocks_may_be_freed_on_another_thread) {
  std::vector<Bytes> blocks = one_of_every_size(true);
  std::thread([&] { blocks = one_of_every_size(false); }).join();
  EXPECT_TRUE(are_intact(blocks));
  blocks.clear();
  EXPECT_TRUE(are_intact(one_of_every_size(true)));
}

TEST(ProgramAllocator, aligned_blocks_are_aligned_and_large_enough_when_reused) {
  for (const std::size_t alignment : {32, 64, 64, 4096, 64}) {
    for (std::size_t size = 0; size < 17'000; size += 23) {
      void* const block = ::operator new (size, std::align_val_t{alignment});
      ASSERT_EQ(reinterpret_cast<std::uintptr_t>(block) % alignment, 0U);
      ASSERT_GE(::malloc_usable_size(block), size);
      ::operator delete (block, std::align_val_t{alignment});
    }
  }
}

#ifndef SHARDSIM_SANITIZER_ALLOCATES
TEST(ProgramAllocator, keeps_a_bounded_amount_of_what_is_freed) {
  constexpr std::size_t kBytes = 1000;
  std::vector<Bytes> blocks(10 * kKeptBytesPerClass / kBytes, Bytes(kBytes));
  blocks.clear();
  std::size_t kept_bytes = 0;
  for (FreedBlock* block = freed_blocks[class_of(kBytes)].latest; block; block = block->next) {
    kept_bytes += kBytes;
  }
  EXPECT_LE(kept_bytes, kKeptBytesPerClass);
  EXPECT_GT(kept_bytes, kKeptBytesPerClass / 2);
}

TEST(ProgramAllocator, asks_the_handler_and_then_throws_when_memory_runs_out) {
  static int call_count = 0;
  std::set_new_handler([] {
    ++call_count;
    std::set_new_handler(nullptr);
  });
  EXPECT_THROW(Bytes(std::size_t{1} << 62U), std::bad_alloc);
  EXPECT_EQ(call_count, 1);
}
#endif

}  // namespace
