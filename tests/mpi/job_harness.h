#pragma once

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>

#include "shardsim/backend/mpi_launch.h"

namespace shardsim::test {

struct JobOutcome {
  int status = 0;
  std::string output;
};

/// Starts this program again under mpirun, where the same test plays one rank.
inline JobOutcome run_job(std::int32_t rank_count, const std::function<void()>& rank_program) {
  if (sim::is_under_mpi_launcher()) {
    rank_program();
    std::exit(testing::Test::HasFailure() ? 70 : 0);
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string filter =
      std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name();
  sim::MpiLaunch launch = sim::plan_local_mpi_launch(
      rank_count, {sim::current_executable(), filter, "--gtest_brief=1"});
  std::erase_if(launch.environment, [](const auto& entry) { return entry.starts_with("GTEST_"); });
  std::FILE* const log = std::tmpfile();
  JobOutcome outcome{.status = sim::run_mpi_launch(launch, fileno(log), fileno(log))};
  if (std::fseek(log, 0, SEEK_SET) != 0) outcome.output = "the log cannot be read";
  for (int byte = 0; (byte = std::fgetc(log)) != EOF;) outcome.output += static_cast<char>(byte);
  std::fclose(log);
  return outcome;
}

inline void expect_clean(const JobOutcome& outcome) {
  EXPECT_EQ(outcome.status, 0) << outcome.output;
}

/// Sets a variable until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) { ::setenv(name, value, 1); }
  ~ScopedVariable() { ::unsetenv(name_); }

 private:
  const char* name_;
};

}  // namespace shardsim::test
