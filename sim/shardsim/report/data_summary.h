#pragma once

#include "shardsim/os/json_values.h"
#include "shardsim/readers/sample_reader.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// What every document has under "data": how the files were understood.
[[nodiscard]] Json data_summary_json(const DataSummary& summary);

/// The same in a few lines, however many columns there are. It adds nothing for null.
void add_data_summary(Page& page, const Json& data);

}  // namespace shardsim::sim
