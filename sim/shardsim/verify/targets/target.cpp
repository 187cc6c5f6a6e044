#include "shardsim/verify/targets/target.h"

#include <fmt/core.h>

#include <utility>

#include "shardsim/verify/targets/messages.h"

namespace shardsim::sim::targets {

Target::Target(TargetOptions options) : options_(std::move(options)) {}

Target::~Target() = default;

void Target::start() {
  if (process_) return;
  auto process = std::make_unique<LineProcess>(options_.command, options_.log_path);
  const Exchange exchange =
      process->ask(hello_request(options_.factory), kSpareAnswerBytes, options_.patience);
  if (exchange.response == Response::Flood) throw ProtocolError("the target " + exchange.text);
  if (exchange.response != Response::Line) {
    throw EnvironmentError(
        fmt::format("before its hello, the target {}\n{}", exchange.text, options_.remedy));
  }
  Answer<Declaration> answer = read_hello(exchange.text);
  if (const auto* refusal = std::get_if<Refusal>(&answer)) {
    throw EnvironmentError("the target cannot run here: " + refusal->reason);
  }
  if (const auto* error = std::get_if<Finding>(&answer)) {
    throw InputError("the target refuses to start", error->message);
  }
  declaration_ = std::get<Declaration>(std::move(answer));
  process_ = std::move(process);
}

const Declaration& Target::declaration() {
  if (!declaration_) start();
  return *declaration_;
}

RunResult Target::run(const Scenario& scenario, const RunOptions& options) {
  preflight(scenario);
  requests_.clear();
  const Ask ask = [&](std::string request, std::size_t most_bytes) {
    start();
    if (options_.keeps_requests) requests_.push_back(request);
    // Unless a line comes back, nobody knows what state the process is in.
    std::unique_ptr<LineProcess> process = std::move(process_);
    Exchange exchange = process->ask(std::move(request), most_bytes, options_.patience);
    if (exchange.response == Response::Line) process_ = std::move(process);
    return exchange;
  };
  RunResult result;
  try {
    result = converse(ask, declaration(), scenario, options);
  } catch (const ProtocolError&) {
    // The line may have been chatter, with the answer still to come.
    process_.reset();
    throw;
  }
  finding_ = result.verdict.findings.empty() ? Finding() : result.verdict.findings.front();
  return result;
}

Script Target::script() {
  SHARDSIM_ASSERT(!requests_.empty() && !finding_.check.empty());
  const auto refuse = [](const std::string& why) {
    return InputError("the target gave no script: " + why, "The scenario still shows the failure.");
  };
  if (!declaration().writes_scripts) throw refuse("it does not offer any");
  start();
  std::unique_ptr<LineProcess> process = std::move(process_);
  std::string request = script_request(requests_, finding_);
  const std::size_t most_bytes = kSpareAnswerBytes + 4 * request.size();
  const Exchange exchange = process->ask(std::move(request), most_bytes, options_.patience);
  if (exchange.response != Response::Line) throw refuse("it " + exchange.text);
  const Answer<Script> answer = read_script(exchange.text);
  process_ = std::move(process);
  if (const auto* refusal = std::get_if<Refusal>(&answer)) throw refuse(refusal->reason);
  if (const auto* error = std::get_if<Finding>(&answer)) throw refuse(error->message);
  return std::get<Script>(answer);
}

}  // namespace shardsim::sim::targets
