#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "shardsim/sharded/sharded_embeddings.h"

namespace shardsim {

/// Embedding tables behind two blocking calls on host values, for programs that need no streams of
/// their own. Alone it is the unsharded module; given a communicator it is sharded over it. Both
/// are ShardedEmbeddings underneath, so the two cannot drift apart.
///
/// Each table's `pooling` says whether it gives a vector per bag or per id.
class EmbeddingCollection {
 public:
  explicit EmbeddingCollection(EmbeddingsConfig config);
  EmbeddingCollection(EmbeddingsConfig config, Communicator& world, Device& device,
                      ShardingOptions options = {});

  /// One matrix per lookup. After a training batch, call `backward` before the next.
  [[nodiscard]] std::vector<Vectors> forward(const JaggedBatch& batch, bool training = true);
  /// Updates the tables from gradients that are shaped like the last outputs.
  void backward(const std::vector<Vectors>& gradients);

  /// The position, among outputs and gradients, of the lookup with this output name.
  [[nodiscard]] std::size_t index_of(std::string_view output_name) const;
  [[nodiscard]] ShardedEmbeddings& embeddings() { return embeddings_; }

 private:
  std::unique_ptr<Device> own_device_;
  std::unique_ptr<Communicator> own_world_;
  Device* device_;
  std::unique_ptr<Stream> stream_;
  ShardedEmbeddings embeddings_;
  std::int64_t step_ = 0;
  std::shared_ptr<BatchContext> awaiting_backward_;
  std::vector<VectorBlock> blocks_;
};

/// TorchRec's name for a collection whose tables all pool.
using EmbeddingBagCollection = EmbeddingCollection;

}  // namespace shardsim
