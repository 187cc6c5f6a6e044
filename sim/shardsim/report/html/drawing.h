#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "shardsim/os/json_values.h"
#include "shardsim/runtime/timeline.h"
#include "shardsim/verify/run.h"

// A run's "drawing" is what a page needs beyond the document: its shards in a compact form, its
// timeline, and the "places" of its findings.
namespace shardsim::sim::html {

using Size = std::array<std::int64_t, 2>;

/// A script reads numbers as doubles, so a large one travels as text.
[[nodiscard]] Json exact(Size pair);

/// Each run of shards is [count, succession, first rank, rank stride, offsets, sizes]. An evenly
/// cut table takes one or two on any number of ranks.
[[nodiscard]] Json runs_of(std::span<const Tile> shards);
[[nodiscard]] Json flaws_drawing(std::span<const Tile> shards, ShardingType type,
                                 std::optional<Size> size);
[[nodiscard]] Json table_drawing(const TableSummary& table);

/// Adds the element that each finding is about.
void add_places(std::span<const Finding> findings, Json& drawing);
/// Adds the timeline and the layouts that the run captured.
void add_capture(const RunResult& result, Json& drawing);

}  // namespace shardsim::sim::html
