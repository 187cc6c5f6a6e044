#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "shardsim/core/error.h"
#include "shardsim/report/run_report.h"
#include "tools/plan/plan_report.h"
#include "tools/repro/repro_report.h"

// The documents of --json. Each is one line of ASCII, so it is safe on a terminal too; a byte that
// is not UTF-8 becomes U+FFFD.
namespace shardsim::sim {

struct FuzzReport;
namespace targets {
struct PrintedPlan;
}

inline constexpr std::int64_t kJsonFormat = 1;

/// Why a command gave no result.
struct ErrorReport {
  std::string kind;  ///< "input", "environment", "rank_lost" or "internal".
  std::string cause;
  std::string remedy;
  SourceLocation location;

  /// "file:line: cause".
  [[nodiscard]] std::string message() const { return InputError(cause, "", location).what(); }
};

/// A string literal, with its quotes.
[[nodiscard]] std::string json_string(std::string_view text);

[[nodiscard]] std::string run_json(const RunReport& report);
[[nodiscard]] std::string plan_json(const PlanReport& report);
[[nodiscard]] std::string printed_plan_json(const targets::PrintedPlan& plan);
[[nodiscard]] std::string fuzz_json(const FuzzReport& report);
[[nodiscard]] std::string repro_json(std::span<const Reproduction> reproductions);
[[nodiscard]] std::string bug_list_json(std::span<const KnownBug> bugs);
[[nodiscard]] std::string error_json(const ErrorReport& error);
/// A successful document that holds one text, such as the help.
[[nodiscard]] std::string text_json(const std::string& key, const std::string& text);

}  // namespace shardsim::sim
