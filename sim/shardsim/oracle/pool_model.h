#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/observer.h"

namespace shardsim::sim::oracle {

/// A KJT pool's bag for one feature or, with no ids, a tensor pool's vector.
struct PoolPart {
  std::vector<std::int64_t> ids;
  std::vector<float> values;

  friend bool operator==(const PoolPart&, const PoolPart&) = default;
};

using PoolEntry = std::vector<PoolPart>;

/// One entry for each id of the call; nothing if its sizes do not add up.
[[nodiscard]] std::optional<std::vector<PoolEntry>> entries_of(const PoolConfig& config,
                                                               const PoolCalled& call);

/// A pool is a map in which the last write wins, however it is sharded or copied.
class PoolModel {
 public:
  explicit PoolModel(const PoolConfig& config);

  void write(std::int64_t id, PoolEntry entry) { entries_[id] = std::move(entry); }
  [[nodiscard]] const PoolEntry& read(std::int64_t id) const;

 private:
  PoolEntry unwritten_;
  std::map<std::int64_t, PoolEntry> entries_;
};

}  // namespace shardsim::sim::oracle
