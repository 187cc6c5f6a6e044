#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "shardsim/checks/check_results.h"
#include "shardsim/oracle/pool_model.h"
#include "shardsim/scenario/scenario.h"

// Proves that all ranks cut a pool alike and completely, that each shard is on the device that the
// map names, and that every lookup returns what was last written, bit for bit. It sees an entry
// only when some rank looks it up.
namespace shardsim::sim::checks {

class PoolChecks {
 public:
  PoolChecks(const Scenario& scenario, CheckResults& results);

  /// Each step looks every pool up, and a training step updates it first.
  void expect_step(bool training) {
    if (training) is_update_due_.push_back(true);
    is_update_due_.push_back(false);
  }
  void add(Rank rank, PoolPublished report);
  void add(Rank rank, PoolCalled report);
  /// After a run that was not cut short: every rank must have reported every call.
  void require_everything();

  [[nodiscard]] std::uint64_t digest() const { return digest_; }

 private:
  struct Pool {
    PoolConfig config;
    oracle::PoolModel model;
    std::map<Rank, PoolPublished> layouts;
    std::map<std::int64_t, std::map<Rank, PoolCalled>> open_calls;
    std::int64_t next_call = 0;
  };

  [[nodiscard]] Pool* find(Rank rank, const std::string& name);
  void fail(Check check, const Pool& pool, std::vector<Rank> ranks, const std::string& message);
  void check_cover(const Pool& pool, const PoolPublished& layout);
  void check_layouts(const Pool& pool);
  void check_call(Pool& pool, Rank rank, const PoolCalled& call);

  World world_;
  CheckResults& results_;
  std::vector<Pool> pools_;
  std::vector<bool> is_update_due_;  ///< By call.
  std::uint64_t digest_ = 0;
};

}  // namespace shardsim::sim::checks
