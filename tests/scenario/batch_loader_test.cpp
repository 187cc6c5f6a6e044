#include "shardsim/scenario/batches/batch_loader.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "shardsim/scenario/format/format.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::sim {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Scenario one_table(const std::string& top, const std::string& table = "") {
  Scenario scenario = parse_scenario(
      top + "\n[[tables]]\nname = 'item'\nnum_embeddings = 1000\nembedding_dim = 2\n" + table, "s");
  preflight(scenario);
  return scenario;
}

std::vector<RankInputs> all_batches(BatchLoader& loader) {
  std::vector<RankInputs> batches;
  while (const auto step = loader.next()) {
    batches.insert(batches.end(), step->ranks.begin(), step->ranks.end());
  }
  return batches;
}

std::vector<std::int64_t> all_ids(const Scenario& scenario, LoaderPosition start = {}) {
  std::vector<std::int64_t> ids;
  for (const RankInputs& batch : all_batches(*make_batch_loader(scenario, start))) {
    ids.insert(ids.end(), batch.features.values.begin(), batch.features.values.end());
  }
  return ids;
}

/// For one table of one feature: the sum over ranks and steps of what each id's row is sent,
/// divided by the world size.
std::map<std::int64_t, double> mean_gradient_by_id(const Scenario& scenario) {
  std::map<std::int64_t, double> sums;
  const bool sequence = scenario.embeddings.tables[0].pooling == Pooling::None;
  for (const RankInputs& inputs : all_batches(*make_batch_loader(scenario))) {
    const JaggedBatch& batch = inputs.features;
    std::vector<std::int64_t> offsets = {0};
    for (const auto length : batch.lengths) offsets.push_back(offsets.back() + length);
    const Vectors& gradient = inputs.gradients.at(0);
    EXPECT_EQ(gradient.count, sequence ? count_of(batch.values) : batch.stride);
    for (std::int64_t i = 0; i < gradient.count; ++i) {
      const double value =
          gradient.values.at(i * gradient.width) / static_cast<float>(scenario.world_size);
      if (sequence) {
        sums[batch.values[i]] += value;
        continue;
      }
      const std::int64_t bag = batch.inverse_indices[0].empty() ? i : batch.inverse_indices[0][i];
      for (auto id = offsets.at(bag); id < offsets.at(bag + 1); ++id) {
        sums[batch.values[id]] += value * (batch.weights.empty() ? 1 : batch.weights.at(id));
      }
    }
  }
  return sums;
}

TEST(BatchLoader, every_world_is_dealt_the_same_training) {
  for (const char* table : {"", "pooling = 'mean'\nweighted = true", "pooling = 'none'",
                            "samples_per_bag = 4\nweighted = true",
                            "samples_per_bag = 4\npooling = 'none'", "managed_collision = {}"}) {
    const auto alone = mean_gradient_by_id(one_table("world_size = 1\nbatch_size = 15", table));
    EXPECT_GT(alone.size(), 10);
    for (const char* world :
         {"world_size = 3\nbatch_size = 5", "world_size = 5\nbatch_size = [7, 0, 1]"}) {
      EXPECT_EQ(mean_gradient_by_id(one_table(world, table)), alone) << table << world;
    }
    EXPECT_NE(mean_gradient_by_id(one_table("world_size = 1\nbatch_size = 15\nseed = 2", table)),
              alone);
  }
}

TEST(BatchLoader, exact_gradients_are_quarters_times_what_they_get_divided_by) {
  const Scenario scenario = one_table("world_size = 3",
                                      "pooling = 'mean'\nbag_length = [0, 9]\nfeature_processor = "
                                      "{max_length = 7, truncate = true}");
  std::set<float> quarters;
  for (const RankInputs& batch : all_batches(*make_batch_loader(scenario))) {
    EXPECT_THAT(batch.features.weights, IsEmpty());
    for (std::size_t i = 0; i < batch.gradients[0].values.size(); ++i) {
      const int pooled = std::clamp(batch.features.lengths[i / 2], 1, 7);
      quarters.insert(batch.gradients[0].values[i] * 4 / static_cast<float>(3 * pooled));
    }
  }
  EXPECT_THAT(quarters, ElementsAre(-4, -3, -2, -1, 1, 2, 3, 4));
}

TEST(BatchLoader, float_arithmetic_draws_arbitrary_values) {
  const auto step = make_batch_loader(one_table("arithmetic = 'float'", "weighted = true"))->next();
  for (const auto& values : {step->ranks[0].features.weights, step->ranks[0].gradients[0].values}) {
    EXPECT_EQ(std::set(values.begin(), values.end()).size(), values.size());
    EXPECT_LE(std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); })), 2);
  }
}

TEST(BatchLoader, a_shared_feature_is_dealt_once_and_fits_all_its_tables) {
  const Scenario scenario = one_table("", R"(managed_collision = {}
[[tables]]
name = "small"
num_embeddings = 3
embedding_dim = 5
feature_names = ["item"]
feature_processor.max_length = 2)");
  const RankInputs batch = make_batch_loader(scenario)->next()->ranks[1];
  EXPECT_EQ(batch.first_sample, 32);
  EXPECT_THAT(batch.features.keys, ElementsAre("item"));
  EXPECT_EQ(std::ranges::max(batch.features.lengths), 2);
  EXPECT_THAT(batch.features.values, Each(testing::AnyOf(0, 1, 2)));
  EXPECT_EQ(batch.gradients.at(1).width, 5);
}

TEST(BatchLoader, default_ids_under_managed_collision_mostly_repeat_and_span_64_bits) {
  const auto ids = all_ids(one_table("steps = 8", "managed_collision = {}"));
  const std::set distinct(ids.begin(), ids.end());
  EXPECT_LT(distinct.size(), ids.size() / 3);
  EXPECT_GT(distinct.size(), ids.size() / 8);
  EXPECT_LT(*distinct.begin(), -(std::int64_t{1} << 62));
  EXPECT_GT(*distinct.rbegin(), std::int64_t{1} << 62);
  EXPECT_THAT(all_ids(one_table("", "managed_collision.input_hash_size = 50")),
              Each(testing::AllOf(testing::Ge(0), testing::Lt(50))));
}

TEST(BatchLoader, zipf_ids_stay_in_range_and_grow_rarer) {
  for (const char* exponent : {"0.8", "1", "2"}) {
    const auto ids = all_ids(
        one_table("steps = 20",
                  std::string("distribution = 'zipf'\nid_range = 9\nzipf_exponent = ") + exponent));
    EXPECT_EQ(std::ranges::max(ids), 8);
    EXPECT_GT(std::ranges::count(ids, 0), std::ranges::count(ids, 2));
    EXPECT_GT(std::ranges::count(ids, 2), std::ranges::count(ids, 8));
  }
}

TEST(BatchLoader, evaluation_steps_have_no_gradients) {
  const auto loader = make_batch_loader(one_table("eval_steps = [1]"));
  EXPECT_TRUE(loader->next()->info.training);
  const auto step = loader->next();
  EXPECT_FALSE(step->info.training);
  EXPECT_EQ(step->info.clock, 1);
  EXPECT_THAT(step->ranks[0].gradients, IsEmpty());
  EXPECT_FALSE(make_batch_loader(one_table("pipeline = 'eval'"))->next()->info.training);
}

TEST(BatchLoader, resumes_where_a_run_stopped) {
  const Scenario scenario = one_table("");
  const RankInputs expected = all_batches(*make_batch_loader(scenario)).at(4);
  const auto resumed = make_batch_loader(scenario, {.sample = 128, .step = 2});
  const auto step = resumed->next();
  EXPECT_EQ(step->info.step, 2);
  EXPECT_EQ(step->ranks[0].features, expected.features);
  EXPECT_EQ(step->ranks[0].gradients, expected.gradients);
  EXPECT_EQ(all_batches(*resumed).size(), 3 * 2);
}

TEST(BatchLoader, what_literal_batches_leave_out_is_empty) {
  const auto batches = all_batches(*make_batch_loader(one_table("", R"(weighted = true
feature_names = ["a", "b"]
[[batches]]
step = 1
rank = 1
features.b = [[7, 8]]
inverse_indices.b = [0, 0, 0])")));
  ASSERT_EQ(batches.size(), 4);
  EXPECT_THAT(batches[0].features.stride_per_key, ElementsAre(0, 0));
  const JaggedBatch& batch = batches[3].features;
  EXPECT_EQ(batch.stride, 3);
  EXPECT_THAT(batch.lengths, ElementsAre(0, 0, 0, 2));
  EXPECT_THAT(batch.weights, ElementsAre(1, 1));
  EXPECT_EQ(batches[3].gradients.at(1).count, 3);
}

TEST(BatchLoader, a_file_that_runs_out_gives_a_short_step_and_a_warning) {
  const test::ScratchFolder folder;
  const std::string path = folder.write("d.csv", "item,x\n5000,0\n,0\n3,0\n4,0\n5,0\n6,0\n");
  Scenario scenario = one_table("batch_size = 2\ndata.path = '" + path + "'");
  const auto loader = make_batch_loader(scenario);
  const auto batches = all_batches(*loader);
  ASSERT_EQ(batches.size(), 4);
  EXPECT_THAT(batches[0].features.lengths, ElementsAre(1, 0));
  EXPECT_THAT(batches[0].features.values, ElementsAre(5000));
  EXPECT_EQ(batches[3].features.stride, 0);
  EXPECT_THAT(loader->warnings(), ElementsAre(HasSubstr("ran out after 6 samples")));
  EXPECT_THAT(all_ids(scenario, {.sample = 4, .step = 1}), ElementsAre(5, 6));

  scenario.steps = 1;
  scenario.batch_sizes = {3};
  const auto exact = make_batch_loader(scenario);
  EXPECT_EQ(all_batches(*exact).size(), 2);
  EXPECT_THAT(exact->warnings(), IsEmpty());
}

TEST(BatchLoader, refuses_data_that_it_cannot_deal) {
  const test::ScratchFolder folder;
  const auto reading = [](const std::string& path) { return "data.path = '" + path + "'"; };
  const std::pair<std::string, std::string> cases[] = {
      {reading("absent.csv"), "s:1: absent.csv: cannot open the file"},
      {reading(folder.write("a", "x,y\n1,2\n")), R"(It has "x", "y".)"},
      {reading(folder.write("b", "item,y\n")), "no samples"},
      {"data.format = 'criteo'", "s:1: data.format is \"criteo\", but there is no file"},
      {"batch_size = 16_000_000\ndata.bag_length = 100", "s:1: one step's ids and gradients"}};
  for (const auto& wrong : cases) {
    const Scenario scenario = one_table(wrong.first);
    EXPECT_THAT([&] { return make_batch_loader(scenario); },
                testing::ThrowsMessage<InputError>(HasSubstr(wrong.second)));
  }
}

}  // namespace
}  // namespace shardsim::sim
