#include "shardsim/checkpoint/checkpoint_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/half.h"
#include "shardsim/core/hash.h"
#include "shardsim/os/format_error.h"

namespace shardsim::io {
namespace {

template <typename T>
std::span<char> writable_chars(std::span<T> values) {
  return {reinterpret_cast<char*>(values.data()), values.size_bytes()};
}

}  // namespace

CheckpointReader::CheckpointReader(FileSystem& files, std::string directory)
    : files_(&files),
      directory_(std::move(directory)),
      manifest_(read_manifest(files, directory_)) {
  for (const SavedTable& table : manifest_.tables) {
    if (!tables_.emplace(table.name, &table).second) {
      throw damaged(kManifestName, fmt::format("it lists table {:?} twice", table.name));
    }
  }
}

const SavedTable& CheckpointReader::table(const std::string& name) const {
  return *tables_.at(name);
}

void CheckpointReader::require_model(const EmbeddingsConfig& config,
                                     const ShardingPlan& plan) const {
  constexpr std::size_t kMostShown = 5;
  std::vector<std::string> differences;
  auto unmatched = tables_;
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    const SavedTable wanted = describe_table(config, config.tables[index], plan.tables[index]);
    if (unmatched.erase(wanted.name) == 0) {
      differences.push_back(fmt::format("table {:?} is not in the checkpoint", wanted.name));
    } else if (const std::string text =
                   differences_of(table(wanted.name).identity, wanted.identity);
               !text.empty()) {
      differences.push_back(fmt::format("table {:?}: {}", wanted.name, text));
    }
  }
  for (const auto& saved : unmatched) {
    differences.push_back(fmt::format("table {:?} is only in the checkpoint", saved.first));
  }
  if (differences.empty()) return;
  std::string cause = fmt::format("the checkpoint in {:?} is of another model", directory_);
  for (std::size_t i = 0; i < std::min(differences.size(), kMostShown); ++i) {
    cause += (i == 0 ? ": " : "; ") + differences[i];
  }
  if (differences.size() > kMostShown) {
    cause += fmt::format("; and {} more tables", differences.size() - kMostShown);
  }
  throw CheckpointError(cause,
                        "Use the tables, shapes and optimizers that it was saved with. The plan, "
                        "world size, kernels and learning rates may change.");
}

void CheckpointReader::verify() {
  for (const auto& [name, file] : manifest_.files) {
    static_cast<void>(entries(name));
    open(name);
    for (std::int64_t block = 0; block < count_of(file.checksums); ++block) load_block(block);
  }
}

const TensorEntries& CheckpointReader::entries(const std::string& file) {
  if (const auto known = entries_.find(file); known != entries_.end()) return known->second;
  try {
    const std::int64_t room = manifest_.files.at(file).size - kHeaderSizeBytes;
    require_format(room >= 0, "it is too short to have a header");
    std::int64_t size = 0;
    read(file, 0, writable_chars(std::span(&size, 1)));
    require_format(size >= 0 && size <= std::min(room, kMaxHeaderBytes),
                   "its header has an impossible size");
    std::string header(size, '\0');
    read(file, kHeaderSizeBytes, header);
    TensorEntries parsed = parse_header(header, room + kHeaderSizeBytes);
    return entries_[file] = std::move(parsed);
  } catch (const FormatError& error) {
    throw damaged(file, error.what());
  }
}

void CheckpointReader::read_floats(const std::string& file, const TensorEntry& tensor,
                                   std::int64_t first, std::span<float> values) {
  const std::int64_t offset = tensor.offset + first * bytes_per_element(tensor.dtype);
  if (tensor.dtype == Dtype::F32) return read(file, offset, writable_chars(values));
  halves_.resize(values.size());
  read(file, offset, writable_chars(std::span(halves_)));
  std::ranges::transform(halves_, values.begin(), from_fp16);
}

std::vector<std::int64_t> CheckpointReader::read_integers(const std::string& file,
                                                          const TensorEntry& tensor) {
  if (tensor.dtype != Dtype::I64 || tensor.shape.size() != 1) {
    throw damaged(file, "a list of ids, rows or counts is not an I64 vector");
  }
  std::vector<std::int64_t> values(tensor.shape[0]);
  read(file, tensor.offset, writable_chars(std::span(values)));
  return values;
}

SavedTensor CheckpointReader::read_tensor(const std::string& key) {
  const std::string& file = manifest_.files.begin()->first;
  const TensorEntries& tensors = entries(file);
  const auto found = tensors.find(key);
  if (found == tensors.end() || found->second.dtype != Dtype::F32) {
    throw damaged(file, fmt::format("it has no F32 tensor {:?}", key));
  }
  const TensorEntry& entry = found->second;
  SavedTensor tensor{entry.shape, std::vector<float>(entry.size_bytes() / sizeof(float))};
  read_floats(file, entry, 0, tensor.values);
  return tensor;
}

std::vector<float> CheckpointReader::read_position_weights(const std::string& key,
                                                           std::int64_t length) {
  SavedTensor tensor = read_tensor(key);
  if (count_of(tensor.values) == length) return std::move(tensor.values);
  throw damaged(manifest_.files.begin()->first, fmt::format("{:?} has the wrong length", key));
}

TrainingState CheckpointReader::read_training_state() {
  TrainingState state{manifest_.position};
  for (const std::string& key : manifest_.tensors) {
    if (!state.tensors.contains(key)) state.tensors[key] = read_tensor(key);
  }
  return state;
}

CheckpointError CheckpointReader::damaged(const std::string& file, const std::string& cause) const {
  return damaged_file(directory_ + "/" + file, cause);
}

void CheckpointReader::read(const std::string& file, std::int64_t offset, std::span<char> bytes) {
  open(file);
  while (!bytes.empty()) {
    load_block(offset / kBlockBytes);
    const std::size_t count = block_.copy(bytes.data(), bytes.size(), offset % kBlockBytes);
    SHARDSIM_ASSERT(count > 0);
    bytes = bytes.subspan(count);
    offset += static_cast<std::int64_t>(count);
  }
}

void CheckpointReader::open(const std::string& file) {
  if (file == open_name_) return;
  std::unique_ptr<FileReader> opened = files_->open(directory_ + "/" + file);
  if (!opened) throw damaged(file, "it is missing");
  if (const std::int64_t saved = manifest_.files.at(file).size; opened->size() != saved) {
    throw damaged(file, fmt::format("it is {}: it has {} bytes, and was saved with {}",
                                    opened->size() < saved ? "truncated" : "too long",
                                    opened->size(), saved));
  }
  open_file_ = std::move(opened);
  open_name_ = file;
  block_index_ = -1;
}

void CheckpointReader::load_block(std::int64_t block) {
  if (block == block_index_) return;
  block_index_ = -1;
  const SavedFile& file = manifest_.files.at(open_name_);
  const std::int64_t begin = block * kBlockBytes;
  SHARDSIM_ASSERT(begin < file.size);
  block_.resize(std::min(kBlockBytes, file.size - begin));
  if (!open_file_->read(begin, block_)) throw damaged(open_name_, "it is truncated");
  if (hash_text(block_) != file.checksums[block]) {
    throw damaged(open_name_,
                  fmt::format("it was altered: bytes {} to {} do not match their checksum", begin,
                              begin + count_of(block_) - 1));
  }
  block_index_ = block;
}

}  // namespace shardsim::io
