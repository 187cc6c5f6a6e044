// DLRM's dense layers on a GPU against the CPU's, which finite differences judge.

#include <cmath>

#include "shardsim/core/random.h"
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

// Each step's logits, loss and gradient of the embeddings, and then the parameters and their state.
// The batches grow, shrink and are empty, since the device keeps its matrices between steps.
std::vector<double> train_dense_on(Device& device, const Parts& parts, const DenseCase& test) {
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
  std::vector<double> results;
  const auto keep = [&](const auto& tensor) {
    for (const auto value : download(*stream, tensor)) results.push_back(value);
  };
  for (const std::int64_t samples : {5, 0, 300, 1}) {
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

// Both devices sum in double precision and round once, so a float differs only where the order of a
// sum, or the last bit of an exponential, carries it across a rounding boundary. That is one value
// in 2^29 or so, and the bound is one such rounding.
TEST_P(GpuDenseLayers, train_as_on_the_cpu) {
  using enum DenseOptimizerType;
  for (const DenseCase& test : std::vector<DenseCase>{{DlrmType::Dlrm, Adagrad, {3, 3, 3, 3}, 4},
                                                      {DlrmType::Dlrm, Sgd, {3}, 0},
                                                      {DlrmType::DlrmV2, Sgd, {2, 5}, 4},
                                                      {DlrmType::DlrmV2, Adagrad, {2, 5}, 0}}) {
    const std::vector<double> expected = train_dense_on(*make_cpu_device(), {}, test);
    const std::vector<double> actual = train_dense_on(device(), parts(), test);
    ASSERT_EQ(actual.size(), expected.size());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i], std::abs(expected[i]) * 0x1p-23) << i;
    }
  }
}

SHARDSIM_ON_GPUS(GpuDenseLayers);

}  // namespace
}  // namespace shardsim
