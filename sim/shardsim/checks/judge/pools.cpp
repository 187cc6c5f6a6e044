#include "shardsim/checks/judge/pools.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "shardsim/core/hash.h"
#include "shardsim/core/names.h"
#include "shardsim/core/random.h"

namespace shardsim::sim::checks {
namespace {

std::string describe_part(const oracle::PoolPart& part) {
  if (part.ids.empty()) return fmt::format("[{}]", fmt::join(part.values, ", "));
  const std::string ids = fmt::format("[{}]", fmt::join(part.ids, ", "));
  return part.values.empty() ? ids
                             : fmt::format("{} weighted [{}]", ids, fmt::join(part.values, ", "));
}

std::uint64_t digest_entry(Random place, const oracle::PoolEntry& entry) {
  for (const oracle::PoolPart& part : entry) {
    place = place.at(part.ids.size());
    for (const std::int64_t id : part.ids) place = place.at(id);
    for (const float value : part.values) place = place.at(std::bit_cast<std::uint32_t>(value));
  }
  return place.bits();
}

}  // namespace

PoolChecks::PoolChecks(const Scenario& scenario, CheckResults& results)
    : world_(world_of(scenario)), results_(results) {
  for (const PoolConfig& pool : scenario.pools) pools_.push_back({pool, oracle::PoolModel(pool)});
  results_.count(Check::Preflight, count_of(pools_));
}

PoolChecks::Pool* PoolChecks::find(Rank rank, const std::string& name) {
  for (Pool& pool : pools_) {
    if (pool.config.name == name) return &pool;
  }
  results_.fail(Check::ExactlyOnce, {.rank = rank},
                fmt::format("rank {} reports on a pool {:?} that does not exist", rank, name));
  return nullptr;
}

void PoolChecks::fail(Check check, const Pool& pool, std::vector<Rank> ranks,
                      const std::string& message) {
  if (results_.has_failed(check)) return;
  results_.fail(check, Finding{.message = fmt::format("pool {:?}: {}", pool.config.name, message),
                               .ranks = std::move(ranks),
                               .table = pool.config.name});
}

void PoolChecks::add(Rank rank, PoolPublished report) {
  Pool* pool = find(rank, report.pool);
  if (pool == nullptr) return;
  pool->layouts[rank] = std::move(report);
  if (count_of(pool->layouts) == world_.size) check_layouts(*pool);
}

void PoolChecks::check_cover(const Pool& pool, const PoolPublished& layout) {
  const bool replicated = pool.config.sharding_type == PoolSharding::ReplicatedRowWise;
  const std::int64_t shard_count = replicated ? world_.local_size : world_.size;
  results_.count(Check::ExactCover, shard_count);
  std::int64_t end = 0;
  for (const Range shard : layout.shards) {
    if (shard.begin != end || shard.end < shard.begin) {
      return fail(
          Check::ExactCover, pool, {0},
          fmt::format("after row {} comes a shard of rows {} to {}", end, shard.begin, shard.end));
    }
    end = shard.end;
  }
  if (end == pool.config.pool_size && count_of(layout.shards) == shard_count) return;
  fail(Check::ExactCover, pool, {0},
       fmt::format("{} shards hold {} rows, where {} should hold {}", layout.shards.size(), end,
                   shard_count, pool.config.pool_size));
}

void PoolChecks::check_layouts(const Pool& pool) {
  const PoolPublished& first = pool.layouts.begin()->second;
  check_cover(pool, first);
  if (results_.has_failed(Check::ExactCover)) return;
  for (const auto& [rank, layout] : pool.layouts) {
    const std::size_t shard = rank % first.shards.size();
    results_.count(Check::GlobalSizeAgreement, 2);
    if (layout.shards != first.shards) {
      fail(Check::GlobalSizeAgreement, pool, {0, rank},
           fmt::format("rank {} cuts it into other shards than rank 0 does", rank));
    } else if (layout.held_row_count != first.shards[shard].size()) {
      fail(Check::GlobalSizeAgreement, pool, {rank},
           fmt::format("rank {} holds {} rows of a shard of {}", rank, layout.held_row_count,
                       first.shards[shard].size()));
    }
    const std::vector<DeviceId>& map = pool.config.device_map;
    const DeviceId expected = map.empty() ? layout.rank_device : map[shard % map.size()];
    results_.count(Check::DevicePlacement, 1);
    if (layout.shard_device == expected) continue;
    fail(Check::DevicePlacement, pool, {rank},
         fmt::format("shard {} of rank {} is on {}, but the device map puts it on {}", shard, rank,
                     to_string(layout.shard_device), to_string(expected)));
  }
}

void PoolChecks::add(Rank rank, PoolCalled report) {
  Pool* pool = find(rank, report.pool);
  if (pool == nullptr) return;
  const std::int64_t number = report.call;
  if (number < pool->next_call ||
      !pool->open_calls[number].emplace(rank, std::move(report)).second) {
    return fail(Check::ExactlyOnce, *pool, {rank},
                fmt::format("rank {} reports call {} twice", rank, number));
  }
  for (auto next = pool->open_calls.begin();
       next != pool->open_calls.end() && next->first == pool->next_call &&
       count_of(next->second) == world_.size;
       next = pool->open_calls.erase(next), ++pool->next_call) {
    for (const auto& [caller, call] : next->second) check_call(*pool, caller, call);
  }
}

void PoolChecks::check_call(Pool& pool, Rank rank, const PoolCalled& call) {
  // A lookup that was taken for an update would never be compared.
  if (call.call < count_of(is_update_due_) && call.is_update != is_update_due_[call.call]) {
    return fail(Check::ExactlyOnce, pool, {rank},
                fmt::format("call {} of rank {} is not the {} that was due", call.call, rank,
                            call.is_update ? "lookup" : "update"));
  }
  auto entries = oracle::entries_of(pool.config, call);
  results_.count(Check::ShapeInvariants, 1);
  if (!entries) {
    return fail(Check::ShapeInvariants, pool, {rank},
                fmt::format("call {} of rank {} does not have one entry for each of its {} ids",
                            call.call, rank, call.ids.size()));
  }
  for (std::size_t i = 0; i < call.ids.size(); ++i) {
    oracle::PoolEntry& entry = (*entries)[i];
    if (call.is_update) {
      pool.model.write(call.ids[i], std::move(entry));
      continue;
    }
    digest_ += digest_entry(Random(hash_text(call.pool)).at(call.call).at(rank).at(i), entry);
    const oracle::PoolEntry& expected = pool.model.read(call.ids[i]);
    for (std::size_t part = 0; part < entry.size(); ++part) {
      const std::int64_t bag_lengths = pool.config.dim == 0 ? 1 : 0;
      results_.count_exact(Check::ReferenceForward, bag_lengths + count_of(expected[part].ids) +
                                                        count_of(expected[part].values));
      if (entry[part] == expected[part]) continue;
      fail(Check::ReferenceForward, pool, {rank},
           fmt::format("call {} of rank {} reads {} for id {}, which was last given {}", call.call,
                       rank, describe_part(entry[part]), call.ids[i],
                       describe_part(expected[part])));
    }
  }
}

void PoolChecks::require_everything() {
  for (const Pool& pool : pools_) {
    if (count_of(pool.layouts) < world_.size) {
      fail(Check::GlobalSizeAgreement, pool, {}, "not every rank published its shards");
    } else if (!pool.open_calls.empty() || pool.next_call < count_of(is_update_due_)) {
      fail(Check::ExactlyOnce, pool, {},
           fmt::format("not every rank made call {}", pool.next_call));
    }
  }
}

}  // namespace shardsim::sim::checks
