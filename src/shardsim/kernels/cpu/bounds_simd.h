#pragma once

#include <cstdint>
#include <span>

// Every id and offset of every launch is checked, so these only say whether all is well.
namespace shardsim::cpu {

/// Whether each of `rows` is kNoRow, or from 0 to below `row_count`.
[[nodiscard]] bool rows_are_within(std::span<const std::int64_t> rows, std::int64_t row_count);
/// Whether no offset is negative, or less than the one before.
[[nodiscard]] bool offsets_ascend(std::span<const std::int64_t> offsets);

}  // namespace shardsim::cpu
