#include "shardsim/os/machine_limits.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/support/scratch_folder.h"

namespace shardsim {
namespace {

TEST(UsableCores, are_an_enclosing_quota_rounded_up) {
  const test::ScratchFolder root;
  const std::int32_t all = usable_core_count(root.path());
  root.write("proc/self/cgroup", "0::/jobs/one\n");
  root.write("sys/fs/cgroup/jobs/one/cpu.max", "max 100000\n");
  EXPECT_EQ(usable_core_count(root.path()), all);
  root.write("sys/fs/cgroup/jobs/cpu.max", "100001 100000\n");
  EXPECT_EQ(usable_core_count(root.path()), std::min(all, 2));
  root.write("sys/fs/cgroup/jobs/cpu.max", "50000 100000\n");
  EXPECT_EQ(usable_core_count(root.path()), 1);
}

TEST(UsableCores, heed_the_older_hierarchy_under_a_joint_controller) {
  const test::ScratchFolder root;
  const std::int32_t all = usable_core_count(root.path());
  root.write("proc/self/cgroup", "6:cpuset:/other\n5:cpu,cpuacct:/docker/abc\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_core_count(root.path()), all);
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(usable_core_count(root.path()), 1);
}

}  // namespace
}  // namespace shardsim
