#include "shardsim/device/thread_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "shardsim/core/error.h"

namespace shardsim {
namespace {

class ThreadPoolTest : public testing::Test {
 protected:
  void TearDown() override { set_cpu_thread_count(1); }
};

/// How often each of `count` tasks ran.
std::vector<int> runs_of_tasks(std::int64_t count) {
  std::vector<int> runs(count);
  parallel_for(count, [&](std::int64_t index) { ++runs[index]; });
  return runs;
}

TEST_F(ThreadPoolTest, each_task_runs_once_on_any_number_of_threads) {
  for (const std::int32_t threads : {1, 7, 2, 3}) {
    set_cpu_thread_count(threads);
    for (std::int64_t count = 0; count < 40; ++count) {
      EXPECT_THAT(runs_of_tasks(count), testing::Each(1)) << threads << " threads";
    }
  }
}

TEST_F(ThreadPoolTest, tasks_run_at_the_same_time) {
  set_cpu_thread_count(3);
  std::latch all_begun(3);
  std::vector<std::thread::id> threads(3);
  parallel_for(3, [&](std::int64_t index) {
    all_begun.arrive_and_wait();
    threads[index] = std::this_thread::get_id();
  });
  EXPECT_THAT(threads, testing::Contains(std::this_thread::get_id()).Times(1));
}

TEST_F(ThreadPoolTest, the_first_task_that_throws_is_the_error_and_the_pool_goes_on) {
  for (const std::int32_t threads : {1, 4}) {
    set_cpu_thread_count(threads);
    const auto fail_from_five = [] {
      parallel_for(20, [](std::int64_t index) {
        if (index >= 5) throw std::runtime_error(std::to_string(index));
      });
    };
    EXPECT_THAT(fail_from_five, testing::ThrowsMessage<std::runtime_error>("5"));
    EXPECT_THAT(runs_of_tasks(20), testing::Each(1));
  }
}

TEST_F(ThreadPoolTest, callers_that_overlap_or_nest_all_finish) {
  set_cpu_thread_count(3);
  std::atomic<int> total = 0;
  const auto nest = [&] {
    for (int round = 0; round < 20; ++round) {
      parallel_for(4, [&](std::int64_t) { parallel_for(5, [&](std::int64_t) { ++total; }); });
    }
  };
  std::thread other(nest);
  nest();
  other.join();
  EXPECT_EQ(total, 2 * 20 * 4 * 5);
}

TEST_F(ThreadPoolTest, a_count_outside_the_limits_is_refused) {
  EXPECT_THROW(set_cpu_thread_count(0), InputError);
  EXPECT_THROW(set_cpu_thread_count(1025), InputError);
}

// ThreadSanitizer does not follow a fork that starts threads, so its run leaves these out by name.
TEST(PoolDeathTest, a_forked_child_gets_helpers_of_its_own) {
  set_cpu_thread_count(2);
  const auto meet = [] {
    std::latch both(2);
    parallel_for(2, [&](std::int64_t) { both.arrive_and_wait(); });
  };
  meet();
  EXPECT_EXIT((meet(), std::_Exit(0)), testing::ExitedWithCode(0), "");
  set_cpu_thread_count(1);
}

/// For a fresh process, in which the count has not been worked out yet.
[[noreturn]] void exit_with_count_under(const char* name, const char* value) {
  unsetenv("SHARDSIM_THREADS");
  setenv(name, value, 1);
  try {
    std::_Exit(cpu_thread_count());
  } catch (const InputError& error) {
    std::fputs(error.what(), stderr);
    std::_Exit(0);
  }
}

TEST(PoolDeathTest, the_environment_gives_the_default_count) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_count_under("SHARDSIM_THREADS", "5"), testing::ExitedWithCode(5), "");
  EXPECT_EXIT(exit_with_count_under("OMPI_COMM_WORLD_LOCAL_SIZE", "1000"),
              testing::ExitedWithCode(1), "");
  EXPECT_EXIT(exit_with_count_under("SHARDSIM_THREADS", "2x"), testing::ExitedWithCode(0),
              "SHARDSIM_THREADS is \"2x\"");
}

}  // namespace
}  // namespace shardsim
