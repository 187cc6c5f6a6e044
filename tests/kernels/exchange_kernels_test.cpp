// The kernels that move ids and vectors. Whole steps are held to the oracle in tests/runner.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/core/half.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/kernels/exchange_kernel.h"
#include "shardsim/kernels/route_kernel.h"

namespace shardsim {
namespace {

class MovingKernels : public testing::Test {
 protected:
  Tensor<float> floats(const std::vector<float>& values) {
    return upload(*stream_, values, "floats");
  }
  Tensor<std::int64_t> integers(const std::vector<std::int64_t>& values) {
    return upload(*stream_, values, "integers");
  }

  std::unique_ptr<Stream> stream_ = make_cpu_device()->create_stream("main");
  std::shared_ptr<const ExchangeKernel> exchange_ = make_cpu_exchange_kernel();
  std::shared_ptr<const RouteKernel> route_ = make_cpu_route_kernel();
};

TEST_F(MovingKernels, a_move_clamps_and_adds_through_an_index) {
  const Tensor<float> sums = floats({10, 20});
  exchange_->move_vectors(*stream_, floats({1, -9, 2}), sums,
                          {{.count = 3,
                            .width = 1,
                            .from = {0, 1},
                            .to = {0, 1, integers({1, 0, 1})},
                            .add = true,
                            .clamp = 4}});
  EXPECT_THAT(download(*stream_, sums), testing::ElementsAre(6, 23));
}

TEST_F(MovingKernels, a_vector_outside_its_tensor_is_an_error) {
  const VectorMove move{.count = 1, .width = 2, .from = {0, 1, integers({1})}};
  EXPECT_THROW(exchange_->move_vectors(*stream_, floats({1, 2}), floats({0, 0}), {move}),
               ShapeError);
}

TEST_F(MovingKernels, narrowing_clamps_to_the_finite_range_after_scaling) {
  const Codec codec{Precision::Fp16, 4};
  const Tensor<float> values = floats({1e6F, -20000, 1.0009F});
  const Tensor<std::uint16_t> halves(*stream_, values.size(), "halves");
  exchange_->narrow(*stream_, codec, values, halves);
  exchange_->widen(*stream_, codec, halves, values);
  EXPECT_THAT(download(*stream_, values),
              testing::ElementsAre(kMaxFp16 / 4, -kMaxFp16 / 4, 1 + 0x1p-10F));
}

TEST_F(MovingKernels, empty_bags_are_skipped_only_where_asked_and_counted) {
  const Tensor<std::int64_t> offsets = integers({0, 0, 2, 2, 3, 3});
  EXPECT_THAT(download(*stream_, route_->without_empty_bags(*stream_, offsets, {{2, 5}}, 3)),
              testing::ElementsAre(0, 0, 2, 3));
  EXPECT_THROW(static_cast<void>(route_->without_empty_bags(*stream_, offsets, {{2, 5}}, 2)),
               ShapeError);
}

}  // namespace
}  // namespace shardsim
