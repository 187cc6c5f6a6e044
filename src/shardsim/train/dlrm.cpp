#include "shardsim/train/dlrm.h"

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/train/dlrm_config.h"
#include "shardsim/train/dlrm_network.h"

namespace shardsim {

void check_dlrm(const DlrmConfig& config, const std::vector<TableConfig>& tables,
                std::int64_t dense_count) {
  static_cast<void>(dense::DlrmNetwork(config, tables, dense_count));
}

Dlrm::Dlrm(const DlrmConfig& config, const EmbeddingsConfig& embeddings, std::int64_t dense_count,
           Communicator& world, Stream& stream, const Parts& parts)
    : config_(config),
      network_(std::make_shared<dense::DlrmNetwork>(config, embeddings.tables, dense_count)),
      math_(parts.make_dense_math ? parts.make_dense_math() : dense::make_cpu_math()),
      ranks_(duplicate(world, "dense")),
      activations_(stream, "dense activations"),
      parameters_(upload(stream, network_->parameters().initial_values(embeddings.seed),
                         "dense parameters")) {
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
  math_->enqueue(stream,
                 {.label = "dense forward",
                  .reads = {parameters_.region(), batch.dense.region(), batch.labels.region(),
                            embeddings.values.region()},
                  .writes = {activations_.region(), predictions_.logits.region(),
                             predictions_.totals.region()},
                  .run =
                      [network = network_, math = math_, parameters = parameters_.span(),
                       features = batch.dense.span(), labels = batch.labels.span(),
                       pooled = embeddings.values.span(), logits = predictions_.logits.span(),
                       totals = predictions_.totals.span()] {
                        const dense::Matrix output =
                            network->forward({*math, parameters, {}}, features, pooled);
                        math->copy(output, {logits.data(), output.rows, 1}, 1);
                        math->loss(output, labels.data(), totals.data());
                      },
                  .step = batch.step.step});
  all_reduce(stream, *ranks_, {"loss", batch.step.step}, predictions_.totals);
}

Tensor<float> Dlrm::backward(Stream& stream, const DeviceBatch& batch,
                             const Embeddings& embeddings) {
  // Rounded only after the sum over ranks, so that on the CPU the split of samples leaves no trace.
  const Tensor<double> of_parameters(stream, parameters_.size(), "dense gradients");
  Tensor<float> of_embeddings(stream, embeddings.values.size(), "output gradients");
  math_->enqueue(
      stream,
      {.label = "dense backward",
       .reads = {parameters_.region(), predictions_.logits.region(), predictions_.labels.region(),
                 predictions_.totals.region()},
       .writes = {activations_.region(), of_parameters.region(), of_embeddings.region()},
       .run =
           [network = network_, math = math_, parameters = parameters_.span(),
            logits = predictions_.logits.span(), labels = predictions_.labels.span(),
            totals = predictions_.totals.span(), sums = of_parameters.span(),
            result = of_embeddings.span(), world_size = static_cast<float>(ranks_->size())] {
             const dense::Matrix of_logits = math->matrix(count_of(logits), 1);
             math->loss_backward({logits.data(), of_logits.rows, 1}, labels.data(), totals.data(),
                                 of_logits);
             math->clear(sums);
             const dense::Matrix gradient = network->backward({*math, parameters, sums}, of_logits);
             // The embeddings take the mean over ranks, where the global mean needs the sum.
             math->copy(gradient, {result.data(), gradient.rows, gradient.columns}, world_size);
           },
       .step = batch.step.step});
  all_reduce(stream, *ranks_, {"dense gradients", batch.step.step}, of_parameters);
  update(stream, of_parameters, batch.step.step);
  return of_embeddings;
}

void Dlrm::update(Stream& stream, const Tensor<double>& gradients, std::int64_t step) {
  math_->enqueue(stream,
                 {.label = "dense update",
                  .reads = {gradients.region()},
                  .writes = {parameters_.region(), squared_gradients_.region()},
                  .run = [math = math_, rate = config_.learning_rate, values = parameters_.span(),
                          squares = squared_gradients_.span(),
                          sums = gradients.span()] { math->update(sums, rate, squares, values); },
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

SHARDSIM_DEFINE_NAMES(DlrmType, "dlrm", "dlrm_v2")
SHARDSIM_DEFINE_NAMES(DenseOptimizerType, "sgd", "adagrad")

}  // namespace shardsim
