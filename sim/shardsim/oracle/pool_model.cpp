#include "shardsim/oracle/pool_model.h"

#include <algorithm>

namespace shardsim::sim::oracle {
namespace {

using PoolEntries = std::vector<PoolEntry>;

std::optional<PoolEntries> vector_entries(const PoolConfig& config, const PoolCalled& call) {
  if (count_of(call.values) != count_of(call.ids) * config.dim) return std::nullopt;
  PoolEntries entries;
  for (auto first = call.values.begin(); first != call.values.end(); first += config.dim) {
    entries.push_back({{.values = {first, first + config.dim}}});
  }
  return entries;
}

std::optional<PoolEntries> bag_entries(const PoolConfig& config, const PoolCalled& call) {
  const JaggedBatch& bags = call.bags;
  if (call.ids.empty()) return PoolEntries();
  if (!std::ranges::equal(bags.keys, config.feature_max_lengths, {}, {}, &PoolFeature::name) ||
      bags.lengths.size() != bags.keys.size() * call.ids.size() ||
      (config.weighted && bags.weights.size() != bags.values.size())) {
    return std::nullopt;
  }
  PoolEntries entries(call.ids.size());
  std::size_t next = 0;
  for (std::size_t bag = 0; bag < bags.lengths.size(); ++bag) {
    PoolPart& part = entries[bag % entries.size()].emplace_back();
    for (std::int32_t i = 0; i < bags.lengths[bag]; ++i, ++next) {
      if (next == bags.values.size()) return std::nullopt;
      part.ids.push_back(bags.values[next]);
      if (config.weighted) part.values.push_back(bags.weights[next]);
    }
  }
  if (next != bags.values.size()) return std::nullopt;
  return entries;
}

}  // namespace

std::optional<PoolEntries> entries_of(const PoolConfig& config, const PoolCalled& call) {
  return config.dim > 0 ? vector_entries(config, call) : bag_entries(config, call);
}

PoolModel::PoolModel(const PoolConfig& config) : unwritten_(config.feature_max_lengths.size()) {
  if (config.dim > 0) unwritten_ = {{.values = std::vector<float>(config.dim)}};
}

const PoolEntry& PoolModel::read(std::int64_t id) const {
  const auto found = entries_.find(id);
  return found == entries_.end() ? unwritten_ : found->second;
}

}  // namespace shardsim::sim::oracle
