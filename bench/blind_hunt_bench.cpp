// The blind hunt: for each injectable bug, how many generated cases it takes to find it, and how
// small the shrinker makes the case. Nothing here, or in the generator, reads a bug's fixture.
//
// `fuzz` makes no analyses, so the analyzer's bugs are hunted apart, among generated analyses
// alone.
//
// Usage: blind_hunt_bench [SEED [BUG...]]
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/bugs/substitutes.h"
#include "shardsim/fuzz/campaign.h"
#include "shardsim/os/machine_limits.h"
#include "tools/analyze/analysis_bugs.h"
#include "tools/analyze/analysis_run.h"

namespace shardsim::sim::fuzz {
namespace {

constexpr std::int64_t kHuntedCases = 5000;

std::optional<Failure> hunt(const std::string& bug, std::uint64_t seed) {
  const CaseSpace space{.seed = seed};
  const CampaignOptions options{.space = space,
                                .case_count = kHuntedCases,
                                .inject = bug,
                                .worker_count = usable_core_count(),
                                .stops_at_failure = true};
  const CampaignResult result = run_campaign(options);
  // A case that also fails without the bug has not found it.
  if (result.failures.empty() || !result.failures.front().needs_fault) return std::nullopt;
  return result.failures.front();
}

template <typename Measure>
long upper_median(std::vector<Failure> failures, Measure measure) {
  std::ranges::sort(failures, {}, measure);
  return measure(failures[failures.size() / 2]);
}

bool print_summary(const std::vector<Failure>& found, std::size_t bug_count) {
  const double share = 100 * static_cast<double>(found.size()) / static_cast<double>(bug_count);
  std::printf("\nfound %zu of %zu within %ld cases: %.1f%% (target: 95%%)\n", found.size(),
              bug_count, kHuntedCases, share);
  if (found.empty()) return false;
  const long ranks = upper_median(found, [](const Failure& each) { return each.size.ranks; });
  const long tables = upper_median(found, [](const Failure& each) { return each.size.tables; });
  const long ids = upper_median(found, [](const Failure& each) { return each.size.ids; });
  std::printf("median cases to find: %ld\n",
              upper_median(found, [](const Failure& each) { return each.case_number + 1; }));
  std::printf("median shrunk case: ranks %ld, tables %ld, ids %ld (target: at most 3, 1, 8)\n",
              ranks, tables, ids);
  return share >= 95 && ranks <= 3 && tables <= 1 && ids <= 8;
}

bool hunt_each(const std::vector<std::string>& bugs, std::uint64_t seed) {
  std::printf("%-48s %6s %6s %6s %6s %6s %6s  %s\n", "bug", "cases", "ranks", "tables", "steps",
              "ids", "runs", "check");
  std::vector<Failure> found;
  for (const std::string& bug : bugs) {
    if (const std::optional<Failure> failure = hunt(bug, seed)) {
      const CaseSize& size = failure->size;
      std::printf("%-48s %6ld %6ld %6ld %6ld %6ld %6ld  %s\n", bug.c_str(),
                  failure->case_number + 1, size.ranks, size.tables, size.steps, size.ids,
                  failure->shrink_runs, failure->check.c_str());
      found.push_back(*failure);
    } else {
      std::printf("%-48s not found\n", bug.c_str());
    }
    std::fflush(stdout);
  }
  return print_summary(found, bugs.size());
}

bool hunt_in_analyses(const std::string& bug, std::uint64_t seed) {
  for (std::int64_t number = 0; number < kHuntedCases; ++number) {
    const AnalysisScenario scenario = generate_analysis_scenario(Random(seed).at(number));
    const AnalysisVerdict verdict = judge_analysis(scenario, observe_analysis(scenario, bug));
    if (verdict.ok()) continue;
    if (!judge_analysis(scenario, observe_analysis(scenario)).ok()) break;
    std::printf("%-48s %6ld  %s\n", bug.c_str(), number + 1, verdict.findings[0].check.c_str());
    return true;
  }
  std::printf("%-48s not found\n", bug.c_str());
  return false;
}

bool hunt_all(const std::vector<std::string>& bugs, std::uint64_t seed) {
  std::vector<std::string> of_embeddings;
  std::vector<std::string> of_analyzer;
  for (const std::string& bug : bugs) {
    (std::ranges::binary_search(analyzer_bugs(), bug) ? of_analyzer : of_embeddings).push_back(bug);
  }
  bool ok = of_embeddings.empty() || hunt_each(of_embeddings, seed);
  if (of_analyzer.empty()) return ok;
  std::printf("\nnot counted above, and not shrunk: the analyzer's, among generated analyses\n");
  for (const std::string& bug : of_analyzer) ok = hunt_in_analyses(bug, seed) && ok;
  return ok;
}

std::vector<std::string> every_bug() {
  std::vector<std::string> bugs = injectable_bugs();
  for (const std::string& bug : analyzer_bugs()) bugs.push_back(bug);
  return bugs;
}

}  // namespace
}  // namespace shardsim::sim::fuzz

int main(int argc, char** argv) try {
  const std::uint64_t seed = argc > 1 ? std::strtoull(argv[1], nullptr, 10) : 1;
  const std::vector<std::string> bugs =
      argc > 2 ? std::vector<std::string>(argv + 2, argv + argc) : shardsim::sim::fuzz::every_bug();
  return shardsim::sim::fuzz::hunt_all(bugs, seed) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
