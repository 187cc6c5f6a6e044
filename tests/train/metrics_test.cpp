#include "shardsim/train/metrics.h"

#include <gtest/gtest.h>

#include <cmath>

#include "shardsim/core/random.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim {
namespace {

struct Scored {
  std::vector<float> logits;
  std::vector<float> labels;
};

// Deals the samples round-robin, and gives the last rank's metrics.
Metrics metrics_of(const Scored& scored, std::int32_t world_size = 1,
                   std::int64_t most_bins = 1 << 16) {
  std::vector<Metrics> by_rank(world_size);
  const sim::RuntimeReport report =
      sim::simulate({.world = {world_size, world_size}}, [&](sim::RankContext& context) {
        const Rank rank = context.communicator().rank();
        MetricsAccumulator accumulator(most_bins);
        for (std::size_t i = rank; i < scored.logits.size(); i += world_size) {
          accumulator.add({&scored.logits[i], 1}, {&scored.labels[i], 1});
        }
        const auto stream = context.device().create_stream("main");
        by_rank[rank] = accumulator.over_all_ranks(*stream, context.communicator());
      });
  EXPECT_FALSE(report.failure) << report.failure->message;
  for (const Metrics& metrics : by_rank) {
    EXPECT_EQ(metrics.auc, by_rank.back().auc);
    EXPECT_EQ(metrics.loss, by_rank.back().loss);
  }
  return by_rank.back();
}

TEST(Metrics, auc_counts_ordered_pairs_and_half_of_the_ties) {
  // The positive at 2 beats all three negatives, the one at 0 beats one and ties one, and the one
  // at -3 beats none: 4.5 of 9 pairs. Adding a positive at 1 adds 2.5 of 3.
  Scored scored{{2, 0, -3, 1, -0.0F, -1}, {1, 1, 1, 0, 0, 0}};
  EXPECT_EQ(metrics_of(scored).auc, 0.5);
  scored.logits.push_back(1);
  scored.labels.push_back(1);
  for (const std::int32_t world_size : {1, 3, 9}) {
    const Metrics metrics = metrics_of(scored, world_size);
    EXPECT_EQ(metrics.auc, 7.0 / 12);
    EXPECT_EQ(metrics.auc_error_bound, 0);
    EXPECT_EQ(metrics.samples, 7);
    EXPECT_EQ(metrics.positives, 4);
  }
}

TEST(Metrics, loss_and_normalised_entropy_have_their_worked_values) {
  // Probabilities 3/4, 1/2, 1/4 and 1/4 give -ln(3/4 × 1/2 × 3/4 × 3/4) / 4 = 0.389048, and one
  // positive in four has an entropy of 0.562335.
  const float odds = std::log(3.0F);
  const Metrics metrics = metrics_of({{odds, 0, -odds, -odds}, {1, 0, 0, 0}}, 2);
  EXPECT_NEAR(metrics.loss.value(), 0.389048, 1e-6);
  EXPECT_NEAR(metrics.normalized_entropy.value(), 0.691844, 1e-6);
  EXPECT_EQ(metrics.auc, 1);
}

TEST(Metrics, the_loss_of_a_huge_logit_is_finite) {
  EXPECT_EQ(log_loss(1e4, 0), 1e4);
  EXPECT_EQ(log_loss(-1e4, 1), 1e4);
  EXPECT_EQ(log_loss(1e4, 1), 0);
}

TEST(Metrics, one_class_or_no_samples_leave_figures_undefined) {
  for (const float label : {0.0F, 1.0F}) {
    const Metrics metrics = metrics_of({{0, 0}, {label, label}}, 2);
    EXPECT_DOUBLE_EQ(metrics.loss.value(), std::log(2.0));
    EXPECT_FALSE(metrics.auc);
    EXPECT_FALSE(metrics.normalized_entropy);
  }
  EXPECT_FALSE(metrics_of({}, 2).loss);
}

TEST(Metrics, too_few_bins_keep_the_auc_within_its_bound_on_every_world) {
  Scored scored;
  for (int i = 0; i < 3000; ++i) {
    const Random random = Random(5).at(i);
    scored.labels.push_back(static_cast<float>(random.at(0).below(2)));
    scored.logits.push_back(static_cast<float>(4 * random.at(1).unit() - 2) + scored.labels.back());
  }
  const double exact = metrics_of(scored).auc.value();
  const Metrics coarse = metrics_of(scored, 1, 128);
  EXPECT_NE(coarse.auc, exact);
  EXPECT_NEAR(coarse.auc.value(), exact, coarse.auc_error_bound);
  EXPECT_LT(coarse.auc_error_bound, 0.02);
  EXPECT_EQ(metrics_of(scored, 5, 128).auc, coarse.auc);
}

}  // namespace
}  // namespace shardsim
