// Proves that an evaluation step leaves every weight, optimizer state, position weight, resident id
// and step counter as it was. The state phase compares them with the oracle's, which evaluation
// does not touch, and brings any difference here.
//
// It leaves out MCH's history, which is not reported: ids that leak into it show at the next round.
#include <fmt/core.h>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {

void report_evaluation_write(const Site& site, std::string_view change, CheckResults& results) {
  results.fail(Check::ReadOnly, site,
               fmt::format("evaluation must change nothing, but rank {} {}", site.rank, change));
}

}  // namespace shardsim::sim::checks
