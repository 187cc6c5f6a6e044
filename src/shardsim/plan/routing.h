#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/plan/plan.h"
#include "shardsim/plan/route_rule.h"

namespace shardsim {

/// Finds the one row shard that owns an id. With u the id read as unsigned:
///  - a plain table: the shard that holds row `id`;
///  - MCH: the shard that holds row hash_id(id, kRoutingHashSeed) mod row_count or, given an
///    input_hash_size, the bucket_of(id)-th of the shards that have rows;
///  - MPZCH: the shard that holds bucket_of(id);
///  - plain hashing: the shard that holds row u mod row_count.
class Router {
 public:
  Router(const TableConfig& table, const TablePlan& plan);

  /// For a plain table, requires 0 <= id < row_count.
  [[nodiscard]] IdHome home_of(std::int64_t id) const { return rule_.home_of(id, held_.data()); }

  /// For a device that routes by itself.
  [[nodiscard]] const RouteRule& rule() const { return rule_; }
  [[nodiscard]] const std::vector<Range>& held() const { return held_; }

 private:
  RouteRule rule_;
  std::vector<Range> held_;
};

}  // namespace shardsim
