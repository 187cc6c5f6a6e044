#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/checkpoint/checkpoint_reader.h"
#include "tests/cli/harness.h"
#include "tests/train/training_files.h"
#include "tools/train/training_report.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;

class TrainCommand : public testing::Test {
 protected:
  Outcome train(std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"train", path_});
    return call(flags);
  }

  void expect_refusal(const std::vector<std::string>& flags, const std::string& message) {
    const Outcome outcome = train(flags);
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  void edit_scenario(const std::string& from, const std::string& to) {
    std::string text = kClicksScenario;
    folder_.write("clicks.toml", text.replace(text.find(from), from.size(), to));
  }

  ScratchFolder folder_;
  std::string path_ = write_clicks(folder_, clicks_csv(300));
};

TEST_F(TrainCommand, json_has_each_epochs_figures_and_repeats) {
  const Outcome outcome = train({"--epochs", "2", "--world", "2", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const nlohmann::json epochs = outcome.json().at("epochs");
  ASSERT_EQ(epochs.size(), 2);
  for (const char* key : {"train_loss", "eval_loss", "eval_auc", "eval_ne"}) {
    EXPECT_GT(epochs[1].at(key).get<double>(), 0) << key;
  }
  const int samples = epochs[1].at("samples");
  EXPECT_EQ(samples + epochs[1].at("eval_samples").get<int>(), 300);
  EXPECT_EQ(epochs[1].at("step_losses").size(), (samples + 31) / 32);
  EXPECT_EQ(epochs[1].at("unique_ids_per_rank"), nlohmann::json({16, 6}));
  EXPECT_EQ(train({"--epochs", "2", "--world", "2", "--json"}).out, outcome.out);
  EXPECT_NE(train({"--epochs", "2", "--world", "2", "--json", "--seed", "9"}).json()["epochs"],
            epochs);
}

TEST_F(TrainCommand, a_loaded_model_goes_on_as_if_it_had_never_stopped) {
  for (const std::string pipeline : {"pipeline=none", "pipeline=prefetch"}) {
    const std::string saved = folder_.path("saved");
    const auto whole = train({"--set", pipeline, "--epochs", "3", "--json"}).json()["epochs"];
    ASSERT_EQ(train({"--set", pipeline, "--epochs", "2", "--save", saved}).status, 0);
    EXPECT_EQ(train({"--set", pipeline, "--load", saved, "--json"}).json()["epochs"][0], whole[2]);

    const auto moved = train({"--load", saved, "--world", "2", "--set", "batch_size=24", "--json"});
    EXPECT_NEAR(moved.json()["epochs"][0]["train_loss"], whole[2]["train_loss"], 0x1p-24 * 16);
    expect_refusal({"--load", saved, "--set", "model.over_arch_layer_sizes=[8, 1]"},
                   "in the checkpoint");
    expect_refusal({"--load", saved, "--set", "model.optimizer=sgd"}, "the model has no");
  }
}

TEST_F(TrainCommand, a_run_that_loads_and_saves_keeps_the_dense_layers) {
  const std::string saved = folder_.path("saved");
  const auto dense_layers_of = [&] {
    return io::CheckpointReader(local_file_system(), saved).read_training_state().tensors;
  };
  ASSERT_EQ(train({"--save", saved}).status, 0);
  const auto trained = dense_layers_of();
  ASSERT_FALSE(trained.empty());
  ASSERT_EQ(call({"run", path_, "--load", saved, "--save", saved, "--steps", "1"}).status, 0);
  EXPECT_EQ(dense_layers_of(), trained);
}

TEST_F(TrainCommand, evaluating_on_samples_that_a_checkpoint_saw_is_warned_of) {
  const std::string saved = folder_.path("saved");
  ASSERT_EQ(train({"--save", saved}).status, 0);
  EXPECT_THAT(train({"--load", saved}).out, testing::Not(HasSubstr("warning")));
  for (const char* change : {"seed=7", "model.holdout=0.5"}) {
    EXPECT_THAT(train({"--load", saved, "--set", change}).out, HasSubstr("another seed"));
  }
  EXPECT_THAT(train({"--set", "faults.dead_rank=0"}).out, HasSubstr("faults is not used"));
}

TEST_F(TrainCommand, the_table_has_a_row_per_epoch) {
  const Outcome outcome = train({"--epochs", "2"});
  EXPECT_THAT(outcome.out, HasSubstr("eval AUC"));
  EXPECT_THAT(outcome.out, testing::ContainsRegex("\n +2 +[0-9]+ +0\\.[0-9]{4} .* 4 to 14\n"));
  EXPECT_EQ(outcome.err, "");
}

TEST_F(TrainCommand, the_progress_bar_counts_held_out_samples_too) {
  const sim::TrainingJob job{.training_samples = 90, .held_out_samples = 10};
  EXPECT_EQ(sim::training_progress_line(job, {.epoch = 2, .samples = 25, .train_loss = 0.5}),
            "epoch 2  [=====---------------]  25%  loss 0.5000");
}

TEST_F(TrainCommand, a_scenario_without_a_model_gets_one_that_fits_its_tables) {
  EXPECT_EQ(train({"--set", "model=false", "--json"}).json()["model"], "dlrm");
  EXPECT_EQ(train({"--set", "model=false", "--set", "tables.item.embedding_dim=3", "--json"})
                .json()["model"],
            "dlrm_v2");
}

TEST_F(TrainCommand, undefined_metrics_are_said_to_be) {
  std::string csv = "user,item,label\n";
  for (int i = 0; i < 50; ++i) csv += "1,2,0\n";
  const std::string data = folder_.write("no-clicks.csv", csv);
  EXPECT_THAT(train({"--data", data}).out, HasSubstr("undefined"));
  const nlohmann::json json = train({"--data", data, "--json"}).json();
  EXPECT_TRUE(json["epochs"][0].at("eval_auc").is_null());
  EXPECT_TRUE(json["epochs"][0].at("eval_loss").is_number());
  EXPECT_THAT(json["warnings"].dump(), HasSubstr("one label"));
  EXPECT_TRUE(
      train({"--set", "model.holdout=0", "--json"}).json()["epochs"][0].at("eval_loss").is_null());
}

TEST_F(TrainCommand, the_eval_pipeline_trains_nothing) {
  const nlohmann::json json = train({"--set", "pipeline=eval", "--epochs", "2", "--json"}).json();
  EXPECT_EQ(json["epochs"][0]["samples"], 0);
  EXPECT_EQ(json["epochs"][0]["eval_loss"].get<double>(), json["epochs"][1]["eval_loss"]);
  EXPECT_THAT(json["warnings"].dump(), HasSubstr("trains nothing"));
}

TEST_F(TrainCommand, divergence_is_named_and_fails) {
  std::vector<std::string> flags = {"--set", "model.optimizer=sgd",
                                    "--set", "model.learning_rate=1e30",
                                    "--set", "pipeline=sparse_dist"};
  const Outcome outcome = train(flags);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("diverged to NaN or infinity at step"));
  flags.emplace_back("--json");
  const nlohmann::json json = train(flags).json();
  EXPECT_EQ(json["ok"], false);
  EXPECT_EQ(json["divergence"]["epoch"], 1);
}

TEST_F(TrainCommand, a_model_that_cannot_work_is_refused_at_its_line) {
  edit_scenario("10, embedding_dim = 8", "10, embedding_dim = 4");
  expect_refusal({}, "clicks.toml:8: dot products need equal widths");
  edit_scenario("12,", R"(12, pooling = "none",)");
  expect_refusal({}, "clicks.toml:7: a DLRM takes one vector per sample");
  edit_scenario("[16, 1]", "[16, 2]");
  expect_refusal({}, "clicks.toml:5: the last layer");
  edit_scenario("[16, 1]", "[65536, 65536, 1]");
  expect_refusal({}, "clicks.toml:5: the dense layers would have");
  edit_scenario("0.2 }\ntables", "1 }\ntables");
  expect_refusal({}, "clicks.toml:5: every sample is held out");
  edit_scenario("batch_size = 16", "batch_size = 0");
  expect_refusal({}, "clicks.toml:2: ");
}

TEST_F(TrainCommand, a_bottom_of_the_wrong_width_is_refused) {
  std::string row = "1";
  for (int column = 0; column < 39; ++column) row += column < 13 ? "\t5" : "\t68fd1e64";
  expect_refusal(
      {"--data", folder_.write("criteo.tsv", row + "\n" + row + "\n"), "--set",
       "tables.user.feature_names=['cat_0']", "--set", "tables.item.feature_names=['cat_1']",
       "--set", "model.dense_arch_layer_sizes=[5]"},
      "End dense_arch_layer_sizes with 8");
}

TEST_F(TrainCommand, data_that_cannot_be_trained_on_is_refused) {
  expect_refusal({"--data", folder_.write("a.csv", "user,item\n1,2\n")},
                 "a.csv:1: the file has no labels");
  expect_refusal({"--data", folder_.write("b.csv", "user,item,label\n")}, "no samples");
  expect_refusal({"--data", folder_.write("c.csv", clicks_csv(300) + "1,2,\n")}, "c.csv:302: ");
  expect_refusal({"--data", "/dev/null"}, "reads its data several times");
  expect_refusal({"--world", "1..4"}, "a single world size");
  expect_refusal({"--epochs", "0"}, "--epochs");
  edit_scenario(R"(data = { path = "clicks.csv" })", "");
  expect_refusal({}, "training needs a data file");
}

}  // namespace
}  // namespace shardsim::test
