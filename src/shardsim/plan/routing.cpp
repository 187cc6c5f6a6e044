#include "shardsim/plan/routing.h"

#include <algorithm>

#include "shardsim/core/hash.h"
#include "shardsim/plan/arithmetic.h"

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

Router::Router(const TableConfig& table, const TablePlan& plan) : extent_(plan.row_count) {
  if (plan.row_shard_count == 1) {
    rule_ = Rule::OneShard;
    return;
  }
  const auto& collision = table.managed_collision;
  held_.reserve(plan.row_shard_count);
  for (std::int32_t p = 0; p < plan.row_shard_count; ++p) held_.push_back(plan.shards[p].rows);

  if (collision && collision->kind == CollisionKind::Mpzch) {
    rule_ = Rule::Buckets;
    extent_ = plan.bucket_count;
    for (std::int32_t p = 0; p < plan.row_shard_count; ++p) held_[p] = plan.shards[p].buckets;
  } else if (collision && collision->kind == CollisionKind::Hash) {
    rule_ = Rule::ModuloRows;
  } else if (collision && collision->input_hash_size > 0) {
    rule_ = Rule::Buckets;
    extent_ = 0;
    for (Range& range : held_) {
      range = {extent_, extent_ + (range.size() > 0 ? 1 : 0)};
      extent_ = range.end;
    }
  } else if (collision) {
    rule_ = Rule::HashedRows;
  }
  if (collision) input_hash_size_ = collision->input_hash_size;
  block_ = even_block_of(held_, extent_);
  if (rule_ == Rule::Rows && block_ > 0) rule_ = Rule::EvenRows;
}

IdHome Router::computed_home_of(std::int64_t id) const {
  if (rule_ == Rule::Buckets) return {shard_at(bucket_of(id, input_hash_size_, extent_)), id};
  if (rule_ == Rule::HashedRows) {
    const std::uint64_t row = hash_id(id, kRoutingHashSeed) % static_cast<std::uint64_t>(extent_);
    return {shard_at(static_cast<std::int64_t>(row)), id};
  }
  if (rule_ == Rule::ModuloRows) return {shard_at(bucket_of(id, 0, extent_)), id};
  const std::int32_t shard = shard_at(id);
  return {shard, id - held_[shard].begin};
}

std::int32_t Router::shard_at(std::int64_t position) const {
  if (block_ > 0) return static_cast<std::int32_t>(position / block_);
  // The last shard takes whatever no other does, so even a faulty split gives a shard that exists.
  const auto found = std::partition_point(held_.begin(), held_.end() - 1,
                                          [&](const Range& held) { return held.end <= position; });
  return static_cast<std::int32_t>(found - held_.begin());
}

std::int64_t bucket_of(std::int64_t id, std::int64_t input_hash_size, std::int64_t bucket_count) {
  const auto pattern = static_cast<std::uint64_t>(id);
  const auto buckets = static_cast<std::uint64_t>(bucket_count);
  if (input_hash_size > 0) {
    const auto span = static_cast<std::uint64_t>(divide_rounding_up(input_hash_size, bucket_count));
    if (pattern / span < buckets) return static_cast<std::int64_t>(pattern / span);
  }
  return static_cast<std::int64_t>(pattern % buckets);
}

Range bucket_rows(std::int64_t bucket, std::int64_t row_count, std::int64_t bucket_count) {
  return {share_of(row_count, bucket, bucket_count), share_of(row_count, bucket + 1, bucket_count)};
}

}  // namespace shardsim
