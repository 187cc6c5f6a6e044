#include "shardsim/sharded/embedding_collection.h"

#include <algorithm>
#include <utility>

#include "shardsim/device/cpu_device.h"

namespace shardsim {

EmbeddingCollection::EmbeddingCollection(EmbeddingsConfig config)
    : own_device_(make_cpu_device()),
      own_world_(make_single_rank_communicator()),
      device_(own_device_.get()),
      stream_(device_->create_stream("main")),
      embeddings_(std::move(config), *own_world_, *stream_) {}

EmbeddingCollection::EmbeddingCollection(EmbeddingsConfig config, Communicator& world,
                                         Device& device, ShardingOptions options)
    : device_(&device),
      stream_(device_->create_stream("main")),
      embeddings_(std::move(config), world, *stream_, std::move(options)) {}

std::vector<Vectors> EmbeddingCollection::forward(const JaggedBatch& batch, bool training) {
  // A stream whose work has thrown runs nothing more. Checking each batch on a stream of its own
  // leaves the collection usable after a bad one.
  const std::unique_ptr<Stream> input = device_->create_stream("input");
  const auto context = embeddings_.start_splits(
      *input, KeyedJaggedTensor::on_host(batch).to(*input), {step_, training, step_});
  embeddings_.distribute_ids(*input, *context);
  ++step_;

  Stream& main = *stream_;
  main.wait_for(*input, "lookup waits for input dist");
  embeddings_.lookup(main, *context);
  const Embeddings outputs = embeddings_.distribute_output(main, *context);
  if (training) {
    awaiting_backward_ = context;
    blocks_ = outputs.blocks;
  } else {
    embeddings_.finish_evaluation(main, *context);
  }
  return unpack(download(main, outputs.values), outputs.blocks);
}

void EmbeddingCollection::backward(const std::vector<Vectors>& gradients) {
  if (!awaiting_backward_) {
    throw InputError("backward has no training batch to go with",
                     "Call forward with training = true first.");
  }
  const Tensor<float> packed = upload(*stream_, pack(gradients, blocks_), "output gradients");
  embeddings_.backward(*stream_, *std::exchange(awaiting_backward_, nullptr), packed);
  stream_->synchronize();
}

std::size_t EmbeddingCollection::index_of(std::string_view output_name) const {
  const std::vector<Lookup>& lookups = embeddings_.lookups();
  const auto found = std::ranges::find(lookups, output_name, &Lookup::output_name);
  if (found == lookups.end()) {
    throw InputError("there is no output \"" + std::string(output_name) + "\"",
                     "Use a feature's name, or feature@table if several tables read it.");
  }
  return found - lookups.begin();
}

}  // namespace shardsim
