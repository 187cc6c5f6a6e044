#include "shardsim/verify/closing.h"

#include <algorithm>

namespace shardsim::sim {
namespace {

bool ran_without_ids(const Verdict& verdict) {
  return verdict.verified_steps > 0 && !verdict.tables.empty() &&
         std::ranges::all_of(verdict.tables,
                             [](const TableSummary& table) { return table.activity.ids == 0; });
}

bool compared_something(const Verdict& verdict, bool metadata_only) {
  const std::string_view needed = metadata_only ? "exact-cover" : "reference-forward";
  const auto check = std::ranges::find(verdict.checks, needed, &CheckResult::name);
  return check != verdict.checks.end() && check->compared > 0;
}

}  // namespace

void close_result(const BatchLoader& loader, bool metadata_only, RunResult& result) {
  for (const std::string& warning : loader.warnings()) {
    result.verdict.warnings.push_back({.kind = "data", .message = warning});
  }
  result.data = loader.summary();
  result.weightless_features = loader.weightless_features();
  if (ran_without_ids(result.verdict)) {
    result.verdict.warnings.push_back({"no-ids", "every bag was empty, so no row was looked up"});
  }
  result.ok = result.verdict.findings.empty() && compared_something(result.verdict, metadata_only);
}

}  // namespace shardsim::sim
