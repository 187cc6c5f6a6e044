#pragma once

#include <string>

#include "tools/cli/console.h"
#include "tools/reshard/reshard_report.h"

// `reshard` for what only torch can read or write. The Python package converts to and from our
// format in a scratch folder, and the library reshards in between.
namespace shardsim::cli {

/// Whether torch.distributed.checkpoint wrote the folder, even if its index is missing.
[[nodiscard]] bool is_torch_checkpoint(const std::string& folder);

/// Writes the report's `output` at its destination, whole or not at all, and fills in the result.
/// `source` is torch's checkpoint or, for a serving file, may be ours.
void reshard_through_torch(const std::string& source, sim::ReshardReport& report, Console& console);

}  // namespace shardsim::cli
