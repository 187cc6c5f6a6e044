// What makes a large MCH shard fast must not change what it decides.
#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "shardsim/collision/mch_ranking.h"
#include "shardsim/core/random.h"

namespace shardsim::collision {
namespace {

TEST(TagIndex, finds_ids_that_crowd_one_bucket_as_they_come_and_go) {
  // More than a bucket can count, all with the same home and one of three tags.
  std::vector<Usage> records(600);
  const auto hash_of = [](std::int64_t id) { return static_cast<std::uint64_t>(id % 3) << 56U; };
  for (const std::int64_t count : {40, 600}) {
    TagIndex index;
    index.reserve(count, records.data(), 0);
    std::vector<bool> is_present(count);
    for (std::int64_t turn = 0; turn < 3 * count; ++turn) {
      const std::int64_t id = turn < count ? turn : Random(turn).below(count);
      records[id].id = id;
      ASSERT_EQ(index.find(hash_of(id), id, records.data()),
                is_present[id] ? id : TagIndex::kAbsent);
      is_present[id] ? index.erase(hash_of(id), id) : index.insert(hash_of(id), id);
      is_present[id].flip();
    }
  }
}

TEST(ContenderSorter, keeps_what_a_comparison_sort_puts_first) {
  ContenderSorter sorter;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Random random(seed);
    std::vector<Contender> items(random.at(0).below(1500));
    for (std::int64_t i = 0; i < count_of(items); ++i) {
      const Random draw = random.at(1).at(i);
      items[i] = {draw.at(0).below(1 + draw.at(1).below(40)), draw.at(2).below(2),
                  static_cast<std::int64_t>(draw.at(3).bits()), i};
    }
    std::vector<Contender> expected = items;
    std::ranges::sort(expected, {}, [](const Contender& each) {
      return std::tuple(-each.score, -each.count, each.id);
    });
    expected.resize(random.at(2).below(count_of(items) + 1));
    sorter.keep_best(items, count_of(expected));
    ASSERT_TRUE(std::ranges::equal(items, expected, {}, &Contender::position, &Contender::position))
        << "seed " << seed;
  }
}

/// A shard's rounds, with a lull and with bursts that use a watch up before its time.
void expect_same_as_reading_everyone(const ManagedCollisionConfig& config) {
  constexpr std::int64_t kPast = 30;
  const Random random(5);
  std::int64_t id_count = 0;
  const auto new_usage = [&](std::int64_t most_count, std::int64_t time) {
    const Random draw = random.at(0).at(id_count++);
    return Usage{static_cast<std::int64_t>(draw.bits()), 1 + draw.at(0).below(most_count), time};
  };
  std::vector<Usage> residents;
  while (residents.size() < 5000) residents.push_back(new_usage(4, 1 + id_count % kPast));

  Ranking ranking(config);
  std::int64_t eviction_count = 0;
  for (std::int64_t now = kPast + 1; now < kPast + 50; ++now) {
    for (std::int64_t i = 0; i < 100; ++i) {
      Usage& seen = residents[random.at(1).at(now).at(i).below(count_of(residents))];
      seen = {seen.id, seen.count + 1, now};
    }
    // Rounds this far apart are never watched.
    Ranking fresh({.eviction_policy = config.eviction_policy,
                   .eviction_interval = 1 << 20,
                   .decay_exponent = config.decay_exponent});
    std::vector<Usage> candidates(now % 17 == 0 ? 900 : now % 5 * 20);
    for (std::int64_t i = 0; i < count_of(candidates); ++i) {
      candidates[i] = new_usage(now % 7 == 0 ? 1 : 4, now);
      ranking.add_candidate(candidates[i], i, now);
      fresh.add_candidate(candidates[i], i, now);
    }
    const auto& [winners, losers] = ranking.decide(residents, 0, now);
    const RoundResult& expected = fresh.decide(residents, 0, now);
    ASSERT_TRUE(std::ranges::equal(winners, expected.winners, {}, &Contender::id, &Contender::id));
    ASSERT_TRUE(std::ranges::equal(losers, expected.losers, {}, &Contender::id, &Contender::id));
    for (std::size_t k = 0; k < losers.size(); ++k) {
      residents[losers[k].position] = candidates[winners[k].position];
    }
    eviction_count += count_of(losers);
  }
  EXPECT_GT(eviction_count, 1000);
}

TEST(Ranking, watching_a_few_residents_decides_as_reading_all_does) {
  using enum EvictionPolicy;
  for (const EvictionPolicy policy : {Lfu, Lru, DistanceLfu}) {
    for (const float exponent : {1.0F, 0.5F, 1e-7F, 90.0F}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(policy) << ", " << exponent);
      expect_same_as_reading_everyone(
          {.eviction_policy = policy, .eviction_interval = 1, .decay_exponent = exponent});
    }
  }
}

}  // namespace
}  // namespace shardsim::collision
