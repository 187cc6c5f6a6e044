#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checkpoint/manifest.h"
#include "shardsim/checkpoint/safetensors.h"

namespace shardsim::io {

/// A checkpoint's files. No byte is handed out before its block has matched its checksum; whatever
/// is wrong is a CheckpointError that names the file. One file is open, and one block held, at a
/// time, so reads should ascend.
class CheckpointReader {
 public:
  CheckpointReader(FileSystem& files, std::string directory);

  [[nodiscard]] const std::string& directory() const { return directory_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// Requires a name of the manifest's.
  [[nodiscard]] const SavedTable& table(const std::string& name) const;
  /// Refuses a model with other tables, shapes or optimizers, and says what differs.
  void require_model(const EmbeddingsConfig& config, const ShardingPlan& plan) const;
  /// Reads every file to its end.
  void verify();

  [[nodiscard]] const TensorEntries& entries(const std::string& file);
  /// Reads elements from the `first` on, which must lie within the tensor. F16 is widened.
  void read_floats(const std::string& file, const TensorEntry& tensor, std::int64_t first,
                   std::span<float> values);
  [[nodiscard]] std::vector<std::int64_t> read_integers(const std::string& file,
                                                        const TensorEntry& tensor);
  /// An F32 tensor that is not sharded.
  [[nodiscard]] SavedTensor read_tensor(const std::string& key);
  [[nodiscard]] std::vector<float> read_position_weights(const std::string& key,
                                                         std::int64_t length);
  [[nodiscard]] TrainingState read_training_state();

  [[nodiscard]] CheckpointError damaged(const std::string& file, const std::string& cause) const;

 private:
  void read(const std::string& file, std::int64_t offset, std::span<char> bytes);
  void open(const std::string& file);
  void load_block(std::int64_t block);

  FileSystem* files_;
  std::string directory_;
  Manifest manifest_;
  std::map<std::string, const SavedTable*> tables_;
  std::map<std::string, TensorEntries> entries_;
  std::string open_name_;
  std::unique_ptr<FileReader> open_file_;
  std::int64_t block_index_ = -1;
  std::string block_;
  std::vector<std::uint16_t> halves_;
};

}  // namespace shardsim::io
