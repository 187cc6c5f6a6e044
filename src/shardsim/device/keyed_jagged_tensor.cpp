#include "shardsim/device/keyed_jagged_tensor.h"

#include <fmt/core.h>

#include <set>

namespace shardsim {
namespace {

void require_batch_size(const char* field, std::int64_t size, std::int64_t expected,
                        const char* reason) {
  if (size == expected) return;
  throw InputError(fmt::format("the batch has {} {}, but {} {}", size, field, expected, reason),
                   "Build the batch with JaggedBatch::add, which keeps its fields in step.");
}

std::vector<std::int64_t> checked_offsets(const JaggedBatch& batch) {
  std::vector<std::int64_t> offsets(batch.lengths.size() + 1);
  for (std::size_t bag = 0; bag < batch.lengths.size(); ++bag) {
    if (batch.lengths[bag] < 0) {
      throw InputError(fmt::format("bag {} of the batch has length {}", bag, batch.lengths[bag]),
                       "Give an empty bag the length 0.");
    }
    offsets[bag + 1] = offsets[bag] + batch.lengths[bag];
  }
  require_batch_size("values", count_of(batch.values), offsets.back(), "is the sum of its lengths");
  if (!batch.weights.empty()) {
    require_batch_size("weights", count_of(batch.weights), count_of(batch.values), "values");
  }
  return offsets;
}

void check_samples(const std::string& key, std::int64_t stride, std::int64_t bag_count,
                   std::span<const std::int64_t> inverse) {
  const std::int64_t sample_count = inverse.empty() ? bag_count : count_of(inverse);
  if (sample_count != stride) {
    throw InputError(fmt::format(R"(feature "{}" covers {} samples in a batch of {})", key,
                                 sample_count, stride),
                     "Give it one bag for each sample, or one inverse index for each sample.");
  }
  for (std::size_t sample = 0; sample < inverse.size(); ++sample) {
    if (Range{0, bag_count}.contains(inverse[sample])) continue;
    throw InputError(fmt::format(R"(feature "{}", sample {}: inverse index {} with {} bags)", key,
                                 sample, inverse[sample], bag_count),
                     "An inverse index counts the feature's own bags from 0.");
  }
}

}  // namespace

KeyedJaggedTensor KeyedJaggedTensor::on_host(const JaggedBatch& batch) {
  const std::int64_t key_count = count_of(batch.keys);
  require_batch_size("strides per key", count_of(batch.stride_per_key), key_count, "keys");
  if (!batch.inverse_indices.empty()) {
    require_batch_size("lists of inverse indices", count_of(batch.inverse_indices), key_count,
                       "keys");
  }
  const std::vector<std::int64_t> offsets = checked_offsets(batch);

  KeyedJaggedTensor tensor;
  tensor.stride_ = batch.stride;
  std::set<std::string_view> names;
  std::vector<std::int64_t> all_inverse;
  std::int64_t bag_end = 0;
  for (std::int64_t key = 0; key < key_count; ++key) {
    const std::string& name = batch.keys[key];
    if (!names.insert(name).second) {
      throw InputError(fmt::format(R"(the batch has feature "{}" twice)", name), "Drop one.");
    }
    const std::int64_t bag_count = batch.stride_per_key[key];
    if (bag_count < 0 || bag_count > count_of(batch.lengths) - bag_end) {
      require_batch_size("lengths left", count_of(batch.lengths) - bag_end, bag_count,
                         "bags in its next key");
    }
    std::span<const std::int64_t> inverse;
    if (!batch.inverse_indices.empty()) inverse = batch.inverse_indices[key];
    check_samples(name, batch.stride, bag_count, inverse);

    const Range bags{bag_end, bag_end + bag_count};
    const Range inverse_range{count_of(all_inverse), count_of(all_inverse) + count_of(inverse)};
    tensor.keys_.push_back({name, bags, {offsets[bags.begin], offsets[bags.end]}, inverse_range});
    all_inverse.insert(all_inverse.end(), inverse.begin(), inverse.end());
    bag_end = bags.end;
  }
  require_batch_size("lengths", count_of(batch.lengths), bag_end, "bags");

  tensor.lengths_ = Tensor<std::int32_t>::on_host(batch.lengths, "batch lengths");
  tensor.offsets_ = Tensor<std::int64_t>::on_host(offsets, "batch offsets");
  tensor.values_ = Tensor<std::int64_t>::on_host(batch.values, "batch ids");
  if (!batch.weights.empty()) {
    tensor.weights_ = Tensor<float>::on_host(batch.weights, "batch weights");
  }
  if (!all_inverse.empty()) {
    tensor.inverse_indices_ = Tensor<std::int64_t>::on_host(all_inverse, "inverse indices");
  }
  return tensor;
}

KeyedJaggedTensor KeyedJaggedTensor::to(Stream& stream) const {
  KeyedJaggedTensor copy = *this;
  copy.lengths_ = lengths_.to(stream);
  copy.offsets_ = offsets_.to(stream);
  copy.values_ = values_.to(stream);
  copy.weights_ = weights_.to(stream);
  copy.inverse_indices_ = inverse_indices_.to(stream);
  if (keys_.empty() || offsets_.device().kind != DeviceKind::Host ||
      !copy.offsets_.region().allocation->gpu()) {
    return copy;
  }
  for (Key& key : copy.keys_) {
    Bounds bounds;
    for (const std::int64_t id : part_of(values_.span(), key.ids)) {
      bounds.largest_id = std::max(bounds.largest_id, static_cast<std::uint64_t>(id));
    }
    for (const std::int32_t length : part_of(lengths_.span(), key.bags)) {
      bounds.longest_bag = std::max(bounds.longest_bag, length);
    }
    key.bounds = bounds;
  }
  return copy;
}

void KeyedJaggedTensor::record_stream(Stream& stream) const {
  for (const Region& region : regions()) {
    if (region.allocation != nullptr) region.allocation->record_stream(stream);
  }
}

std::optional<KeyedJaggedTensor::Key> KeyedJaggedTensor::find(std::string_view name) const {
  const auto found = std::ranges::find(keys_, name, &Key::name);
  if (found == keys_.end()) return std::nullopt;
  return *found;
}

std::vector<Region> KeyedJaggedTensor::regions() const {
  return {values_.region(), lengths_.region(), offsets_.region(), weights_.region(),
          inverse_indices_.region()};
}

std::function<JaggedBatch(HostAccess&)> KeyedJaggedTensor::reader() const {
  return [keys = keys_, stride = stride_, lengths = lengths_.span(), values = values_.span(),
          weights = weights_.span(), all_inverse = inverse_indices_.span()](HostAccess& host) {
    JaggedBatch batch{.stride = stride,
                      .lengths = host.copy_of(lengths),
                      .values = host.copy_of(values),
                      .weights = host.copy_of(weights)};
    const std::span<const std::int64_t> inverse = host.read(all_inverse);
    for (const Key& key : keys) {
      batch.keys.push_back(key.name);
      batch.stride_per_key.push_back(key.bags.size());
      batch.inverse_indices.push_back(to_vector(part_of(inverse, key.inverse)));
    }
    return batch;
  };
}

}  // namespace shardsim
