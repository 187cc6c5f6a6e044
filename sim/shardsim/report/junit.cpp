#include "shardsim/report/junit.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

struct JunitTest {
  std::string name;
  CheckStatus status = CheckStatus::Pass;
  std::vector<std::string> lines;  ///< The first says why it failed or was skipped.
  /// Of a test that did not pass. CI systems show a skipped test as green, and an error as red.
  bool is_error = false;

  [[nodiscard]] std::string_view element() const {
    if (status == CheckStatus::Pass) return "";
    return is_error ? "error" : status == CheckStatus::Fail ? "failure" : "skipped";
  }
};

struct JunitSuite {
  std::string name;
  double seconds = 0;
  std::vector<JunitTest> tests;
  std::vector<std::string> not_covered;
};

std::string xml_text(std::string_view raw) {
  // Printable text is valid UTF-8 without controls, which leaves XML's two forbidden characters.
  static const std::vector<std::pair<std::string_view, std::string_view>> kEscapes = {
      {"&", "&amp;"},
      {"<", "&lt;"},
      {">", "&gt;"},
      {"\"", "&quot;"},
      {"\xef\xbf\xbe", R"(\xef\xbf\xbe)"},
      {"\xef\xbf\xbf", R"(\xef\xbf\xbf)"}};
  const std::string text = printable(raw);
  std::string xml;
  for (std::string_view rest = text; !rest.empty();) {
    const auto escape = std::ranges::find_if(
        kEscapes, [&](const auto& entry) { return rest.starts_with(entry.first); });
    xml += escape == kEscapes.end() ? rest.substr(0, 1) : escape->second;
    rest.remove_prefix(escape == kEscapes.end() ? 1 : escape->first.size());
  }
  return xml;
}

std::string test_xml(const JunitTest& test, const std::string& suite) {
  const std::string start = fmt::format(R"(    <testcase classname="{}" name="{}")",
                                        xml_text(suite), xml_text(test.name));
  if (test.status == CheckStatus::Pass) return start + "/>\n";
  std::vector<std::string> lines(test.lines.size());
  std::ranges::transform(test.lines, lines.begin(), xml_text);
  return fmt::format("{0}>\n      <{1} message=\"{2}\">{3}</{1}>\n    </testcase>\n", start,
                     test.element(), lines.empty() ? "" : lines.front(), joined(lines, "\n"));
}

std::string junit_document(const std::vector<JunitSuite>& suites) {
  std::string xml = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"shardsim\">\n";
  for (const JunitSuite& suite : suites) {
    const auto count = [&](std::string_view element) {
      return std::ranges::count(suite.tests, element, &JunitTest::element);
    };
    xml += fmt::format(
        R"(  <testsuite name="{}" tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}">)"
        "\n",
        xml_text(suite.name), suite.tests.size(), count("failure"), count("error"),
        count("skipped"), suite.seconds);
    for (const JunitTest& test : suite.tests) xml += test_xml(test, suite.name);
    std::string output;
    for (const std::string& line : suite.not_covered)
      output += "not covered: " + xml_text(line) + "\n";
    if (!output.empty()) xml += "    <system-out>" + output + "</system-out>\n";
    xml += "  </testsuite>\n";
  }
  return xml + "</testsuites>\n";
}

void add_unchecked_test(const std::vector<Unchecked>& unchecked, std::vector<JunitTest>& tests) {
  if (unchecked.empty()) return;
  tests.push_back({.name = "unchecked", .status = CheckStatus::Fail, .is_error = true});
  for (const Unchecked& each : unchecked) tests.back().lines.push_back(each.message);
}

std::vector<JunitTest> tests_of_world(const WorldReport& world, std::string_view program) {
  std::vector<JunitTest> tests;
  for (const CheckResult& check : world.result.verdict.checks) {
    JunitTest& test = tests.emplace_back(JunitTest{check.name, check.status});
    if (check.status == CheckStatus::Skipped) test.lines = {check.reason};
    for (const Finding& finding : world.result.verdict.findings) {
      if (finding.check == check.name) test.lines.push_back(finding.message);
    }
  }
  if (!world.unmet.empty()) tests.push_back({"requirements", CheckStatus::Fail, world.unmet});
  add_unchecked_test(world.result.verdict.unchecked, tests);
  for (JunitTest& test : tests) {
    if (test.status != CheckStatus::Fail) continue;
    test.lines.push_back("replay: " + shell_command(program, world.replay));
  }
  return tests;
}

JunitTest test_of_bug(const Reproduction& reproduction, std::string_view program) {
  JunitTest test{reproduction.bug.id};
  const auto fail = [&](std::string reason, const Trial& trial) {
    test.status = CheckStatus::Fail;
    test.lines.push_back(std::move(reason));
    for (const Finding& finding : trial.findings) {
      test.lines.push_back(finding.check + ": " + finding.message);
    }
    test.lines.push_back("replay: " + shell_command(program, trial.replay));
  };
  if (reproduction.ok() && reproduction.bug.form == BugForm::Patch) {
    return {reproduction.bug.id, CheckStatus::Skipped, {"its fault is left to ci/mutate"}};
  }
  if (reproduction.near_miss && !reproduction.near_miss->ok) {
    fail("its near miss is not clean", *reproduction.near_miss);
  }
  if (reproduction.bug.has_faulty_run() && reproduction.expected_finding() == nullptr) {
    fail("no finding of " + reproduction.bug.expected_check + " as expected", reproduction.faulty);
  }
  if (!reproduction.clean.ok) fail("not clean without the fault", reproduction.clean);
  return test;
}

}  // namespace

std::string run_junit(const RunReport& report, std::string_view program) {
  std::vector<JunitSuite> suites;
  suites.reserve(report.worlds.size());
  for (const WorldReport& world : report.worlds) {
    suites.push_back({report.scenario + " on " + counted(world.result.world_size, "rank"),
                      report.seconds / static_cast<double>(report.worlds.size()),
                      tests_of_world(world, program), report.import_notes});
    for (const Unchecked& gap : world.result.verdict.not_covered) {
      suites.back().not_covered.push_back(gap.message);
    }
  }
  return junit_document(suites);
}

std::string repro_junit(std::span<const Reproduction> reproductions, std::string_view program) {
  JunitSuite suite{"repro"};
  for (const Reproduction& each : reproductions) suite.tests.push_back(test_of_bug(each, program));
  return junit_document({suite});
}

std::string fuzz_junit(const FuzzReport& report, std::string_view program) {
  const fuzz::CampaignResult& result = report.result;
  JunitSuite suite{"fuzz", result.seconds, {}, report.import_notes};
  for (const fuzz::Tally& check : result.coverage.checks) {
    suite.tests.push_back({check.name,
                           check.cases > 0 ? CheckStatus::Pass : CheckStatus::Skipped,
                           {"no case gave it anything to compare"}});
  }
  suite.tests.push_back({std::string(fuzz::kCrash)});
  suite.tests.push_back({std::string(fuzz::kHang)});
  suite.tests.push_back({std::string(fuzz::kDeterminism),
                         result.rerun_count > 0 ? CheckStatus::Pass : CheckStatus::Skipped,
                         {"no case was repeated"}});
  for (std::size_t i = 0; i < result.failures.size(); ++i) {
    const fuzz::Failure& failure = result.failures[i];
    auto test = std::ranges::find(suite.tests, failure.check, &JunitTest::name);
    if (test == suite.tests.end() || !failure.kind.empty())
      test = suite.tests.emplace(suite.tests.end());
    *test = {failure.check + (failure.kind.empty() ? "" : ": " + failure.kind),
             CheckStatus::Fail,
             {failure.message, "replay: " + shell_command(program, report.saved[i].replay)}};
  }
  add_unchecked_test(report.unchecked(), suite.tests);
  if (result.was_interrupted) {
    suite.tests.push_back({"completion", CheckStatus::Fail, {"the campaign was interrupted"}});
  }
  return junit_document({suite});
}

}  // namespace shardsim::sim
