// The checks of a run of the data analyzer. Each keeps its first finding.
//
//   exact-cover        each rank's share is a range of the samples
//   exactly-once       each sample is in one share
//   happens-before     a barrier separates two ranks' uses of a file, unless both only read it, and
//                      a file holds all that was written to it when it is opened
//   reference-forward  the files are the oracle's, byte for byte
#include "tools/analyze/analysis_checks.h"

#include <fmt/core.h>

#include <algorithm>

#include "tools/analyze/analysis_model.h"

namespace shardsim::sim {
namespace {

bool check_share_ranges(const AnalysisScenario& scenario, const AnalysisObservations& seen,
                        AnalysisVerdict& verdict) {
  for (const auto& [rank, share] : seen.shares) {
    ++verdict.compared;
    if (0 <= share.begin && share.begin <= share.end && share.end <= scenario.samples) continue;
    verdict.findings.push_back(
        {.check = std::string(name_of_check(checks::Check::ExactCover)),
         .message = fmt::format("rank {} takes samples [{}, {}) of {}, which {}", rank, share.begin,
                                share.end, scenario.samples,
                                share.end < share.begin ? "ends before it starts" : "lies outside"),
         .ranks = {rank}});
    return false;
  }
  return true;
}

void check_each_sample_once(const AnalysisScenario& scenario, const AnalysisObservations& seen,
                            AnalysisVerdict& verdict) {
  std::vector<std::int32_t> takers(scenario.samples);
  std::string story;
  for (const auto& [rank, share] : seen.shares) {
    for (std::int64_t sample = share.begin; sample < share.end; ++sample) ++takers[sample];
    const std::vector<Rank>& workers = scenario.worker_ranks;
    const auto id = std::ranges::find(workers, rank) - workers.begin();
    story += fmt::format(
        "; rank {}{} takes [{}, {})", rank,
        workers.empty() ? "" : fmt::format(", started as worker {} of {},", id, workers.size()),
        share.begin, share.end);
  }
  verdict.compared += scenario.samples;
  const auto odd = std::ranges::find_if(takers, [](std::int32_t count) { return count != 1; });
  if (odd == takers.end()) return;
  verdict.findings.push_back(
      {std::string(name_of_check(checks::Check::ExactlyOnce)),
       fmt::format("sample {} is measured {} times{}", odd - takers.begin(), *odd, story)});
}

bool only_reads(const FileAccess& access) {
  return access.verb == "opens" || access.verb == "lists";
}

// A listing is about the names in its folder, but not the hidden ones, which are their writers'
// own.
std::vector<std::string> names_changed_by(const FileAccess& access) {
  const std::size_t slash = access.path.rfind('/');
  if (slash == std::string::npos || access.path[slash + 1] == '.') return {access.path};
  return {access.path, access.path.substr(0, slash)};
}

void check_file_order(const AnalysisObservations& seen, AnalysisVerdict& verdict) {
  std::map<std::string, std::vector<const FileAccess*>> uses;
  for (const FileAccess& access : seen.accesses) {
    ++verdict.compared;
    uses[access.path].push_back(&access);
    if (access.size == access.written) continue;
    return verdict.findings.push_back(
        {.check = std::string(name_of_check(checks::Check::HappensBefore)),
         .message = fmt::format("rank {} opens {} when it holds {} of the {} bytes written to it",
                                access.rank, access.path, access.size, access.written),
         .ranks = {access.rank}});
  }
  for (const FileAccess& change : seen.accesses) {
    if (only_reads(change)) continue;
    for (const std::string& name : names_changed_by(change)) {
      for (const FileAccess* other : uses[name]) {
        if (other->rank == change.rank || other->barriers_entered < change.barriers_passed ||
            change.barriers_entered < other->barriers_passed) {
          continue;
        }
        return verdict.findings.push_back(
            {.check = std::string(name_of_check(checks::Check::HappensBefore)),
             .message = fmt::format("rank {} {} {} and rank {} {} {}, with no barrier between them",
                                    other->rank, other->verb, other->path, change.rank, change.verb,
                                    change.path),
             .ranks = {other->rank, change.rank}});
      }
    }
  }
}

std::string difference_of(const std::string& actual, const std::string& expected) {
  const auto [ours, theirs] = std::ranges::mismatch(actual, expected);
  if (ours == actual.end() || theirs == expected.end()) {
    return fmt::format("has {} bytes, and should have {}", actual.size(), expected.size());
  }
  return fmt::format("has {} at byte {}, and should have {}", static_cast<std::uint8_t>(*ours),
                     ours - actual.begin(), static_cast<std::uint8_t>(*theirs));
}

void check_result_files(const AnalysisScenario& scenario, const AnalysisObservations& seen,
                        AnalysisVerdict& verdict) {
  const auto fail = [&](const std::string& path, const std::string& fault) {
    verdict.findings.push_back(
        {std::string(name_of_check(checks::Check::ReferenceForward)), path + " " + fault});
  };
  const auto expected = oracle::expected_analysis_files(samples_of(scenario), scenario.metrics,
                                                        scenario.num_embeddings);
  for (const auto& [path, bytes] : expected) {
    const auto actual = seen.files.find(path);
    if (actual == seen.files.end()) return fail(path, "is missing");
    if (actual->second != bytes) return fail(path, difference_of(actual->second, bytes));
    verdict.compared += count_of(bytes);
  }
  for (const auto& file : seen.files) {
    if (!expected.contains(file.first)) return fail(file.first, "should not be there");
  }
}

}  // namespace

AnalysisVerdict judge_analysis(const AnalysisScenario& scenario, const AnalysisObservations& seen) {
  AnalysisVerdict verdict;
  if (check_share_ranges(scenario, seen, verdict)) check_each_sample_once(scenario, seen, verdict);
  check_file_order(seen, verdict);
  // Errors and missing files are only consequences of what has been found so far.
  verdict.idle_bug = seen.idle_bug;
  if (verdict.ok()) verdict.findings = seen.failures;
  if (verdict.ok()) check_result_files(scenario, seen, verdict);
  return verdict;
}

}  // namespace shardsim::sim
