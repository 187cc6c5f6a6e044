#include "shardsim/embedding/sharded/pools.h"

#include <fmt/core.h>

#include <bit>

#include "shardsim/device/keyed_jagged_tensor.h"

namespace shardsim {
namespace {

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

TensorPool::TensorPool(const PoolConfig& config, Communicator& world, Stream& stream,
                       const PoolOptions& options)
    : stream_(&stream),
      observer_(options.observer),
      rows_(of_kind(config, false), config.dim, world, stream, options) {}

void TensorPool::update(std::span<const std::int64_t> ids, const Tensor<float>& values) {
  values.record_stream(*stream_);
  rows_.update(ids, values);
  report(true, ids, values);
}

Tensor<float> TensorPool::lookup(std::span<const std::int64_t> ids) {
  Tensor<float> values = rows_.lookup(ids);
  report(false, ids, values);
  return values;
}

void TensorPool::report(bool is_update, std::span<const std::int64_t> ids,
                        const Tensor<float>& values) {
  if (observer_ == nullptr) return;
  PoolCalled call{rows_.config().name, call_count_++, is_update, to_vector(ids)};
  stream_->enqueue(
      {.label = "observe",
       .reads = {values.region()},
       .run = [observer = observer_, call = std::move(call), from = values.span()]() mutable {
         call.values = to_vector(from);
         observer->observe(std::move(call));
       }});
}

KeyedJaggedTensorPool::KeyedJaggedTensorPool(const PoolConfig& config, Communicator& world,
                                             Stream& stream, const PoolOptions& options)
    : stream_(&stream),
      observer_(options.observer),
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
  report(true, ids, bags);
}

JaggedBatch KeyedJaggedTensorPool::lookup(std::span<const std::int64_t> ids) {
  const std::vector<std::int64_t> rows = download(*stream_, rows_.lookup(ids));
  JaggedBatch bags;
  std::int64_t first_word = 0;
  for (const PoolFeature& feature : rows_.config().feature_max_lengths) {
    unpack_feature(rows_.config(), feature, rows, first_word, bags);
    first_word += words_of(rows_.config(), feature);
  }
  report(false, ids, bags);
  return bags;
}

void KeyedJaggedTensorPool::report(bool is_update, std::span<const std::int64_t> ids,
                                   const JaggedBatch& bags) {
  if (observer_ == nullptr) return;
  observer_->observe(
      PoolCalled{rows_.config().name, call_count_++, is_update, to_vector(ids), {}, bags});
}

}  // namespace shardsim
