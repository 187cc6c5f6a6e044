#include "shardsim/plan/routing.h"

#include <algorithm>

namespace shardsim {
namespace {

/// The common size of the ranges if they are equal blocks of [0, extent), cut short at its end.
std::int64_t even_block_of(const std::vector<Range>& ranges, std::int64_t extent) {
  const std::int64_t block = ranges.front().size();
  std::int64_t begin = 0;
  for (const Range& range : ranges) {
    if (range != Range{begin, begin + std::min(block, extent - begin)}) return 0;
    begin = range.end;
  }
  return begin == extent ? block : 0;
}

}  // namespace

Router::Router(const TableConfig& table, const TablePlan& plan)
    : rule_{.shard_count = plan.row_shard_count, .extent = plan.row_count} {
  using Kind = RouteRule::Kind;
  if (plan.row_shard_count == 1) {
    rule_.kind = Kind::OneShard;
    return;
  }
  const auto& collision = table.managed_collision;
  held_.reserve(plan.row_shard_count);
  for (std::int32_t p = 0; p < plan.row_shard_count; ++p) held_.push_back(plan.shards[p].rows);

  if (collision && collision->kind == CollisionKind::Mpzch) {
    rule_.kind = Kind::Buckets;
    rule_.extent = plan.bucket_count;
    for (std::int32_t p = 0; p < plan.row_shard_count; ++p) held_[p] = plan.shards[p].buckets;
  } else if (collision && collision->kind == CollisionKind::Hash) {
    rule_.kind = Kind::ModuloRows;
  } else if (collision && collision->input_hash_size > 0) {
    rule_.kind = Kind::Buckets;
    rule_.extent = 0;
    for (Range& range : held_) {
      range = {rule_.extent, rule_.extent + (range.size() > 0 ? 1 : 0)};
      rule_.extent = range.end;
    }
  } else if (collision) {
    rule_.kind = Kind::HashedRows;
  }
  if (collision) rule_.input_hash_size = collision->input_hash_size;
  rule_.block = even_block_of(held_, rule_.extent);
  if (rule_.kind == Kind::Rows && rule_.block > 0) rule_.kind = Kind::EvenRows;
}

}  // namespace shardsim
