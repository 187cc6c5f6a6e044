#pragma once

#include <exception>

#include "shardsim/core/error.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim::sim {

/// For ranks that no judge watches, whose failure is the caller's error and not a finding.
inline void throw_any_failure(const RuntimeReport& report) {
  if (!report.failure) return;
  if (report.failure->error) std::rethrow_exception(report.failure->error);
  throw InvariantError(report.failure->message);
}

}  // namespace shardsim::sim
