#include <stdexcept>

#include "tests/runtime/schedules.h"

namespace shardsim::sim {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> blamed_labels(const RuntimeReport& report) {
  std::vector<std::string> labels;
  for (const TimelineSpan& span : report.timeline) {
    if (span.is_blamed) labels.push_back(span.label);
  }
  return labels;
}

TEST(Blame, marks_both_sides_of_a_race_however_far_the_streams_had_got) {
  SimulationOptions options{.world = {1, 1}, .record_timeline = true};
  for (; options.schedule_seed < kScheduleCount; ++options.schedule_seed) {
    const RuntimeReport report = run_once(options, [](RankContext& rank, Stream& main) {
      const auto side = rank.device().create_stream("side");
      const Tensor<float> batch(main, 8, "batch");
      main.enqueue({.label = "first", .run = [] {}});
      side->wait_for(main, "too early");
      main.enqueue({.label = "fill", .writes = {batch.region()}, .run = [] {}});
      main.enqueue({.label = "last", .run = [] {}});
      side->enqueue({.label = "scan", .reads = {batch.region()}, .run = [] {}});
    });
    ASSERT_THAT(blamed_labels(report), ElementsAre("fill", "scan")) << options.schedule_seed;
    const TimelineSpan& scan = report.timeline.back();
    EXPECT_FALSE(scan.has_begun);
    EXPECT_GE(scan.begin_ns, report.timeline.front().end_ns);
  }
}

TEST(Blame, marks_the_work_that_threw) {
  const RuntimeReport report =
      run_once({.world = {1, 1}, .record_timeline = true}, [](RankContext& /*rank*/, Stream& main) {
        main.enqueue({.label = "fine", .run = [] {}});
        main.enqueue({.label = "broken", .run = [] { throw std::runtime_error("broken"); }});
      });
  EXPECT_THAT(blamed_labels(report), ElementsAre("broken"));
}

TEST(Blame, names_once_the_ranks_that_a_collective_waits_for) {
  const RuntimeReport report =
      run_once({.world = {4, 4}, .record_timeline = true}, [](RankContext& rank, Stream& main) {
        if (rank.communicator().rank() % 2 == 1)
          rank.communicator().enqueue(main, {.label = "meet"});
      });
  ASSERT_EQ(report.timeline.size(), 2U);
  EXPECT_THAT(report.timeline[0].absent, ElementsAre(0, 2));
  EXPECT_THAT(report.timeline[1].absent, ElementsAre());
}

}  // namespace
}  // namespace shardsim::sim
