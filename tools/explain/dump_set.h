#pragma once

#include <string>
#include <vector>

#include "tools/explain/dump_reader.h"

// A dump says neither whose it is nor of which run.
namespace shardsim::explain {

/// Gives each dump the rank in its path, and adds those that are of one run. The rank follows
/// `rank_after`, unless that is empty. Throws InputError where a rank is ambiguous.
void add_dumps(std::vector<Dump> dumps, const std::string& rank_after, Evidence& evidence);

}  // namespace shardsim::explain
