#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardsim/report/document.h"

// The documents of --junit.
namespace shardsim::sim {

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

/// Well-formed whatever a name holds: what XML cannot carry is written as \xNN.
[[nodiscard]] std::string junit_document(const std::vector<JunitSuite>& suites);

/// Adds an error named "unchecked", unless `notes`, a document's "unchecked", is empty.
void add_unchecked_test(const Json& notes, std::vector<JunitTest>& tests);

/// A suite for each world size, and a test for each check. Replay commands start with `program`.
[[nodiscard]] std::string run_junit(const RunDocument& document, std::string_view program);

}  // namespace shardsim::sim
