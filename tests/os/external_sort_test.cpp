#include "shardsim/os/external_sort.h"

#include <gtest/gtest.h>

#include "shardsim/core/random.h"

namespace shardsim {
namespace {

TEST(SortedRuns, merges_stably_through_a_temporary_file) {
  using Key = std::pair<std::int64_t, std::int64_t>;
  SortedRuns<Key> runs{Spool()};
  std::vector<std::pair<Key, std::int64_t>> records;
  for (const std::int64_t length : {0, 5000, 1, 0, 3000}) {
    std::vector<Key> keys;
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t drawn = Random(length).at(i).below(60);
      keys.emplace_back(drawn / 6 - 5, drawn % 6);
    }
    std::ranges::sort(keys);
    for (const Key& key : keys) {
      runs.start_group(key, 1);
      runs.put(count_of(records));
      records.emplace_back(key, count_of(records));
    }
    runs.end_run();
  }
  std::ranges::sort(records);
  for (const auto& [key, value] : records) {
    ASSERT_FALSE(runs.empty());
    ASSERT_EQ(runs.front().key, key);
    ASSERT_EQ(runs.front().values.get(), value);
    runs.pop();
  }
  EXPECT_TRUE(runs.empty());
}

}  // namespace
}  // namespace shardsim
