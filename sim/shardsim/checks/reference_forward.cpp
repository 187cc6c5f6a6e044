// Proves that every element of every output is what the oracle pools from the verified rows: the
// same float where the sum is exact in any order, and otherwise within the sum's rounding error.
//
// It leaves out errors smaller than that, and the sign of a zero.
#include <fmt/core.h>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

void compare_output(const Site& site, const oracle::RoutedFeature& routed,
                    oracle::TableModel& model, const Vectors& output, CheckResults& results) {
  const std::vector<oracle::Interval> vectors = model.predict_vectors(routed, site.rank);
  for (std::int64_t index = 0; index < output.count; ++index) {
    for (std::int64_t column = 0; column < output.width; ++column) {
      const oracle::Interval expected = vectors[routed.vector_of[index] * output.width + column];
      const float observed = output.values[index * output.width + column];
      if (results.admits(Check::ReferenceForward, expected, observed, 0)) continue;
      return results.fail(
          Check::ReferenceForward, site,
          fmt::format("rank {} outputs {} for its {} {}, column {}, but the oracle has {}",
                      site.rank, observed, routed.pooled ? "sample" : "id number", index, column,
                      describe(expected)),
          Element{"output", index, column, expected.low, expected.high});
    }
  }
}

}  // namespace

void check_reference_forward(const RankStep& at, const OutputProduced& output,
                             const OutputProduced* /*unfused*/, CheckResults& results) {
  for (std::int32_t lookup = 0; lookup < at.tested.lookup_count(); ++lookup) {
    compare_output(at.site(lookup), at.feature(lookup),
                   at.tested.models[at.tested.lookups[lookup].table], output.outputs[lookup],
                   results);
  }
}

}  // namespace shardsim::sim::checks
