#pragma once

#include <string>

#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"
#include "tools/tune_zch/sweep.h"

namespace shardsim::sim {

/// With many features, only each one's choice is shown, and not the trials behind it.
void add_tuning_report(Page& page, const tuning::Tuning& tuning);
[[nodiscard]] Json tuning_json(const tuning::Tuning& tuning);
[[nodiscard]] std::string tuning_html(const tuning::Tuning& tuning);

}  // namespace shardsim::sim
