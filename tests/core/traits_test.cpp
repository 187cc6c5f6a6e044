#include "shardsim/core/traits.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "shardsim/core/names.h"
#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/oracle/optimizer.h"

namespace shardsim {
namespace {

template <typename Enum>
std::set<Enum> every_entry() {
  std::set<Enum> entries;
  for (int value = 0; value <= UINT8_MAX; ++value) {
    const auto entry = static_cast<Enum>(value);
    if (!traits_of(entry).name.empty()) entries.insert(entry);
  }
  return entries;
}

template <typename Enum>
void expect_own_names() {
  EXPECT_EQ(names_of<Enum>().size(), every_entry<Enum>().size());
  for (const Enum entry : every_entry<Enum>()) {
    ASSERT_TRUE(has_name(entry));
    EXPECT_EQ(parse_name<Enum>(traits_of(entry).name), entry);
  }
  EXPECT_FALSE(has_name(static_cast<Enum>(names_of<Enum>().size())));
}

TEST(Traits, every_entry_has_a_name_of_its_own) {
  expect_own_names<ShardingType>();
  expect_own_names<OptimizerType>();
}

TEST(Traits, the_generator_draws_every_entry) {
  std::set<ShardingType> fixed;
  std::set<ShardingType> left_to_the_planner;
  std::set<ShardingType> resumed;
  std::set<OptimizerType> optimizers;
  for (int seed = 0; seed < 1000; ++seed) {
    sim::SeededChoices choices{Random(seed)};
    const sim::Scenario scenario =
        sim::generate_scenario(choices, 4, sim::choose_features(choices));
    for (const TableConfig& table : scenario.embeddings.tables) {
      if (table.sharding_type) fixed.insert(*table.sharding_type);
      left_to_the_planner.insert(table.sharding_types.begin(), table.sharding_types.end());
      optimizers.insert(table.optimizer.type);
    }
    if (!scenario.checkpoint) continue;
    for (const auto& table : scenario.checkpoint->tables) resumed.insert(*table.sharding_type);
  }
  EXPECT_EQ(fixed, every_entry<ShardingType>());
  EXPECT_EQ(left_to_the_planner, every_entry<ShardingType>());
  EXPECT_EQ(resumed, every_entry<ShardingType>());
  EXPECT_EQ(optimizers, every_entry<OptimizerType>());
}

TEST(Traits, the_oracle_keeps_states_of_the_same_shapes) {
  for (const OptimizerType type : every_entry<OptimizerType>()) {
    const sim::oracle::RowShape shape = sim::oracle::row_shape(type, 5);
    EXPECT_EQ(shape.momentum1, state_width(state_of(type).momentum1, 5)) << name_of(type);
    EXPECT_EQ(shape.exp_avg_sq, state_width(state_of(type).exp_avg_sq, 5)) << name_of(type);
  }
}

std::vector<double> row_after_two_steps(const OptimizerConfig& config) {
  const sim::oracle::RowShape shape = sim::oracle::row_shape(config.type, 2);
  std::vector<sim::oracle::Interval> row = {3.0F, -2.0F};
  row.resize(shape.weights + shape.momentum1 + shape.exp_avg_sq);
  sim::oracle::OptimizerStep(config, 1).apply(std::vector<sim::oracle::Interval>{1.0F, 0.5F}, row);
  sim::oracle::OptimizerStep(config, 2).apply(std::vector<sim::oracle::Interval>{-2.0F, 4.0F}, row);
  return {row[0].low, row[1].low};
}

// The generator varies only what an entry lists, so a parameter that is left out is never fuzzed.
TEST(Traits, an_optimizer_lists_the_parameters_that_change_its_result) {
  for (const OptimizerType type : every_entry<OptimizerType>()) {
    SCOPED_TRACE(name_of(type));
    const OptimizerConfig base{
        .type = type, .weight_decay = 0.125F, .weight_decay_mode = WeightDecayMode::L2};
    const auto matters = [&](auto field, auto value) {
      OptimizerConfig changed = base;
      changed.*field = value;
      return row_after_two_steps(changed) != row_after_two_steps(base);
    };
    const OptimizerParameters uses = traits_of(type).uses;
    EXPECT_EQ(matters(&OptimizerConfig::eps, 0.5F), uses.eps);
    EXPECT_EQ(matters(&OptimizerConfig::beta1, 0.5F), uses.betas);
    EXPECT_EQ(matters(&OptimizerConfig::beta2, 0.5F), uses.betas);
    EXPECT_EQ(matters(&OptimizerConfig::weight_decay, 0.5F), uses.weight_decay);
    EXPECT_EQ(matters(&OptimizerConfig::weight_decay_mode, WeightDecayMode::None),
              uses.weight_decay_mode);
    EXPECT_EQ(matters(&OptimizerConfig::max_norm, 0.5F), uses.max_norm);
    EXPECT_EQ(matters(&OptimizerConfig::eta, 0.5F), uses.eta);
    EXPECT_EQ(matters(&OptimizerConfig::momentum, 0.5F), uses.momentum);
  }
}

}  // namespace
}  // namespace shardsim
