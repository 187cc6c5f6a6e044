#include <gmock/gmock.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "shardsim/collision/collision.h"
#include "shardsim/core/error.h"
#include "shardsim/plan/routing.h"
#include "tests/collision/remap_harness.h"

namespace shardsim::remap_testing {
namespace {

using testing::ElementsAre;

TableConfig mpzch_table(std::int64_t row_count, EvictionPolicy policy,
                        ManagedCollisionConfig collision = {}) {
  collision.kind = CollisionKind::Mpzch;
  collision.eviction_policy = policy;
  return collision_table(row_count, collision);
}

/// The whole table as one array, probed slot by slot.
class ProbedArray {
 public:
  explicit ProbedArray(const TableConfig& table)
      : config_(*table.managed_collision), slots_(table.num_embeddings) {}

  std::int64_t remap(std::int64_t id, int feature, bool writes, std::int64_t now, Ids& evicted) {
    const Range rows =
        bucket_rows(bucket_of(id, config_.input_hash_size, config_.total_num_buckets),
                    count_of(slots_), config_.total_num_buckets);
    const bool opt_in = config_.opt_in_prob >= 0;
    const std::uint64_t reserved =
        opt_in ? std::min(rows.size() * config_.percent_reserved_slots / 100, rows.size() - 1) : 0;
    const std::uint64_t size = rows.size() - reserved;
    const std::uint64_t hash = collision::probe_hash(id);
    Ids window;
    for (std::int64_t j = 0; j < config_.max_probe; ++j) {
      window.push_back(rows.begin + static_cast<std::int64_t>((hash % size + j) % size));
    }
    const std::int64_t expiry = expiry_of(feature, now);
    for (const std::int64_t row : window) {
      if (!slots_[row] || slots_[row]->id != id) continue;
      if (writes) slots_[row]->time = std::max(slots_[row]->time, expiry);
      return row;
    }
    const double draw = Random(ShardUnderTest::kSeed).at(Purpose::Admission).at(now).at(id).unit();
    const bool admitted = writes && (!opt_in || draw * 100 < config_.opt_in_prob);
    if (const std::int64_t row = admitted ? victim(window, now) : kNoRow; row != kNoRow) {
      if (slots_[row]) evicted.push_back(row);
      slots_[row] = {id, row, 0, expiry};
      return row;
    }
    if (config_.disable_fallback) return kNoRow;
    return reserved > 0 ? rows.begin + static_cast<std::int64_t>(size + hash % reserved)
                        : window[0];
  }

 private:
  [[nodiscard]] std::int64_t expiry_of(int feature, std::int64_t now) const {
    if (config_.eviction_policy == EvictionPolicy::None) return 0;
    return now + (config_.per_feature_ttl.empty() ? config_.single_ttl
                                                  : config_.per_feature_ttl[feature]);
  }

  [[nodiscard]] std::int64_t victim(const Ids& window, std::int64_t now) const {
    std::int64_t oldest = kNoRow;
    for (const std::int64_t row : window) {
      if (!slots_[row]) return row;
      if (config_.eviction_policy == EvictionPolicy::None || slots_[row]->time >= now) continue;
      if (config_.eviction_policy != EvictionPolicy::Lru) return row;
      if (oldest == kNoRow || slots_[row]->time < slots_[oldest]->time) oldest = row;
    }
    return oldest;
  }

  ManagedCollisionConfig config_;
  std::vector<std::optional<Resident>> slots_;
};

TableConfig random_mpzch_table(Random random) {
  const std::int64_t rows = 1 + random.at(0).below(60);
  const auto policy = static_cast<EvictionPolicy>(
      std::array{EvictionPolicy::None, EvictionPolicy::SingleTtl, EvictionPolicy::PerFeatureTtl,
                 EvictionPolicy::Lru}[random.at(1).below(4)]);
  TableConfig table = mpzch_table(
      rows, policy,
      {.input_hash_size = random.at(2).below(2) * 50,
       .total_num_buckets = 1 + random.at(3).below(std::min<std::int64_t>(rows, 5)),
       .max_probe = 1 + random.at(4).below(24),
       .single_ttl = random.at(5).below(3),
       .per_feature_ttl = policy == EvictionPolicy::PerFeatureTtl ? Ids{9, 0, 3} : Ids{},
       .disable_fallback = random.at(6).below(3) == 0,
       .opt_in_prob = random.at(7).below(3) == 0 ? static_cast<int>(random.at(8).below(101)) : -1,
       .percent_reserved_slots = static_cast<int>(random.at(9).below(101))});
  table.feature_names = {"a_readonly", "b", "c"};
  return table;
}

std::vector<Ids> ids_for_shard(Random random, const Router& router, std::int32_t shard) {
  std::vector<Ids> features;
  for (int feature = 0; feature < 3; ++feature) {
    features.push_back(skewed_ids(random.at(feature), 16, 300));
    std::erase_if(features.back(), [&](auto id) { return router.row_shard_of(id) != shard; });
  }
  return features;
}

TEST(Mpzch, HashIsFbgemms) {
  EXPECT_EQ(collision::probe_hash(0), 0xffd8b21eb0d00460);
  EXPECT_EQ(collision::probe_hash(1), 0xd6290c3e64a73f15);
  EXPECT_EQ(collision::probe_hash(4091), 0x5df8e7fba3edaa9c);
  EXPECT_EQ(collision::probe_hash(-2), 0xa4d9bca1e5e72607);
}

TEST(Mpzch, AShardAgreesWithTheWholeArrayAcrossExportAndImport) {
  std::int64_t eviction_count = 0;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    const Random random(seed);
    const TableConfig table = random_mpzch_table(random.at(0));
    const auto world_size = static_cast<std::int32_t>(1 + seed % 3);
    const auto rank = static_cast<Rank>(random.at(1).below(world_size));
    ShardUnderTest mpzch(table, world_size, rank);
    const Router router(table, mpzch.plan);
    ProbedArray model(table);
    for (int step = 0; step < 14; ++step) {
      const StepInfo info{.training = random.at(2).at(step).below(6) > 0, .clock = step};
      const std::vector<Ids> features = ids_for_shard(random.at(3).at(step), router, rank);
      Remapped expected{.rows = features};
      for (const int feature : {1, 2, 0}) {
        for (std::int64_t& id : expected.rows[feature]) {
          id = model.remap(id, feature, info.training && feature > 0, step, expected.reset);
          if (id != kNoRow) id -= mpzch.shard.rows.begin;
        }
      }
      for (std::int64_t& row : expected.reset) row -= mpzch.shard.rows.begin;
      std::ranges::sort(expected.reset);
      eviction_count += count_of(expected.reset);
      ASSERT_EQ(mpzch.step(features, info), expected) << "seed " << seed << ", step " << step;
      if (step != 7) continue;
      const RemapperState state = mpzch.remapper->export_state();
      mpzch = ShardUnderTest(table, world_size, rank);
      mpzch.remapper->import_state(state);
    }
  }
  EXPECT_GT(eviction_count, 1000);
}

TEST(Mpzch, EvictsOnlyAfterExpiryAndListsNoFirstFill) {
  ShardUnderTest mpzch(
      mpzch_table(1, EvictionPolicy::SingleTtl, {.single_ttl = 2, .disable_fallback = true}));
  EXPECT_EQ(mpzch.step({{-1}}, {.clock = 10}), (Remapped{{{0}}, {}}));
  EXPECT_EQ(mpzch.step({{5}}, {.clock = 12}), (Remapped{{{kNoRow}}, {}}));
  EXPECT_EQ(mpzch.step({{5, -1}}, {.clock = 13}), (Remapped{{{0, kNoRow}}, {0}}));
  EXPECT_THAT(mpzch.remapper->residents(), ElementsAre(Resident{5, 0, 0, 15}));
}

TEST(Mpzch, HugeSettingsNeitherOverflowNorTakeMemory) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  constexpr std::int64_t kRows = std::int64_t{1} << 50;
  ShardUnderTest mpzch(
      mpzch_table(kRows, EvictionPolicy::Lru, {.max_probe = kMost, .single_ttl = kMost}));
  const std::int64_t row = 0xffd8b21eb0d00460 % kRows;
  EXPECT_THAT(mpzch.train({0}, 5), ElementsAre(row));
  EXPECT_THAT(mpzch.remapper->residents(), ElementsAre(Resident{0, row, 0, kMost}));

  ShardUnderTest full(mpzch_table(1, EvictionPolicy::None, {.max_probe = kMost}));
  EXPECT_THAT(full.train({1, 2}), ElementsAre(0, 0));
}

TEST(Mpzch, RefusesAnIdOfAnotherShard) {
  ShardUnderTest mpzch(mpzch_table(8, EvictionPolicy::None), 2, 0);
  EXPECT_THROW(mpzch.train({1}), ShapeError);
}

TEST(Mpzch, RefusesImpossibleStateAndKeepsItsOwn) {
  ShardUnderTest mpzch(mpzch_table(8, EvictionPolicy::None), 2, 0);
  mpzch.train({6});
  const RemapperState before = mpzch.remapper->export_state();
  const std::vector<RemapperState> impossible{
      {.step_count = 1}, {{{1, 0}}}, {{{2, 4}}}, {{{2, 0}, {4, 0}}}, {{{2, 0}, {2, 1}}}};
  for (const RemapperState& state : impossible) {
    EXPECT_THROW(mpzch.remapper->import_state(state), InputError);
    EXPECT_EQ(mpzch.remapper->export_state(), before);
  }
}

TEST(Mpzch, FittingKeepsRowsWhileTheBucketsStay) {
  const TableConfig table = mpzch_table(31, EvictionPolicy::Lru, {.total_num_buckets = 3});
  ShardUnderTest whole(table);
  for (int step = 0; step < 8; ++step) whole.train(skewed_ids(Random(step), 30, 200), step);
  const ShardUnderTest last(table, 2, 1);
  std::vector<Resident> moved = whole.remapper->residents();
  std::erase_if(moved, [&](const Resident& old) { return !last.shard.rows.contains(old.row); });

  const FittedResidents fitted = fit_residents(table, last.plan, last.shard, moved, 0);
  ASSERT_EQ(count_of(fitted.moves), last.shard.rows.size());
  for (const ResidentMove& move : fitted.moves) {
    EXPECT_EQ(last.shard.rows.begin + move.new_row, move.old_row);
  }
}

TEST(Mpzch, FittingDropsWhatExpiresFirst) {
  const TableConfig table = mpzch_table(2, EvictionPolicy::SingleTtl, {.disable_fallback = true});
  ShardUnderTest mpzch(table);
  const std::vector<Resident> old{{1, 10, 0, 5}, {2, 11, 0, 3}, {3, 12, 0, 9}};
  const FittedResidents fitted = fit_residents(table, mpzch.plan, mpzch.shard, old, 0);
  EXPECT_THAT(fitted.dropped, ElementsAre(old[1]));
  mpzch.remapper->import_state({fitted.residents});
  EXPECT_THAT(mpzch.evaluate({1, 2, 3}),
              ElementsAre(fitted.moves[0].new_row, kNoRow, fitted.moves[1].new_row));
}

}  // namespace
}  // namespace shardsim::remap_testing
