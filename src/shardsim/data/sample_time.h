#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace shardsim {

/// A whole number, and billionths to add to it. For a date, seconds since the Unix epoch.
using SampleTime = std::pair<std::int64_t, std::int64_t>;

/// A number, or an ISO 8601 date with an optional time and zone. Without a zone it is taken as UTC.
[[nodiscard]] std::optional<SampleTime> parse_time_cell(std::string_view cell);

}  // namespace shardsim
