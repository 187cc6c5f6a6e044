#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardsim/scenario/scenario.h"

// Scenarios as text: TOML, or JSON with the same keys.
//
// An override is KEY=VALUE. KEY is dotted, and picks tables by name, by index or all at once:
// `tables.item.pooling=mean`, `tables[0].ranks=[0, 1]`, `tables.*.compute_kernel=dense`. VALUE is a
// TOML value, or else a string.
namespace shardsim::sim {

inline constexpr std::int64_t kScenarioFormat = 1;

/// Throws InputError, naming the file and line or the override at fault, if the file cannot be read
/// or a key is wrong in itself. Whether the keys fit together on a world is left to `preflight`.
[[nodiscard]] Scenario load_scenario(const std::string& path,
                                     const std::vector<std::string>& overrides = {});

/// Reads `text` as if it were the file at `path`, beside which a relative data path is looked for.
[[nodiscard]] Scenario parse_scenario(std::string_view text, const std::string& path = "",
                                      const std::vector<std::string>& overrides = {});

/// Text that parses back to the same scenario. It holds only what differs from the defaults.
[[nodiscard]] std::string to_toml(const Scenario& scenario);

}  // namespace shardsim::sim
