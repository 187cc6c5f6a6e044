#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <thread>

#include "shardsim/device/cpu_device.h"

// A report must end the test that caused it. One test of the thread pool starts threads after a
// fork.
extern "C" const char* __tsan_default_options() { return "halt_on_error=1:die_after_fork=0"; }

namespace shardsim {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool kHasThreadSanitizer = true;
#else
constexpr bool kHasThreadSanitizer = false;
#endif

/// Two streams add to one number, one after the other in time. The turns are relaxed atomics, which
/// order nothing else.
[[noreturn]] void add_on_two_streams(bool with_wait) {
  // ThreadSanitizer remembers four accesses to each 8-byte word. If the sum shared its word with
  // the turn, the spinning could push out the first addition.
  std::int64_t sum = 0;
  {
    std::atomic<int> turn = 0;
    const auto add_in_turn = [&](int own) {
      return Work{.run = [&, own] {
        while (turn.load(std::memory_order_relaxed) != own) std::this_thread::yield();
        ++sum;
        turn.store(own + 1, std::memory_order_relaxed);
      }};
    };
    const auto device = make_cpu_device(CpuStreams::Threaded);
    const auto first = device->create_stream("first");
    const auto second = device->create_stream("second");
    first->enqueue(add_in_turn(1));
    if (with_wait) second->wait_for(*first, "the first addition");
    second->enqueue(add_in_turn(2));
    turn.store(1, std::memory_order_relaxed);
    second->synchronize();
  }
  std::exit(sum == 2 ? 0 : 1);
}

TEST(ThreadSanitizerDeathTest, catches_a_missing_wait_between_streams) {
  if (!kHasThreadSanitizer) GTEST_SKIP() << "it needs the preset \"thread\"";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(add_on_two_streams(true), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(add_on_two_streams(false), testing::ExitedWithCode(66), "ThreadSanitizer: data race");
}

}  // namespace
}  // namespace shardsim
