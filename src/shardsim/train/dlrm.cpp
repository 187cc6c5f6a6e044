#include "shardsim/train/dlrm.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/train/dlrm_network.h"
#include "shardsim/train/metrics.h"

namespace shardsim {
namespace {

constexpr float kDenseAdagradEps = 1e-8F;

// Of the mean loss over `sample_count` samples.
dense::Matrix logit_gradients(std::span<const float> logits, std::span<const float> labels,
                              double sample_count) {
  dense::Matrix gradients(count_of(logits), 1);
  for (std::size_t i = 0; i < logits.size(); ++i) {
    const double probability = 1 / (1 + std::exp(-static_cast<double>(logits[i])));
    gradients.values[i] = static_cast<float>((probability - labels[i]) / sample_count);
  }
  return gradients;
}

}  // namespace

void check_dlrm(const DlrmConfig& config, const std::vector<TableConfig>& tables,
                std::int64_t dense_count) {
  static_cast<void>(dense::DlrmNetwork(config, tables, dense_count));
}

Dlrm::Dlrm(const DlrmConfig& config, const EmbeddingsConfig& embeddings, std::int64_t dense_count,
           Communicator& world, Stream& stream)
    : config_(config),
      network_(std::make_shared<dense::DlrmNetwork>(config, embeddings.tables, dense_count)),
      ranks_(duplicate(world, "dense")),
      activations_(stream, "dense activations"),
      parameters_(upload(stream, network_->parameters().initial_values(embeddings.seed),
                         "dense parameters")) {
  load_blas();
  if (config.optimizer == DenseOptimizerType::Adagrad) {
    squared_gradients_ =
        upload(stream, std::vector<float>(parameters_.size()), "dense optimizer state");
  }
}

void Dlrm::forward(Stream& stream, const DeviceBatch& batch, const Embeddings& embeddings) {
  const std::int64_t samples = batch.features.stride();
  require_size("labels", batch.labels.size(), samples);
  require_size("dense features", batch.dense.size(), samples * network_->dense_count());
  require_size("pooled embeddings", embeddings.values.size(),
               samples * network_->embedding_width());
  predictions_ = {{stream, samples, "logits"}, batch.labels, {stream, 2, "loss"}};
  stream.enqueue(
      {.label = "dense forward",
       .reads = {parameters_.region(), batch.dense.region(), batch.labels.region(),
                 embeddings.values.region()},
       .writes = {activations_.region(), predictions_.logits.region(),
                  predictions_.totals.region()},
       .run =
           [network = network_, parameters = parameters_.span(), features = batch.dense.span(),
            labels = batch.labels.span(), pooled = embeddings.values.span(),
            logits = predictions_.logits.span(), totals = predictions_.totals.span()] {
             const dense::Matrix output = network->forward(parameters, features, pooled);
             std::ranges::copy(output.values, logits.begin());
             totals[0] = 0;
             totals[1] = static_cast<double>(logits.size());
             for (std::size_t i = 0; i < logits.size(); ++i) {
               totals[0] += log_loss(logits[i], labels[i]);
             }
           },
       .step = batch.step.step});
  all_reduce(stream, *ranks_, {"loss", batch.step.step}, predictions_.totals);
}

Tensor<float> Dlrm::backward(Stream& stream, const DeviceBatch& batch,
                             const Embeddings& embeddings) {
  // Rounded only after the sum over ranks, so that how the samples were split leaves no trace.
  const Tensor<double> of_parameters(stream, parameters_.size(), "dense gradients");
  Tensor<float> of_embeddings(stream, embeddings.values.size(), "output gradients");
  stream.enqueue(
      {.label = "dense backward",
       .reads = {parameters_.region(), activations_.region(), predictions_.logits.region(),
                 predictions_.labels.region(), predictions_.totals.region()},
       .writes = {of_parameters.region(), of_embeddings.region()},
       .run =
           [network = network_, parameters = parameters_.span(),
            logits = predictions_.logits.span(), labels = predictions_.labels.span(),
            totals = predictions_.totals.span(), sums = of_parameters.span(),
            result = of_embeddings.span(), world_size = static_cast<float>(ranks_->size())] {
             std::ranges::fill(sums, 0.0);
             const dense::Matrix gradient =
                 network->backward(parameters, logit_gradients(logits, labels, totals[1]), sums);
             // The embeddings take the mean over ranks, where the global mean needs the sum.
             std::ranges::transform(gradient.values, result.begin(),
                                    [&](float value) { return value * world_size; });
           },
       .step = batch.step.step});
  all_reduce(stream, *ranks_, {"dense gradients", batch.step.step}, of_parameters);
  update(stream, of_parameters, batch.step.step);
  return of_embeddings;
}

void Dlrm::update(Stream& stream, const Tensor<double>& gradients, std::int64_t step) {
  stream.enqueue({.label = "dense update",
                  .reads = {gradients.region()},
                  .writes = {parameters_.region(), squared_gradients_.region()},
                  .run =
                      [rate = config_.learning_rate, values = parameters_.span(),
                       squares = squared_gradients_.span(), sums = gradients.span()] {
                        for (std::size_t i = 0; i < values.size(); ++i) {
                          auto change = static_cast<float>(sums[i]);
                          if (!squares.empty()) {
                            squares[i] += change * change;
                            change /= std::sqrt(squares[i]) + kDenseAdagradEps;
                          }
                          values[i] -= rate * change;
                        }
                      },
                  .step = step});
}

std::vector<ModelTensor> Dlrm::named(const Tensor<float>& flat, const char* suffix) const {
  std::vector<ModelTensor> tensors;
  if (flat.empty()) return tensors;
  for (const dense::Parameter& parameter : network_->parameters().all()) {
    tensors.push_back({parameter.name + suffix, parameter.shape, flat.slice(parameter.place)});
  }
  return tensors;
}

std::vector<ModelTensor> Dlrm::parameters() const { return named(parameters_, ""); }

std::vector<ModelTensor> Dlrm::optimizer_state() const { return named(squared_gradients_, ".sum"); }

}  // namespace shardsim
