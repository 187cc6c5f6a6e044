#include <gmock/gmock.h>

#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

RunResult captured_run(Capture capture, const std::vector<std::string>& overrides = {},
                       const std::string& bug = "") {
  constexpr const char* kNineSteps = R"(
steps = 9
tables = [{ name = "t", num_embeddings = 50, embedding_dim = 8, sharding_type = "row_wise" }]
)";
  return run_scenario(parse_scenario(kNineSteps, "", overrides),
                      {.inject = bug, .capture = capture});
}

std::int64_t last_step_of(const RunResult& result) {
  const std::vector<TimelineSpan>& timeline = result.captured.timeline;
  return timeline.empty() ? -1 : std::ranges::max(timeline, {}, &TimelineSpan::step).step;
}

// The final state is observed as of the step after the last.
TEST(Capture, keeps_as_many_steps_as_are_asked_for_and_changes_no_result) {
  const RunResult plain = captured_run(Capture::Nothing);
  EXPECT_EQ(last_step_of(plain), -1);
  for (const auto& [capture, last_step] : {std::pair(Capture::Excerpt, 4), {Capture::Whole, 9}}) {
    const RunResult result = captured_run(capture);
    EXPECT_TRUE(passes(result));
    EXPECT_EQ(last_step_of(result), last_step);
    EXPECT_EQ(result.verdict.digest, plain.verdict.digest);
    EXPECT_EQ(result.schedule_fingerprint, plain.schedule_fingerprint);
    for (const TimelineSpan& span : result.captured.timeline) {
      ASSERT_THAT(span.stream, testing::AnyOf("host", "main", "control"));
    }
  }
}

TEST(Capture, an_excerpt_reaches_the_first_finding) {
  const RunResult result =
      captured_run(Capture::Excerpt, {"faults.dead_rank=1", "faults.dies_at_operation=300"});
  ASSERT_FALSE(result.verdict.findings.empty());
  EXPECT_EQ(result.captured.remark, "");
  EXPECT_GE(last_step_of(result), result.verdict.findings.front().step);
  EXPECT_FALSE(std::ranges::all_of(result.captured.timeline, &TimelineSpan::is_finished));
}

TEST(Capture, a_finding_about_layouts_gets_its_ranks_views) {
  const RunResult result = captured_run(
      Capture::Excerpt,
      {"tables.t.num_embeddings=4091", "tables.t.managed_collision={ mch_size = 1021 }"},
      "mch-global-size-from-local");
  ASSERT_FALSE(result.verdict.findings.empty());
  EXPECT_TRUE(is_about_layouts(result.verdict.findings.front()));
  EXPECT_FALSE(result.captured.views.at(0).empty());
  EXPECT_THAT(result.captured.remark, testing::HasSubstr("layouts are wrong"));
}

}  // namespace
}  // namespace shardsim::sim
