#include <filesystem>

#include "shardsim/scenario/format/format.h"
#include "tests/gpu/gpu_test.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

/// Returns how many had only exact values. A world size of 0 leaves each its own.
int expect_like_the_cpu(const std::string& folder, ComputeDevice device,
                        std::int32_t world_size = 0) {
  int exact_count = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    SCOPED_TRACE(file.path());
    Scenario scenario = load_scenario(file.path());
    if (world_size > 0) scenario = with_world(scenario, world_size);
    // MLPerf's model on 128 ranks takes many seconds even without an emulator.
    if (file.path().stem() == "dlrm-v2") continue;
    const RunResult result = run_scenario(scenario, {.device = device});
    EXPECT_TRUE(passes(result));
    EXPECT_EQ(result.device, name_of_device(device));
    if (!all_values_are_exact(result)) continue;
    EXPECT_EQ(result.verdict.digest, run_scenario(scenario).verdict.digest);
    ++exact_count;
  }
  return exact_count;
}

using GpuScenarios = GpuTest;

TEST_P(GpuScenarios, the_fixtures_pass_with_the_cpus_digest_where_exact) {
  EXPECT_GT(expect_like_the_cpu("fixtures/scenarios", GetParam()), 0);
}

TEST_P(GpuScenarios, eight_ranks_give_the_cpus_digest_where_exact) {
  EXPECT_GT(expect_like_the_cpu("fixtures/scenarios", GetParam(), 8), 0);
}

TEST(EmulatedScenarios, the_shared_ones_pass_with_the_cpus_digest_where_exact) {
  if (!std::filesystem::exists("../shared/scenarios")) GTEST_SKIP() << "no ../shared/scenarios";
  EXPECT_GT(expect_like_the_cpu("../shared/scenarios", ComputeDevice::CudaEmu), 0);
}

TEST_P(GpuScenarios, the_order_of_threads_changes_no_bit) {
  const Scenario scenario = load_scenario("fixtures/scenarios/optimizers.toml");
  const auto digest_under = [&](std::uint64_t seed) {
    return run_scenario(scenario, {.schedule_seed = seed, .device = GetParam()}).verdict.digest;
  };
  EXPECT_EQ(digest_under(1), digest_under(2));
}

SHARDSIM_ON_GPUS(GpuScenarios);

}  // namespace
}  // namespace shardsim::sim
