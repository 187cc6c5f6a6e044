// The input is a scenario in TOML or JSON, and then one part for each --set.
#include "shardsim/scenario/format/format.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {

bool run_scenario(std::string_view input) {
  const std::string path = "input.toml";
  const std::vector<std::string> sources = {path, "--set "};
  const std::vector<std::string> parts = parts_of(input);
  sim::Scenario scenario;
  if (!accepts(sources, [&] {
        scenario = sim::parse_scenario(parts.front(), path, {parts.begin() + 1, parts.end()});
      })) {
    return false;
  }
  if (!accepts(sources, [&] { sim::preflight(scenario); })) return false;

  const std::string written = sim::to_toml(scenario);
  const sim::Scenario again = sim::parse_scenario(written, path);
  require(sim::to_toml(again) == written, "this reads back as it was written:\n" + written);
  sim::preflight(again);
  return true;
}

}  // namespace shardsim::test::parsers
