#pragma once

#include "shardsim/fuzz/generate/generator.h"

namespace shardsim::sim {

/// Often rewrites a table's explicit shards in another of the forms that `ranks` allows: left out
/// beside explicit sizes, a host's first rank for the host, a grid's hosts or each of its shards,
/// or ranks alone for equal column blocks. Requires legal keys.
void vary_rank_list(Choices& choices, World group, TableConfig& table);

}  // namespace shardsim::sim
