// `--backend nccl`: on real GPUs where there are some, and on emulated ones over the stand-in.
#include <gmock/gmock.h>

#include "shardsim/comm/nccl_session.h"
#include "tests/cli/shell.h"
#include "tests/train/training_files.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;

std::string run_uneven_line(const std::string& flags) {
  const std::vector<std::string> words = {"run", std::filesystem::absolute(kUnevenScenario)};
  return shardsim::shell_command("shardsim", words) + " --backend nccl " + flags;
}

void expect_simulators_digests(const Outcome& real, std::vector<std::string> flags,
                               const std::string& backend, const std::string& device) {
  ASSERT_EQ(real.status, 0) << real.err << real.out;
  flags.insert(flags.begin(), {"run", "--json"});
  const nlohmann::json expected = call(flags).json()["runs"];
  const nlohmann::json runs = real.json()["runs"];
  ASSERT_EQ(runs.size(), expected.size());
  for (std::size_t i = 0; i < runs.size(); ++i) {
    EXPECT_EQ(runs[i]["backend"], backend);
    EXPECT_EQ(runs[i]["device"], device);
    EXPECT_EQ(runs[i]["digest"], expected[i]["digest"]);
  }
}

// Every kind of collective, subgroups, replicas, and two streams.
constexpr const char* kEveryCollective = R"(
  steps = 3
  batch_size = [3, 0, 2]
  pipeline = "sparse_dist"
  tables = [
    { name = "a", num_embeddings = 31, embedding_dim = 4, sharding_type = "row_wise" },
    { name = "b", num_embeddings = 17, embedding_dim = 4, sharding_type = "table_wise" },
    { name = "c", num_embeddings = 9, embedding_dim = 4, sharding_type = "data_parallel" }])";

class OverStandIn : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(library_)) GTEST_SKIP() << "this build has no NCCL";
    try {
      require_mpi();
    } catch (const EnvironmentError& error) {
      GTEST_SKIP() << error.what();
    }
    folder.write("s.toml", kEveryCollective);
  }

  Outcome run(const std::string& line) {
    const std::vector<std::string> settings = {"SHARDSIM_NCCL_LIBRARY=" + library_.string(),
                                               "NCCL_STAND_IN_FOLDER=" + folder.path()};
    Outcome outcome =
        run_in_shell(folder, shardsim::shell_command("export", settings) + "\n" + line);
    EXPECT_THAT(contents_of(folder.path("log")), testing::Not(HasSubstr("refused")));
    return outcome;
  }

  ScratchFolder folder;

 private:
  std::filesystem::path library_ =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("libnccl_stand_in.so");
};

TEST_F(OverStandIn, scenarios_give_the_simulators_digest_on_2_and_3_processes) {
  expect_simulators_digests(
      run("shardsim run s.toml --backend nccl --device cuda-emu --world 2,3 --json"),
      {folder.path("s.toml"), "--world", "2,3"}, "nccl-stand-in", "cuda-emu");
  EXPECT_THAT(contents_of(folder.path("log")), HasSubstr("destroyed rank 2"));
  expect_simulators_digests(run(run_uneven_line("--device cuda-emu --steps 2 --json")),
                            {kUnevenScenario, "--steps", "2"}, "nccl-stand-in", "cuda-emu");
}

TEST_F(OverStandIn, training_gives_the_simulators_results) {
  const std::string scenario = write_clicks(folder, clicks_csv(100));
  const Outcome real =
      run("shardsim train clicks.toml --backend nccl --device cuda-emu --set pipeline=sparse_dist "
          "--json");
  ASSERT_EQ(real.status, 0) << real.err;
  EXPECT_EQ(real.json()["epochs"],
            call({"train", scenario, "--device", "cuda-emu", "--json"}).json()["epochs"]);
}

TEST_F(OverStandIn, an_asynchronous_error_on_another_rank_exits_3) {
  const Outcome outcome =
      run("NCCL_STAND_IN_FAULT='error 1 3' shardsim run s.toml --backend nccl --device cuda-emu");
  EXPECT_EQ(outcome.status, 3) << outcome.out;
  EXPECT_THAT(outcome.err, testing::AllOf(HasSubstr("rank 1"), HasSubstr("an injected fault")));
}

TEST_F(OverStandIn, a_rank_that_is_stopped_is_reported_once) {
  write_clicks(folder, clicks_csv(30));
  const Outcome outcome = run(R"bash(
    shardsim train clicks.toml --backend nccl --device cuda-emu --epochs 1000000 --save saved \
      --timeout 3 &
    starter=$!
    for _ in $(seq 1200); do [[ -e saved/manifest.json ]] && break; sleep 0.1; done
    for rank in $(pgrep -P "$(pgrep -P $starter)"); do
      grep -qzx OMPI_COMM_WORLD_RANK=1 /proc/$rank/environ && kill -STOP $rank
    done
    wait $starter)bash");
  EXPECT_EQ(outcome.status, 1);
  const std::string cause = "did not answer within 3 s";
  ASSERT_THAT(outcome.err, HasSubstr("rank 1 " + cause));
  EXPECT_EQ(outcome.err.find(cause), outcome.err.rfind(cause)) << outcome.err;
}

TEST_F(OverStandIn, only_a_stand_in_is_given_an_emulated_gpu) {
  const Outcome absent =
      run("SHARDSIM_NCCL_LIBRARY=./none.so " + run_uneven_line("--device cuda-emu"));
  EXPECT_EQ(absent.status, 3);
  EXPECT_THAT(absent.err, HasSubstr("NCCL cannot be opened"));
  const Outcome other =
      run("SHARDSIM_NCCL_LIBRARY=libm.so.6 " + run_uneven_line("--device cuda-emu"));
  EXPECT_EQ(other.status, 3);
  EXPECT_THAT(other.err, HasSubstr("has no ncclGetVersion"));

  const Outcome real = run("SHARDSIM_NCCL_LIBRARY= " + run_uneven_line("--device cuda-emu"));
  if (real.status == 3) GTEST_SKIP() << real.err;
  EXPECT_EQ(real.status, 2);
  EXPECT_THAT(real.err, HasSubstr("NCCL cannot reach an emulated GPU"));
}

TEST(NcclBackend, flags_that_do_not_go_together_are_refused) {
  const Outcome on_cpu = run_uneven({"--backend", "nccl", "--device", "cpu"});
  EXPECT_EQ(on_cpu.status, 2);
  EXPECT_THAT(on_cpu.err, HasSubstr("NCCL needs --device cuda"));
  const Outcome timed = run_uneven({"--timeout", "5"});
  EXPECT_EQ(timed.status, 2);
  EXPECT_THAT(timed.err, HasSubstr("--timeout is for real processes"));
}

TEST(NcclBackend, without_a_gpu_it_exits_3) {
  const Outcome outcome = run_in_shell({}, "CUDA_VISIBLE_DEVICES= " + run_uneven_line(""));
  EXPECT_EQ(outcome.status, 3);
  EXPECT_THAT(outcome.err,
              testing::AnyOf(HasSubstr("needs a GPU for each rank"), HasSubstr("no MPI")));
}

TEST(NcclBackend, real_gpus_give_the_simulators_digest) {
  const ScratchFolder folder;
  folder.write("s.toml", kEveryCollective);
  const Outcome real = run_in_shell(folder, "shardsim run s.toml --backend nccl --world 2 --json");
  // Exit status 3 is also NCCL's own failure, which must not pass for a lack of GPUs.
  for (const char* lack : {"a GPU for each rank", "this build", "NCCL cannot be opened"}) {
    if (real.status == 3 && real.err.find(lack) != std::string::npos) GTEST_SKIP() << real.err;
  }
  expect_simulators_digests(real, {folder.path("s.toml"), "--world", "2"}, "nccl", "cuda");
}

}  // namespace
}  // namespace shardsim::test
