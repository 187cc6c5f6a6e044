#include "shardsim/scenario/format/format.h"

#include <gmock/gmock.h>

#include <filesystem>

#include "shardsim/scenario/suggest.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::sim {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

/// Four lines.
const std::string kItemTable =
    "[[tables]]\nname = \"item\"\nnum_embeddings = 10\nembedding_dim = 4\n";

// Every key, none at its default, laid out as to_toml does.
constexpr std::string_view kEveryKey = R"(format = 1
world_size = 8
local_world_size = 4
steps = 9
batch_size = [3, 0]
eval_steps = [2]
seed = "18446744073709551615"
arithmetic = "float"
pipeline = "semi_sync"
start_batch = 1
flat_shard_limit_bytes = 64

[qcomms]
forward_precision = "fp16"
backward_precision = "bf16"
forward_loss_scale = 2.0
backward_loss_scale = 4.0

[replication]
sharding_group_size = 4
sync_interval = 3
use_inter_host_allreduce = true

[topology]
hbm_gib = 0.5
ddr_gib = 64.0
reserved_fraction = 0.25
hbm_bandwidth = 1.0
ddr_bandwidth = 2.0
hbm_to_ddr_bandwidth = 3.0
intra_host_bandwidth = 4.0
inter_host_bandwidth = 5.0
batch_size = 6

[model]
type = "dlrm_v2"
dense_arch_layer_sizes = [8, 4]
over_arch_layer_sizes = [16, 1]
dcn_num_layers = 2
dcn_low_rank_dim = 5
optimizer = "sgd"
learning_rate = 0.3
holdout = 0.2

[optimizer]
type = "adam"
learning_rate = 0.1
eps = 1e-06
beta1 = 0.8
beta2 = 0.7
weight_decay = 0.6
weight_decay_mode = "l2"
momentum = 0.4
eta = 0.3
max_gradient = 2.0
max_norm = 3.0
stochastic_rounding = true

[data]
format = "csv"
path = "/data/day 0.csv"

[[tables]]
name = "a \"b\"\\\u001b"
num_embeddings = 9223372036854775807
embedding_dim = 8
feature_names = ["x", "y"]
pooling = "mean"
weighted = true
data_type = "fp16"
weight_init_min = -0.5
weight_init_max = 0.25
bounds_check = "replace"
use_index_dedup = true
compute_kernel = "dense"
storage = "sparse"
sharding_type = "grid_shard"
sharding_types = ["row_wise", "grid_shard"]
ranks = [1, 0]
min_partition = 4
row_sizes = [1, 2]
row_capacities = [3, 4]
column_sizes = [5, 3]
pooling_factor = 2.5
cache_load_factor = 0.5
preferred_sharding_types = ["row_wise"]
bag_length = [1, 7]
distribution = "zipf"
zipf_exponent = 1.5
id_range = 99
samples_per_bag = 2
managed_collision = { eviction_policy = "lru", input_hash_size = 7, read_only_features = ["y"], mch_size = 3, eviction_interval = 5, decay_exponent = 0.5, history = "first_batch", filter = "dynamic", filter_threshold = 2.0 }
feature_processor = { max_length = 6, truncate = true, learning_rate = 0.25 }

[[tables]]
name = "b"
num_embeddings = 1
embedding_dim = 1
optimizer = { type = "sgd" }
managed_collision = { kind = "mpzch", eviction_policy = "lru", total_num_buckets = 2, max_probe = 3, single_ttl = 4, per_feature_ttl = [5], disable_fallback = true, opt_in_prob = 6, percent_reserved_slots = 7 }
)";

template <typename Load>
std::string refusal_by(Load load) {
  try {
    preflight(load());
  } catch (const InputError& error) {
    EXPECT_FALSE(error.remedy().empty());
    return error.what();
  }
  return "accepted";
}

std::string refusal_of(const std::string& text, const std::vector<std::string>& overrides = {}) {
  return refusal_by([&] { return parse_scenario(text, "s", overrides); });
}

TEST(Format, every_key_is_read_and_written_back) {
  const Scenario scenario = parse_scenario(kEveryKey);
  EXPECT_EQ(to_toml(scenario), kEveryKey);
  EXPECT_EQ(scenario.seed, ~std::uint64_t{0});
  EXPECT_EQ(scenario.embeddings.topology.hbm_bytes, 1 << 29);
  EXPECT_EQ(scenario.embeddings.tables[0].name, "a \"b\"\\\x1b");
  EXPECT_EQ(scenario.data.tables[0].max_length, 7);
  EXPECT_EQ(scenario.embeddings.tables[1].optimizer.beta1, 0.8F);
}

TEST(Format, defaults_are_not_written) {
  EXPECT_EQ(to_toml(parse_scenario("steps = 4\n" + kItemTable + "pooling = \"sum\"")),
            "format = 1\n\n" + kItemTable);
}

TEST(Format, tables_inherit_key_by_key) {
  const Scenario scenario = parse_scenario(
      "optimizer = { type = \"EXACT_ROWWISE_ADAGRAD\", lr = 0.25 }\n"
      "data = { bag_length = 3, id_range = 5 }\n" +
      kItemTable +
      "optimizer.eps = 1\nid_range = 7\nsharding_type = \"ShardingType.TABLE_ROW_WISE\"\n"
      "managed_collision.kind = \"mpzch\"");
  const TableConfig& table = scenario.embeddings.tables.at(0);
  EXPECT_EQ(table.optimizer.type, OptimizerType::RowwiseAdagrad);
  EXPECT_EQ(table.optimizer.learning_rate, 0.25F);
  EXPECT_EQ(table.optimizer.eps, 1.0F);
  EXPECT_EQ(table.sharding_type, ShardingType::TableRowWise);
  EXPECT_EQ(table.managed_collision->eviction_policy, EvictionPolicy::None);
  EXPECT_EQ(scenario.data.tables.at(0).min_length, 3);
  EXPECT_EQ(scenario.data.tables.at(0).id_range, 7);
}

TEST(Format, json_has_the_same_keys) {
  const Scenario json = parse_scenario(R"({"seed": 18446744073709551615, "model": null,
      "tables": [{"name": "item", "num_embeddings": 1e1, "embedding_dim": 4}]})");
  EXPECT_EQ(to_toml(json), to_toml(parse_scenario("seed = -1\n" + kItemTable)));
}

TEST(Format, literal_batches_keep_all_64_bits_and_give_the_steps) {
  const Scenario scenario = parse_scenario(kItemTable + R"([[batches]]
step = 6
features = { "a.b" = [["18446744073709551615", -2], []], none = [] }
weights = { "a.b" = [[0.1, -1], []] }
inverse_indices = { "a.b" = [1, 0, 0] })");
  const Scenario again = parse_scenario(to_toml(scenario));
  EXPECT_EQ(again.steps, 7);
  EXPECT_EQ(again.batches.at(0).features.size(), 2);
  const LiteralFeature& feature = again.batches.at(0).features.at("a.b");
  EXPECT_THAT(feature.bags, ElementsAre(ElementsAre(-1, -2), ElementsAre()));
  EXPECT_THAT(feature.weights, ElementsAre(ElementsAre(0.1F, -1.0F), ElementsAre()));
  EXPECT_THAT(feature.inverse_indices, ElementsAre(1, 0, 0));
}

TEST(Format, overrides_pick_tables_by_name_index_or_all) {
  const Scenario scenario = parse_scenario(
      "optimizer.learning_rate = 1\n" + kItemTable +
          "managed_collision = {}\n[[tables]]\nname = \"a.b\"\nnum_embeddings = 3",
      "",
      {"tables.*.embedding_dim=16", "tables[1].ranks=[1, 0]", "tables.\"a.b\".pooling=mean",
       "tables.item.managed_collision=false", "tables.1.managed_collision.mch_size = 2",
       "optimizer.lr=0.125", "steps=1", "steps=2"});
  const auto& tables = scenario.embeddings.tables;
  EXPECT_EQ(tables[0].embedding_dim, 16);
  EXPECT_EQ(tables[1].embedding_dim, 16);
  EXPECT_EQ(tables[0].pooling, Pooling::Sum);
  EXPECT_EQ(tables[1].pooling, Pooling::Mean);
  EXPECT_THAT(tables[1].ranks, ElementsAre(1, 0));
  EXPECT_FALSE(tables[0].managed_collision);
  EXPECT_EQ(tables[1].managed_collision->mch_size, 2);
  EXPECT_EQ(tables[1].optimizer.learning_rate, 0.125F);
  EXPECT_EQ(scenario.steps, 2);
}

TEST(Format, a_data_path_is_relative_to_where_it_was_written) {
  EXPECT_EQ(parse_scenario("data.path = 'x.csv'", "dir/s.toml").data.paths.at(0), "dir/x.csv");
  EXPECT_EQ(parse_scenario("", "dir/s.toml", {"data.path=x.csv"}).data.paths.at(0), "x.csv");
}

TEST(Format, a_wrong_override_is_named_instead_of_a_line) {
  const std::pair<std::string, std::string> cases[] = {
      {"steps", "not KEY=VALUE"},
      {"stpes=3", "Did you mean \"steps\"?"},
      {"steps=many", "must be an integer"},
      {"tables.itme.pooling=sum", "Did you mean \"item\"?"},
      {"tables[1].pooling=sum", "It has 1, numbered from 0"},
      {"tables.item.name.x=1", "is a single value"},
      {"tables.item.feature_names=[a]", "not valid TOML"},
      {"tables.item.managed_collision.mch_size=10", "mch_size"},
      {"optimizer.beta1=2", "beta1"}};
  for (const auto& [assignment, message] : cases) {
    const std::string refusal = refusal_of(kItemTable, {assignment});
    EXPECT_THAT(refusal, StartsWith("--set " + assignment + ": "));
    EXPECT_THAT(refusal, HasSubstr(message));
  }
}

struct WrongScenario {
  std::string text;
  int line;
  std::string message;
};

void expect_refusals(const std::vector<WrongScenario>& cases) {
  for (const WrongScenario& wrong : cases) {
    const std::string refusal = refusal_of(wrong.text);
    EXPECT_THAT(refusal, StartsWith("s:" + std::to_string(wrong.line) + ": ")) << wrong.text;
    EXPECT_THAT(refusal, HasSubstr(wrong.message)) << wrong.text;
  }
}

TEST(Format, a_wrong_key_is_refused_with_its_line) {
  std::string endless_key = "a";
  for (int i = 0; i < 100'000; ++i) endless_key += ".a";
  expect_refusals({
      {"\nsteps = = 3", 2, "not valid TOML"},
      {"novelty = 1\nformat = 2", 2, "format 2 is newer"},
      {"[[tables]]\nname = 'a'\nnum_embedings = 1", 3, "Did you mean \"num_embeddings\"?"},
      {"\n[[tables]]\nname = 'a'", 2, "tables[0] has no num_embeddings"},
      {"[tables]\nname = 'a'", 1, "[[tables]], in double brackets"},
      {kItemTable + "steps = 3", 5, "It belongs at the top of the file"},
      {"\"\\u001b\" = 1", 1, R"(unknown key "\u001b")"},
      {"steps = '3'", 1, "steps must be an integer, but is the string \"3\""},
      {"steps = 2.5", 1, "must be an integer"},
      {"optimizer = 'sgd'", 1, "must be a table of keys"},
      {kItemTable + "weighted = 1", 5, "must be true or false"},
      {"batch_size = [1,\n-2]", 2, "batch_size[1] must be at least 0, but is -2"},
      {"world_size = 4294967298", 1, "at most 65536"},
      {kItemTable + "ranks = [4294967296]", 5, "at most 2147483647"},
      {"steps = 99999999999999999999", 1, "Integers end at 2^63 - 1"},
      {"optimizer.lr = nan", 1, "must be finite"},
      {"optimizer.lr = 1e39", 1, "32-bit float"},
      {"optimizer.learning_rate = 1\noptimizer.lr = 1", 2, "given twice"},
      {kItemTable + "sharding_type = 'row_wize'", 5, "Did you mean \"row_wise\"?"},
      {kItemTable + "bag_length = [3, 1]", 5, "[least, most]"},
      {kItemTable + "managed_collision.zch_size = 4", 5, "num_embeddings - mch_size"},
      {"start_batch = 1", 1, "does nothing unless pipeline is \"semi_sync\""},
      {"[[batches]]\nfeatures.item = [1, 2]", 2, "must be a bag"},
      {"[[batches]]\nfeatures.item = [['18446744073709551616']]", 2, "to 2^64 - 1"},
      {"[[batches]]\nweights.item = [[1]]", 2, "not among the batch's features"},
      {endless_key + " = 1", 1, "nested more than"},
      {"{\n\"steps\": -1\n}", 2, "at least 0"},
      {"{\n\"steps\": 1,\n\"steps\": 2}", 3, "given twice"},
      {"{\n\"steps\": 1\n\"seed\": 2}", 3, "not valid JSON"},
      {"{\"steps\": 9223372036854775808}", 1, "below 2^63"},
      {"{\"a\": " + std::string(100'000, '['), 1, "nested more than"},
  });
}

TEST(Format, dots_in_values_and_comments_are_not_nesting) {
  std::string names = "[";
  for (int i = 0; i < 1000; ++i) names += "'f." + std::to_string(i) + "', ";
  EXPECT_EQ(refusal_of(kItemTable + "feature_names = " + names + "] # " + std::string(1000, '.')),
            "accepted");
}

TEST(Preflight, points_at_the_key_at_fault) {
  const std::string batch = "[[batches]]\nfeatures.item = [[1], [2, 3]]\n";
  const std::string weighted = kItemTable + "weighted = true\n" + batch;
  const std::string processed = kItemTable + "feature_processor.max_length = 1\n";
  expect_refusals({
      {"\nlocal_world_size = 3\n" + kItemTable, 2, "does not divide world_size 2"},
      {"batch_size = []\n" + kItemTable, 1, "batch_size is empty"},
      {kItemTable + "sharding_type = 'table_wise'\nranks = [2]", 6, "rank 2"},
      {"\noptimizer.beta2 = 1\n" + kItemTable, 2, "beta2"},
      {kItemTable + "managed_collision.max_probe = 3", 5, "does nothing"},
      {"data.id_range = 11\n" + kItemTable, 1, "id_range is 11"},
      {processed + "bag_length = [0, 4]", 6, "\"item\" has bags of up to 4 ids"},
      {processed + batch, 7, "sample 1 has 2 ids, but the max_length of table \"item\" is 1"},
      {kItemTable + batch + "rank = 2", 7, "the world has ranks 0 to 1"},
      {kItemTable + batch + batch, 7, "a second batch"},
      {kItemTable + batch + "features.itme = [[], []]", 7, "Did you mean \"item\"?"},
      {kItemTable + "[[batches]]\nfeatures.item = [[], [10]]", 6, "\"item\": sample 1 has id 10"},
      {kItemTable + "[[batches]]\nfeatures.item = [[-1]]", 6, "has id -1"},
      {kItemTable + "feature_names = ['item', 'z']\n" + batch + "features.z = [[1]]", 8,
       "it has 1 samples, but feature \"item\" has 2"},
      {kItemTable + batch + "inverse_indices.item = [2]", 7, "uses bag 2"},
      {kItemTable + batch + "weights.item = [[1], [1, 1]]", 7, "no weighted table"},
      {weighted + "weights.item = [[1]]", 8, "2 bags, but weights for 1"},
      {weighted + "weights.item = [[1], [1]]", 8, "sample 1 has 2 ids, but 1 weights"},
  });
  EXPECT_THAT(refusal_of(""), StartsWith("s: the scenario has no tables"));
  EXPECT_EQ(refusal_of(processed), "accepted");
}

TEST(Format, a_file_that_cannot_be_read_is_named) {
  const test::ScratchFolder folder;
  EXPECT_THAT(refusal_by([&] { return load_scenario(folder.path("absent.toml")); }),
              HasSubstr("absent.toml: cannot open the file"));
  EXPECT_THAT(refusal_by([&] { return load_scenario(folder.path()); }), HasSubstr("a directory"));
  EXPECT_EQ(load_scenario(folder.write("s", "\xEF\xBB\xBF# caf\xC3\xA9\rsteps = 7\r")).steps, 7);
}

TEST(Scenario, derived_values_yield_to_given_ones_even_after_a_round_trip) {
  const std::string file = "batch_size = [5, 9]\nseed = 3\ndata.path = 'x'\n";
  const EmbeddingsConfig derived = embeddings_of(parse_scenario(file + kItemTable));
  EXPECT_EQ(derived.seed, 3);
  EXPECT_TRUE(derived.dyadic_weights);
  EXPECT_EQ(derived.topology.batch_size, 9);
  EXPECT_EQ(derived.flat_shard_limit_bytes, 1 << 20);
  EXPECT_EQ(derived.tables[0].bounds_check, BoundsCheck::Modulo);
  EXPECT_EQ(
      embeddings_of(parse_scenario(kItemTable + "bag_length = [2, 5]")).tables[0].pooling_factor,
      3.5);

  const EmbeddingsConfig given = embeddings_of(parse_scenario(to_toml(parse_scenario(
      file + "topology.batch_size = 512\n" + kItemTable + "bounds_check = 'error'"))));
  EXPECT_EQ(given.topology.batch_size, 512);
  EXPECT_EQ(given.tables[0].bounds_check, BoundsCheck::Error);
}

TEST(Scenario, hosts_and_groups_follow_the_world) {
  const Scenario scenario =
      with_world(parse_scenario("local_world_size = 4\nreplication.sharding_group_size = 9"), 6);
  EXPECT_EQ(world_of(scenario).local_size, 2);
  EXPECT_EQ(scenario.embeddings.replication.sharding_group_size, 3);
  EXPECT_EQ(world_of(with_world({}, 6)).local_size, 6);
}

TEST(Scenario, the_examples_are_legal_on_worlds_1_to_8_and_round_trip) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("fixtures/scenarios")) {
    const Scenario scenario = load_scenario(entry.path());
    EXPECT_EQ(to_toml(parse_scenario(to_toml(scenario))), to_toml(scenario));
    for (int world = 1; world <= 8; ++world) {
      EXPECT_EQ(refusal_by([&] { return with_world(scenario, world); }), "accepted");
    }
    ++count;
  }
  EXPECT_GE(count, 13);
}

TEST(Suggest, names_a_near_candidate_or_lists_them_all) {
  const std::vector<std::string> names = {"run", "plan", "num_embeddings"};
  EXPECT_EQ(nearest_name("paln", names), "plan");
  EXPECT_EQ(nearest_name("Embeddings", names), "num_embeddings");
  EXPECT_EQ(nearest_name("train", names), std::nullopt);
  EXPECT_EQ(suggest_name("train", names), "Choose from: run, plan, num_embeddings.");
}

TEST(Preflight, a_checkpoint_after_the_last_step_keeps_the_bag_lengths) {
  EXPECT_NO_THROW(preflight(parse_scenario(R"(
steps = 1
checkpoint = { after_step = 0 }
[[tables]]
name = "t"
num_embeddings = 3
embedding_dim = 2
bag_length = [0, 2]
feature_processor = { max_length = 2 }
)")));
}

TEST(Preflight, a_checkpoint_after_the_last_literal_batch_keeps_its_size) {
  const Scenario scenario = parse_scenario(R"(
checkpoint = { after_step = 0, world_size = 3 }
tables = [{ name = "t", num_embeddings = 3, embedding_dim = 2 }]
batches = [{ features = { t = [[0], [1], [2], [], [1]] } }]
)");
  EXPECT_EQ(embeddings_of(resumed_scenario(scenario)).topology.batch_size, 5);
}

}  // namespace
}  // namespace shardsim::sim
