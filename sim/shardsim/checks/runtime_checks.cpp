// collective-match, no-deadlock, rank-error, happens-before and device-placement. The runtime
// proves them as the ranks run, because a violation would hang a run or corrupt its memory; this
// file turns what it saw into results.
//
// They leave out the schedules that did not run, except that happens-before sees an unordered
// access even where this schedule was lucky.
#include "shardsim/checks/runtime_checks.h"

#include <algorithm>

#include "shardsim/checks/check_results.h"
#include "shardsim/core/error.h"
#include "shardsim/runtime/process/job.h"
#include "shardsim/runtime/simt/emulated_gpu.h"

namespace shardsim::sim::checks {
namespace {

Check check_broken_by_error(const std::exception_ptr& error) {
  if (!error) return Check::RankError;
  try {
    std::rethrow_exception(error);
  } catch (const ShapeError&) {
    return Check::ShapeInvariants;
  } catch (const KernelFault& fault) {
    if (fault.kind() == KernelFault::Kind::Access) return Check::ShapeInvariants;
    return fault.kind() == KernelFault::Kind::Order ? Check::HappensBefore : Check::NoDeadlock;
  } catch (...) {
    return Check::RankError;
  }
}

Check check_broken_by(const RuntimeFailure& failure, RankCode code) {
  switch (failure.kind) {
    case FailureKind::Deadlock:
      return Check::NoDeadlock;
    case FailureKind::CollectiveMismatch:
      return Check::CollectiveMatch;
    case FailureKind::Race:
      return Check::HappensBefore;
    case FailureKind::Misplacement:
      return Check::DevicePlacement;
    case FailureKind::IllegalBuffer:
      return Check::ShapeInvariants;
    case FailureKind::RankError:
      break;
  }
  return code == RankCode::User ? Check::RankError : check_broken_by_error(failure.error);
}

constexpr std::string_view kUnshardedParity = "unsharded-parity";

struct JobCheck {
  std::string_view name;
  std::string_view skip_reason;
};

constexpr std::array<JobCheck, 13> kJobChecks = {{
    {name_of_check(Check::CollectiveMatch), "no call joined two ranks"},
    {name_of_check(Check::NoDeadlock), "no rank ran"},
    {name_of_check(Check::RankError), "no rank ran"},
    {name_of_check(Check::HappensBefore), "no call was asynchronous"},
    {name_of_check(Check::ShapeInvariants), "no call had a buffer"},
    {name_of_check(Check::GlobalSizeAgreement), "no sharded tensor was compared across ranks"},
    {name_of_check(Check::ExactCover), "no sharded tensor was seen"},
    {name_of_check(Check::ReplicaAgreement), "no replicas were compared"},
    {name_of_check(Check::ReferenceForward), "no sharded lookup was compared"},
    {name_of_check(Check::ReferenceUpdate), "no update that changes a weight was compared"},
    {name_of_check(Check::EvictionReset), "no id was evicted"},
    {kUnshardedParity, "no model in DistributedModelParallel was compared"},
    {kWorldParity, "it needs --parity"},
}};

void add_job_gaps(const runtime::JobReport& job, Verdict& verdict) {
  if (job.unanswered) {
    verdict.unchecked.push_back({job.unanswered->kind, job.unanswered->message});
  } else if (job.group_count == 0 && !job.runtime.failure) {
    verdict.unchecked.push_back(
        {"init_process_group",
         "no process that launch could see called init_process_group, so there was nothing to "
         "check. The script may have ended early, or have started its ranks as other programs."});
  }
  verdict.not_covered.push_back({"values", "whether the script's own arithmetic is right"});
  for (const std::string& note : job.not_covered) verdict.not_covered.push_back({"script", note});
  for (const auto& [module, note] : job.idle) {
    if (!job.verified.contains(module)) verdict.not_covered.push_back({"script", note});
  }
}

}  // namespace

Finding finding_of(const RuntimeFailure& failure, RankCode code) {
  Finding finding{std::string(name_of_check(check_broken_by(failure, code))), failure.message,
                  failure.step, failure.ranks, failure.table};
  std::ranges::copy_if(failure.where, std::back_inserter(finding.where),
                       [](const SourcePlace& place) { return place.line > 0; });
  return finding;
}

void check_runtime(const RuntimeReport& runtime, CheckResults& results) {
  results.count(Check::CollectiveMatch, runtime.matched_collectives);
  if (!runtime.failure && !runtime.stopped) {
    results.count(Check::NoDeadlock, runtime.finished_ranks);
    results.count(Check::RankError, runtime.finished_ranks);
  }
  results.count(Check::HappensBefore, runtime.ordered_accesses);
  if (runtime.could_race) results.note_event(Check::HappensBefore);
  results.count(Check::DevicePlacement, runtime.placed_operands);
  if (!runtime.failure) return;
  results.fail(check_broken_by(*runtime.failure, RankCode::Library), finding_of(*runtime.failure));
}

std::vector<std::string> names_of_job_checks() {
  std::vector<std::string> names;
  names.reserve(kJobChecks.size());
  for (const JobCheck& each : kJobChecks) names.emplace_back(each.name);
  return names;
}

Verdict judge_job(const runtime::JobReport& job) {
  const RuntimeReport& runtime = job.runtime;
  const bool is_whole = !runtime.failure && !job.unanswered;
  std::map<std::string, std::int64_t> counts = job.counts;
  counts[std::string(name_of_check(Check::CollectiveMatch))] = runtime.matched_collectives;
  counts[std::string(name_of_check(Check::NoDeadlock))] = runtime.finished_ranks;
  counts[std::string(name_of_check(Check::RankError))] = runtime.finished_ranks;
  std::vector<runtime::JobFinding> findings = job.findings;
  const std::string update_check(name_of_check(Check::ReferenceUpdate));
  // What follows a wrong lookup or a wrong update is most likely its echo.
  const auto is_cause = [&](const runtime::JobFinding& each) {
    return each.check == update_check || each.check == name_of_check(Check::ReferenceForward);
  };
  for (const runtime::ReportedUpdate& update : job.updates) {
    if (std::ranges::any_of(findings, is_cause)) break;
    if (auto finding = check_reported_update(update, counts[update_check]))
      findings.push_back(std::move(*finding));
  }
  Verdict verdict{.digest = job.digest};
  for (const auto& [name, skip_reason] : kJobChecks) {
    CheckResult& result = verdict.checks.emplace_back(CheckResult{std::string(name)});
    result.compared = counts[result.name];
    if (is_whole && result.compared > 0) {
      result.status = CheckStatus::Pass;
    } else {
      result.reason = is_whole ? skip_reason : "the run ended early";
    }
  }
  if (runtime.failure) verdict.fail(finding_of(*runtime.failure, RankCode::User));
  for (const runtime::JobFinding& each : findings) {
    Finding finding{.check = each.check, .message = each.message, .where = each.where};
    for (const SourcePlace& place : each.where) finding.ranks.push_back(place.rank);
    std::ranges::sort(finding.ranks);
    verdict.fail(std::move(finding));
  }
  for (const runtime::JobNote& note : job.warnings)
    verdict.warnings.push_back({note.kind, note.message});
  add_job_gaps(job, verdict);
  return verdict;
}

}  // namespace shardsim::sim::checks
