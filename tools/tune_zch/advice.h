#pragma once

#include <string>
#include <vector>

#include "tools/tune_zch/sweep.h"

// What a tuning means, in words and in settings to paste.
namespace shardsim::sim::tuning {

struct Caution {
  std::string kind;
  std::string feature;  ///< Empty if it is about the whole file.
  std::string message;
};

[[nodiscard]] std::vector<Caution> cautions_of(const Tuning& tuning);

/// "mch lfu, interval 4".
[[nodiscard]] std::string settings_of(const Trial& trial);

/// A scenario with the recommended tables, under which `train` takes the steps that were replayed.
[[nodiscard]] std::string scenario_toml(const Tuning& tuning);

/// The name of TorchRec's class for the trial's policy.
[[nodiscard]] std::string torchrec_policy_of(const Trial& trial);
/// A Python expression, on one line, that needs `device` and the names of
/// torchrec.modules.mc_modules.
[[nodiscard]] std::string torchrec_module_of(const Trial& trial, const Options& options);

}  // namespace shardsim::sim::tuning
