// Proves that the library refuses a batch that is illegal, such as one with an id outside its
// table. The scenario itself is validated before any rank starts.
#include <fmt/core.h>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {

bool check_preflight(const RankStep& at, bool was_accepted, CheckResults& results) {
  results.count(Check::Preflight, 1);
  for (std::int32_t lookup = 0; lookup < at.tested.lookup_count(); ++lookup) {
    const std::string& refusal = at.feature(lookup).refusal;
    if (refusal.empty()) continue;
    if (was_accepted) {
      results.fail(Check::Preflight, at.site(lookup),
                   fmt::format("rank {} looked up a batch in which {}", at.rank, refusal));
    }
    return false;
  }
  return true;
}

}  // namespace shardsim::sim::checks
