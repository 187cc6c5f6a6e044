#include "shardsim/checkpoint/checkpoint_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "shardsim/core/half.h"
#include "shardsim/core/hash.h"
#include "shardsim/os/format_error.h"
#include "shardsim/plan/replication.h"

namespace shardsim::io {
namespace {

class ChecksummedFile {
 public:
  explicit ChecksummedFile(std::unique_ptr<FileWriter> file) : file_(std::move(file)) {}

  template <typename Container>
  void append(const Container& values) {
    std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                           values.size() * sizeof(*values.data()));
    while (!bytes.empty()) {
      const std::string_view part = bytes.substr(0, kBlockBytes - block_.size());
      block_ += part;
      bytes.remove_prefix(part.size());
      if (count_of(block_) == kBlockBytes) write_block();
    }
  }

  [[nodiscard]] SavedFile finish() {
    if (!block_.empty()) write_block();
    file_->sync();
    return std::move(saved_);
  }

 private:
  void write_block() {
    file_->write(block_);
    saved_.size += count_of(block_);
    saved_.checksums.push_back(hash_text(block_));
    block_.clear();
  }

  std::unique_ptr<FileWriter> file_;
  std::string block_;
  SavedFile saved_;
};

struct PendingTensor {
  std::string key;
  TensorEntry entry;
  std::function<void(ChecksummedFile&)> write;
};

PendingTensor pending_integers(std::string key, std::vector<std::int64_t> values) {
  TensorEntry entry{Dtype::I64, {count_of(values)}};
  return {std::move(key), std::move(entry),
          [values = std::move(values)](ChecksummedFile& file) { file.append(values); }};
}

void stream_field(const ShardContents& contents, ShardField field, Dtype dtype, std::int64_t width,
                  ChecksummedFile& file) {
  contents.rows.for_each_chunk(width, [&](const std::vector<std::int64_t>& rows) {
    const std::vector<float> values = contents.read(field, rows);
    if (dtype == Dtype::F32) return file.append(values);
    std::vector<std::uint16_t> halves(values.size());
    std::ranges::transform(values, halves.begin(), to_fp16);
    file.append(halves);
  });
}

void add_shard_tensors(const CheckpointCodec& codec, const TableConfig& table, Range columns,
                       ShardContents given, std::vector<PendingTensor>& tensors) {
  // Every column block has the same counters.
  if (columns.begin == 0) {
    for (auto& [field, values] : codec.encode(table, std::exchange(given.counters, {}))) {
      tensors.push_back(pending_integers(codec.key_of(table, field), std::move(values)));
    }
  }
  if (given.rows.size() < given.rows.shard.size()) {
    tensors.push_back(
        pending_integers(codec.key_of(table, ShardField::HeldRows), *given.rows.listed));
  }
  const auto contents = std::make_shared<const ShardContents>(std::move(given));
  for (const ShardField field : kValueFields) {
    if (shape_of(table, field) == StateShape::None) continue;
    const TensorEntry entry = entry_for(table, field, contents->rows.size(), columns.size());
    tensors.push_back({codec.key_of(table, field), entry,
                       [contents, field, dtype = entry.dtype, columns](ChecksummedFile& file) {
                         stream_field(*contents, field, dtype, columns.size(), file);
                       }});
  }
}

SavedFile write_tensors(FileSystem& files, const std::string& path,
                        std::vector<PendingTensor> tensors) {
  // The widest elements go first, which aligns them all.
  std::ranges::stable_sort(tensors, {}, [](const auto& tensor) { return tensor.entry.dtype; });
  std::vector<std::pair<std::string, TensorEntry>> entries;
  entries.reserve(tensors.size());
  for (const PendingTensor& tensor : tensors) entries.emplace_back(tensor.key, tensor.entry);
  std::string header;
  try {
    header = encode_header(entries);
  } catch (const FormatError& error) {
    throw CheckpointError(fmt::format("cannot save: {}", error.what()), "Use another name.");
  }
  ChecksummedFile file(files.create(path));
  file.append(header);
  for (const PendingTensor& tensor : tensors) tensor.write(file);
  return file.finish();
}

/// The first difference in the tables' names and shapes; empty if there is none.
std::string table_difference(const Manifest& saved, const EmbeddingsConfig& config) {
  std::map<std::string, const SavedTable*> unmatched;
  for (const SavedTable& table : saved.tables) unmatched[table.name] = &table;
  for (const TableConfig& table : config.tables) {
    const auto match = unmatched.extract(table.name);
    if (!match) return fmt::format("table {:?} is not in it", table.name);
    const std::int64_t rows = match.mapped()->row_offsets.back();
    const std::int64_t columns = match.mapped()->column_offsets.back();
    if (rows == table.num_embeddings && columns == table.embedding_dim) continue;
    return fmt::format("table {:?} is [{}, {}] in it, but [{}, {}] here", table.name, rows, columns,
                       table.num_embeddings, table.embedding_dim);
  }
  return unmatched.empty() ? "" : fmt::format("table {:?} is only in it", unmatched.begin()->first);
}

}  // namespace

SaveDirectory::SaveDirectory(FileSystem& files, std::string directory)
    : files_(&files), directory_(std::move(directory)) {}

std::int64_t SaveDirectory::next_generation() const {
  if (directory_.empty()) throw CheckpointError("the directory's name is empty", "Name one.");
  std::int64_t last = 0;
  for (const std::string& name : files_->list(directory_)) {
    last = std::max(last, generation_of(name).value_or(0));
    if (name.ends_with(".distcp") || name == ".metadata") {
      throw CheckpointError(
          fmt::format("will not save into {:?}, which is a checkpoint of PyTorch's", directory_),
          "Save to another directory.");
    }
    if (name != kManifestName) continue;
    try {
      for (const auto& file : read_manifest(*files_, directory_).files) {
        last = std::max(last, generation_of(file.first).value_or(0));
      }
    } catch (const CheckpointError& error) {
      throw CheckpointError(fmt::format("will not save over {:?}: {}", directory_, error.cause()),
                            fmt::format("Save to another directory, or remove its {}.", name));
    }
  }
  return last + 1;
}

std::int64_t SaveDirectory::begin(const EmbeddingsConfig& config, bool saves_tensors) const {
  const std::int64_t generation = next_generation();
  if (!files_->open(path_of(kManifestName))) return generation;
  const Manifest saved = read_manifest(*files_, directory_);
  std::string difference = table_difference(saved, config);
  if (difference.empty() && !saves_tensors && !saved.tensors.empty()) {
    difference =
        fmt::format("it has tensors such as {:?} beside its tables, and this save has none",
                    saved.tensors.front());
  }
  if (difference.empty()) return generation;
  throw CheckpointError(
      fmt::format("will not save over {:?}, which is a checkpoint of another model: {}", directory_,
                  difference),
      "Save to another directory, or remove that one first.");
}

void SaveDirectory::commit(std::int64_t generation, const Manifest& manifest) const {
  const std::string draft = path_of(draft_manifest_name(generation));
  try {
    const std::string text = encode_manifest(manifest);
    // A manifest that could not be read back must not replace one that can.
    static_cast<void>(parse_manifest(text));
    for (const auto& file : manifest.files) {
      if (files_->open(path_of(file.first))) continue;
      throw EnvironmentError(fmt::format(
          "{:?} was written, but rank 0 cannot see it\n  All ranks must share the directory.",
          path_of(file.first)));
    }
    const std::unique_ptr<FileWriter> file = files_->create(draft);
    file->write(text);
    file->sync();
    files_->sync_directory(directory_);
  } catch (const FormatError& error) {
    abandon(generation);
    throw CheckpointError(fmt::format("cannot write a manifest: {}", error.what()),
                          "Check the position in the data, and the size of the model.");
  } catch (const std::exception&) {
    abandon(generation);
    throw;
  }
  // If either of these fails, it is not known which manifest will survive, so both generations
  // stay.
  files_->rename(draft, path_of(kManifestName));
  files_->sync_directory(directory_);
  remove_generations({0, generation});
}

void SaveDirectory::abandon(std::int64_t generation) const {
  remove_generations({generation, generation + 1});
}

void SaveDirectory::remove_leftovers(std::int64_t first_generation) const {
  // A rank that was killed keeps its lock for the moment that the kernel takes to end it.
  constexpr int kMostTries = 100;
  std::unique_ptr<DirectoryLock> lock;
  std::int64_t kept = 0;
  try {
    for (int tries = 0; !lock; ++tries) {
      if (tries == kMostTries) return;
      if (tries > 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      lock = files_->try_lock(directory_, LockMode::Exclusive);
    }
    if (files_->open(path_of(kManifestName))) {
      kept = generation_of(read_manifest(*files_, directory_).files.begin()->first).value();
    }
  } catch (const std::runtime_error&) {
    return;  // Without the manifest, no file is known to be spare.
  }
  if (kept >= first_generation) remove_generations({0, kept});
  remove_generations({std::max(first_generation, kept + 1), INT64_MAX});
}

void SaveDirectory::remove_generations(Range generations) const {
  try {
    for (const std::string& name : files_->list(directory_)) {
      if (generations.contains(generation_of(name).value_or(-1))) files_->remove(path_of(name));
    }
  } catch (const std::runtime_error&) {
    return;  // What is left does no harm, and the next save removes it.
  }
}

CheckpointWriter::CheckpointWriter(const SaveDirectory& directory, std::int64_t generation,
                                   const CheckpointCodec& codec, const EmbeddingsConfig& config,
                                   const ShardingPlan& plan,
                                   const std::vector<bool>& keeps_replicas)
    : directory_(&directory),
      generation_(generation),
      codec_(&codec),
      config_(&config),
      plan_(&plan),
      shards_(plan.world.size) {
  shards_[0].resize(1);
  std::vector<std::vector<Rank>> groups;
  for (const Rank member : replica_group_of(config.replication, plan.world, WorldRank{0})) {
    groups.push_back(sharding_group_of(config.replication, plan.world, WorldRank{member}));
  }
  for (std::int32_t table = 0; table < count_of(plan.tables); ++table) {
    const TablePlan& layout = plan.tables[table];
    SavedTable& saved = tables_.emplace_back(describe_table(config, config.tables[table], layout));
    const std::int32_t replica_count = keeps_replicas[table] ? replica_count_of(plan, table) : 1;
    const std::int32_t shard_count = layout.column_block_count() * layout.row_shard_count;
    std::map<Rank, std::int64_t> file_counts;
    for (std::int32_t replica = 0; replica < replica_count; ++replica) {
      for (std::int32_t shard = 0; shard < shard_count; ++shard) {
        if (layout.shards[shard].rows.size() == 0) continue;
        const Rank rank = groups[replica][layout.shards[shard].rank];
        const std::int64_t part = file_counts[rank]++;
        if (part == count_of(shards_[rank])) shards_[rank].emplace_back();
        shards_[rank][part].push_back({table, shard, replica});
        saved.files.push_back(shard_file_name(generation, rank, part));
      }
    }
  }
}

SavedFiles CheckpointWriter::write(
    Rank rank, const std::function<ShardContents(ShardAddress)>& contents_of,
    const std::vector<std::pair<std::string, SavedTensor>>& unsharded) const {
  SavedFiles files;
  for (std::int64_t part = 0; part < count_of(shards_[rank]); ++part) {
    std::vector<PendingTensor> tensors;
    for (const ShardAddress address : shards_[rank][part]) {
      add_shard_tensors(*codec_, config_->tables[address.table],
                        plan_->tables[address.table].shards[address.shard].columns,
                        contents_of(address), tensors);
    }
    for (std::size_t i = 0; rank == 0 && part == 0 && i < unsharded.size(); ++i) {
      const SavedTensor& tensor = unsharded[i].second;
      const TensorEntry entry{Dtype::F32, tensor.shape};
      require_size("values of a saved tensor", count_of(tensor.values),
                   entry.size_bytes() / bytes_per_element(Dtype::F32));
      tensors.push_back({unsharded[i].first, entry,
                         [&tensor](ChecksummedFile& file) { file.append(tensor.values); }});
    }
    const std::string name = shard_file_name(generation_, rank, part);
    files[name] = write_tensors(directory_->files(), directory_->path_of(name), std::move(tensors));
  }
  return files;
}

Manifest CheckpointWriter::manifest(const TrainingState& state, SavedFiles files) const {
  Manifest manifest{plan_->world.size, state.position, tables_, {}, std::move(files)};
  for (const auto& tensor : state.tensors) manifest.tensors.push_back(tensor.first);
  return manifest;
}

}  // namespace shardsim::io
