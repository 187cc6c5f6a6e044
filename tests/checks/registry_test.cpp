#include <gmock/gmock.h>

#include <set>

#include "shardsim/checks/runtime_checks.h"
#include "shardsim/verify/run.h"
#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

// A new check that needs something else to happen needs it added here.
constexpr const char* kEveryEventRun = R"(
steps = 8
eval_steps = [2]
batch_size = 6
pipeline = "sparse_dist"
checkpoint = { after_step = 1 }
optimizer = { type = "rowwise_adagrad" }
data = { bag_length = [1, 3] }
[[tables]]
name = "remapped"
num_embeddings = 17
distribution = "uniform"
id_range = 20
embedding_dim = 4
sharding_type = "row_wise"
managed_collision = { kind = "mch", mch_size = 11, eviction_interval = 1 }
[[tables]]
name = "copied"
num_embeddings = 10
embedding_dim = 4
sharding_type = "data_parallel"
[[tables]]
name = "tall"
num_embeddings = 1000000000
embedding_dim = 4
sharding_type = "row_wise"
)";

TEST(CheckRegistry, every_check_is_fed_by_a_run_in_which_everything_happens) {
  const Verdict verdict = run_scenario(parse_scenario(kEveryEventRun)).verdict;
  ASSERT_EQ(verdict.checks.size(), checks::kCheckCount);
  for (const CheckResult& check : verdict.checks) {
    EXPECT_EQ(check.status, CheckStatus::Pass) << check.name << ": " << check.reason;
  }
}

TEST(CheckRegistry, names_are_distinct) {
  EXPECT_EQ(std::set(kCheckNames.begin(), kCheckNames.end()).size(), checks::kCheckCount);
}

TEST(FailureMap, tells_the_librarys_errors_apart_but_not_a_users) {
  const RuntimeFailure shape{.error = std::make_exception_ptr(ShapeError("short"))};
  EXPECT_EQ(checks::finding_of(shape).check, "shape-invariants");
  EXPECT_EQ(checks::finding_of(shape, checks::RankCode::User).check, "rank-error");
  EXPECT_EQ(checks::finding_of({.kind = FailureKind::Deadlock}, checks::RankCode::User).check,
            "no-deadlock");
}

}  // namespace
}  // namespace shardsim::sim
