#include "shardsim/fuzz/outcome.h"

#include <fmt/core.h>

#include <algorithm>
#include <new>

#include "shardsim/core/text.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/targets/declaration.h"

namespace shardsim::sim::fuzz {
namespace {

constexpr std::size_t kFixedFieldCount = 13;

bool names_dead_rank(const Finding& finding, Rank rank) {
  return finding.check == checks::name_of_check(checks::Check::RankError) &&
         finding.ranks == std::vector{rank} &&
         finding.message.find(fmt::format("rank {} died", rank)) != std::string::npos;
}

// As they do if the rank's last operation comes before the one that it would die at.
bool all_ranks_finished(const RunResult& result) {
  return std::ranges::any_of(result.verdict.checks, [&](const CheckResult& check) {
    return check.name == checks::name_of_check(checks::Check::NoDeadlock) &&
           check.compared >= result.world_size;
  });
}

class Examination {
 public:
  Examination(const Case& given, const std::string& inject, const Runner& run)
      : case_(given), inject_(inject), run_(run) {}

  Outcome conclude() {
    outcome_.was_refused = true;
    try {
      preflight(case_.scenario);
      outcome_.was_refused = false;
      run_all();
    } catch (const targets::ProtocolError& error) {
      fail(kProtocol, error.cause());
    } catch (const InputError& error) {
      fail(checks::name_of_check(checks::Check::Preflight), error.cause());
    } catch (const EnvironmentError&) {
      throw;
    } catch (const std::bad_alloc&) {
      fail(kCrash, "the run ran out of memory");
    } catch (const std::exception& error) {
      fail(kCrash, std::string("an exception escaped the run: ") + error.what());
    }
    return outcome_;
  }

 private:
  void fail(std::string_view check, std::string message, const std::string& kind = "") {
    if (outcome_.failed()) return;
    outcome_.kind = kind;
    outcome_.check = check;
    outcome_.message = std::move(message);
  }

  RunResult run(const Scenario& scenario, Record* record = nullptr) {
    const std::uint64_t seed = case_.schedule_seed + (outcome_.needs_next_schedule ? 1 : 0);
    RunResult result =
        run_(scenario,
             {.schedule_seed = seed, .inject = inject_, .record = record, .device = case_.device});
    const std::vector<Finding>& findings = result.verdict.findings;
    const Rank dead_rank = scenario.faults.dead_rank;
    for (const Finding& finding : findings) {
      if (!names_dead_rank(finding, dead_rank)) fail(finding.check, finding.message, finding.kind);
    }
    if (dead_rank >= 0 && findings.empty() && !all_ranks_finished(result)) {
      fail(checks::name_of_check(checks::Check::RankError),
           fmt::format("rank {} died, and no finding says so", dead_rank));
    }
    return result;
  }

  void run_all() {
    Record record;
    const RunResult first = run(case_.scenario, &record);
    outcome_.unsupported = first.verdict.unsupported;
    outcome_.was_emulated = first.device == name_of_device(ComputeDevice::CudaEmu);
    outcome_.has_run_fault = first.has_run_fault;
    outcome_.unchecked = first.verdict.unchecked;
    outcome_.warnings = first.verdict.warnings;
    outcome_.reach = reach_of(case_.scenario, first.verdict, record);
    outcome_.was_rerun = case_.is_rerun && !outcome_.failed();
    if (!outcome_.was_rerun) return;
    require_same_run(first);
    // How far the others get before a rank dies is the schedule's to decide.
    if (!outcome_.failed() && first.verdict.findings.empty()) require_same_result(first);
  }

  void require_same_run(const RunResult& first) {
    const RunResult again = run(parse_scenario(to_toml(case_.scenario)));
    if (again.verdict.digest == first.verdict.digest &&
        again.schedule_fingerprint == first.schedule_fingerprint) {
      return;
    }
    fail(kDeterminism,
         fmt::format("schedule seed {} gave digest {} and interleaving {}, and then {} and {}",
                     case_.schedule_seed, as_digest(first.verdict.digest),
                     as_digest(first.schedule_fingerprint), as_digest(again.verdict.digest),
                     as_digest(again.schedule_fingerprint)));
  }

  void require_same_result(const RunResult& first) {
    outcome_.needs_next_schedule = true;
    const RunResult other = run(case_.scenario);
    if (outcome_.failed()) return;
    outcome_.needs_next_schedule = false;
    if (other.verdict.digest == first.verdict.digest) return;
    fail(kDeterminism, fmt::format("schedule seed {} gives digest {}, schedule seed {} gives {}",
                                   case_.schedule_seed, as_digest(first.verdict.digest),
                                   case_.schedule_seed + 1, as_digest(other.verdict.digest)));
  }

  const Case& case_;
  const std::string& inject_;
  const Runner& run_;
  Outcome outcome_;
};

}  // namespace

Outcome examine(const Case& given, const std::string& inject, const Runner& run) {
  return Examination(given, inject, run).conclude();
}

Message answer_with(const std::function<Outcome()>& examination) {
  try {
    const Outcome outcome = examination();
    Message message = {outcome.check,
                       outcome.message,
                       outcome.was_refused ? "refused" : "",
                       outcome.was_rerun ? "rerun" : "",
                       outcome.needs_next_schedule ? "next" : "",
                       std::to_string(outcome.reach.edges),
                       std::to_string(outcome.reach.checks),
                       outcome.kind,
                       outcome.unsupported,
                       outcome.was_emulated ? "emulated" : "",
                       outcome.has_run_fault ? "fault" : "",
                       std::to_string(outcome.unchecked.size()),
                       std::to_string(outcome.warnings.size())};
    const auto add_notes = [&](const auto& notes) {
      for (const auto& each : notes)
        message.insert(message.end(), {each.kind, each.message, each.table});
    };
    add_notes(outcome.unchecked);
    add_notes(outcome.warnings);
    for (const std::uint64_t features : outcome.reach.features) {
      message.push_back(std::to_string(features));
    }
    return message;
  } catch (const EnvironmentError& error) {
    return {error.what()};
  }
}

Outcome outcome_of(const Reply& reply) {
  if (reply.ending != Ending::Answered) {
    return {std::string(reply.ending == Ending::Hung ? kHang : kCrash), reply.cause};
  }
  const Message& message = reply.message;
  if (message.size() < kFixedFieldCount) throw EnvironmentError(message.at(0));
  Outcome outcome{message[0], message[1], !message[2].empty(), !message[3].empty(),
                  !message[4].empty()};
  outcome.reach.edges = std::stoull(message[5]);
  outcome.reach.checks = std::stoull(message[6]);
  outcome.kind = message[7];
  outcome.unsupported = message[8];
  outcome.was_emulated = !message[9].empty();
  outcome.has_run_fault = !message[10].empty();
  std::size_t i = kFixedFieldCount;
  const auto take_notes = [&](const std::string& count, auto& notes) {
    for (auto left = std::stoull(count); left > 0; --left, i += 3)
      notes.push_back({message.at(i), message.at(i + 1), message.at(i + 2)});
  };
  take_notes(message[11], outcome.unchecked);
  take_notes(message[12], outcome.warnings);
  for (; i < message.size(); ++i) {
    outcome.reach.features.push_back(std::stoull(message[i]));
  }
  return outcome;
}

}  // namespace shardsim::sim::fuzz
