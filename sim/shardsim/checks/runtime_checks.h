#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim::sim::runtime {
struct JobFinding;
struct JobReport;
struct ReportedUpdate;
}  // namespace shardsim::sim::runtime

namespace shardsim::sim::checks {

/// Whose code the ranks run. The types of the library's own errors say what went wrong, while
/// whatever a user's program throws is a rank-error.
enum class RankCode : std::uint8_t { Library, User };

/// The one map from what ended a run to a check, for every backend and command.
[[nodiscard]] Finding finding_of(const RuntimeFailure& failure, RankCode code = RankCode::Library);

void check_runtime(const RuntimeReport& runtime, CheckResults& results);

inline constexpr std::string_view kWorldParity = "world-parity";

/// The checks that apply to a user's script.
[[nodiscard]] std::vector<std::string> names_of_job_checks();
/// In reference_update.cpp. Adds the weights that had to change to `count`.
[[nodiscard]] std::optional<runtime::JobFinding> check_reported_update(
    const runtime::ReportedUpdate& update, std::int64_t& count);
/// The verdict on a user's script, with those checks. world-parity is left to the sweep.
[[nodiscard]] Verdict judge_job(const runtime::JobReport& job);

}  // namespace shardsim::sim::checks
