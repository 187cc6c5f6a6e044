#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/fuzz/campaign.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// Where a failure's scenario was written.
struct SavedFailure {
  std::string path;
  std::vector<std::string> replay;  ///< The arguments that repeat it, from "run" on.
};

struct FuzzReport {
  std::uint64_t seed = 0;
  std::string around;  ///< A path, if any.
  std::string injected;
  std::int32_t worker_count = 0;
  fuzz::CampaignResult result;
  std::vector<SavedFailure> saved;  ///< One for each of the result's failures.

  [[nodiscard]] bool ok() const { return result.failures.empty() && !result.was_interrupted; }
};

/// Writes each failure into `folder`, which is made if need be, as a scenario under a comment with
/// the finding and the command that replays it. A name that another text has is passed over.
void save_failures(FuzzReport& report, const std::string& folder, std::string_view program);

void add_fuzz_report(Page& page, const FuzzReport& report, std::string_view program);

}  // namespace shardsim::sim
