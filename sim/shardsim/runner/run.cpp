#include "shardsim/runner/run.h"

#include <algorithm>

#include "shardsim/checks/judge.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/runner/simulated_ranks.h"

namespace shardsim::sim {
namespace {

// A rank that meets bad input has found a mistake of the user's, not of the library's.
void rethrow_if_not_a_finding(const RuntimeReport& report) {
  if (!report.failure || !report.failure->error) return;
  try {
    std::rethrow_exception(report.failure->error);
  } catch (const InputError&) {
    throw;
  } catch (const EnvironmentError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (...) {
    return;
  }
}

bool compared_something(const Verdict& verdict, bool metadata_only) {
  const std::string_view needed = metadata_only ? "exact-cover" : "reference-forward";
  const auto check = std::ranges::find(verdict.checks, needed, &CheckResult::name);
  return check != verdict.checks.end() && check->compared > 0;
}

}  // namespace

RunResult run_scenario(const Scenario& scenario, const RunOptions& options) {
  preflight(scenario);
  const std::unique_ptr<Dealer> dealer = make_dealer(scenario);
  Judge judge(scenario, {.metadata_only = options.metadata_only,
                         .has_twin = !options.metadata_only,
                         .record = options.record});
  const RuntimeReport runtime = simulate_ranks(scenario, options, *dealer, judge);
  rethrow_if_not_a_finding(runtime);

  RunResult result{.world_size = scenario.world_size,
                   .seed = scenario.seed,
                   .schedule_seed = options.schedule_seed,
                   .schedule_fingerprint = runtime.schedule_fingerprint,
                   .backend = "sim",
                   .device = "cpu",
                   .simd = cpu_simd_target(),
                   .injected = options.inject,
                   .verdict = judge.finish(runtime)};
  for (const std::string& warning : dealer->warnings()) {
    result.verdict.warnings.push_back({.kind = "data", .message = warning});
  }
  result.ok =
      result.verdict.findings.empty() && compared_something(result.verdict, options.metadata_only);
  return result;
}

}  // namespace shardsim::sim
