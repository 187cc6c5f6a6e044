#include <gmock/gmock.h>

#include <sstream>

#include "tests/support/scratch_folder.h"
#include "tools/program/program.h"

namespace shardsim::cli {
namespace {

std::string one_update(ProgressLine line) {
  std::ostringstream err;
  Console console{.out = err, .err = err, .progress = line};
  Progress(console).update([] { return "step\033 1"; });
  return err.str();
}

TEST(Progress, is_erased_on_a_terminal_and_plain_in_a_log) {
  EXPECT_EQ(one_update({ProgressStyle::Redrawn}), "\r\033[Kstep\\x1b 1\r\033[K");
  EXPECT_EQ(one_update({ProgressStyle::Logged}), "progress: step\\x1b 1\n");
  EXPECT_EQ(one_update({ProgressStyle::Hidden}), "");
}

TEST(Progress, waits_for_its_interval) {
  std::ostringstream err;
  Console console{
      .out = err, .err = err, .progress = {ProgressStyle::Logged, std::chrono::hours(1)}};
  for (const char* phase : {"first", "second"}) Progress(console).update([&] { return phase; });
  EXPECT_EQ(err.str(), "progress: first\n");
}

TEST(Progress, goes_on_within_one_step) {
  std::ostringstream text;
  Console console{.out = text, .err = text, .progress = {ProgressStyle::Logged}};
  ASSERT_EQ(
      run_program({"run", "fixtures/scenarios/mch-light.toml", "--steps", "1", "--world", "16"},
                  console),
      ExitStatus::Held);
  std::istringstream lines(text.str());
  std::int64_t count = 0;
  for (std::string line; std::getline(lines, line);)
    count += line.starts_with("progress: ") ? 1 : 0;
  EXPECT_GT(count, 6);
}

TEST(Progress, comes_from_every_phase_that_can_be_long) {
  const test::ScratchFolder folder;
  const std::string kept = "fixtures/formats/1/";
  const std::vector<std::pair<std::vector<std::string>, std::vector<std::string>>> cases = {
      {{"run", kept + "scenario.toml", "--load", kept + "checkpoint"},
       {"planning for 2 ranks", "step 1 of 3", "checkpoint: "}},
      {{"train", kept + "training.toml", "--save", folder.path("saved")},
       {"checking the data", "epoch 1", "checkpoint: "}},
      {{"reshard", kept + "checkpoint", "--to", kept + "scenario.toml", "--dry-run"},
       {"checkpoint: "}},
      {{"plan", "fixtures/printed/plan.txt"}, {"reading"}},
      {{"fuzz", "--cases", "1", "--jobs", "1"}, {"case"}},
      {{"repro", "mch-global-size-from-local"}, {"bug 1 of 1"}},
      {{"tune-zch", kept + "clicks.csv", "--feature", "user", "--slots", "4"}, {"reading"}},
      {{"analyze", kept + "clicks.csv", "--metric", "seqlen", "--out", folder.path("out")},
       {"sorting"}}};
  for (const auto& [words, phases] : cases) {
    std::ostringstream out;
    std::ostringstream err;
    Console console{.out = out, .err = err, .progress = {ProgressStyle::Logged}};
    EXPECT_EQ(run_program(words, console), ExitStatus::Held) << err.str();
    EXPECT_THAT(out.str(), testing::Not(testing::HasSubstr("progress: ")));
    for (const std::string& phase : phases) {
      EXPECT_THAT(err.str(), testing::HasSubstr(phase)) << words.front();
    }
  }
}

}  // namespace
}  // namespace shardsim::cli
