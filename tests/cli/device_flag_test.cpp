#include <gmock/gmock.h>

#include "shardsim/device/gpu.h"
#include "tests/cli/harness.h"
#include "tests/train/training_files.h"
#include "tools/repro/known_bugs.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;

TEST(DeviceFlag, cuda_without_a_gpu_exits_3_and_points_to_the_emulator) {
  if (!why_no_cuda()) GTEST_SKIP() << "this machine has a GPU";
  const ScratchFolder folder;
  const std::vector<std::vector<std::string>> commands = {
      {"run", kUnevenScenario},
      {"run", kUnevenScenario, "--backend", "mpi"},
      {"train", write_clicks(folder, clicks_csv(100))},
      {"fuzz", "--cases", "1", "--out", folder.path("out")}};
  for (std::vector<std::string> words : commands) {
    words.insert(words.end(), {"--device", "cuda"});
    const Outcome outcome = call(words);
    EXPECT_EQ(outcome.status, 3) << words[0];
    EXPECT_THAT(outcome.err, HasSubstr("--device cuda-emu"));
  }
}

TEST(DeviceFlag, gpu_is_not_taken_for_a_misspelt_cpu) {
  const Outcome outcome = run_uneven({"--device", "gpu"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr(R"(Did you mean "cuda"?)"));
}

TEST(DeviceFlag, a_run_names_its_device) {
  const Outcome outcome = run_uneven({"--device", "cuda-emu", "--steps", "1"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.json().dump(), HasSubstr(R"("device":"cuda-emu")"));
}

TEST(DeviceFlag, training_on_the_emulator_follows_the_cpu) {
  const ScratchFolder folder;
  const std::string path = write_clicks(folder, clicks_csv(200));
  const auto loss_on = [&](const char* device) {
    const Outcome outcome = call({"train", path, "--world", "2", "--device", device, "--json"});
    EXPECT_EQ(outcome.json().at("backend"), "sim");
    EXPECT_EQ(outcome.json().at("device"), device);
    return outcome.json().at("epochs").at(0).at("train_loss").get<double>();
  };
  // Matrix products add in another order.
  EXPECT_NEAR(loss_on("cuda-emu"), loss_on("cpu"), 1e-5);
}

TEST(DeviceFlag, a_flat_table_that_the_card_cannot_hold_exits_3_before_any_work) {
  const ScratchFolder folder;
  const std::string path = write_clicks(folder, clicks_csv(100));
  for (const char* command : {"run", "train"}) {
    const Outcome outcome =
        call({command, path, "--device", "cuda-emu", "--set", "tables.item.storage=flat", "--set",
              "tables.item.num_embeddings=134217728"});
    EXPECT_EQ(outcome.status, 3) << command;
    // `run` keeps a second copy, for the unfused kernel.
    const bool is_run = command == std::string("run");
    EXPECT_THAT(outcome.err, HasSubstr(is_run ? "5.0 GiB short" : "512.0 MiB short"));
    EXPECT_THAT(outcome.err, HasSubstr(R"(The largest is "item")")) << command;
  }
}

TEST(DeviceFlag, every_injected_bug_is_caught_on_the_emulator) {
  for (const sim::KnownBug& bug : cli::load_known_bugs("fixtures/bugs")) {
    if (bug.form != sim::BugForm::Substitute) continue;
    const Outcome outcome =
        call({"run", bug.faulty_scenario, "--inject", bug.id, "--device", "cuda-emu", "--json"});
    EXPECT_THAT(outcome.json()["runs"][0]["findings"].dump(),
                HasSubstr(R"("check":")" + bug.expected_check))
        << bug.id;
  }
}

TEST(DeviceFlag, the_fuzzer_can_be_held_to_one_device) {
  const ScratchFolder folder;
  const auto emulated_on = [&](const char* device) {
    const Outcome outcome = call({"fuzz", "--cases", "6", "--world", "2", "--device", device,
                                  "--json", "--out", folder.path("out")});
    EXPECT_EQ(outcome.status, 0) << outcome.out;
    return outcome.json().at("emulated_cases");
  };
  EXPECT_EQ(emulated_on("cuda-emu"), 6);
  EXPECT_EQ(emulated_on("cpu"), 0);
}

}  // namespace
}  // namespace shardsim::test
