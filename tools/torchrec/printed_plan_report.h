#pragma once

#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"
#include "tools/torchrec/printed_plan.h"

namespace shardsim::sim {

/// The tables, the shard map of those whose size is known, the ranks' loads, and all that was
/// assumed or dropped. A plan of many tables gets a summary of one screen.
void add_printed_plan_report(Page& page, const targets::PrintedPlan& plan);
/// The first finding, or what was checked.
[[nodiscard]] std::string describe_printed_verdict(const targets::PrintedPlan& plan);
[[nodiscard]] Json printed_plan_json(const targets::PrintedPlan& plan);
[[nodiscard]] std::string printed_plan_html(const targets::PrintedPlan& plan,
                                            std::string_view program);

}  // namespace shardsim::sim
