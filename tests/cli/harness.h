#pragma once

#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "tools/program/program.h"

namespace shardsim::test {

inline constexpr const char* kUnevenScenario = "fixtures/scenarios/mch-light.toml";
inline constexpr const char* kUnevenBug = "mch-global-size-from-local";

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;

  /// Throws unless standard output is exactly one document.
  [[nodiscard]] nlohmann::json json() const { return nlohmann::json::parse(out); }
};

/// Runs the program in this process.
inline Outcome call(const std::vector<std::string>& words) {
  std::ostringstream out;
  std::ostringstream err;
  cli::Console console{out, err};
  const cli::ExitStatus status = cli::run_program(words, console);
  return {static_cast<int>(status), out.str(), err.str()};
}

/// `run --json` on the 4091-row scenario.
inline Outcome run_uneven(std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"run", kUnevenScenario, "--json"});
  return call(flags);
}

}  // namespace shardsim::test
