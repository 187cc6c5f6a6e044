#include "shardsim/testing/sweep.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>
#include <numeric>
#include <string_view>

#include "shardsim/backend/backend.h"
#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/text.h"
#include "shardsim/testing.h"

namespace shardsim::sim {
namespace {

constexpr const char* kReplayVariable = "SHARDSIM_REPLAY";

/// Empty, or with the keys of one of the two forms.
std::map<std::string, std::int64_t> replay_request() {
  const char* const value = std::getenv(kReplayVariable);
  std::map<std::string, std::int64_t> request;
  bool well_formed = true;
  for (std::string_view rest = value == nullptr ? "" : value; !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    const std::string_view key = item.substr(0, item.find('='));
    const char* const end = item.data() + item.size();
    const char* const digits = item.data() + std::min(key.size() + 1, item.size());
    std::int64_t number = 0;
    const std::from_chars_result parsed = std::from_chars(digits, end, number);
    well_formed &= parsed.ec == std::errc() && parsed.ptr == end && number >= 0 &&
                   request.emplace(key, number).second;
  }
  const bool names_case = request.size() == 1 && request.contains("case");
  const bool names_trial =
      request.size() == 2 && request.contains("world") && request.contains("schedule");
  if (well_formed && (request.empty() || names_case || names_trial)) return request;
  throw InputError(fmt::format("{} is {:?}", kReplayVariable, std::string_view(value)),
                   "Use world=N,schedule=N or case=N, as a failure's message has it.");
}

Outcome checked_run(const RankProgram& program, const TestRun& run,
                    const std::function<void(Outcome&)>& after_run) {
  const World world{run.world_size, std::gcd(run.local_world_size, run.world_size)};
  const RuntimeReport report =
      simulator().run({{.world = world, .schedule_seed = run.schedule_seed}}, program);
  Outcome outcome{.run = run, .run_count = 1};
  if (const auto& failure = report.failure) {
    outcome.check = checks::finding_of(*failure, checks::RankCode::User).check;
    outcome.message = failure->message;
    outcome.error = failure->error;
  }
  if (after_run) after_run(outcome);
  outcome.message = outcome.ok() ? "all checks held in 1 run"
                                 : describe_failed_run(outcome.check, run, outcome.message);
  return outcome;
}

}  // namespace

Outcome run_sweep(const Sweep& sweep, const std::vector<std::int32_t>& usual_sizes,
                  const std::function<Outcome(const TestRun&)>& run) {
  if (sweep.schedule_count < 1) {
    throw InputError(fmt::format("the sweep has {} schedules", sweep.schedule_count),
                     "Use at least 1.");
  }
  std::vector<std::int32_t> sizes = sweep.world_sizes.empty() ? usual_sizes : sweep.world_sizes;
  Range seeds{0, sweep.schedule_count};
  if (const auto request = replay_request(); request.contains("world")) {
    const std::int64_t seed = request.at("schedule");
    if (std::ranges::count(sizes, request.at("world")) > 0 && seeds.contains(seed)) {
      sizes = {static_cast<std::int32_t>(request.at("world"))};
      seeds = {seed, seed + 1};
    }
  }

  std::int64_t run_count = 0;
  for (const std::int32_t size : sizes) {
    for (std::int64_t seed = seeds.begin; seed < seeds.end; ++seed) {
      Outcome outcome = run({size, static_cast<std::uint64_t>(seed), sweep.local_world_size});
      outcome.run_count = ++run_count;
      if (outcome.ok()) continue;
      outcome.message +=
          fmt::format("\nreplay: {}=world={},schedule={}", kReplayVariable, size, seed);
      return outcome;
    }
  }
  return {.message = "all checks held in " + counted(run_count, "run"), .run_count = run_count};
}

Range cases_to_run(std::int64_t count) {
  if (count < 1) throw InputError(fmt::format("there are {} scenarios", count), "Use at least 1.");
  const auto request = replay_request();
  const auto asked = request.find("case");
  if (asked == request.end() || asked->second >= count) return {0, count};
  return {asked->second, asked->second + 1};
}

std::string replay_line_of_case(std::int64_t number) {
  return fmt::format("\nreplay: {}=case={}", kReplayVariable, number);
}

std::string describe_failed_run(const std::string& check, const TestRun& run,
                                const std::string& details) {
  std::string text = fmt::format("{} fails on {} under schedule {}:\n  ", check,
                                 counted(run.world_size, "rank"), run.schedule_seed);
  for (const char letter : details) {
    text += letter;
    if (letter == '\n') text += "  ";
  }
  return text;
}

Outcome check_ranks_once(const RankProgram& program, const TestRun& run) {
  return checked_run(program, run, {});
}

Outcome check_ranks(const RankProgram& program, const Sweep& sweep,
                    const std::function<void(Outcome&)>& after_run) {
  return run_sweep(sweep, {1, 2, 3, 4, 5, 8},
                   [&](const TestRun& run) { return checked_run(program, run, after_run); });
}

}  // namespace shardsim::sim
