#include "shardsim/device/cpu_device.h"

#include <gtest/gtest.h>

#include <future>
#include <set>
#include <stdexcept>

#include "shardsim/device/block_cache.h"
#include "shardsim/device/tensor.h"

namespace shardsim {
namespace {

/// Holds a threaded stream still until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(Stream& stream) {
    stream.enqueue({.run = [opened = promise_.get_future().share()] { opened.wait(); }});
  }
  void open() { promise_.set_value(); }

 private:
  std::promise<void> promise_;
};

class TwoStreams : public testing::TestWithParam<CpuStreams> {
 protected:
  std::unique_ptr<Stream> a_ = make_cpu_device(GetParam(), 3)->create_stream("a");
  std::unique_ptr<Stream> b_ = make_cpu_device(CpuStreams::Threaded)->create_stream("b");
};
INSTANTIATE_TEST_SUITE_P(Cpu, TwoStreams,
                         testing::Values(CpuStreams::Inline, CpuStreams::Threaded));

TEST_P(TwoStreams, waits_order_work_in_both_directions) {
  std::vector<int> order;
  for (int i = 0; i < 200; ++i) {
    Stream& stream = i % 2 == 0 ? *a_ : *b_;
    stream.wait_for(i % 2 == 0 ? *b_ : *a_, "turn");
    stream.enqueue({.run = [&order, i] { order.push_back(i); }});
  }
  b_->synchronize();
  EXPECT_EQ(order.size(), 200U);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST_P(TwoStreams, blocks_are_aligned_and_large_ones_to_a_huge_page) {
  const auto small = a_->allocate(0, "small");
  const auto large = a_->allocate(3U << 20U, "large");
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(small->data()) % 64, 0U);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(large->data()) % (2U << 20U), 0U);
  EXPECT_EQ(large->device(), (DeviceId{DeviceKind::Cpu, 3}));
}

TEST_P(TwoStreams, an_error_stops_its_stream_and_reaches_those_that_wait) {
  const auto before = a_->record();
  try {
    a_->enqueue({.run = [] { throw std::range_error("kernel"); }});
    a_->enqueue({.run = [] { ADD_FAILURE() << "ran after an error"; }});
    EXPECT_EQ(GetParam(), CpuStreams::Threaded);
  } catch (const std::range_error&) {
    EXPECT_EQ(GetParam(), CpuStreams::Inline);
  }
  b_->wait(before, "before");
  b_->synchronize();
  b_->wait_for(*a_, "after");
  b_->enqueue({.run = [] { ADD_FAILURE() << "ran after a failed wait"; }});
  EXPECT_THROW(b_->synchronize(), std::range_error);
  EXPECT_THROW(a_->synchronize(), std::range_error);
  a_->synchronize(before);
}

TEST_P(TwoStreams, allocations_and_events_outlive_their_stream) {
  const auto values = upload(*a_, std::vector<int>{1, 2, 3}, "values");
  const auto uploaded = a_->record();
  a_.reset();
  values.record_stream(*b_);
  b_->wait(uploaded, "uploaded");
  EXPECT_EQ(download(*b_, values), (std::vector<int>{1, 2, 3}));
}

TEST_P(TwoStreams, a_recorded_stream_delays_reuse_until_it_has_passed) {
  auto block = a_->allocate(1000, "block");
  const std::byte* const address = block->data();
  Gate gate(*b_);
  block->record_stream(*b_);
  block.reset();
  const auto during = a_->allocate(1000, "during");
  EXPECT_NE(during->data(), address);
  gate.open();
  b_->synchronize();
  EXPECT_EQ(a_->allocate(1000, "after")->data(), address);
}

TEST(ThreadedStreams, overlap_and_reuse_memory_in_stream_order) {
  const auto device = make_cpu_device(CpuStreams::Threaded);
  const auto held = device->create_stream("held");
  const auto free = device->create_stream("free");
  Gate gate(*held);
  const int* const address = upload(*held, std::vector<int>(20, 1), "first").span().data();
  const auto second = upload(*held, std::vector<int>(20, 2), "second");
  EXPECT_EQ(second.span().data(), address);
  EXPECT_EQ(download(*free, upload(*free, std::vector<int>{4}, "other")), std::vector<int>{4});
  gate.open();
  EXPECT_EQ(download(*held, second), std::vector<int>(20, 2));
}

TEST(BlockCache, a_capacity_fits_and_wastes_little) {
  for (std::size_t size = 0; size < (std::size_t{1} << 40U); size += size / 7 + 1) {
    EXPECT_GE(block_capacity(size), size);
    EXPECT_LE(block_capacity(size), size + size / 4 + 64);
  }
  EXPECT_THROW(static_cast<void>(block_capacity(SIZE_MAX)), std::bad_alloc);
}

TEST(BlockCache, a_steady_step_takes_no_new_block) {
  BlockCache cache({.peak_multiple = 3});
  std::set<std::shared_ptr<Block>> seen;
  for (int step = 0; step < 10; ++step) {
    for (const std::size_t size : {1000, 5000, 3000}) {
      const auto block = cache.take(size + step, [](const auto&) { ADD_FAILURE(); });
      seen.insert(block);
      cache.give_back(block);
    }
  }
  EXPECT_EQ(seen.size(), 3U);
}

TEST(BlockCache, holds_no_more_than_its_limit_when_sizes_vary) {
  BlockCache cache({.peak_multiple = 2});
  std::set<std::shared_ptr<Block>> held;
  for (std::size_t step = 0; step < 500; ++step) {
    const auto block = cache.take(step * 7919 % 65536, [&](const auto& old) { held.erase(old); });
    held.insert(block);
    cache.give_back(block);
    std::size_t held_bytes = 0;
    for (const auto& each : held) held_bytes += each->capacity();
    ASSERT_LE(held_bytes, 2 * 65536U);
  }
}

}  // namespace
}  // namespace shardsim
