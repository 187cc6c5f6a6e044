#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/verify/targets/conversation.h"

namespace shardsim::sim::targets {

struct TargetOptions {
  std::vector<std::string> command;  ///< A program and its arguments.
  std::string factory;
  std::string log_path;
  std::chrono::milliseconds patience{300'000};  ///< For each answer.
  std::string remedy;                           ///< For a target that does not start.
  bool keeps_requests = false;                  ///< Which `script` needs.
};

/// An outside program that implements sharded embeddings, as docs/target-protocol.md has it. It is
/// started when first needed, stays alive between runs, and is started again after it has failed.
///
/// Every call throws EnvironmentError if it cannot be started, and ProtocolError for nonsense.
class Target {
 public:
  explicit Target(TargetOptions options);
  ~Target();

  [[nodiscard]] const Declaration& declaration();
  /// As `run_scenario`. Of the options it heeds `metadata_only`, `record`, `on_step` and
  /// `capture`.
  [[nodiscard]] RunResult run(const Scenario& scenario, const RunOptions& options = {});
  /// For the first finding of the last run, which must have had one. Throws InputError if the
  /// target does not give one.
  [[nodiscard]] Script script();

 private:
  void start();

  TargetOptions options_;
  std::unique_ptr<LineProcess> process_;
  std::optional<Declaration> declaration_;
  std::vector<std::string> requests_;
  Finding finding_;
};

}  // namespace shardsim::sim::targets
