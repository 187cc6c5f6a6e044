// A pooling kernel of one's own, through every check.
#include <shardsim/gtest.h>

#include <iostream>

using namespace shardsim;

namespace {

// Two running sums, which hide the latency of an addition and change the order of the terms.
struct TwoSums : BagKernel {
  void pool(const Bags& bags, std::span<const float> table, std::span<float> out) const override {
    for (std::int64_t bag = 0; bag < bags.count; ++bag) {
      for (std::int64_t column = 0; column < bags.width; ++column) {
        float sums[2] = {0, 0};
        for (std::int64_t id = bags.offsets[bag]; id < bags.offsets[bag + 1]; ++id) {
          const float weight = bags.weights.empty() ? 1 : bags.weights[id];
          sums[id % 2] += weight * table[bags.rows[id] * bags.width + column];
        }
        out[bag * bags.width + column] = sums[0] + sums[1];
      }
    }
  }
};

TEST(TwoSums, passes_on_generated_scenarios) {
  const sim::UnderTest kernel{.parts = {.kernel = std::make_shared<TwoSums>()}};
  EXPECT_TRUE(sim::passes(sim::check_generated(kernel, {.count = 50})));
}

// It forgets that ids have weights in the backward pass too.
struct UnweightedBackward : BagKernel {
  void add_gradients(const Bags& bags, std::span<const float> output_gradients,
                     std::span<float> table_gradients) const override {
    const Bags unweighted{bags.count, bags.width, bags.offsets, bags.rows, {}};
    BagKernel::add_gradients(unweighted, output_gradients, table_gradients);
  }
};

TEST(UnweightedBackward, is_caught_on_a_weighted_table) {
  const sim::Outcome outcome = sim::check_scenario_text(
      R"(tables = [{ name = "item", num_embeddings = 9, embedding_dim = 4, weighted = true }])",
      {.parts = {.kernel = std::make_shared<UnweightedBackward>()}});
  EXPECT_TRUE(sim::fails(outcome, "reference-update"));
  std::cout << outcome.message << '\n';
}

}  // namespace
