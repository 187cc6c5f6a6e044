#include "property_tests/property.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "shardsim/scenario/format/format.h"

namespace shardsim::sim {
namespace {

constexpr std::int32_t kLargestWorld = 16;

class RapidCheckChoices final : public Choices {
 public:
  std::int64_t between(std::int64_t least, std::int64_t most) override {
    // RapidCheck's early cases would otherwise stay at the low end of every range.
    return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
  }
};

std::string current_test_name() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string name = std::string(test.test_suite_name()) + "." + test.name();
  std::ranges::replace(name, '/', '.');
  return name;
}

}  // namespace

void for_all_worlds(const std::function<void(Choices&, std::int32_t)>& property, int case_count) {
  const rc::detail::TestMetadata metadata{current_test_name(), current_test_name()};
  rc::detail::TestParams params = {};
  if (std::getenv("RC_PARAMS") != nullptr) {
    params = rc::detail::configuration().testParams;
  } else {
    params.seed = 1;
    params.maxSuccess = case_count;
  }
  const auto test = [&] {
    RapidCheckChoices choices;
    property(choices, static_cast<std::int32_t>(choices.between(1, kLargestWorld)));
  };
  rc::detail::TestListenerAdapter quiet;
  const auto result = rc::detail::checkTestable(test, metadata, params, quiet);
  if (result.is<rc::detail::SuccessResult>()) return;
  std::ostringstream message;
  if (result.is<rc::detail::FailureResult>()) {
    message << result.get<rc::detail::FailureResult>().description;
  } else {
    rc::detail::printResultMessage(result, message);
  }
  FAIL() << message.str();
}

void require(bool holds, const std::string& message, const Scenario& scenario,
             const RunOptions& options) {
  if (holds) return;
  // Each failing case overwrites the file, and shrinking ends on the one that it reports.
  const std::string path = testing::TempDir() + current_test_name() + ".toml";
  const std::string text = to_toml(scenario);
  std::ofstream(path) << text;
  std::string replay =
      "./shardsim run " + path + " --schedule-seed " + std::to_string(options.schedule_seed);
  if (options.device != ComputeDevice::Cpu) replay += " --device " + name_of_device(options.device);
  if (!options.inject.empty()) replay += " --inject " + options.inject;
  RC_FAIL(message + "\n\n" + text + "\nreplay: " + replay);
}

RunResult require_clean_run(const Scenario& scenario, const RunOptions& options) {
  RunResult result;
  std::string problem;
  try {
    result = run_scenario(scenario, options);
    for (const Finding& finding : result.verdict.findings) {
      problem += finding.check + ": " + finding.message + "\n";
    }
  } catch (const InputError& error) {
    problem = error.what();
  }
  require(problem.empty(), problem, scenario, options);
  return result;
}

RunOptions any_schedule(Choices& choices) {
  return {.schedule_seed = static_cast<std::uint64_t>(choices.between(0, 1'000'000))};
}

}  // namespace shardsim::sim
