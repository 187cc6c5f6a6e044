#include "tools/train/training.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>

#include "shardsim/device/cpu_device.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/train/dlrm.h"
#include "tests/train/training_files.h"
#include "tools/train/training_job.h"

namespace shardsim::sim {
namespace {

using Overrides = std::vector<std::string>;

TrainingJob job_of(const std::string& path, const Overrides& overrides = {}) {
  return make_training_job(load_scenario(path, overrides));
}

EpochResult first_epoch_of(const std::string& path, const Overrides& overrides = {}) {
  return run_training(job_of(path, overrides)).epochs.at(0);
}

double largest_gap(const std::vector<double>& a, const std::vector<double>& b) {
  EXPECT_EQ(a.size(), b.size());
  double gap = 0;
  for (std::size_t i = 0; i < a.size(); ++i) gap = std::max(gap, std::abs(a[i] - b.at(i)));
  return gap;
}

// Worlds add the same terms in different orders. If every step moved a loss below 1 by one more
// fp32 rounding, all in one direction, the curves would part by this much.
double rounding_over(const std::vector<double>& steps) {
  return static_cast<double>(steps.size()) * 0x1p-24;
}

class Training : public testing::Test {
 protected:
  test::ScratchFolder folder_;
  std::string path_ = test::write_clicks(folder_, test::clicks_csv(1000));
};

TEST_F(Training, both_models_learn_an_interaction) {
  for (const char* type : {"model.type=dlrm", "model.type=dlrm_v2"}) {
    const TrainingResult result = run_training(job_of(path_, {type}), {.epochs = 3});
    ASSERT_EQ(result.epochs.size(), 3);
    const EpochResult& last = result.epochs.back();
    EXPECT_EQ(last.samples + last.evaluation.samples, 1000);
    EXPECT_LT(last.train_loss.value(), result.epochs.front().train_loss.value() / 2) << type;
    EXPECT_GT(last.evaluation.auc.value(), 0.99) << type;
  }
}

TEST_F(Training, pipelines_and_schedules_do_not_change_a_bit) {
  const TrainingResult plain = run_training(job_of(path_), {.epochs = 2});
  std::uint64_t schedule_seed = 0;
  for (const std::string pipeline : {"base", "sparse_dist", "prefetch", "staged"}) {
    const TrainingResult result =
        run_training(job_of(path_, {"pipeline=" + pipeline}), {.epochs = 2}, ++schedule_seed);
    EXPECT_EQ(result.epochs.at(1).step_losses, plain.epochs.at(1).step_losses) << pipeline;
    EXPECT_EQ(result.epochs.at(1).evaluation.loss, plain.epochs.at(1).evaluation.loss) << pipeline;
  }
  const TrainingResult stale = run_training(job_of(path_, {"pipeline=semi_sync"}), {.epochs = 3});
  EXPECT_NE(stale.epochs.at(1).step_losses, plain.epochs.at(1).step_losses);
  EXPECT_GT(stale.epochs.at(2).evaluation.auc.value(), 0.99);
}

TEST_F(Training, uneven_and_empty_batches_give_the_curve_of_one_rank) {
  const EpochResult one = first_epoch_of(path_, {"world_size=1", "batch_size=48"});
  const EpochResult four = first_epoch_of(path_, {"world_size=4", "batch_size=[0, 30, 1, 17]"});
  EXPECT_LT(largest_gap(one.step_losses, four.step_losses), rounding_over(one.step_losses));
  EXPECT_EQ(one.evaluation.positives, four.evaluation.positives);
}

TEST_F(Training, ranks_that_read_the_file_themselves_all_return_the_same_result) {
  const TrainingJob job = job_of(path_, {"pipeline=sparse_dist"});
  const EpochResult shared = run_training(job).epochs.at(0);
  const RuntimeReport report = simulate({.world = {3, 3}}, [&](RankContext& context) {
    const Rank rank = context.communicator().rank();
    TrainingFeed feed(job, {rank, rank + 1});
    const EpochResult own =
        train_rank(job, {}, context.communicator(), context.device(), feed).epochs.at(0);
    EXPECT_EQ(own.step_losses, shared.step_losses);
    EXPECT_EQ(own.evaluation.auc, shared.evaluation.auc);
    EXPECT_EQ(own.unique_ids_per_rank, shared.unique_ids_per_rank);
  });
  EXPECT_EQ(report.finished_ranks, 3);
}

TEST_F(Training, streams_on_threads_give_the_simulators_result) {
  const TrainingJob job = job_of(path_, {"world_size=1", "pipeline=sparse_dist"});
  TrainingFeed feed(job, {0, 1});
  const auto device = make_cpu_device(CpuStreams::Threaded);
  const TrainingResult result =
      train_rank(job, {}, *make_single_rank_communicator(), *device, feed);
  EXPECT_EQ(result.epochs.at(0).step_losses, run_training(job).epochs.at(0).step_losses);
}

TEST_F(Training, each_rank_counts_the_distinct_ids_that_it_received) {
  // Each rank has four of the twelve users, and rank 0 all ten items too.
  const TrainingResult result = run_training(job_of(path_), {.epochs = 2});
  EXPECT_THAT(result.epochs.at(1).unique_ids_per_rank, testing::ElementsAre(14, 4, 4));
  // Two column blocks on one rank get the same ids.
  const Overrides blocks = {"tables.item.sharding_type=column_wise", "tables.item.min_partition=4",
                            "tables.item.ranks=[1, 1]"};
  EXPECT_THAT(first_epoch_of(path_, blocks).unique_ids_per_rank, testing::ElementsAre(4, 14, 4));
}

TEST_F(Training, hooks_can_move_the_start_and_overwrite_the_model) {
  std::vector<std::int64_t> next_epochs;
  const TrainingOptions options{
      .epochs = 2,
      .before_training =
          [](const ModelAtRest& model) {
            model.next = {.epoch = 4, .step = 100};
            for (const ModelTensor& tensor : model.dense.parameters()) {
              model.stream.enqueue(
                  {.writes = {tensor.values.region()},
                   .run = [values = tensor.values.span()] { std::ranges::fill(values, 0.0F); }});
            }
          },
      .after_epoch =
          [&](const ModelAtRest& model, const EpochResult& /*epoch*/) {
            EXPECT_GT(model.next.step, 100);
            next_epochs.push_back(model.next.epoch);
          }};
  const TrainingResult result = run_training(job_of(path_, {"world_size=1"}), options);
  EXPECT_EQ(result.epochs.at(0).epoch, 4);
  EXPECT_NEAR(result.epochs.at(0).step_losses.at(0), std::log(2.0), 1e-12);
  EXPECT_THAT(next_epochs, testing::ElementsAre(5, 6));
}

TEST_F(Training, weights_are_real_and_storage_flat_whatever_the_arithmetic) {
  const TrainingJob job = job_of(path_, {"arithmetic=exact"});
  EXPECT_FALSE(job.embeddings.dyadic_weights);
  EXPECT_GT(job.embeddings.flat_shard_limit_bytes, 100 << 20);
  EXPECT_EQ(job_of(path_, {"flat_shard_limit_bytes=64"}).embeddings.flat_shard_limit_bytes, 64);
}

// A file whose user ids are its sample numbers.
class TrainingOrder : public testing::Test {
 protected:
  static constexpr int kSampleCount = 2000;

  TrainingOrder() {
    std::string csv = "user,item,label\n";
    for (int i = 0; i < kSampleCount; ++i) csv += std::to_string(i) + ",,1\n";
    path_ = test::write_clicks(folder_, csv);
  }

  std::vector<std::int64_t> order_of(DataPass pass, const Overrides& overrides = {}) {
    const TrainingJob job = job_of(path_, overrides);
    TrainingFeed feed(job, {0, job.scenario.world_size});
    std::vector<std::int64_t> order;
    Rank rank = 0;
    while (const std::optional<Batch> batch = feed.next(rank, pass)) {
      EXPECT_EQ(batch->training, pass.training);
      order.insert(order.end(), batch->features.values.begin(), batch->features.values.end());
      rank = (rank + 1) % job.scenario.world_size;
    }
    return order;
  }

  test::ScratchFolder folder_;
  std::string path_;
};

TEST_F(TrainingOrder, each_sample_is_trained_on_or_held_out_once_whatever_the_buffer) {
  std::vector<std::int64_t> all(kSampleCount);
  std::iota(all.begin(), all.end(), 0);
  const std::vector<std::int64_t> held_out = order_of({1, false}, {"model=false"});
  // A tenth, within four standard deviations.
  EXPECT_NEAR(held_out.size(), 200, 54);
  for (const std::string buffer : {"1", "50", "5000"}) {
    std::vector<std::int64_t> seen =
        order_of({2, true}, {"model.holdout=0.1", "model.shuffle_buffer=" + buffer});
    EXPECT_EQ(std::ranges::is_sorted(seen), buffer == "1");
    seen.insert(seen.end(), held_out.begin(), held_out.end());
    std::ranges::sort(seen);
    EXPECT_EQ(seen, all) << buffer;
  }
}

TEST_F(TrainingOrder, the_order_follows_the_seed_and_the_epoch_but_not_the_world) {
  const std::vector<std::int64_t> order = order_of({1, true});
  EXPECT_EQ(order_of({1, true}, {"world_size=5", "batch_size=[7, 0]"}), order);
  EXPECT_NE(order_of({2, true}), order);
  EXPECT_NE(order_of({1, false}, {"seed=2"}), order_of({1, false}));
}

class TrainingOnRealData : public testing::Test {
 protected:
  static constexpr const char* kMovieLens = "../shared/scenarios/movielens-dlrm.toml";
  static constexpr const char* kCriteo = "../shared/scenarios/criteo-mixed.toml";

  void SetUp() override {
    if (!std::filesystem::exists("../shared/data")) GTEST_SKIP() << "../shared/data is absent";
  }
};

TEST_F(TrainingOnRealData, movielens_passes_its_auc_in_one_epoch) {
  const EpochResult epoch = first_epoch_of(kMovieLens);
  EXPECT_EQ(epoch.samples + epoch.evaluation.samples, 100'836);
  EXPECT_GT(epoch.evaluation.auc.value(), 0.77);
}

TEST_F(TrainingOnRealData, one_rank_and_four_give_the_same_curve) {
  const EpochResult one = first_epoch_of(kMovieLens, {"world_size=1", "batch_size=256"});
  const EpochResult four = first_epoch_of(kMovieLens, {"world_size=4", "batch_size=64"});
  EXPECT_LT(largest_gap(one.step_losses, four.step_losses), rounding_over(one.step_losses));
  EXPECT_NEAR(one.evaluation.loss.value(), four.evaluation.loss.value(),
              rounding_over(one.step_losses));
}

TEST_F(TrainingOnRealData, criteo_learns_with_both_models) {
  for (const char* type : {"model.type=dlrm", "model.type=dlrm_v2"}) {
    const Metrics metrics = first_epoch_of(kCriteo, {type}).evaluation;
    // Chance gives 0.5, with a standard deviation of 0.02 on a thousand samples.
    EXPECT_GT(metrics.auc.value(), 0.65) << type;
    EXPECT_LT(metrics.normalized_entropy.value(), 1) << type;
  }
}

}  // namespace
}  // namespace shardsim::sim
