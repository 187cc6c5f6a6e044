#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/fuzz/campaign.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// Where a failure's scenario was written.
struct SavedFailure {
  std::string path;
  std::vector<std::string> replay;  ///< The arguments that repeat it, from "run" on.
  std::string script_path;          ///< Empty unless a target wrote a script.
};

struct FuzzReport {
  std::uint64_t seed = 0;
  std::string around;  ///< A path, if any.
  std::string injected;
  std::int32_t worker_count = 0;
  fuzz::CampaignResult result;
  std::vector<SavedFailure> saved;  ///< One for each of the result's failures.
  std::string target;  ///< The name and version of the outside program that ran, if one did.
  std::string target_device;
  std::vector<std::string> target_words;      ///< The arguments that reach it.
  ComputeDevice device = ComputeDevice::Cpu;  ///< That was asked for.

  std::vector<std::string> not_covered;  ///< Of the scenario that the cases are around.
  std::optional<DataSummary> data;       ///< Of the rows that those cases can reach.

  [[nodiscard]] std::vector<Unchecked> unchecked() const;
  [[nodiscard]] Judgement judgement() const;
};

/// Writes each failure into `folder`, which is made if need be, as a scenario under a comment with
/// the finding and the command that replays it, and any script beside it. A name that another text
/// has is skipped.
void save_failures(FuzzReport& report, const std::string& folder, std::string_view program);

void add_fuzz_report(Page& page, const FuzzReport& report, std::string_view program);
[[nodiscard]] Json fuzz_json(const FuzzReport& report);
/// A test for each check, and for crashes, hangs and determinism.
[[nodiscard]] std::string fuzz_junit(const FuzzReport& report, std::string_view program);
/// `runs` has a drawn run for each failure, or null where there is none.
[[nodiscard]] std::string fuzz_html(const FuzzReport& report, std::vector<Json> runs,
                                    std::string_view program);

}  // namespace shardsim::sim
