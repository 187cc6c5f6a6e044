// DLRM's dense layers on a GPU against the CPU's, which finite differences judge.

#include <gmock/gmock.h>

#include <cmath>

#include "shardsim/core/random.h"
#include "shardsim/train/dense_math.h"
#include "shardsim/train/dlrm.h"
#include "tests/gpu/gpu_test.h"

namespace shardsim {
namespace {

using GpuDenseLayers = GpuTest;

struct DenseCase {
  DlrmType type;
  DenseOptimizerType optimizer;
  std::vector<std::int64_t> widths;
  std::int64_t dense_count;
};

using Tensors = std::vector<std::vector<double>>;

constexpr std::int64_t kMostSamples = 300;

// Each step's logits, loss and gradient of the embeddings, and then the parameters and their state.
// The batches grow, shrink and are empty, since the device keeps its matrices between steps.
Tensors train_dense_on(Device& device, const Parts& parts, const DenseCase& test) {
  EmbeddingsConfig embeddings;
  std::int64_t width = 0;
  for (const std::int64_t own : test.widths) {
    embeddings.tables.push_back({"t" + std::to_string(width), 10, own});
    width += own;
  }
  const auto stream = device.create_stream("main");
  const auto world = make_single_rank_communicator();
  Dlrm model({.type = test.type,
              .dense_arch_layer_sizes = {6, 3},
              .over_arch_layer_sizes = {7, 5, 1},
              .dcn_num_layers = 2,
              .dcn_low_rank_dim = 2,
              .optimizer = test.optimizer,
              .learning_rate = 0.125F},
             embeddings, test.dense_count, *world, *stream, parts);
  Tensors results;
  const auto keep = [&](const auto& tensor) {
    const auto values = download(*stream, tensor);
    results.emplace_back(values.begin(), values.end());
  };
  for (const std::int64_t samples : std::vector<std::int64_t>{5, 0, kMostSamples, 1}) {
    const auto drawn = [&](std::int64_t count, std::int64_t levels, float scale) {
      std::vector<float> values(samples * count);
      for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] = scale * static_cast<float>(Random(samples).at(levels).at(i).below(levels));
      }
      return upload(*stream, values, "inputs");
    };
    const DeviceBatch batch{.features = KeyedJaggedTensor::on_host({.stride = samples}),
                            .dense = drawn(test.dense_count, 100, 0.03F),
                            .labels = drawn(1, 2, 1)};
    const Embeddings pooled{drawn(width, 200, -0.007F)};
    model.forward(*stream, batch, pooled);
    keep(model.predictions().logits);
    keep(model.predictions().totals);
    keep(model.backward(*stream, batch, pooled));
  }
  for (const ModelTensor& tensor : model.parameters()) keep(tensor.values);
  for (const ModelTensor& tensor : model.optimizer_state()) keep(tensor.values);
  return results;
}

// Small whole numbers, whose sums are exact in any order and precision.
std::vector<double> products_on(Device& device, const std::shared_ptr<dense::Math>& math) {
  constexpr std::int64_t kRows = 37;
  const auto stream = device.create_stream("main");
  std::vector<float> values(kRows * 12);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(Random(1).at(i).below(33) - 16);
  }
  const Tensor<float> inputs = upload(*stream, values, "inputs");
  const Tensor<float> sums = upload(*stream, values, "sums");
  const Tensor<float> dots(*stream, kRows * 3, "dots");
  const Tensor<double> wide = upload(*stream, std::vector<double>(144, 0.5), "wide sums");
  const auto run = [=] {
    const dense::Matrix input{inputs.span().data(), kRows, 12};
    const dense::Matrix sum{sums.span().data(), kRows, 12};
    const dense::Matrix dot{dots.span().data(), kRows, 3};
    const MatrixView square{input.values, 12, 12};
    math->add_product(input.view(), square, sum);
    math->add_product(input.view(), square.transposed(), sum);
    math->add_product(input.view().transposed(), sum.view(), wide.span());
    math->add_rows(input, wide.span().first(12));
    math->dot_products(input, 4, dot);
    math->dot_products_backward(input, 4, dot, sum);
  };
  math->enqueue(*stream, {.label = "products",
                          .reads = {inputs.region()},
                          .writes = {sums.region(), dots.region(), wide.region()},
                          .run = run});
  std::vector<double> results = download(*stream, wide);
  for (const float value : download(*stream, sums)) results.push_back(value);
  for (const float value : download(*stream, dots)) results.push_back(value);
  return results;
}

TEST_P(GpuDenseLayers, exact_products_are_the_cpus) {
  EXPECT_EQ(products_on(device(), parts().make_dense_math()),
            products_on(*make_cpu_device(), dense::make_cpu_math()));
}

// The CPU rounds a sum once, and a GPU at each of its n terms, which errs by up to n·2^-24 of their
// size. The longest sums are over the samples, and a tensor's largest value stands for that size.
TEST_P(GpuDenseLayers, train_as_on_the_cpu) {
  using enum DenseOptimizerType;
  for (const DenseCase& test : std::vector<DenseCase>{{DlrmType::Dlrm, Adagrad, {3, 3, 3, 3}, 4},
                                                      {DlrmType::Dlrm, Sgd, {3}, 0},
                                                      {DlrmType::DlrmV2, Sgd, {2, 5}, 4},
                                                      {DlrmType::DlrmV2, Adagrad, {2, 5}, 0}}) {
    const Tensors expected = train_dense_on(*make_cpu_device(), {}, test);
    const Tensors actual = train_dense_on(device(), parts(), test);
    ASSERT_EQ(actual.size(), expected.size());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      double largest = 0;
      for (const double value : expected[i]) largest = std::max(largest, std::abs(value));
      const auto is_near = testing::DoubleNear(largest * kMostSamples * 0x1p-24);
      ASSERT_THAT(actual[i], testing::Pointwise(is_near, expected[i])) << i;
    }
  }
}

SHARDSIM_ON_GPUS(GpuDenseLayers);

}  // namespace
}  // namespace shardsim
