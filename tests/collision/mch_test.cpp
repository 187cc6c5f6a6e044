#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "shardsim/collision/mch_ranking.h"
#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "tests/collision/remap_harness.h"

namespace shardsim::remap_testing {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// TorchRec's algorithm as it stands: every slot listed, and one stable sort of everything.
class SortedZch {
 public:
  explicit SortedZch(const TableConfig& table)
      : config_(*table.managed_collision), slots_(table.num_embeddings - config_.mch_size) {
    for (std::int64_t row = 0; row < slots_; ++row) entries_.push_back({.row = row});
  }

  Remapped step(const Ids& ids, bool training) {
    Remapped result{.rows = {{}}};
    if (training) {
      if (++now_ == 1) capacity_ = 5 * config_.eviction_interval * count_of(ids) / 4;
      for (const std::int64_t id : ids) {
        if (config_.history == CollisionHistory::FirstBatch && recorded_ >= capacity_) break;
        history_[id] = {id, kNoRow, history_[id].count + 1, now_};
        ++recorded_;
      }
      if (now_ % config_.eviction_interval == 0) result.reset = round();
    }
    for (const std::int64_t id : ids) {
      const Resident* entry = find(id);
      result.rows[0].push_back(entry != nullptr ? entry->row : miss_row(id));
    }
    return result;
  }

  [[nodiscard]] std::vector<Resident> residents() const {
    std::vector<Resident> list = entries_;
    std::erase_if(list, [](const Resident& entry) { return entry.count == 0; });
    return list;
  }

 private:
  [[nodiscard]] std::int64_t miss_row(std::int64_t id) const {
    if (config_.mch_size == 0) return slots_ - 1;
    return slots_ + static_cast<std::int64_t>(hash_id(id, kFallbackHashSeed) % config_.mch_size);
  }

  Resident* find(std::int64_t id) {
    for (Resident& entry : entries_) {
      if (entry.count > 0 && entry.id == id) return &entry;
    }
    return nullptr;
  }

  [[nodiscard]] double score(const Resident& entry) const {
    const auto decay = static_cast<float>(
        std::pow(static_cast<double>(now_ - entry.time + 1), double{config_.decay_exponent}));
    if (config_.eviction_policy == EvictionPolicy::Lfu) return static_cast<double>(entry.count);
    if (config_.eviction_policy == EvictionPolicy::Lru) return -decay;
    return static_cast<float>(entry.count) / decay;
  }

  [[nodiscard]] bool passes(const Resident& seen) const {
    const double mean = static_cast<double>(recorded_) / static_cast<double>(history_.size());
    const auto count = static_cast<double>(seen.count);
    if (config_.filter == AdmissionFilter::Average) return count > mean;
    if (config_.filter == AdmissionFilter::Dynamic) return count > config_.filter_threshold * mean;
    return config_.filter == AdmissionFilter::None ||
           Random(ShardUnderTest::kSeed).at(Purpose::Admission).at(now_).at(seen.id).unit() <
               1 - std::pow(1 - config_.filter_probability, count);
  }

  Ids round() {
    std::vector<Resident> candidates;
    for (const auto& [id, seen] : history_) {
      if (!passes(seen)) continue;
      if (Resident* entry = find(id)) {
        *entry = {id, entry->row, entry->count + seen.count, seen.time};
      } else {
        candidates.push_back(seen);
      }
    }
    history_.clear();
    recorded_ = 0;
    std::stable_sort(candidates.begin(), candidates.end(),
                     [](const Resident& a, const Resident& b) { return a.count > b.count; });
    std::vector<Resident> all = entries_;
    all.back() = {0, slots_ - 1, std::numeric_limits<std::int64_t>::max(), now_};
    all.insert(all.end(), candidates.begin(), candidates.end());
    Ids order(all.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](auto a, auto b) { return score(all[a]) > score(all[b]); });
    Ids reset;
    for (std::int64_t winner = 0, loser = slots_; winner < slots_; ++winner) {
      if (order[winner] < slots_) continue;
      while (order[loser] >= slots_) ++loser;
      Resident& entry = entries_[order[loser++]];
      reset.push_back(entry.row);
      entry = all[order[winner]];
      entry.row = reset.back();
    }
    std::stable_sort(entries_.begin(), entries_.end(), [](const Resident& a, const Resident& b) {
      return std::pair(a.count == 0, a.id) < std::pair(b.count == 0, b.id);
    });
    return reset;
  }

  ManagedCollisionConfig config_;
  std::int64_t slots_;
  std::vector<Resident> entries_;
  std::map<std::int64_t, Resident> history_;
  std::int64_t now_ = 0;
  std::int64_t recorded_ = 0;
  std::int64_t capacity_ = 0;
};

TableConfig random_mch_table(Random random, std::int64_t most_rows) {
  constexpr float kExponents[] = {1, 1, 0, 0.5F, 2, 1e-7F, 90};
  const std::int64_t rows = 1 + random.at(0).below(most_rows);
  const bool filtered = random.at(1).below(3) == 0;
  return collision_table(
      rows, {.eviction_policy = static_cast<EvictionPolicy>(random.at(2).below(3)),
             .mch_size = random.at(3).below(2) * random.at(4).below(rows),
             .eviction_interval = 1 + random.at(5).below(4),
             .decay_exponent = kExponents[random.at(6).below(std::size(kExponents))],
             .history = static_cast<CollisionHistory>(random.at(7).below(2)),
             .filter = static_cast<AdmissionFilter>(filtered ? random.at(8).below(4) : 0),
             .filter_threshold = 0.8,
             .filter_probability = 0.3});
}

void expect_same_as_sorting(std::uint64_t seed, std::int64_t size, int step_count) {
  const Random random(seed);
  const TableConfig table = random_mch_table(random.at(0), size);
  ShardUnderTest mch(table);
  SortedZch model(table);
  for (int step = 0; step < step_count; ++step) {
    const Ids ids = skewed_ids(random.at(1).at(step), size, 4 * size);
    const bool training = random.at(2).at(step).below(6) > 0;
    ASSERT_EQ(mch.step({ids}, {.training = training}), model.step(ids, training))
        << "seed " << seed << ", step " << step;
    ASSERT_EQ(mch.remapper->residents(), model.residents()) << "seed " << seed;
  }
}

TEST(Mch, AgreesWithSortingEverySlot) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) expect_same_as_sorting(seed, 24, 20);
  for (std::uint64_t seed = 0; seed < 6; ++seed) expect_same_as_sorting(seed, 1200, 10);
}

// Large tables find their losers by way of a sample, which every `period`-th resident misleads.
TEST(Mch, LargeRoundsKeepExactlyTheBest) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const Random random(seed);
    const std::int64_t period = 1 + random.at(0).below(4);
    const std::int64_t free_count = random.at(1).below(2) * 20;
    std::vector<collision::Usage> residents;
    collision::Ranking ranking({});
    std::vector<std::tuple<std::int64_t, bool, std::int64_t>> order;
    for (std::int64_t i = 0; i < 1024 + 40 + random.at(2).below(600); ++i) {
      const bool candidate = i >= 1024;
      const collision::Usage usage{static_cast<std::int64_t>(random.at(3).at(i).bits()),
                                   1 + random.at(4).at(i).below(i % period == 0 ? 3 : 9), 1};
      if (candidate) ranking.add_candidate(usage, i, 1);
      if (!candidate) residents.push_back(usage);
      order.emplace_back(-usage.count, candidate, usage.id);
    }
    std::ranges::sort(order);
    Ids winners;
    Ids losers;
    for (std::int64_t place = 0; place < count_of(order); ++place) {
      const auto [score, candidate, id] = order[place];
      if (candidate == (place < 1024 + free_count)) (candidate ? winners : losers).push_back(id);
    }
    const collision::RoundResult& result = ranking.decide(residents, free_count, 1);
    const auto ids_of = [](const std::vector<collision::Contender>& contenders) {
      Ids ids(contenders.size());
      std::ranges::transform(contenders, ids.begin(), &collision::Contender::id);
      return ids;
    };
    ASSERT_EQ(ids_of(result.winners), winners) << "seed " << seed;
    ASSERT_EQ(ids_of(result.losers), losers) << "seed " << seed;
  }
}

TEST(Mch, EveryBitPatternIsAnId) {
  using Limits = std::numeric_limits<std::int64_t>;
  ShardUnderTest mch(collision_table(6, {.eviction_interval = 1}));
  const Ids extremes{Limits::min(), -1, 0, Limits::max()};
  EXPECT_THAT(mch.evaluate(extremes), ElementsAre(5, 5, 5, 5));
  EXPECT_THAT(mch.train(extremes), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(mch.train({1}), ElementsAre(0));
  EXPECT_THAT(mch.train({2, 2, Limits::max()}), ElementsAre(0, 0, 4));
}

TEST(Mch, FreeSlotsTakeNoMemory) {
  constexpr std::int64_t kRows = std::int64_t{1} << 50;
  ShardUnderTest mch(collision_table(kRows, {.eviction_interval = 1}));
  EXPECT_THAT(mch.train({7, 7, 5}), ElementsAre(kRows - 3, kRows - 3, kRows - 2));
  EXPECT_EQ(mch.remapper->slot_count(), kRows);
}

TEST(Mch, ShardWithoutSlotsHashesEverything) {
  const TableConfig table = collision_table(8, {.mch_size = 7, .eviction_interval = 1});
  ShardUnderTest mch(table, 2, 0);
  ASSERT_EQ(mch.remapper->slot_count(), 0);
  const Remapped result = mch.step({{1, 2, 3, 4, 5, 6, 7, 8}});
  EXPECT_THAT(result.rows[0], testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(4))));
  EXPECT_THAT(result.reset, IsEmpty());
}

TEST(Mch, ShardWithoutRowsStillCountsSteps) {
  ShardUnderTest mch(collision_table(1, {.eviction_interval = 1}), 2, 1);
  EXPECT_THAT(mch.train({}), IsEmpty());
  EXPECT_THAT(mch.train({3}), ElementsAre(kNoRow));
  EXPECT_EQ(mch.remapper->step_count(), 2);
}

TEST(Mch, ReadOnlyFeaturesSeeTheStepButLeaveNoTrace) {
  TableConfig table = collision_table(8, {.read_only_features = {"listed"},
                                          .eviction_interval = 1,
                                          .history = CollisionHistory::FirstBatch});
  table.feature_names = {"listed", "written", "x_readonly"};
  ShardUnderTest mch(table);
  EXPECT_THAT(mch.step({{1, 2, 2, 2}, {1}, {3, 1}}).rows,
              ElementsAre(Ids{6, 7, 7, 7}, Ids{6}, Ids{7, 6}));
  EXPECT_EQ(mch.remapper->export_state(),
            (RemapperState{.residents = {{1, 6, 1, 1}}, .step_count = 1, .history_capacity = 1}));
}

TEST(Mch, RefusesRunsOfTheWrongShape) {
  ShardUnderTest mch(collision_table(8, {}));
  const Ids ids{1, 2};
  Ids rows(1);
  EXPECT_THROW((void)mch.remapper->remap({}, {{{0, ids, rows}}}), ShapeError);
  EXPECT_THROW(mch.step({ids, ids}), ShapeError);
  EXPECT_EQ(mch.remapper->export_state(), RemapperState{});
}

TEST(Mch, ImportedStateGoesOnIdentically) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    const Random random(seed);
    const TableConfig table = random_mch_table(random.at(0), 24);
    ShardUnderTest original(table);
    ShardUnderTest resumed(table);
    for (int step = 0; step < 12; ++step) {
      const RemapperState state = resumed.remapper->export_state();
      resumed = ShardUnderTest(table);
      resumed.remapper->import_state(state);
      const Ids ids = skewed_ids(random.at(1).at(step), 24, 96);
      ASSERT_EQ(resumed.step({ids}), original.step({ids})) << "seed " << seed;
    }
    ASSERT_EQ(resumed.remapper->export_state(), original.remapper->export_state());
  }
}

TEST(Mch, RefusesImpossibleStateAndKeepsItsOwn) {
  ShardUnderTest mch(collision_table(3, {.eviction_interval = 1}));
  mch.train({4});
  const RemapperState before = mch.remapper->export_state();
  const std::vector<RemapperState> impossible{
      {.step_count = -1},
      {{{1, 2, 1, 1}}, 1},
      {{{1, 0, 1, 1}}, 1},
      {{{1, 1, 0, 1}}, 1},
      {{{1, 1, 1, 2}}, 1},
      {{{1, 1, 1, 1}, {2, 1, 1, 1}}, 1},
      {{{1, 0, 1, 1}, {1, 1, 1, 1}}, 1},
      {{{1, -1, 1, 1}, {2, 0, 1, 1}, {3, 1, 1, 1}}, 1},
      {{}, 1, {{1, 1, 1}, {1, 1, 1}}},
      {{}, 1, {{1, -1, 1}}},
  };
  for (const RemapperState& state : impossible) {
    EXPECT_THROW(mch.remapper->import_state(state), InputError);
    EXPECT_EQ(mch.remapper->export_state(), before);
  }
}

TEST(Mch, FittingKeepsTheBestByPolicy) {
  const std::vector<Resident> old{{10, 7, 9, 1}, {20, 5, 1, 9}, {30, 6, 4, 8}, {40, 2, 1, 9}};
  const auto fit = [&](EvictionPolicy policy) {
    const TableConfig table = collision_table(3, {.eviction_policy = policy});
    ShardUnderTest mch(table);
    FittedResidents fitted = fit_residents(table, mch.plan, mch.shard, old, 9);
    mch.remapper->import_state({fitted.residents, 9});
    EXPECT_EQ(mch.evaluate({fitted.moves[0].id}), Ids{fitted.moves[0].new_row});
    return fitted;
  };
  using Move = ResidentMove;
  EXPECT_THAT(fit(EvictionPolicy::Lfu).moves, ElementsAre(Move{10, 7, 1}, Move{30, 6, 0}));
  EXPECT_THAT(fit(EvictionPolicy::Lfu).dropped, ElementsAre(old[1], old[3]));
  EXPECT_THAT(fit(EvictionPolicy::Lru).moves, ElementsAre(Move{20, 5, 1}, Move{40, 2, 0}));
  EXPECT_THAT(fit(EvictionPolicy::DistanceLfu).moves, ElementsAre(Move{10, 7, 1}, Move{30, 6, 0}));
}

TEST(Mch, FittingAnUnchangedShardMovesNobody) {
  const TableConfig table = collision_table(40, {.mch_size = 9, .eviction_interval = 1});
  ShardUnderTest mch(table, 2, 1);
  for (int step = 0; step < 3; ++step) mch.train({step, 9 - step, 50 + step});
  std::vector<Resident> global = mch.remapper->residents();
  for (Resident& resident : global) resident.row += mch.shard.rows.begin;
  EXPECT_EQ(fit_residents(table, mch.plan, mch.shard, global, 3).residents,
            mch.remapper->residents());
  global.push_back(global.front());
  EXPECT_THROW((void)fit_residents(table, mch.plan, mch.shard, global, 3), InputError);
}

}  // namespace
}  // namespace shardsim::remap_testing
