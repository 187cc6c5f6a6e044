#include "tools/tune_zch/sweep.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>

#include "shardsim/core/random.h"

namespace shardsim::sim::tuning {
namespace {

using Steps = std::vector<std::vector<std::int64_t>>;

IdStream stream_of(const Steps& steps) {
  IdStream stream("f", std::make_shared<Spool>());
  for (const auto& ids : steps) stream.add_step(ids);
  return stream;
}

template <typename Draw>
Steps drawn_steps(std::int64_t step_count, std::int64_t batch_size, Draw draw) {
  Steps steps(step_count);
  for (std::int64_t step = 0; step < step_count; ++step) {
    for (std::int64_t i = 0; i < batch_size; ++i)
      steps[step].push_back(draw(step, Random(5).at(step).at(i)));
  }
  return steps;
}

constexpr unsigned kFewIds = 4;

/// Tries every set of residents after every step. Hits count from `first_step` on.
std::int64_t most_hits(const Steps& steps, int slots, std::int64_t delay, std::int64_t first_step) {
  std::vector<std::int64_t> best(1U << kFewIds, INT32_MIN);
  best[0] = 0;
  for (std::int64_t step = 0; step < count_of(steps); ++step) {
    unsigned admissible = 0;
    for (std::int64_t recent = std::max<std::int64_t>(0, step - delay); recent <= step; ++recent) {
      for (const std::int64_t id : steps[recent]) admissible |= 1U << id;
    }
    std::vector<std::int64_t> next(best.size(), INT32_MIN);
    for (unsigned held = 0; held < best.size(); ++held) {
      const auto is_hit = [&](std::int64_t id) {
        return step >= first_step && (held >> id & 1U) != 0;
      };
      const std::int64_t hits = best[held] + std::ranges::count_if(steps[step], is_hit);
      for (unsigned kept = 0; kept < best.size(); ++kept) {
        if (std::popcount(kept) <= slots && (kept & ~(held | admissible)) == 0)
          next[kept] = std::max(next[kept], hits);
      }
    }
    best = next;
  }
  return std::ranges::max(best);
}

TEST(HitBound, IsTheOptimumWithoutRepeatsAndNeverBelowItWithThem) {
  for (std::int64_t seed = 0; seed < 200; ++seed) {
    const Random random(seed);
    const bool repeats = seed % 2 == 1;
    Steps steps(10);
    for (std::int64_t step = 0; step < count_of(steps); ++step) {
      for (std::int64_t id = 0; id < kFewIds; ++id) {
        const std::int64_t count =
            random.at(step).at(id).below(repeats ? 6 : 3) - (repeats ? 2 : 1);
        steps[step].insert(steps[step].end(), std::max<std::int64_t>(count, 0), id);
      }
    }
    const int slots = 1 + static_cast<int>(random.at(-1).below(3));
    const std::int64_t delay = random.at(-2).below(3);
    const HitBound bound = hit_bound_of(stream_of(steps), slots, delay);
    const std::array found = {bound.whole, bound.earlier, bound.later};
    const std::array best = {most_hits(steps, slots, delay, 0),
                             most_hits({steps.begin(), steps.begin() + 7}, slots, delay, 0),
                             most_hits(steps, slots, delay, 7)};
    for (std::size_t part = 0; part < found.size(); ++part) {
      ASSERT_GE(found[part], best[part]) << "seed " << seed;
      ASSERT_TRUE(repeats || found[part] == best[part]) << "seed " << seed;
    }
  }
}

TEST(HitBound, ARepeatNeedsASlotToo) {
  EXPECT_EQ(hit_bound_of(stream_of({{1, 2}, {1, 1, 1, 2, 2}}), 1).whole, 3);
}

std::int64_t scattered(std::int64_t id) { return static_cast<std::int64_t>(Random(id).bits()); }

/// A window of 40 ids that moves on by one every step.
Steps drifting_steps() {
  return drawn_steps(
      100, 16, [](std::int64_t step, Random random) { return scattered(step + random.below(40)); });
}

TEST(Sweep, NoTrialPassesItsBound) {
  const FeatureTuning tuned = tune_feature(stream_of(drifting_steps()), {.world_size = 3});
  EXPECT_GT(tuned.sizes.size(), 3);
  for (const std::vector<Trial>& trials : {tuned.trials, tuned.torchrec.trials}) {
    for (const Trial& trial : trials) {
      EXPECT_EQ(trial.whole.ids, 1600);
      EXPECT_LE(trial.whole.hits, trial.bound.whole);
      EXPECT_LE(trial.earlier.hits, trial.bound.earlier);
      EXPECT_LE(trial.later.hits, trial.bound.later);
      EXPECT_LE(trial.bound.whole, tuned.unlimited.whole);
    }
  }
}

TEST(Sweep, DriftingIdsNeedAPolicyThatForgets) {
  const FeatureTuning tuned = tune_feature(stream_of(drifting_steps()), {.slots = 48});
  EXPECT_NE(tuned.recommended().config.eviction_policy, EvictionPolicy::Lfu);
  EXPECT_GT(tuned.recommended().whole.evictions, 0);
  EXPECT_EQ(tuned.is_confirmed(), true);
}

TEST(Sweep, ConsecutiveIdsNeedOnlyPlainHashingInTheSmallestTableThatFits) {
  const Steps steps =
      drawn_steps(50, 16, [](std::int64_t, Random random) { return random.below(30); });
  const FeatureTuning tuned = tune_feature(stream_of(steps), {});
  EXPECT_EQ(tuned.recommended().config.kind, CollisionKind::Hash);
  EXPECT_EQ(tuned.recommended().slots, 32);
  EXPECT_EQ(tuned.recommended().whole.hits, tuned.unlimited.whole);
}

TEST(Sweep, TheLaterStepsCanRefuteTheChoiceButNotMakeIt) {
  const Steps steps = drawn_steps(50, 16, [](std::int64_t step, Random random) {
    return random.below(30) + (step < 35 ? 0 : 64);
  });
  const FeatureTuning tuned = tune_feature(stream_of(steps), {});
  EXPECT_EQ(tuned.recommended().config.kind, CollisionKind::Hash);
  EXPECT_EQ(tuned.recommended().slots, 32);
  EXPECT_EQ(tuned.is_confirmed(), false);
}

TEST(Sweep, TorchRecIsRoutedByRemainderUnlessThatPilesTheIdsUp) {
  for (const std::int64_t stride : {1, 4}) {
    const Steps steps = drawn_steps(
        30, 32, [&](std::int64_t, Random random) { return stride * random.below(100); });
    const TorchRecTrials torchrec =
        tune_feature(stream_of(steps), {.slots = 128, .world_size = 4}).torchrec;
    EXPECT_EQ(torchrec.recommended().config.input_hash_size, stride == 1 ? 4 : 397);
    EXPECT_LT(torchrec.recommended().busiest_share(), 0.35);
    EXPECT_EQ(torchrec.default_routing.ids_per_rank, (std::vector<std::int64_t>{960, 0, 0, 0}));
  }
}

}  // namespace
}  // namespace shardsim::sim::tuning
