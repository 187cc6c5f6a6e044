#pragma once

#include "shardsim/checks/judge/record.h"
#include "shardsim/os/atomic_file.h"

namespace shardsim::sim {

/// Writes the record as JSON, a piece at a time, and commits the file. A value has the digits of
/// its double, so it reads back exactly in either precision; one that is not finite is null.
void write_record(const Record& record, AtomicFile& file);

}  // namespace shardsim::sim
