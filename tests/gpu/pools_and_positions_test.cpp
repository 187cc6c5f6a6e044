#include <gmock/gmock.h>

#include <map>

#include "shardsim/core/random.h"
#include "shardsim/embedding/pool_shard.h"
#include "tests/gpu/gpu_test.h"

namespace shardsim {
namespace {

using GpuPools = GpuTest;
using GpuPositions = GpuTest;
using PoolRowList = std::vector<std::int64_t>;

constexpr std::int64_t kPoolRowCount = std::int64_t{1} << 40;

// More and more rows are in play, so the pool grows while it holds values.
PoolRowList draw_pool_rows(Random random, std::int64_t step) {
  PoolRowList rows(step == 2 ? 0 : random.below(90));
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = random.at(i).below(4 << step) << 29;
  return rows;
}

template <typename T>
void expect_last_writes(Stream& stream, const PoolKernel& kernel, std::int64_t width) {
  const PoolShard<T> pool(stream, kernel, kPoolRowCount, width);
  std::map<std::int64_t, T> first_values;
  T next = 1;
  for (std::int64_t step = 0; step < 7; ++step) {
    const PoolRowList wanted = draw_pool_rows(Random(width).at(step).at(0), step);
    std::vector<T> expected;
    for (const std::int64_t row : wanted) {
      for (std::int64_t column = 0; column < width; ++column) {
        expected.push_back(first_values.contains(row) ? first_values[row] + static_cast<T>(column)
                                                      : 0);
      }
    }
    ASSERT_EQ(download(stream, pool.lookup(stream, upload(stream, wanted, "rows"))), expected);

    const PoolRowList written = draw_pool_rows(Random(width).at(step).at(1), step);
    // The first element puts the others off a pack's alignment, every other step.
    std::vector<T> values(step % 2);
    for (const std::int64_t row : written) {
      first_values[row] = next;
      for (std::int64_t column = 0; column < width; ++column) values.push_back(next++);
    }
    pool.update(stream, upload(stream, written, "rows"),
                upload(stream, values, "values").slice({step % 2, count_of(values)}));
  }
}

TEST_P(GpuPools, a_row_reads_as_its_last_write_or_as_zeros) {
  const auto stream = device().create_stream("main");
  for (const std::int64_t width : {1, 3, 4, 35, 132}) {
    SCOPED_TRACE(width);
    expect_last_writes<float>(*stream, *parts().pool_kernel, width);
  }
  expect_last_writes<std::int64_t>(*stream, *parts().pool_kernel, 6);
}

TEST_P(GpuPools, a_row_outside_the_shard_is_refused) {
  for (const bool updates : {false, true}) {
    const auto stream = device().create_stream("main");
    const PoolShard<float> pool(*stream, *parts().pool_kernel, 5, 1);
    const auto rows = upload(*stream, PoolRowList{4, updates ? 5 : -1}, "rows");
    const auto values = upload(*stream, std::vector{1.0F, 2.0F}, "values");
    const auto use = [&] {
      if (updates) pool.update(*stream, rows, values);
      static_cast<void>(download(*stream, pool.lookup(*stream, rows.slice({0, updates ? 1 : 2}))));
    };
    EXPECT_THROW(use(), ShapeError);
  }
}

TEST_P(GpuPools, rows_are_picked_in_any_order_but_only_from_within) {
  const auto stream = device().create_stream("main");
  const auto from = upload(*stream, std::vector<float>{1, 2, 3, 4, 5, 6}, "values");
  const Tensor<float> to(*stream, 6, "picked");
  const auto picked = [&](PoolRowList picks) {
    parts().pool_kernel->pick_rows(*stream, from.region(), to.region(), 8, std::move(picks));
    return download(*stream, to);
  };
  EXPECT_THAT(picked({2, 0, 2}), testing::ElementsAre(5, 6, 1, 2, 5, 6));
  EXPECT_THROW(picked({0, 3, 1}), ShapeError);
}

// The ids' weights, the sums of gradients and the updated weights, end to end. Gradients are small
// integers, so their sums are exact in any order.
std::vector<float> position_step_on(Device& device, const PositionKernel& kernel) {
  const std::vector<PositionedIds> runs{
      {{0, 700}, {0, 3}}, {{700, 700}, {3, 43}}, {{710, 800}, {3, 43}}, {{800, 1000}, {0, 3}}};
  std::vector<float> positions(1000, 99);
  std::vector<float> gradients(1000);
  for (const PositionedIds& run : runs) {
    for (std::int64_t id = run.ids.begin; id < run.ids.end; ++id) {
      positions[id] = static_cast<float>(Random(id).below(run.weights.size()));
      gradients[id] = static_cast<float>(Random(id).at(0).below(17) - 5);
    }
  }
  std::vector<float> weights(45);
  for (std::size_t i = 0; i < weights.size(); ++i)
    weights[i] = static_cast<float>(Random(i).unit());

  const auto stream = device.create_stream("main");
  const auto places = upload(*stream, positions, "positions");
  const auto values = upload(*stream, weights, "weights");
  const auto id_weights = places.to(*stream);
  const auto sums = upload(*stream, std::vector<float>(weights.size(), 2), "sums");
  kernel.weigh(*stream, runs, places, values, id_weights);
  kernel.accumulate(*stream, runs, places, upload(*stream, gradients, "gradients"), sums);
  kernel.accumulate(*stream, {}, places, places, sums);
  kernel.update(*stream, {{{0, 3}, 0.1F}, {{3, 3}, 9}, {{3, 43}, 0.3F}}, sums, 3, values);
  std::vector<float> all;
  for (const auto* tensor : {&id_weights, &sums, &values}) {
    for (const float value : download(*stream, *tensor)) all.push_back(value);
  }
  return all;
}

TEST_P(GpuPositions, are_weighed_summed_and_trained_as_on_the_cpu) {
  EXPECT_EQ(position_step_on(device(), *parts().position_kernel),
            position_step_on(*make_cpu_device(), *make_cpu_position_kernel()));
}

TEST_P(GpuPositions, one_without_a_weight_is_refused) {
  for (const auto call : {&PositionKernel::weigh, &PositionKernel::accumulate}) {
    const auto stream = device().create_stream("main");
    const auto positions = upload(*stream, std::vector{0.0F, 2.0F}, "positions");
    const auto result = positions.to(*stream);
    (*parts().position_kernel.*call)(*stream, {{{0, 2}, {0, 2}}}, positions, positions, result);
    EXPECT_THROW(stream->synchronize(), InvariantError);
  }
}

SHARDSIM_ON_GPUS(GpuPools);
SHARDSIM_ON_GPUS(GpuPositions);

}  // namespace
}  // namespace shardsim
