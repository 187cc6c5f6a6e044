// The input is a choice of scenario, and a target's answers, one a line: to the hello, the case,
// each step and a request for a script. They go through the checks too, which must bear any answer
// that can be read.
#include <algorithm>
#include <array>

#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/targets/conversation.h"
#include "shardsim/verify/targets/messages.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {
namespace {

constexpr std::array kAnsweredScenarios = {
    R"(steps = 2
       eval_steps = [1]
       batch_size = 1
       tables = [{name = "a", num_embeddings = 3, embedding_dim = 2, sharding_type = "row_wise"}])",
    R"(steps = 1
       batch_size = 1
       optimizer.type = "rowwise_adagrad"
       tables = [{name = "a", num_embeddings = 2, embedding_dim = 2, sharding_type = "column_wise", column_sizes = [1, 1]},
                 {name = "b", num_embeddings = 2, embedding_dim = 1, sharding_type = "data_parallel", pooling = "mean"}])",
    R"(steps = 2
       batch_size = 1
       tables = [{name = "a", num_embeddings = 6, embedding_dim = 1, sharding_type = "row_wise", managed_collision = {eviction_interval = 1, input_hash_size = 8}}])",
    R"(steps = 1
       world_size = 1
       batch_size = 2
       optimizer.type = "adam"
       tables = [{name = "a", num_embeddings = 2, embedding_dim = 1, feature_processor = {max_length = 4}},
                 {name = "b", num_embeddings = 4, embedding_dim = 1, pooling = "none", managed_collision = {kind = "mpzch"}}])"};

const sim::Scenario& answered_scenario(std::size_t choice) {
  static const auto scenarios = [] {
    std::vector<sim::Scenario> parsed;
    for (const char* text : kAnsweredScenarios) {
      sim::preflight(parsed.emplace_back(sim::parse_scenario(text)));
    }
    return parsed;
  }();
  return scenarios[choice];
}

void require_consistent(const sim::RunResult& result) {
  const sim::Verdict& verdict = result.verdict;
  require(verdict.checks.size() == sim::kCheckNames.size(), "every check has a result");
  require(!result.ok || (verdict.findings.empty() && verdict.unsupported.empty()),
          "a run with a finding, or that was declined, does not pass");
  for (const sim::Finding& finding : verdict.findings) {
    const auto check = std::ranges::find(verdict.checks, finding.check, &sim::CheckResult::name);
    require(check != verdict.checks.end() && check->status == sim::CheckStatus::Fail,
            "a finding fails its check: " + finding.message);
  }
}

}  // namespace

/// Only answers that pass count as accepted.
bool run_replies(std::string_view input) {
  using namespace sim::targets;
  const sim::Scenario& scenario = answered_scenario(take_choice(input, kAnsweredScenarios.size()));
  const std::vector<std::string> lines = split(input, "\n");
  auto next = lines.begin();
  const Ask ask = [&](const std::string& /*request*/, std::size_t /*most_bytes*/) {
    return next == lines.end() ? Exchange{Response::Death, "ended"}
                               : Exchange{Response::Line, *next++};
  };
  bool passed = false;
  const auto talk = [&] {
    const Answer<Declaration> hello = read_hello(*next++);
    if (!std::holds_alternative<Declaration>(hello)) return;
    const sim::RunResult result = converse(ask, std::get<Declaration>(hello), scenario, {});
    require_consistent(result);
    passed = result.ok;
    if (next == lines.end() || lines.back().empty()) return;
    const Answer<Script> answer = read_script(lines.back());
    const auto* script = std::get_if<Script>(&answer);
    require(script == nullptr || script->suffix.find('/') == std::string::npos,
            "a script stays in its folder");
  };
  return accepts({"the target's answer to"}, talk) && passed;
}

}  // namespace shardsim::test::parsers
