#include "shardsim/report/junit.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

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

std::vector<JunitTest> tests_of_run(const Json& run, std::string_view program) {
  std::vector<JunitTest> tests;
  for (const Json& check : run.at("checks")) {
    JunitTest& test =
        tests.emplace_back(JunitTest{text_or_empty(check.at("name")), CheckStatus::Fail});
    if (check.at("status") == "pass") test.status = CheckStatus::Pass;
    if (check.at("status") == "skipped") {
      test.status = CheckStatus::Skipped;
      test.lines = {text_or_empty(check.at("reason"))};
    }
    for (const Json& finding : run.at("findings")) {
      if (finding.at("check") == test.name)
        test.lines.push_back(text_or_empty(finding.at("message")));
    }
  }
  const auto unmet = run.at("unmet").get<std::vector<std::string>>();
  if (!unmet.empty()) tests.push_back({"requirements", CheckStatus::Fail, unmet});
  add_unchecked_test(run.at("unchecked"), tests);
  for (JunitTest& test : tests) {
    if (test.status != CheckStatus::Fail) continue;
    test.lines.push_back("replay: " + replay_command(run, program));
  }
  return tests;
}

}  // namespace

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

void add_unchecked_test(const Json& notes, std::vector<JunitTest>& tests) {
  if (notes.empty()) return;
  tests.push_back({.name = "unchecked", .status = CheckStatus::Fail, .is_error = true});
  for (const Json& note : notes) tests.back().lines.push_back(text_or_empty(note.at("message")));
}

std::string run_junit(const RunDocument& document, std::string_view program) {
  const std::string scenario = text_or_empty(document.json.at("scenario"));
  const Json& runs = document.json.at("runs");
  std::vector<JunitSuite> suites;
  for (const Json& run : runs) {
    suites.push_back({scenario + " on " + counted(run.at("world_size").get<std::int64_t>(), "rank"),
                      document.seconds / static_cast<double>(runs.size()),
                      tests_of_run(run, program), document.import_notes});
    for (const Json& gap : run.at("not_covered")) {
      suites.back().not_covered.push_back(text_or_empty(gap.at("message")));
    }
  }
  return junit_document(suites);
}

}  // namespace shardsim::sim
