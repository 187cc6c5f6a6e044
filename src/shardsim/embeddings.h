#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/core/config.h"
#include "shardsim/core/error.h"
#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/observer.h"
#include "shardsim/device/device.h"
#include "shardsim/own_parts.h"

// Public: embedding tables to train from a program's own loop.
namespace shardsim {

class Communicator;

/// The CUDA GPU with this index, which becomes the current device of the threads that use it.
/// Throws EnvironmentError if there is none, or the library was built without nvcc.
[[nodiscard]] std::unique_ptr<Device> make_cuda_device(std::int32_t index = 0);

struct CollectionOptions {
  /// These tables never change, nor does their optimizer or collision state, and no gradient is
  /// sent for them.
  std::vector<std::string> frozen_tables;
  std::int32_t local_world_size = 0;  ///< Consecutive ranks per host; 0: all on one.
  OwnParts parts;
};

struct RestoredState {
  TrainingState state;                ///< As rank 0 gave it to `save`.
  std::vector<std::string> warnings;  ///< What a change of plan could not carry over exactly.
};

/// One rank's part of a model's embedding tables, behind blocking calls on host values. Each
/// table's `pooling` says whether it gives a vector per bag or per id.
///
/// All ranks make the same calls in the same order, from one thread each, and with the same
/// arguments but for batches and gradients. A mistake that the caller can fix is an InputError.
class EmbeddingCollection {
 public:
  /// Unsharded, in this process.
  explicit EmbeddingCollection(EmbeddingsConfig config, const CollectionOptions& options = {});
  /// Sharded over `world`, which must outlive it.
  EmbeddingCollection(EmbeddingsConfig config, Communicator& world,
                      const CollectionOptions& options = {});
  /// Either, on a GPU or on a simulated rank's device, which must outlive it.
  EmbeddingCollection(EmbeddingsConfig config, Device& device,
                      const CollectionOptions& options = {});
  EmbeddingCollection(EmbeddingsConfig config, Communicator& world, Device& device,
                      const CollectionOptions& options = {});
  EmbeddingCollection(EmbeddingCollection&& other) noexcept;
  EmbeddingCollection& operator=(EmbeddingCollection&& other) noexcept;
  ~EmbeddingCollection();

  /// One matrix for each table and feature, in the config's order. `backward` must follow a
  /// training batch before the next. A bad batch is refused before any collective, on its own rank.
  [[nodiscard]] std::vector<Vectors> forward(const JaggedBatch& batch, bool training = true);
  /// Moves the rows of the last training batch along the mean over ranks of these gradients, which
  /// are shaped like its outputs. A frozen table's may be left empty.
  void backward(const std::vector<Vectors>& gradients);
  /// The position, among outputs and gradients, of a feature, or of "feature@table" if several
  /// tables read it.
  [[nodiscard]] std::size_t index_of(std::string_view output_name) const;

  /// For every table, from the next `backward` on.
  void set_learning_rate(float rate);
  void set_learning_rate(std::string_view table, float rate);

  /// Gives a table the matrix in a .npy or safetensors file, and zeroes its optimizer state. Each
  /// rank reads its own part. `tensor` picks one of several in a safetensors file. If one rank
  /// fails, all throw its error.
  void load_weights(std::string_view table, const std::string& path,
                    const std::string& tensor = "");

  /// Replaces a checkpoint in `directory`, which all ranks share, atomically, unless its tables
  /// have other names or shapes. It waits for other jobs' saves and loads there. Rank 0's `state`
  /// is saved with it. If one rank fails, all throw its error.
  void save(const std::string& directory, const TrainingState& state = {});
  /// Takes over a checkpoint of any plan and world size. Learning rates stay as they are.
  RestoredState load(const std::string& directory);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// TorchRec's name for a collection whose tables all pool.
using EmbeddingBagCollection = EmbeddingCollection;

}  // namespace shardsim
