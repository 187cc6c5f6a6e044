// collective-match, no-deadlock, rank-error, happens-before and device-placement. The runtime
// proves them as the ranks run, because a violation would hang a run or corrupt its memory; this
// file turns what it saw into results.
//
// They leave out the schedules that did not run, except that happens-before sees an unordered
// access even where this schedule was lucky.
#include "shardsim/checks/runtime_checks.h"

#include "shardsim/checks/check_results.h"
#include "shardsim/core/error.h"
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
    case FailureKind::RankError:
      break;
  }
  return code == RankCode::User ? Check::RankError : check_broken_by_error(failure.error);
}

}  // namespace

Finding finding_of(const RuntimeFailure& failure, RankCode code) {
  return {std::string(name_of_check(check_broken_by(failure, code))), failure.message, failure.step,
          failure.ranks, failure.table};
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

}  // namespace shardsim::sim::checks
