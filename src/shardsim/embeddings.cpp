#include "shardsim/embeddings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <utility>

#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/checkpoint/checkpoint_reader.h"
#include "shardsim/checkpoint/pretrained.h"
#include "shardsim/checkpoint/shared_outcome.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/embedding/own_kernel.h"

namespace shardsim {
namespace {

std::int32_t table_named(const EmbeddingsConfig& config, std::string_view name) {
  const auto found = std::ranges::find(config.tables, name, &TableConfig::name);
  if (found != config.tables.end()) return static_cast<std::int32_t>(found - config.tables.begin());
  std::string names;
  for (const TableConfig& table : config.tables) names += (names.empty() ? "" : ", ") + table.name;
  throw InputError(fmt::format("there is no table {:?}", name), "Choose from: " + names + ".");
}

ShardingOptions sharding_options_of(const EmbeddingsConfig& config,
                                    const CollectionOptions& options, Stream& stream) {
  if (options.local_world_size < 0) {
    throw ConfigError("local_world_size",
                      fmt::format("local_world_size is {}", options.local_world_size),
                      "Use a divisor of the world size, or 0 for one host.");
  }
  ShardingOptions sharding{.local_world_size = options.local_world_size,
                           .parts = parts_for(stream)};
  use_own_parts(options.parts, sharding.parts);
  for (const std::string& name : options.frozen_tables) {
    sharding.frozen_tables.push_back(table_named(config, name));
  }
  return sharding;
}

// Ranks that differ would meet in collectives of different sizes, which says nothing of the cause.
void require_same_frozen_tables(Stream& stream, Communicator& world, const EmbeddingsConfig& config,
                                const std::vector<std::int32_t>& frozen) {
  if (world.size() == 1) return;
  const auto by_rank = gather_from_all(stream, world, {"frozen tables"}, frozen);
  for (Rank rank = 1; rank < world.size(); ++rank) {
    for (const auto& [freezer, trainer] : {std::pair(0, rank), std::pair(rank, 0)}) {
      for (const std::int32_t table : by_rank[freezer]) {
        if (table >= count_of(config.tables) || std::ranges::count(by_rank[trainer], table) > 0) {
          continue;
        }
        throw InputError(fmt::format("table {:?} is frozen on rank {}, but not on rank {}",
                                     config.tables[table].name, freezer, trainer),
                         "Give every rank the same frozen_tables.");
      }
    }
  }
}

void require_whole_tensors(const TrainingState& state) {
  for (const auto& [name, tensor] : state.tensors) {
    double size = 1;
    for (const std::int64_t extent : tensor.shape) {
      size *= extent < 0 ? std::nan("") : static_cast<double>(extent);
    }
    if (size == static_cast<double>(tensor.values.size())) continue;
    throw InputError(fmt::format("tensor {:?} has {} values, which its shape does not hold", name,
                                 tensor.values.size()),
                     "Give it a shape whose sizes multiply to that.");
  }
}

}  // namespace

class EmbeddingCollection::Impl {
 public:
  Impl(EmbeddingsConfig config, Communicator* world, Device* device,
       const CollectionOptions& options)
      : own_device_(device == nullptr ? make_cpu_device() : nullptr),
        own_world_(world == nullptr ? make_single_rank_communicator() : nullptr),
        device_(device == nullptr ? *own_device_ : *device),
        world_(world == nullptr ? *own_world_ : *world),
        config_(std::move(config)),
        lookups_(lookups_of(config_.tables)),
        main_(device_.create_stream("main")),
        sharding_(sharding_options_of(config_, options, *main_)) {
    require_same_frozen_tables(*main_, world_, config_, sharding_.frozen_tables);
    embeddings_.emplace(config_, world_, *main_, sharding_);
  }

  [[nodiscard]] const EmbeddingsConfig& config() const { return config_; }
  [[nodiscard]] const std::vector<Lookup>& lookups() const { return lookups_; }

  std::vector<Vectors> forward(const JaggedBatch& batch, bool training) {
    require_intact();
    if (training) require_step_over("forward on a training batch");
    // A stream whose work has thrown runs nothing more. Batches are checked on one that is kept
    // only if they pass, which leaves the collection usable after a bad one.
    std::unique_ptr<Stream> input = input_ ? std::move(input_) : device_.create_stream("input");
    // A clock that counts updates goes on after a checkpoint, and evaluation does not move it.
    const StepInfo step{batch_count_, training, embeddings_->update_count()};
    const auto context =
        embeddings_->start_splits(*input, KeyedJaggedTensor::on_host(batch).to(*input), step);
    embeddings_->distribute_ids(*input, *context);
    ++batch_count_;

    main_->wait_for(*input, "lookup waits for input dist");
    input_ = std::move(input);
    embeddings_->lookup(*main_, *context);
    const Embeddings outputs = embeddings_->distribute_output(*main_, *context);
    if (training) {
      is_fresh_ = false;
      awaiting_backward_ = context;
      blocks_ = outputs.blocks;
    } else {
      embeddings_->finish_evaluation(*main_, *context);
    }
    return unpack(download(*main_, outputs.values), outputs.blocks);
  }

  void backward(const std::vector<Vectors>& gradients) {
    if (!awaiting_backward_) {
      throw InputError("backward has no training batch to go with",
                       "Call forward with training = true first.");
    }
    const Tensor<float> packed = upload(*main_, packed_gradients(gradients), "output gradients");
    embeddings_->backward(*main_, *std::exchange(awaiting_backward_, nullptr), packed);
    main_->synchronize();
  }

  /// Without a table, for all of them.
  void set_learning_rate(std::optional<std::int32_t> table, float rate) {
    if (!std::isfinite(rate) || rate < 0) {
      throw InputError(fmt::format("the learning rate is {}", rate),
                       "Use a finite number that is at least 0.");
    }
    for (std::int32_t each = 0; each < count_of(config_.tables); ++each) {
      if (table.value_or(each) == each) config_.tables[each].optimizer.learning_rate = rate;
    }
    if (!embeddings_) return;
    for (const auto& shard : embeddings_->held_shards()) {
      shard->set_learning_rate(config_.tables[shard->table()].optimizer.learning_rate);
    }
  }

  void load_weights(std::int32_t table, const WeightsSource& source) {
    require_step_over("load_weights");
    if (is_checkpoint_torn_) require_intact();
    check_pretrained(*main_, world_, source, *embeddings_, table);
    is_fresh_ = false;
    torn_tables_.insert(table);
    load_pretrained(*main_, world_, source, *embeddings_, table);
    torn_tables_.erase(table);
  }

  void save(const std::string& directory, const TrainingState& state) {
    require_intact();
    require_step_over("save");
    io::run_on_all_ranks(
        *main_, world_, "check saved tensors", {},
        [saved = world_.rank() == 0 ? state : TrainingState()] { require_whole_tensors(saved); });
    save_checkpoint(*main_, world_, local_file_system(), directory, *embeddings_, state);
  }

  RestoredState load(const std::string& directory) {
    require_step_over("load");
    // A missing checkpoint, or another model's, must leave the tables as they are.
    if (embeddings_) {
      io::run_on_all_ranks(
          *main_, world_, "check checkpoint", {},
          [directory, config = config_, plan = embeddings_->plan()] {
            io::CheckpointReader(local_file_system(), directory).require_model(config, plan);
          });
    }
    is_checkpoint_torn_ = true;
    // A checkpoint leaves out the rows that still have their initial weights.
    if (!std::exchange(is_fresh_, false)) embeddings_.emplace(config_, world_, *main_, sharding_);
    LoadedCheckpoint loaded =
        load_checkpoint(*main_, world_, local_file_system(), directory, *embeddings_);
    is_checkpoint_torn_ = false;
    torn_tables_.clear();

    RestoredState restored{std::move(loaded.state)};
    for (std::size_t table = 0; table < config_.tables.size(); ++table) {
      std::ranges::move(warnings_of(config_.tables[table].name, loaded.conversions[table]),
                        std::back_inserter(restored.warnings));
    }
    return restored;
  }

 private:
  void require_intact() const {
    if (is_checkpoint_torn_) {
      throw InputError("the tables hold part of a checkpoint that failed to load",
                       "Load a whole checkpoint, or make a new collection.");
    }
    if (torn_tables_.empty()) return;
    throw InputError(fmt::format("table {:?} holds part of a file that failed to load",
                                 config_.tables[*torn_tables_.begin()].name),
                     "Load its weights again, or make a new collection.");
  }

  void require_step_over(std::string_view call) const {
    if (!awaiting_backward_) return;
    throw InputError(fmt::format("{} comes before the last training batch's backward", call),
                     "Call backward first. To look up without training, pass training = false.");
  }

  [[nodiscard]] std::vector<float> packed_gradients(const std::vector<Vectors>& gradients) const {
    if (gradients.size() != blocks_.size()) {
      throw InputError(
          fmt::format("there are {} gradients for {} outputs", gradients.size(), blocks_.size()),
          "Give one for each output, in their order.");
    }
    std::optional<std::vector<Vectors>> filled;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const Vectors& given = gradients[i];
      const VectorBlock& block = blocks_[i];
      if (given.values.empty() &&
          std::ranges::count(sharding_.frozen_tables, lookups_[i].table) > 0) {
        if (!filled) filled = gradients;
        (*filled)[i].values.resize(block.count * block.width);
      } else if (given.count != block.count || given.width != block.width ||
                 count_of(given.values) != block.count * block.width) {
        throw InputError(
            fmt::format("the gradient of {:?} is {} x {} in {} values, but its output is {} x {}",
                        lookups_[i].output_name, given.count, given.width, given.values.size(),
                        block.count, block.width),
            "Shape each gradient like its output.");
      }
    }
    return pack(filled ? *filled : gradients, blocks_);
  }

  std::unique_ptr<Device> own_device_;
  std::unique_ptr<Communicator> own_world_;
  Device& device_;
  Communicator& world_;
  EmbeddingsConfig config_;  ///< With the current learning rates.
  std::vector<Lookup> lookups_;
  std::unique_ptr<Stream> main_;
  std::unique_ptr<Stream> input_;  ///< Null at first, and after a bad batch.
  ShardingOptions sharding_;
  std::optional<ShardedEmbeddings> embeddings_;  ///< Empty if `load` failed to make them anew.
  std::int64_t batch_count_ = 0;
  std::shared_ptr<BatchContext> awaiting_backward_;
  std::vector<VectorBlock> blocks_;
  bool is_fresh_ = true;
  bool is_checkpoint_torn_ = false;
  std::set<std::int32_t> torn_tables_;
};

EmbeddingCollection::EmbeddingCollection(EmbeddingsConfig config, const CollectionOptions& options)
    : impl_(std::make_unique<Impl>(std::move(config), nullptr, nullptr, options)) {}

EmbeddingCollection::EmbeddingCollection(EmbeddingsConfig config, Device& device,
                                         const CollectionOptions& options)
    : impl_(std::make_unique<Impl>(std::move(config), nullptr, &device, options)) {}

EmbeddingCollection::EmbeddingCollection(EmbeddingsConfig config, Communicator& world,
                                         const CollectionOptions& options)
    : impl_(std::make_unique<Impl>(std::move(config), &world, nullptr, options)) {}

EmbeddingCollection::EmbeddingCollection(EmbeddingsConfig config, Communicator& world,
                                         Device& device, const CollectionOptions& options)
    : impl_(std::make_unique<Impl>(std::move(config), &world, &device, options)) {}

EmbeddingCollection::EmbeddingCollection(EmbeddingCollection&& other) noexcept = default;
EmbeddingCollection& EmbeddingCollection::operator=(EmbeddingCollection&& other) noexcept = default;
EmbeddingCollection::~EmbeddingCollection() = default;

std::vector<Vectors> EmbeddingCollection::forward(const JaggedBatch& batch, bool training) {
  return impl_->forward(batch, training);
}

void EmbeddingCollection::backward(const std::vector<Vectors>& gradients) {
  impl_->backward(gradients);
}

std::size_t EmbeddingCollection::index_of(std::string_view output_name) const {
  const std::vector<Lookup>& lookups = impl_->lookups();
  const auto found = std::ranges::find(lookups, output_name, &Lookup::output_name);
  if (found == lookups.end()) {
    throw InputError(fmt::format("there is no output {:?}", output_name),
                     "Use a feature's name, or feature@table if several tables read it.");
  }
  return found - lookups.begin();
}

void EmbeddingCollection::set_learning_rate(float rate) {
  impl_->set_learning_rate(std::nullopt, rate);
}

void EmbeddingCollection::set_learning_rate(std::string_view table, float rate) {
  impl_->set_learning_rate(table_named(impl_->config(), table), rate);
}

void EmbeddingCollection::load_weights(std::string_view table, const std::string& path,
                                       const std::string& tensor) {
  impl_->load_weights(table_named(impl_->config(), table), {&local_file_system(), path, tensor});
}

void EmbeddingCollection::save(const std::string& directory, const TrainingState& state) {
  impl_->save(directory, state);
}

RestoredState EmbeddingCollection::load(const std::string& directory) {
  return impl_->load(directory);
}

}  // namespace shardsim
