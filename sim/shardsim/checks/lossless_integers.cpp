// Proves that no id or row lost bits on its way into the batch, to its owner or into a collision
// table. Other checks compare those integers in full; this one names the differences that narrowing
// explains.
//
// It leaves out what the run never needed: only ids and tables beyond 2^24 or 2^31 can show a loss.
#include <fmt/core.h>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

/// Converting back may saturate or wrap at 2^63, so the comparison is made in floating point.
template <typename Float>
bool went_through(std::int64_t expected, std::int64_t observed) {
  const long double narrowed = static_cast<Float>(expected);
  return narrowed == static_cast<long double>(observed) ||
         (narrowed == 0x1p63L && (observed == INT64_MAX || observed == INT64_MIN));
}

std::string_view narrowing_of(std::int64_t expected, std::int64_t observed) {
  if (observed == static_cast<std::int32_t>(expected) ||
      observed == static_cast<std::uint32_t>(expected)) {
    return "32 bits";
  }
  if (went_through<float>(expected, observed)) return "a float";
  return went_through<double>(expected, observed) ? "a double" : "";
}

}  // namespace

bool check_narrowing(const Site& site, std::int64_t expected, std::int64_t observed,
                     CheckResults& results) {
  const std::string_view type = expected == observed ? "" : narrowing_of(expected, observed);
  if (type.empty()) return false;
  results.fail(Check::LosslessIntegers, site,
               fmt::format("rank {} has {} for {}, which is what passing through {} leaves of it",
                           site.rank, observed, expected, type));
  return true;
}

void check_wide_routing(const ModelUnderTest& tested, const Site& site, CheckResults& results) {
  const TableConfig& table = tested.config.tables[tested.lookups[site.lookup].table];
  if (table.managed_collision || table.num_embeddings <= INT32_MAX) return;
  results.fail(Check::LosslessIntegers, site,
               fmt::format("ids from rank {} went astray among {} rows, which is more than 32-bit "
                           "ids or shard boundaries can count",
                           site.peer, table.num_embeddings));
}

}  // namespace shardsim::sim::checks
