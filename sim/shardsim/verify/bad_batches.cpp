#include "shardsim/verify/bad_batches.h"

#include <fmt/core.h>

#include <array>
#include <limits>
#include <string_view>

#include "shardsim/core/lookup.h"
#include "shardsim/device/keyed_jagged_tensor.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kLongestSpoiltBag = 1000;

struct BadBatch {
  JaggedBatch batch;
  std::string flaw;
  std::string named;  ///< What the error must say.
};

std::int64_t position_in(Range range, Random random) {
  return range.begin + random.below(range.size());
}

BadBatch with_id_outside(JaggedBatch batch, const TableConfig& table, Range ids, Random random) {
  const std::array outside{std::int64_t{-1}, table.num_embeddings,
                           std::numeric_limits<std::int64_t>::min(),
                           std::numeric_limits<std::int64_t>::max()};
  const std::int64_t id = outside.at(random.at(0).below(count_of(outside)));
  batch.values[position_in(ids, random.at(1))] = id;
  return {std::move(batch), "an id outside its table", fmt::format("id {} ", id)};
}

BadBatch with_long_bag(JaggedBatch batch, std::int64_t bag, std::int64_t first_id,
                       std::int64_t length) {
  const std::int64_t added = length - batch.lengths[bag];
  batch.lengths[bag] = static_cast<std::int32_t>(length);
  batch.values.insert(batch.values.begin() + first_id, added, 0);
  if (!batch.weights.empty()) batch.weights.resize(batch.values.size(), 1);
  return {std::move(batch), "a bag longer than max_length", fmt::format("{} ids", length)};
}

std::vector<BadBatch> bad_batches_for(const TableConfig& table, const std::string& feature,
                                      const JaggedBatch& legal, Flaws flaws, Random random) {
  const KeyedJaggedTensor tensor = KeyedJaggedTensor::on_host(legal);
  const std::optional<KeyedJaggedTensor::Key> key = tensor.find(feature);
  std::vector<BadBatch> bad;
  if (!key || key->ids.size() == 0 || legal.stride == 0) return bad;
  bad.push_back({legal, "a feature missing", feature});
  std::ranges::replace(bad.back().batch.keys, feature, std::string());
  bad.push_back({legal, "an id missing", "sum of its lengths"});
  bad.back().batch.values.pop_back();

  const auto& processor = table.feature_processor;
  if (table.weighted && !processor) {
    bad.push_back({legal, "its weights missing", "weights"});
    bad.back().batch.weights.clear();
  }
  // A table that truncates its bags reads only some of the ids.
  if (flaws == Flaws::FoundOnHost || (processor && processor->truncate)) return bad;
  if (table.bounds_check == BoundsCheck::Error && !table.managed_collision)
    bad.push_back(with_id_outside(legal, table, key->ids, random.at(0)));
  if (processor && processor->max_length < kLongestSpoiltBag) {
    const std::int64_t bag = position_in(key->bags, random.at(1));
    bad.push_back(
        with_long_bag(legal, bag, tensor.offsets().span()[bag], processor->max_length + 1));
  }
  return bad;
}

}  // namespace

void check_bad_batches(const std::vector<TableConfig>& tables, const JaggedBatch& legal,
                       Flaws flaws, Random random,
                       const std::function<void(const JaggedBatch&)>& forward) {
  const std::vector<Lookup> lookups = lookups_of(tables);
  const Lookup& lookup = lookups.at(random.at(0).below(count_of(lookups)));
  for (const BadBatch& bad :
       bad_batches_for(tables[lookup.table], lookup.feature, legal, flaws, random.at(1))) {
    try {
      forward(bad.batch);
    } catch (const InputError& error) {
      if (std::string_view(error.what()).find(bad.named) != std::string_view::npos) continue;
      throw InvariantError(
          fmt::format("it refused a batch with {} for another cause: {}", bad.flaw, error.what()));
    }
    throw InvariantError(fmt::format("it took a batch with {}", bad.flaw));
  }
}

}  // namespace shardsim::sim
