#include "shardsim/train/dlrm.h"

#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <map>
#include <numeric>

#include "shardsim/core/random.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim {
namespace {

using Reals = std::vector<double>;
using RealsByName = std::map<std::string, Reals>;

constexpr std::int64_t kDlrmSamples = 5;

struct DlrmCase {
  DlrmConfig config;
  std::vector<std::int64_t> widths;
  std::int64_t dense_count = 0;

  [[nodiscard]] std::int64_t width() const { return std::reduce(widths.begin(), widths.end()); }
  [[nodiscard]] EmbeddingsConfig embeddings() const {
    EmbeddingsConfig embeddings;
    for (const std::int64_t width : widths) {
      embeddings.tables.push_back({"t" + std::to_string(embeddings.tables.size()), 10, width});
    }
    return embeddings;
  }
};

// With SGD at a rate of 1, a step's change is its gradient.
DlrmCase dlrm_case(DlrmType type, std::vector<std::int64_t> widths, std::int64_t dense_count) {
  return {{.type = type,
           .dense_arch_layer_sizes = {6, 3},
           .over_arch_layer_sizes = {7, 6, 1},
           .dcn_num_layers = 2,
           .dcn_low_rank_dim = 2,
           .optimizer = DenseOptimizerType::Sgd,
           .learning_rate = 1},
          std::move(widths),
          dense_count};
}

// Rows of a matrix of inputs that depends on its width alone.
std::vector<float> input_rows(Range samples, std::int64_t width) {
  std::vector<float> values;
  for (std::int64_t i = samples.begin * width; i < samples.end * width; ++i) {
    values.push_back(static_cast<float>(4 * Random(width).at(i).unit() - 2));
  }
  return values;
}

float label_of_sample(std::int64_t sample) { return static_cast<float>(sample % 2); }

Reals as_reals(const std::vector<float>& values) { return {values.begin(), values.end()}; }

// TorchRec's DLRM and DLRM_DCN, a sample at a time and in double precision.
struct PlainDlrm {
  DlrmCase test;
  RealsByName values;  // The parameters, and the input "embeddings".

  [[nodiscard]] Reals times(const std::string& key, const Reals& x) const {
    const Reals& matrix = values.at(key);
    Reals y(matrix.size() / x.size());
    for (std::size_t i = 0; i < matrix.size(); ++i) y[i / x.size()] += matrix[i] * x[i % x.size()];
    return y;
  }

  [[nodiscard]] Reals perceptrons(const std::string& name, Reals x) const {
    for (int layer = 0;; ++layer) {
      const std::string key = name + "._mlp." + std::to_string(layer) + "._linear.";
      if (!values.contains(key + "weight")) return x;
      x = times(key + "weight", x);
      for (std::size_t i = 0; i < x.size(); ++i) {
        x[i] = std::max(0.0, x[i] + values.at(key + "bias")[i]);
      }
    }
  }

  [[nodiscard]] Reals crossed(const Reals& first) const {
    Reals x = first;
    for (int layer = 0; layer < test.config.dcn_num_layers; ++layer) {
      const auto key = [&](const std::string& part) {
        return "inter_arch.crossnet." + part + "." + std::to_string(layer);
      };
      const Reals y = times(key("W_kernels"), times(key("V_kernels"), x));
      for (std::size_t i = 0; i < x.size(); ++i) {
        x[i] += first[i] * (y[i] + values.at(key("bias"))[i]);
      }
    }
    return x;
  }

  [[nodiscard]] Reals with_products(Reals kept, const Reals& all) const {
    const std::int64_t width = test.widths.front();
    for (auto a = all.begin(); a != all.end(); a += width) {
      for (auto b = a + width; b != all.end(); b += width) {
        kept.push_back(std::inner_product(a, a + width, b, 0.0));
      }
    }
    return kept;
  }

  [[nodiscard]] double loss() const {
    double sum = 0;
    for (std::int64_t sample = 0; sample < kDlrmSamples; ++sample) {
      const Reals bottom = perceptrons(
          "dense_arch.model", as_reals(input_rows({sample, sample + 1}, test.dense_count)));
      Reals x = bottom;
      const auto pooled = values.at("embeddings").begin() + sample * test.width();
      x.insert(x.end(), pooled, pooled + test.width());
      x = test.config.type == DlrmType::DlrmV2 ? crossed(x)
                                               : with_products(bottom.empty() ? x : bottom, x);
      const double logit =
          times("over_arch.model.1.weight", perceptrons("over_arch.model.0", x))[0] +
          values.at("over_arch.model.1.bias")[0];
      const double probability = 1 / (1 + std::exp(-logit));
      sum -= std::log(label_of_sample(sample) == 1 ? probability : 1 - probability);
    }
    return sum / kDlrmSamples;
  }
};

struct DlrmStep {
  double loss = 0;
  RealsByName before;
  RealsByName after;  // With the optimizer's state.
  Reals embedding_gradient;
};

void download_into(RealsByName& values, Stream& stream, const std::vector<ModelTensor>& tensors) {
  for (const ModelTensor& tensor : tensors) {
    values[tensor.name] = as_reals(download(stream, tensor.values));
  }
}

DlrmStep step_on_rank(const DlrmCase& test, Range samples, sim::RankContext& context) {
  const auto stream = context.device().create_stream("main");
  Dlrm model(test.config, test.embeddings(), test.dense_count, context.communicator(), *stream);
  std::vector<float> labels;
  for (std::int64_t i = samples.begin; i < samples.end; ++i) labels.push_back(label_of_sample(i));
  const DeviceBatch batch{
      .features = KeyedJaggedTensor::on_host({.stride = samples.size()}),
      .dense = upload(*stream, input_rows(samples, test.dense_count), "dense features"),
      .labels = upload(*stream, labels, "labels")};
  const Embeddings embeddings{upload(*stream, input_rows(samples, test.width()), "outputs")};
  DlrmStep step;
  download_into(step.before, *stream, model.parameters());
  model.forward(*stream, batch, embeddings);
  const std::vector<double> totals = download(*stream, model.predictions().totals);
  step.loss = totals[0] / totals[1];
  step.embedding_gradient = as_reals(download(*stream, model.backward(*stream, batch, embeddings)));
  download_into(step.after, *stream, model.parameters());
  download_into(step.after, *stream, model.optimizer_state());
  return step;
}

// The embeddings' gradient is joined, and divided by the world size as the embeddings would.
DlrmStep step_on_ranks(const DlrmCase& test, const std::vector<Range>& samples) {
  const auto world_size = static_cast<std::int32_t>(samples.size());
  std::vector<DlrmStep> steps(world_size);
  const sim::RuntimeReport report =
      sim::simulate({.world = {world_size, world_size}}, [&](sim::RankContext& context) {
        const Rank rank = context.communicator().rank();
        steps[rank] = step_on_rank(test, samples[rank], context);
      });
  EXPECT_FALSE(report.failure) << report.failure->message;
  DlrmStep joined{steps[0].loss, steps[0].before, steps[0].after};
  for (const DlrmStep& step : steps) {
    EXPECT_EQ(step.after, joined.after);
    for (const double value : step.embedding_gradient) {
      joined.embedding_gradient.push_back(value / world_size);
    }
  }
  return joined;
}

// Central differences in double precision are good to 1e-9. What is left is the model's own fp32:
// some tens of roundings, each 6e-8 of a value near 1.
void expect_finite_differences(const DlrmCase& test, const std::vector<Range>& samples) {
  constexpr double kNudge = 1e-6;
  constexpr double kFp32Error = 2e-6;
  const DlrmStep step = step_on_ranks(test, samples);
  PlainDlrm plain{test, step.before};
  plain.values["embeddings"] = as_reals(input_rows({0, kDlrmSamples}, test.width()));
  EXPECT_NEAR(step.loss, plain.loss(), kFp32Error);
  for (auto& [name, values] : plain.values) {
    double largest = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double value = values[i];
      values[i] = value + kNudge;
      const double above = plain.loss();
      values[i] = value - kNudge;
      const double slope = (above - plain.loss()) / (2 * kNudge);
      values[i] = value;
      const double gradient =
          name == "embeddings" ? step.embedding_gradient.at(i) : value - step.after.at(name)[i];
      ASSERT_NEAR(gradient, slope, kFp32Error) << name << "[" << i << "]";
      largest = std::max(largest, std::abs(slope));
    }
    EXPECT_GT(largest, 100 * kFp32Error) << name << " has too small a gradient to test";
  }
}

TEST(Dlrm, gradients_match_finite_differences) {
  expect_finite_differences(dlrm_case(DlrmType::Dlrm, {3, 3, 3}, 4), {{0, 5}});
  expect_finite_differences(dlrm_case(DlrmType::Dlrm, {3, 3, 3}, 0), {{0, 5}});
  expect_finite_differences(dlrm_case(DlrmType::Dlrm, {3}, 0), {{0, 5}});
}

TEST(Dlrm, cross_network_gradients_match_finite_differences_for_any_widths) {
  expect_finite_differences(dlrm_case(DlrmType::DlrmV2, {2, 5}, 4), {{0, 5}});
  expect_finite_differences(dlrm_case(DlrmType::DlrmV2, {2, 5}, 0), {{0, 5}});
}

TEST(Dlrm, uneven_and_empty_batches_give_the_gradient_of_the_global_mean) {
  for (const DlrmType type : {DlrmType::Dlrm, DlrmType::DlrmV2}) {
    expect_finite_differences(dlrm_case(type, {3, 3}, 4), {{0, 0}, {0, 1}, {1, 5}});
  }
}

TEST(Dlrm, a_step_without_samples_changes_nothing) {
  const DlrmStep step = step_on_ranks(dlrm_case(DlrmType::DlrmV2, {3, 3}, 4), {{0, 0}, {0, 0}});
  EXPECT_EQ(step.after, step.before);
}

TEST(Dlrm, adagrad_keeps_squared_gradients_and_first_moves_by_its_rate) {
  DlrmCase test = dlrm_case(DlrmType::Dlrm, {3, 3}, 4);
  const DlrmStep sgd = step_on_ranks(test, {{0, 5}});
  test.config.optimizer = DenseOptimizerType::Adagrad;
  test.config.learning_rate = 0.25;
  const DlrmStep adagrad = step_on_ranks(test, {{0, 5}});
  EXPECT_EQ(adagrad.after.size(), 2 * sgd.after.size());
  const std::string key = "over_arch.model.1.bias";
  const double gradient = sgd.before.at(key)[0] - sgd.after.at(key)[0];
  EXPECT_NEAR(adagrad.after.at(key + ".sum")[0], gradient * gradient, 1e-7);
  EXPECT_NEAR(adagrad.before.at(key)[0] - adagrad.after.at(key)[0], std::copysign(0.25, gradient),
              1e-6);
}

TEST(Dlrm, parameters_have_torchrecs_keys_and_shapes) {
  DlrmCase test = dlrm_case(DlrmType::DlrmV2, {2, 5}, 4);
  test.config.dense_arch_layer_sizes = {3};
  test.config.over_arch_layer_sizes = {7, 1};
  test.config.dcn_num_layers = 1;
  using Shapes = std::map<std::string, std::vector<std::int64_t>>;
  Shapes shapes;
  static_cast<void>(sim::simulate({}, [&](sim::RankContext& context) {
    const auto stream = context.device().create_stream("main");
    const Dlrm model(test.config, test.embeddings(), 4, context.communicator(), *stream);
    for (const ModelTensor& tensor : model.parameters()) shapes[tensor.name] = tensor.shape;
  }));
  EXPECT_EQ(shapes, (Shapes{{"dense_arch.model._mlp.0._linear.weight", {3, 4}},
                            {"dense_arch.model._mlp.0._linear.bias", {3}},
                            {"inter_arch.crossnet.V_kernels.0", {2, 10}},
                            {"inter_arch.crossnet.W_kernels.0", {10, 2}},
                            {"inter_arch.crossnet.bias.0", {10}},
                            {"over_arch.model.0._mlp.0._linear.weight", {7, 10}},
                            {"over_arch.model.0._mlp.0._linear.bias", {7}},
                            {"over_arch.model.1.weight", {1, 7}},
                            {"over_arch.model.1.bias", {1}}}));
}

TEST(Dlrm, reading_embeddings_from_another_stream_without_a_wait_is_a_race) {
  const DlrmCase test = dlrm_case(DlrmType::Dlrm, {3}, 0);
  const sim::RuntimeReport report = sim::simulate({}, [&](sim::RankContext& context) {
    const auto main = context.device().create_stream("main");
    const auto other = context.device().create_stream("other");
    Dlrm model(test.config, test.embeddings(), 0, context.communicator(), *main);
    const DeviceBatch batch{.features = KeyedJaggedTensor::on_host({.stride = 1}),
                            .labels = upload(*main, std::vector{1.0F}, "labels")};
    const Embeddings embeddings{upload(*other, input_rows({0, 1}, 3), "outputs")};
    model.forward(*main, batch, embeddings);
    main->synchronize();
  });
  ASSERT_TRUE(report.failure);
  EXPECT_EQ(report.failure->kind, sim::FailureKind::Race);
}

TEST(Dlrm, matrix_products_start_no_thread) {
  const std::filesystem::path threads = "/proc/self/task";
  if (!std::filesystem::exists(threads)) GTEST_SKIP() << "there is no " << threads;
  const auto before = std::distance(std::filesystem::directory_iterator(threads), {});
  step_on_ranks(dlrm_case(DlrmType::Dlrm, {3}, 0), {{0, 5}});
  EXPECT_LE(std::distance(std::filesystem::directory_iterator(threads), {}), before);
}

}  // namespace
}  // namespace shardsim
