#include "shardsim/kernels/cpu/occurrences.h"

#include <gmock/gmock.h>

#include <limits>
#include <numeric>

#include "shardsim/device/thread_pool.h"
#include "shardsim/kernels/cpu/bounds_simd.h"
#include "tests/kernels/lookup_fixture.h"

namespace shardsim::cpu {
namespace {

using FusedTasks = LookupFixture;
using BoundsChecks = LookupFixture;

TEST_F(FusedTasks, only_a_large_batch_is_shared_among_threads) {
  const auto store = whole_store(table_of(10, 64));
  const LookupBatch small = sequence_batch(store, std::vector<std::int64_t>(100));
  const LookupBatch large = sequence_batch(store, std::vector<std::int64_t>(10'000));
  set_cpu_thread_count(4);
  EXPECT_EQ(threads_for(LaunchedBatch(small)), 1);
  EXPECT_EQ(threads_for(LaunchedBatch(large)), 4);
  set_cpu_thread_count(1);

  std::vector<BagRun> parts;
  plan_forward(LaunchedBatch(large), 4, parts);
  EXPECT_GE(parts.size(), 4U);
  std::vector<UpdateTask> shares;
  plan_update(LaunchedBatch(large), 4, shares);
  EXPECT_EQ(shares.size(), 4U);
}

TEST_F(FusedTasks, each_row_is_in_one_share_and_shares_are_about_equal) {
  constexpr std::int32_t kShares = 3;
  std::vector<int> sizes(kShares);
  for (std::int64_t row = 0; row < 30'000; ++row) {
    int owners = 0;
    for (std::int32_t index = 0; index < kShares; ++index) {
      if (!RowShare{index, kShares}.has(row)) continue;
      ++owners;
      ++sizes[index];
    }
    ASSERT_EQ(owners, 1) << row;
  }
  EXPECT_THAT(sizes, testing::Each(testing::Gt(9000)));
}

constexpr std::int64_t kLeastInteger = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t kGreatestInteger = std::numeric_limits<std::int64_t>::max();

// Nineteen values put some in whole vectors and some in the tail, on every target.
TEST_F(BoundsChecks, a_bad_row_is_seen_wherever_it_stands) {
  for_each_target([](const LookupKernel& /*kernel*/) {
    for (std::size_t place = 0; place < 19; ++place) {
      std::vector<std::int64_t> rows(19, 0);
      for (const std::int64_t row : {kNoRow, 0L, 9L, 10L, -2L, kLeastInteger, kGreatestInteger}) {
        rows[place] = row;
        EXPECT_EQ(rows_are_within(rows, 10), -1 <= row && row < 10) << row << " at " << place;
      }
    }
    EXPECT_TRUE(rows_are_within({}, 0));
  });
}

TEST_F(BoundsChecks, a_falling_offset_is_seen_wherever_it_stands) {
  for_each_target([](const LookupKernel& /*kernel*/) {
    for (std::int64_t place = 0; place < 19; ++place) {
      std::vector<std::int64_t> offsets(19);
      std::iota(offsets.begin(), offsets.end(), 0);
      offsets[place] = place + 1;
      EXPECT_TRUE(offsets_ascend(offsets)) << place;
      for (const std::int64_t offset : {place - 2, kLeastInteger}) {
        offsets[place] = offset;
        EXPECT_FALSE(offsets_ascend(offsets)) << offset << " at " << place;
      }
    }
  });
}

}  // namespace
}  // namespace shardsim::cpu
