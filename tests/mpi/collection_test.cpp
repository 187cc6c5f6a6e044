// EmbeddingCollection on a program's own communicators.
#ifdef SHARDSIM_TESTS_HAVE_MPI

#include "shardsim/mpi.h"
#include "tests/api/api_support.h"
#include "tests/mpi/job_harness.h"

namespace shardsim::test {
namespace {

constexpr MpiOptions kHalfAMinute{.timeout = std::chrono::seconds(30)};

void on_own_mpi(std::int32_t rank_count, const std::function<void(int)>& program) {
  expect_clean(run_job(rank_count, [&] {
    MPI_Init(nullptr, nullptr);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    program(rank);
    MPI_Finalize();
  }));
}

TEST(OwnCommunicator, two_halves_of_a_job_train_apart_and_go_on_after_bad_input) {
  on_own_mpi(4, [](int rank) {
    EXPECT_THAT([] { return attach_mpi(MPI_COMM_NULL); }, is_refused_with("MPI_COMM_NULL"));
    MPI_Comm half = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    MPI_Comm between = MPI_COMM_NULL;
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 3 - rank % 2, 0, &between);
    EXPECT_THAT([&] { return attach_mpi(between); }, is_refused_with("intercommunicator"));

    const auto session = attach_mpi(half, kHalfAMinute);
    EmbeddingCollection tables({.tables = {seven_by_eight()}}, session->world());
    EXPECT_THAT([&] { tables.load_weights("t", kMatrices + (rank < 2 ? "absent" : "f4.npy")); },
                is_refused_with("absent: rank 1 cannot start"));
    tables.load_weights("t", kMatrices + "f4.npy");
    if (rank == 0) {
      EXPECT_THAT([&] { return tables.forward(each_row(8)); }, is_refused_with("id 7"));
    }
    const float rate = rank % 2 == 0 ? 1 : 4;
    tables.set_learning_rate(rate);
    train_each_row(tables);
    EXPECT_EQ(rows_of(tables), written_matrix_less(rate));
  });
}

TEST(OwnCommunicator, a_bad_batch_that_ends_one_rank_ends_the_others) {
  on_own_mpi(3, [](int rank) {
    const auto train = [rank] {
      const auto session = attach_mpi(MPI_COMM_WORLD, kHalfAMinute);
      EmbeddingCollection tables({.tables = {seven_by_eight()}}, session->world());
      return tables.forward(each_row(rank == 1 ? 8 : 7));
    };
    if (rank == 1) {
      EXPECT_THAT(train, is_refused_with("id 7"));
    } else {
      EXPECT_THAT(train, testing::ThrowsMessage<RankLostError>(testing::HasSubstr("rank 1")));
    }
  });
}

}  // namespace
}  // namespace shardsim::test

#endif
