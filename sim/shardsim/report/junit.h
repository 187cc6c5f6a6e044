#pragma once

#include <span>
#include <string>
#include <string_view>

#include "shardsim/report/run_report.h"
#include "tools/fuzz/fuzz_report.h"
#include "tools/repro/repro_report.h"

// The documents of --junit. They are well-formed whatever a name holds: what XML cannot carry is
// written as \xNN. Replay commands start with `program`.
namespace shardsim::sim {

/// A suite for each world size, and a test for each check.
[[nodiscard]] std::string run_junit(const RunReport& report, std::string_view program);
/// A test for each bug.
[[nodiscard]] std::string repro_junit(std::span<const Reproduction> reproductions,
                                      std::string_view program);
/// A test for each check, and for crashes, hangs and determinism.
[[nodiscard]] std::string fuzz_junit(const FuzzReport& report, std::string_view program);

}  // namespace shardsim::sim
