#include "shardsim/readers/ordered_samples.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "shardsim/core/random.h"
#include "shardsim/readers/cells.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::sim {
namespace {

using readers::parse_time_cell;
using readers::SampleTime;

TEST(SampleTime, ReadsNumbersAndDates) {
  const std::vector<std::pair<const char*, SampleTime>> times = {
      {"964982703", {964982703, 0}},
      {"1700000000123456789", {1700000000123456789, 0}},
      {"-1.25", {-2, 750'000'000}},
      {"2000-07-30", {964915200, 0}},
      {"2000/7/30 18:45", {964982700, 0}},
      {"2000-07-30T18:45:03.5Z", {964982703, 500'000'000}},
      {"2000-07-30 20:45:03+02:00", {964982703, 0}},
      {"2000-07-30 17:15:03 -0130", {964982703, 0}},
      {"2000-07-30 6:45 PM", {964982700, 0}},
      {"30.07.2000 18:45", {964982700, 0}},
      {"30-Jul-2000", {964915200, 0}},
      {"July 30, 2000", {964915200, 0}},
      {"2000-07-30 18:45:03 UTC", {964982703, 0}}};
  for (const auto& [text, time] : times) EXPECT_EQ(parse_time_cell(text), time) << text;
  for (const char* text : {"", "NA", "07/08/2000", "2001-02-29", "07-08-09", "2000-07-30T",
                           "1.70000E+18", "18446744073709551615"}) {
    EXPECT_EQ(parse_time_cell(text), std::nullopt) << text;
  }
}

TEST(OrderedSamples, IsAStableSortHoweverManyRunsItTakes) {
  constexpr std::int64_t kCount = 3000;
  std::vector<std::pair<std::int64_t, std::int64_t>> expected;
  std::string csv = "time,number,bag,w,label\n";
  for (std::int64_t i = 0; i < kCount; ++i) {
    expected.emplace_back(Random(3).at(i).below(50), i);
    csv += std::to_string(expected.back().first) + "," + std::to_string(i) +
           (i % 2 == 0 ? ",,,0\n" : ",7|8,0.5|-2,1\n");
  }
  std::ranges::sort(expected);
  const test::ScratchFolder folder;
  const std::string path = folder.write("a.csv", csv);
  for (const std::int64_t run_bytes : {1, 1000, 50'000, 1 << 20}) {
    auto file = std::make_unique<SampleReader>(list_data_files({path}));
    file->select({{"number"}, {"bag", "w"}});
    file->require_labels();
    OrderedSamples samples(std::move(file), "time", {}, run_bytes);
    Sample sample;
    for (const auto& [time, number] : expected) {
      ASSERT_TRUE(samples.next(sample));
      const std::vector<std::int64_t> bag =
          number % 2 == 0 ? std::vector<std::int64_t>() : std::vector<std::int64_t>{7, 8};
      ASSERT_EQ(sample.bags, (std::vector<std::vector<std::int64_t>>{{number}, bag}));
      ASSERT_EQ(sample.weights[1], bag.empty() ? std::vector<float>() : std::vector({0.5F, -2.0F}));
      ASSERT_EQ(sample.label, number % 2);
    }
    EXPECT_FALSE(samples.next(sample));
    EXPECT_TRUE(samples.was_reordered());
  }
}

TEST(OrderedSamples, NamesTheLineOfACellThatIsNoTime) {
  const test::ScratchFolder folder;
  OrderedSamples samples(std::make_unique<SampleReader>(
                             list_data_files({folder.write("a.csv", "time,id\n5,1\nnoon,2\n")})),
                         "time");
  try {
    Sample sample;
    static_cast<void>(samples.next(sample));
    FAIL();
  } catch (const TimeError& error) {
    EXPECT_EQ(error.location().line, 3);
  }
}

}  // namespace
}  // namespace shardsim::sim
