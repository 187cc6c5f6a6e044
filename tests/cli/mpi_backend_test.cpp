// `--backend mpi`, on real processes.
#include <gmock/gmock.h>

#include "shardsim/comm/mpi_session.h"
#include "shardsim/core/error.h"
#include "tests/cli/shell.h"
#include "tests/train/training_files.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;

class OnProcesses : public testing::Test {
 protected:
  void SetUp() override {
    try {
      require_mpi();
    } catch (const EnvironmentError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static std::string command(const std::string& scenario, std::vector<std::string> flags) {
    flags.insert(flags.begin(),
                 {"run", std::filesystem::absolute(scenario), "--json", "--backend", "mpi"});
    return shardsim::shell_command("shardsim", flags);
  }

  // What a user's own launch on one machine looks like.
  static constexpr const char* kMpirun =
      "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_plm=isolated "
      "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_btl_vader_single_copy_mechanism=none "
      "OMPI_MCA_oob_tcp_if_include=lo PMIX_MCA_ptl_tcp_if_include=lo LSAN_OPTIONS=detect_leaks=0\n"
      "mpirun --oversubscribe --bind-to none -np 3 ";
};

std::vector<std::string> shipped_scenarios() {
  std::vector<std::string> paths = {"../shared/scenarios/criteo-mixed.toml",
                                    "../shared/scenarios/movielens-dlrm.toml"};
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator("fixtures/scenarios", absent)) {
    if (entry.path().extension() == ".toml") paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

class ShippedScenario : public OnProcesses, public testing::WithParamInterface<std::string> {};

TEST_P(ShippedScenario, gives_the_simulators_digest_on_2_3_and_4_processes) {
  if (!std::filesystem::exists(GetParam())) GTEST_SKIP() << GetParam() << " is absent";
  const Outcome simulated = call({"run", GetParam(), "--world", "2,3,4", "--json"});
  ASSERT_EQ(simulated.status, 0) << simulated.err << simulated.out;
  const Outcome real = run_in_shell({}, command(GetParam(), {"--world", "2,3,4"}));
  ASSERT_EQ(real.status, 0) << real.err << real.out;
  const nlohmann::json runs = real.json()["runs"];
  ASSERT_EQ(runs.size(), 3);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    EXPECT_EQ(runs[i]["backend"], "mpi");
    EXPECT_EQ(runs[i]["digest"], simulated.json()["runs"][i]["digest"]);
  }
}

std::string scenario_name(const testing::TestParamInfo<std::string>& info) {
  std::string name = std::filesystem::path(info.param).stem();
  std::ranges::replace(name, '-', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(All, ShippedScenario, testing::ValuesIn(shipped_scenarios()),
                         scenario_name);

TEST_F(OnProcesses, every_pipeline_gives_the_simulators_digest_on_threads) {
  for (const std::string pipeline :
       {"base", "sparse_dist", "prefetch", "semi_sync", "staged", "eval"}) {
    const std::vector<std::string> flags = {"--set", "pipeline=" + pipeline};
    const Outcome real = run_in_shell({}, command(kUnevenScenario, flags));
    ASSERT_EQ(real.status, 0) << real.err << real.out;
    EXPECT_EQ(real.json()["runs"][0]["digest"], run_uneven(flags).json()["runs"][0]["digest"]);
  }
}

TEST_F(OnProcesses, a_gpus_payloads_pass_through_the_host_and_give_the_simulators_digest) {
  const std::string scenario = "fixtures/scenarios/sharding-types.toml";
  const Outcome real =
      run_in_shell({}, command(scenario, {"--world", "3", "--steps", "2", "--device", "cuda-emu"}));
  ASSERT_EQ(real.status, 0) << real.err << real.out;
  const Outcome simulated = call({"run", scenario, "--world", "3", "--steps", "2", "--json"});
  EXPECT_EQ(real.json()["runs"][0]["device"], "cuda-emu");
  EXPECT_EQ(real.json()["runs"][0]["digest"], simulated.json()["runs"][0]["digest"]);
}

TEST_F(OnProcesses, the_checks_catch_an_injected_bug) {
  const Outcome outcome = run_in_shell({}, command(kUnevenScenario, {"--inject", kUnevenBug}));
  EXPECT_EQ(outcome.status, 1) << outcome.err;
  EXPECT_THAT(outcome.json()["runs"][0]["findings"][0]["message"].get<std::string>(),
              testing::AllOf(HasSubstr("3070"), HasSubstr("3068")));
}

TEST_F(OnProcesses, under_the_users_own_mpirun_the_world_is_the_job) {
  const Outcome outcome = run_in_shell({}, kMpirun + command(kUnevenScenario, {}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.json()["runs"][0]["world_size"], 3);

  const Outcome too_large = run_in_shell({}, kMpirun + command(kUnevenScenario, {"--world", "4"}));
  EXPECT_EQ(too_large.status, 2);
  EXPECT_THAT(too_large.json().dump(), HasSubstr("3 processes"));
}

TEST_F(OnProcesses, a_job_that_cannot_start_is_no_failed_check) {
  const Outcome outcome =
      run_in_shell({}, "OMPI_MCA_pml=absent " + command(kUnevenScenario, {"--world", "2"}));
  EXPECT_EQ(outcome.status, 3) << outcome.err;
  EXPECT_THAT(outcome.json().dump(), HasSubstr("could not start"));
}

// An mpirun that runs the real one and then, like it after a rank died while connecting, never
// ends.
TEST_F(OnProcesses, an_mpirun_that_hangs_after_a_failed_start_is_ended) {
  const ScratchFolder folder;
  folder.write("mpirun", "#!/bin/sh\ntrap '' TERM\n\"$REAL\" \"$@\"\nexec sleep 900\n");
  const Outcome outcome = run_in_shell(
      folder, "chmod +x mpirun; REAL=$(command -v mpirun) PATH=$PWD:$PATH OMPI_MCA_pml=absent " +
                  command(kUnevenScenario, {"--world", "1"}));
  EXPECT_EQ(outcome.status, 3) << outcome.err;
  EXPECT_THAT(outcome.json().dump(), HasSubstr("could not start"));
}

TEST_F(OnProcesses, training_saving_and_loading_give_the_simulators_results) {
  const ScratchFolder folder;
  const std::string scenario = write_clicks(folder, clicks_csv(300));
  const Outcome real = run_in_shell(folder, R"(
    train() { shardsim train clicks.toml --backend mpi --set pipeline=sparse_dist --json "$@"; }
    train --save saved >first.json && train --load saved)");
  ASSERT_EQ(real.status, 0) << real.err;
  EXPECT_EQ(real.json()["backend"], "mpi");
  EXPECT_EQ(real.json()["epochs"][0],
            call({"train", scenario, "--epochs", "2", "--json"}).json()["epochs"][1]);
}

// Starts a job that saves after each of countless epochs, and waits until it is under way.
constexpr const char* kStartLongJob = R"bash(
  shardsim train clicks.toml --backend mpi --epochs 1000000 --save saved --json &
  starter=$!
  for _ in $(seq 1200); do [[ -e saved/manifest.json ]] && break; sleep 0.1; done
  launcher=$(pgrep -P $starter)
  ranks=($(pgrep -P $launcher))
  ((${#ranks[@]} == 3)) || { kill $starter; exit 9; }
)bash";

TEST_F(OnProcesses, killing_the_command_ends_its_job) {
  const ScratchFolder folder;
  write_clicks(folder, clicks_csv(300));
  const Outcome outcome = run_in_shell(folder, std::string(kStartLongJob) + R"(
    kill -9 $starter
    for _ in $(seq 600); do [[ -e /proc/${ranks[0]}/exe ]] || exit 0; sleep 0.1; done
    kill $launcher; exit 1)");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(OnProcesses, losing_the_rank_that_speaks_still_gives_one_document) {
  const ScratchFolder folder;
  write_clicks(folder, clicks_csv(300));
  const Outcome outcome = run_in_shell(folder, std::string(kStartLongJob) + R"(
    for rank in "${ranks[@]}"; do
      grep -qzx OMPI_COMM_WORLD_RANK=0 /proc/$rank/environ && kill -9 $rank
    done
    wait $starter)");
  EXPECT_EQ(outcome.status, 1) << outcome.err;
  EXPECT_EQ(outcome.json()["error"]["kind"], "rank_lost");
}

TEST_F(OnProcesses, bad_input_on_another_rank_exits_2) {
  const ScratchFolder folder;
  const std::string scenario = folder.write("s.toml", R"(
    batch_size = 1
    pipeline = "sparse_dist"
    data.path = "ids.csv"
    tables = [{ name = "t", num_embeddings = 4, embedding_dim = 2, bounds_check = "error" }])");
  folder.write("ids.csv", "t\n1\n2\n3\n9\n");
  const Outcome outcome = run_in_shell(folder, command(scenario, {}));
  EXPECT_EQ(outcome.status, 2) << outcome.out;
  EXPECT_THAT(outcome.err, HasSubstr("id 9"));
}

}  // namespace
}  // namespace shardsim::test
