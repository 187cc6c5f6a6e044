#include "shardsim/checkpoint/checkpoint.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/checkpoint/manifest.h"
#include "shardsim/checkpoint/reshard.h"
#include "shardsim/checkpoint/safetensors.h"
#include "shardsim/checks/checkpoint_roundtrip.h"
#include "shardsim/checks/judge/judge.h"
#include "shardsim/os/format_error.h"
#include "shardsim/plan/planner.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/ranks.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Scenario tiny_model(const std::vector<std::string>& overrides = {}) {
  return load_scenario("fixtures/checkpoints/format-1.toml", overrides);
}

RunOptions saving_to(MemoryFileSystem& files) { return {.checkpoint = {.save = {&files, "dir"}}}; }

DataPosition verified_position(FileSystem& files, const Scenario& scenario = tiny_model()) {
  const EmbeddingsConfig config = embeddings_of(scenario);
  return verify_checkpoint(files, "dir", config, make_plan(config, world_of(scenario)));
}

/// Saves an untrained model; returns each rank's error.
std::vector<std::string> save_fresh(FileSystem& files, const TrainingState& state) {
  std::vector<std::string> errors(2);
  const EmbeddingsConfig config = embeddings_of(tiny_model());
  const RuntimeReport report = simulate({.world = {2, 2}}, [&](RankContext& rank) {
    const auto stream = rank.device().create_stream("main");
    const ShardedEmbeddings embeddings(config, rank.communicator(), *stream);
    try {
      save_checkpoint(*stream, rank.communicator(), files, "dir", embeddings, state);
    } catch (const std::runtime_error& error) {
      errors[rank.communicator().rank()] = error.what();
    }
  });
  EXPECT_FALSE(report.failure);
  return errors;
}

TEST(Checkpoint, a_fault_at_any_operation_leaves_the_old_or_the_new_one_whole) {
  for (const auto fault : {WriteFault::FailedWrite, WriteFault::ShortWrite, WriteFault::Crash}) {
    std::int64_t operation = 0;
    for (bool struck = true; struck; ++operation) {
      for (std::uint64_t power_loss = 0; power_loss < 4; ++power_loss) {
        MemoryFileSystem files;
        save_fresh(files, {{.step = 1}});
        files.create("dir/notes.safetensors")->sync();
        files.sync_directory("dir");
        files.arm(fault, operation);
        const std::vector<std::string> errors = save_fresh(files, {{.step = 2}});
        struck = files.fault_has_struck();
        files.restart(power_loss);

        EXPECT_EQ(errors[0], errors[1]);
        EXPECT_TRUE(fault != WriteFault::ShortWrite || errors[0].empty());
        EXPECT_GE(verified_position(files).step, errors[0].empty() ? 2 : 1) << operation;
        save_fresh(files, {{.step = 3}});
        EXPECT_EQ(files.list("dir").size(), io::read_manifest(files, "dir").files.size() + 2);
        EXPECT_TRUE(files.open("dir/notes.safetensors"));
      }
    }
    EXPECT_GT(operation, 12);
  }
}

TEST(Checkpoint, a_truncated_altered_or_missing_file_is_refused_by_name) {
  MemoryFileSystem files;
  save_fresh(files, {});
  const auto verify = [&] { verified_position(files); };
  for (const std::string& name : files.list("dir")) {
    std::string& bytes = files.contents("dir/" + name);
    const std::string whole = bytes;
    for (std::size_t at = 0; at + 1 < whole.size(); at += 97) {
      bytes = whole.substr(0, at);
      EXPECT_THAT(verify, ThrowsMessage<CheckpointError>(HasSubstr(name)));
      bytes = whole;
      bytes[at] ^= 1;
      EXPECT_THAT(verify, ThrowsMessage<CheckpointError>(HasSubstr(name)));
    }
    bytes = whole;
    files.rename("dir/" + name, "dir/away");
    EXPECT_THAT(verify, ThrowsMessage<CheckpointError>(HasSubstr(name)));
    files.rename("dir/away", "dir/" + name);
  }
}

TEST(Checkpoint, a_newer_or_foreign_manifest_is_neither_read_nor_replaced) {
  MemoryFileSystem files;
  files.create("dir/manifest.json")->write(R"({"kind": "shardsim checkpoint", "format": 2})");
  EXPECT_THAT(save_fresh(files, {})[1], HasSubstr("newer"));
  files.contents("dir/manifest.json") = R"({"name": "a web app"})";
  EXPECT_THAT(save_fresh(files, {})[1], HasSubstr("not the manifest of"));
  EXPECT_EQ(files.list("dir").size(), 1);
}

TEST(Checkpoint, impossible_headers_are_refused) {
  const auto tensor = [](const std::string& shape, const std::string& offsets) {
    return R"({"t":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}";
  };
  const auto parse = [](const std::string& header) {
    return io::parse_header(header, count_of(header) + 16);
  };
  EXPECT_EQ(parse(tensor("[2]", "[0,8]")).size(), 1);
  for (const std::string& header :
       {tensor("[3]", "[0,8]"), tensor("[1]", "[4,8]"), tensor("[-2]", "[8,0]"),
        tensor("[4611686018427387906]", "[0,8]"), tensor("[1000000]", "[0,4000000]"),
        tensor("2", "[0,8]"), std::string(100000, '['), std::string(R"({"t":1})")}) {
    EXPECT_THROW(parse(header), io::FormatError) << header.substr(0, 80);
  }
}

TEST(Checkpoint, the_callers_state_survives_a_reshard) {
  MemoryFileSystem files;
  const TrainingState state{{7, 8, 9}, {{"../dense.weight", {{2, 1}, {0.1F, -3}}}}};
  save_fresh(files, state);
  const EmbeddingsConfig config = unsharded(embeddings_of(tiny_model()));
  EXPECT_EQ(reshard_checkpoint(files, "dir", config, make_plan(config, {}), {"dir"}).files.size(),
            1);
  const RuntimeReport report = simulate({.world = {3, 3}}, [&](RankContext& rank) {
    const auto stream = rank.device().create_stream("main");
    ShardedEmbeddings embeddings(config, rank.communicator(), *stream);
    EXPECT_EQ(load_checkpoint(*stream, rank.communicator(), files, "dir", embeddings).state, state);
  });
  EXPECT_FALSE(report.failure);
}

TEST(Checkpoint, format_1_opens_whole_and_holds_the_state_that_it_was_saved_with) {
  MemoryFileSystem files;
  ASSERT_TRUE(passes(run_scenario(tiny_model(), saving_to(files))));
  const RunResult kept = run_scenario(
      tiny_model(), {.checkpoint = {{&local_file_system(), "fixtures/checkpoints/format-1"}}});
  EXPECT_TRUE(passes(kept));
  EXPECT_EQ(kept.verdict.digest,
            run_scenario(tiny_model(), {.checkpoint = {{&files, "dir"}}}).verdict.digest);
}

/// What the check says of a sound load, when the state that it expects has been changed.
std::string roundtrip_finding(const std::function<void(oracle::SavedState&)>& change,
                              std::vector<std::int64_t> admitted_drops = {}) {
  MemoryFileSystem files;
  EXPECT_TRUE(passes(run_scenario(tiny_model(), saving_to(files))));
  const Scenario scenario = tiny_model({"steps=0"});
  oracle::SavedState expected = oracle::read_saved_state(files, "dir", embeddings_of(scenario));
  change(expected);
  const checks::CheckpointLink link{&expected, std::move(admitted_drops)};
  Judge judge(scenario, {.link = &link});
  const RuntimeReport runtime =
      run_ranks(scenario, {.checkpoint = {{&files, "dir"}}}, *make_batch_loader(scenario), judge);
  for (const Finding& finding : judge.finish(runtime).findings) {
    if (finding.check == "checkpoint-roundtrip") return finding.message;
  }
  return "";
}

TEST(CheckpointRoundtrip, fails_on_each_kind_of_state) {
  EXPECT_EQ(roundtrip_finding([](auto&) {}), "");
  EXPECT_THAT(roundtrip_finding([](auto& state) {
                state[1].replicas[0][0][77] = {9, 0, 0};
              }),
              HasSubstr("weight of row 77"));
  EXPECT_THAT(
      roundtrip_finding([](auto& state) { state[1].replicas[0][1].begin()->second[2] += 1; }),
      HasSubstr("exp_avg_sq"));
  EXPECT_THAT(roundtrip_finding([](auto& state) { state[0].training_steps = 0; }),
              HasSubstr("counts 3 optimizer steps"));
  EXPECT_THAT(roundtrip_finding([](auto& state) { state[0].collisions[1].residents[0].id ^= 1; }),
              HasSubstr("where the oracle has"));
  EXPECT_THAT(roundtrip_finding([](auto& state) { state[1].position_weights[0][0] += 1; }),
              HasSubstr("position weight 0"));
  EXPECT_THAT(roundtrip_finding([](auto&) {}, {1}), HasSubstr("told the user of 1"));
}

}  // namespace
}  // namespace shardsim::sim
