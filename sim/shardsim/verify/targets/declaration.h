#pragma once

#include <string>

#include "shardsim/checks/registry.h"
#include "shardsim/core/error.h"
#include "shardsim/oracle/differences.h"
#include "shardsim/verify/targets/support.h"

namespace shardsim::sim::targets {

/// What a target says of itself in its hello.
struct Declaration {
  std::string name;
  std::string version;
  std::string device;
  Support support;
  Capabilities capabilities;
  oracle::Differences differences;
  bool writes_scripts = false;

  [[nodiscard]] std::string title() const { return name + " " + version; }
};

/// A program that shows a failure without shardsim.
struct Script {
  std::string suffix;  ///< A dot, and a few letters or digits.
  std::string text;
};

/// A target has answered with something else than the protocol.
class ProtocolError : public InputError {
 public:
  explicit ProtocolError(const std::string& cause)
      : InputError(cause,
                   "docs/target-protocol.md says what a target must answer; all else that it "
                   "prints belongs on standard error. --target-log FILE keeps the conversation.") {}
};

}  // namespace shardsim::sim::targets
