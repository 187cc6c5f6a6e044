#include "shardsim/os/machine_limits.h"

#include <gtest/gtest.h>

#include "tests/support/scratch_folder.h"

namespace shardsim::sim {
namespace {

class MemoryRoomOf : public testing::Test {
 protected:
  MemoryRoomOf() { root_.write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   1000 kB\n"); }

  [[nodiscard]] std::int64_t bytes() const { return memory_room(root_.path()).bytes; }

  test::ScratchFolder root_;
};

TEST_F(MemoryRoomOf, a_machine_is_what_it_has_available) {
  root_.write("proc/self/cgroup", "0::/\n");
  EXPECT_EQ(bytes(), 1'024'000);
  EXPECT_EQ(memory_room(root_.path("absent")).bytes, INT64_MAX);
}

TEST_F(MemoryRoomOf, nested_groups_is_the_tightest_and_caches_are_free) {
  root_.write("proc/self/cgroup", "0::/jobs/one\n");
  root_.write("sys/fs/cgroup/jobs/one/memory.max", "max\n");
  root_.write("sys/fs/cgroup/jobs/memory.max", "9000\n");
  root_.write("sys/fs/cgroup/jobs/memory.current", "8000\n");
  root_.write("sys/fs/cgroup/jobs/memory.stat", "anon 5000\ninactive_file 2000\nactive_file 700\n");
  EXPECT_EQ(bytes(), 3700);
  root_.write("sys/fs/cgroup/jobs/one/memory.max", "600\n");
  root_.write("sys/fs/cgroup/jobs/one/memory.current", "601\n");
  EXPECT_EQ(bytes(), 0);
}

TEST_F(MemoryRoomOf, a_container_is_found_at_the_top_of_the_older_hierarchy) {
  root_.write("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
  root_.write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
  root_.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(bytes(), 1'024'000);
  root_.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  root_.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root_.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(bytes(), 2500);
}

}  // namespace
}  // namespace shardsim::sim
