#pragma once

#include "shardsim/readers/sample_reader.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// How the data was understood, in a few lines however many columns it has. json_values.h declares
/// `data_summary_json`, which leaves nothing out.
void add_data_summary(Page& page, const DataSummary& summary);

}  // namespace shardsim::sim
