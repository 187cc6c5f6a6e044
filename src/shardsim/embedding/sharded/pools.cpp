#include "shardsim/embedding/sharded/pools.h"

#include <fmt/core.h>

#include <bit>
#include <numeric>
#include <utility>

#include "shardsim/core/names.h"
#include "shardsim/device/keyed_jagged_tensor.h"

namespace shardsim {
namespace {

std::unique_ptr<Stream> stream_on(std::optional<DeviceId> device, const Stream& callers,
                                  const PoolOptions& options) {
  if (!device || *device == callers.device()) return nullptr;
  if (!options.find_device) {
    throw ConfigError(
        "device_map",
        "the device map names " + to_string(*device) + ", but the pool was given no devices",
        "Set PoolOptions::find_device.");
  }
  return options.find_device(*device).create_stream("pool shard");
}

template <typename T>
Tensor<T> carried(const Tensor<T>& tensor, Stream& from, Stream& to, const char* wait_label) {
  if (&from == &to) return tensor;
  to.wait_for(from, wait_label);
  tensor.record_stream(to);
  return tensor.to(to);
}

// Row i of the result is row picks[i] of `values`.
template <typename T>
Tensor<T> picked_rows(Stream& stream, const PoolKernel& kernel, const Tensor<T>& values,
                      std::int64_t width, std::vector<std::int64_t> picks) {
  Tensor<T> picked(stream, count_of(picks) * width, "pool values");
  kernel.pick_rows(stream, values.region(), picked.region(), width * PoolShard<T>::kElementBytes,
                   std::move(picks));
  return picked;
}

Splits times_width(Splits splits, std::int64_t width) {
  for (Segment& segment : splits.send) segment.count *= width;
  for (Segment& segment : splits.receive) segment.count *= width;
  return splits;
}

// A KJT pool's row has, for each feature, the bag's length, room for its ids and, if weighted, room
// for the bits of their weights. Ids never pass through a float.
std::int64_t words_of(const PoolConfig& config, const PoolFeature& feature) {
  return 1 + feature.max_length * (config.weighted ? 2 : 1);
}

std::int64_t words_per_row(const PoolConfig& config) {
  std::int64_t words = 0;
  for (const PoolFeature& feature : config.feature_max_lengths) words += words_of(config, feature);
  return words;
}

void pack_feature(const PoolConfig& config, const PoolFeature& feature,
                  const KeyedJaggedTensor& bags, std::span<std::int64_t> rows,
                  std::int64_t first_word) {
  const auto key = bags.find(feature.name);
  const bool lacks_weights =
      key && config.weighted && key->ids.size() > 0 && bags.weights().empty();
  if (!key || lacks_weights) {
    throw InputError(fmt::format(R"(pool "{}": the update lacks {}feature "{}")", config.name,
                                 key ? "the weights of " : "", feature.name),
                     "An update replaces an id's whole entry, so give all of it.");
  }
  const auto inverse = part_of(bags.inverse_indices().span(), key->inverse);
  const std::int64_t row_words = words_per_row(config);
  for (std::int64_t sample = 0; sample < bags.stride(); ++sample) {
    const std::int64_t bag = key->bags.begin + (inverse.empty() ? sample : inverse[sample]);
    const std::int64_t first = bags.offsets().span()[bag];
    const std::int64_t length = bags.lengths().span()[bag];
    if (length > feature.max_length) {
      throw InputError(
          fmt::format(R"(pool "{}", feature "{}", sample {}: a bag of {} ids where {} fit)",
                      config.name, feature.name, sample, length, feature.max_length),
          "Shorten the bag, or raise the feature's entry in feature_max_lengths.");
    }
    const auto words = rows.subspan(sample * row_words + first_word);
    words[0] = length;
    for (std::int64_t i = 0; i < length; ++i) {
      words[1 + i] = bags.values().span()[first + i];
      if (!config.weighted) continue;
      words[1 + feature.max_length + i] =
          std::bit_cast<std::int32_t>(bags.weights().span()[first + i]);
    }
  }
}

void unpack_feature(const PoolConfig& config, const PoolFeature& feature,
                    std::span<const std::int64_t> rows, std::int64_t first_word,
                    JaggedBatch& batch) {
  const std::int64_t row_words = words_per_row(config);
  std::vector<std::vector<std::int64_t>> bags;
  std::vector<std::vector<float>> weights;
  for (std::int64_t row = 0; row < count_of(rows); row += row_words) {
    const auto words = rows.subspan(row + first_word, words_of(config, feature));
    bags.push_back(to_vector(part_of(words, {1, 1 + words[0]})));
    if (!config.weighted) continue;
    weights.emplace_back();
    for (const std::int64_t bits : part_of(words.subspan(1 + feature.max_length), {0, words[0]})) {
      weights.back().push_back(std::bit_cast<float>(static_cast<std::int32_t>(bits)));
    }
  }
  batch.add(feature.name, bags, weights);
}

const PoolConfig& of_kind(const PoolConfig& config, bool keyed_jagged) {
  if (config.feature_max_lengths.empty() != keyed_jagged) return config;
  throw ConfigError("feature_max_lengths",
                    fmt::format(R"(pool "{}" is not of the kind that is being made)", config.name),
                    "A KJT pool has feature_max_lengths, and a tensor pool has none.");
}

}  // namespace

template <typename T>
ShardedPool<T>::ShardedPool(PoolConfig config, std::int64_t width, Communicator& world,
                            Stream& stream, const PoolOptions& options)
    : config_(std::move(config)),
      width_(width),
      names_(std::make_shared<std::vector<std::string>>(1, config_.name)),
      plan_(plan_pool(
          config_,
          {world.size(), options.local_world_size > 0 ? options.local_world_size : world.size()},
          *options.split_rule)),
      own_shard_(static_cast<std::int32_t>(world.rank() % count_of(plan_.shards))),
      stream_(&stream),
      own_stream_(stream_on(plan_.devices[own_shard_], stream, options)),
      kernel_(options.kernel),
      shard_(shard_stream(), *kernel_, plan_.shards[own_shard_].size(), width),
      all_copies_(duplicate(world, "pool updates")) {
  std::vector<Rank> members(plan_.shards.size());
  std::iota(members.begin(), members.end(), world.rank() - own_shard_);
  own_copy_ = world.subgroup(members, "pool lookups");
  if (options.observer == nullptr) return;
  options.observer->observe(PoolPublished{.pool = config_.name,
                                          .shards = plan_.shards,
                                          .held_row_count = shard_.row_count(),
                                          .shard_device = shard_.device(),
                                          .rank_device = stream.device()});
}

// A group of several copies gets each shard's ids once for each copy.
template <typename T>
typename ShardedPool<T>::Delivery ShardedPool<T>::deliver(std::span<const std::int64_t> ids,
                                                          Communicator& group) {
  std::vector<std::vector<std::int64_t>> positions(plan_.shards.size());
  std::vector<std::int64_t> local_rows;
  for (const std::int64_t id : ids) {
    if (!Range{0, config_.pool_size}.contains(id)) {
      throw InputError(fmt::format(R"(id {}, at position {}, is outside pool "{}" of size {})", id,
                                   local_rows.size(), config_.name, config_.pool_size),
                       "Keep ids below pool_size.");
    }
    const RowHome home = plan_.home_of(GlobalRow{id});
    positions[home.row_shard].push_back(count_of(local_rows));
    local_rows.push_back(to_underlying(home.row));
  }

  Delivery delivery;
  Splits one_each;
  std::vector<std::int64_t> counts;
  std::vector<std::int64_t> rows;
  for (Rank peer = 0; peer < group.size(); ++peer) {
    const std::vector<std::int64_t>& sent = positions[peer % positions.size()];
    for (const std::int64_t position : sent) rows.push_back(local_rows[position]);
    delivery.order.insert(delivery.order.end(), sent.begin(), sent.end());
    counts.push_back(count_of(sent));
    add_segment(delivery.splits.send, peer, 0, count_of(sent));
    add_segment(one_each.send, peer, 0, 1);
  }
  one_each.receive = one_each.send;
  Stream& stream = *stream_;
  counts = download(stream, all_to_all(stream, group, name("pool counts"),
                                       upload(stream, counts, "pool counts"), std::move(one_each)));
  for (Rank peer = 0; peer < group.size(); ++peer) {
    add_segment(delivery.splits.receive, peer, 0, counts[peer]);
  }
  delivery.rows = carried(all_to_all(stream, group, name("pool ids"),
                                     upload(stream, rows, "pool ids"), delivery.splits),
                          stream, shard_stream(), "pool shard waits for ids");
  return delivery;
}

template <typename T>
void ShardedPool<T>::update(std::span<const std::int64_t> ids, const Tensor<T>& values) {
  if (values.size() != count_of(ids) * width_) {
    throw InputError(fmt::format(R"(pool "{}": {} values for {} ids of {} each)", config_.name,
                                 values.size(), ids.size(), width_),
                     "Give one entry for each id.");
  }
  Delivery delivery = deliver(ids, *all_copies_);
  const Tensor<T> arrived =
      all_to_all(*stream_, *all_copies_, name("pool values"),
                 picked_rows(*stream_, *kernel_, values, width_, std::move(delivery.order)),
                 times_width(delivery.splits, width_));
  shard_.update(shard_stream(), delivery.rows,
                carried(arrived, *stream_, shard_stream(), "pool shard waits for values"));
}

template <typename T>
Tensor<T> ShardedPool<T>::lookup(std::span<const std::int64_t> ids) {
  const Delivery delivery = deliver(ids, *own_copy_);
  const Tensor<T> found = carried(shard_.lookup(shard_stream(), delivery.rows), shard_stream(),
                                  *stream_, "lookup waits for pool shard");
  const Tensor<T> answers = all_to_all(*stream_, *own_copy_, name("pool values"), found,
                                       times_width(delivery.splits.reversed(), width_));
  std::vector<std::int64_t> answer_of_id(ids.size());
  for (std::int64_t sent = 0; sent < count_of(ids); ++sent)
    answer_of_id[delivery.order[sent]] = sent;
  return picked_rows(*stream_, *kernel_, answers, width_, std::move(answer_of_id));
}

template class ShardedPool<float>;
template class ShardedPool<std::int64_t>;

TensorPool::TensorPool(const PoolConfig& config, Communicator& world, Stream& stream,
                       const PoolOptions& options)
    : stream_(&stream), rows_(of_kind(config, false), config.dim, world, stream, options) {}

void TensorPool::update(std::span<const std::int64_t> ids, const Tensor<float>& values) {
  values.record_stream(*stream_);
  rows_.update(ids, values);
}

Tensor<float> TensorPool::lookup(std::span<const std::int64_t> ids) { return rows_.lookup(ids); }

KeyedJaggedTensorPool::KeyedJaggedTensorPool(const PoolConfig& config, Communicator& world,
                                             Stream& stream, const PoolOptions& options)
    : stream_(&stream),
      rows_(of_kind(config, true), words_per_row(config), world, stream, options) {}

void KeyedJaggedTensorPool::update(std::span<const std::int64_t> ids, const JaggedBatch& bags) {
  const PoolConfig& config = rows_.config();
  const KeyedJaggedTensor checked = KeyedJaggedTensor::on_host(bags);
  if (checked.stride() != count_of(ids)) {
    throw InputError(fmt::format(R"(pool "{}": {} samples for {} ids)", config.name,
                                 checked.stride(), ids.size()),
                     "Give one sample for each id.");
  }
  std::vector<std::int64_t> rows(checked.stride() * words_per_row(config));
  std::int64_t first_word = 0;
  for (const PoolFeature& feature : config.feature_max_lengths) {
    if (!ids.empty()) pack_feature(config, feature, checked, rows, first_word);
    first_word += words_of(config, feature);
  }
  rows_.update(ids, upload(*stream_, rows, "pool values"));
}

JaggedBatch KeyedJaggedTensorPool::lookup(std::span<const std::int64_t> ids) {
  const std::vector<std::int64_t> rows = download(*stream_, rows_.lookup(ids));
  JaggedBatch bags;
  std::int64_t first_word = 0;
  for (const PoolFeature& feature : rows_.config().feature_max_lengths) {
    unpack_feature(rows_.config(), feature, rows, first_word, bags);
    first_word += words_of(rows_.config(), feature);
  }
  return bags;
}

}  // namespace shardsim
