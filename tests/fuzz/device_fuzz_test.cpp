#include <gmock/gmock.h>

#include "shardsim/scenario/format/format.h"
#include "tests/support/scratch_folder.h"
#include "tools/fuzz/fuzz_report.h"

namespace shardsim::sim::fuzz {
namespace {

TEST(DeviceFuzz, a_share_of_the_small_cases_are_emulated_and_are_otherwise_the_same) {
  int emulated_count = 0;
  for (std::int64_t number = 0; number < 300; ++number) {
    const Case drawn = case_at({}, number);
    if (drawn.device == ComputeDevice::Cpu) continue;
    ++emulated_count;
    const Case held = case_at({.device = ComputeDevice::Cpu}, number);
    EXPECT_LE(drawn.scenario.world_size, 4);
    EXPECT_EQ(to_toml(drawn.scenario), to_toml(held.scenario));
    EXPECT_EQ(drawn.schedule_seed, held.schedule_seed);
  }
  EXPECT_THAT(emulated_count, testing::AllOf(testing::Gt(15), testing::Lt(45)));
}

// How the shrunk case is replayed, when the bug shows on the emulator and perhaps on the CPU.
std::vector<std::string> replay_if_cpu_fails(bool cpu_fails) {
  CampaignOptions options{.space = {.world_sizes = {1}, .device = ComputeDevice::CudaEmu},
                          .case_count = 1};
  options.run = [=](const Scenario& /*scenario*/, const RunOptions& run) {
    RunResult result;
    if (cpu_fails || run.device == ComputeDevice::CudaEmu) {
      result.verdict.findings.push_back({"reference-forward", "wrong"});
    }
    return result;
  };
  FuzzReport report{.result = run_campaign(options)};
  save_failures(report, test::ScratchFolder().path("out"), "shardsim");
  return report.saved.at(0).replay;
}

TEST(DeviceFuzz, a_shrunk_case_keeps_the_device_only_if_it_needs_it) {
  EXPECT_THAT(replay_if_cpu_fails(false), testing::IsSupersetOf({"--device", "cuda-emu"}));
  EXPECT_THAT(replay_if_cpu_fails(true), testing::Not(testing::Contains("--device")));
}

}  // namespace
}  // namespace shardsim::sim::fuzz
