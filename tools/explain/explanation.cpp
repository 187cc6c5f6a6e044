#include "tools/explain/explanation.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"

namespace shardsim::explain {
namespace {

constexpr Rank kMostLaptopRanks = 8;
constexpr std::size_t kMostDoubtsShown = 3;

/// Ranks with one kind of error at one line are one finding, and the fewest come first.
std::vector<Cause> errors_of(const Evidence& evidence) {
  std::map<std::pair<const SourcePlace*, std::string>, sim::Finding> by_place;
  for (const auto& [rank, own] : evidence.ranks) {
    if (own.error.empty()) continue;
    sim::Finding& finding = by_place[{own.place, own.error.substr(0, own.error.find(':'))}];
    if (finding.ranks.empty()) finding = {.check = "rank-error", .message = own.error};
    finding.ranks.push_back(rank);
    finding.where.push_back(place_on(rank, own.place));
  }
  std::vector<Cause> causes;
  for (auto& [place, finding] : by_place) {
    finding.message = fmt::format("{} {}{}", describe_ranks(finding.ranks), finding.message,
                                  sim::runtime::describe_places(finding.where));
    causes.push_back({std::move(finding)});
  }
  std::ranges::sort(causes, {}, [](const Cause& cause) {
    return std::pair(cause.finding.ranks.size(), cause.finding.ranks[0]);
  });
  return causes;
}

class Explainer {
 public:
  explicit Explainer(const Evidence& evidence)
      : evidence_(evidence), comparison_(compare_calls(evidence)), waits_(find_waits(evidence)) {}

  Explanation run(std::optional<sim::targets::PrintedPlan> plan) {
    result_ = {.world_size = evidence_.least_world_size,
               .dump_count = evidence_.dump_count,
               .log_count = evidence_.log_count,
               .call_count = comparison_.call_count,
               .plan = std::move(plan)};
    for (const auto& own : evidence_.ranks) result_.heard.push_back(own.first);
    add_causes();
    add_gaps();
    add_limits();
    add_command();
    result_.waits = std::move(waits_.waits);
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool is_waiting(Rank rank) const {
    return std::ranges::any_of(waits_.waits, [rank](const Wait& wait) {
      return std::ranges::binary_search(wait.waiting, rank);
    });
  }

  void add_causes() {
    std::vector<Cause>& causes = result_.causes;
    causes = comparison_.mismatches;
    std::optional<Cause> hang = find_cause_of_waits(evidence_, waits_);
    const std::vector<Cause> errors = errors_of(evidence_);
    // After a mismatch or an error, who waits for whom is only its consequence. But a rank that
    // went on to wait for an idle one has outlived its error.
    const bool ends_at_idle_ranks =
        hang &&
        std::ranges::none_of(hang->finding.ranks, [&](Rank rank) { return is_waiting(rank); });
    const bool is_explained =
        comparison_.may_have_stopped_the_job ||
        std::ranges::any_of(evidence_.ranks, [&](const auto& own) {
          return !own.second.error.empty() && !(own.second.outlived_error && ends_at_idle_ranks);
        });
    if (hang && !is_explained) {
      causes.push_back(std::move(*hang));
    } else if ((causes.empty() && errors.empty()) || waits_.waits.size() != 1 ||
               !waits_.waits[0].absent.empty()) {
      result_.chain = describe_waits(evidence_, waits_);
    }
    causes.insert(causes.end(), errors.begin(), errors.end());
    for (const sim::Finding& finding : evidence_.reported) causes.push_back({finding});
    add_divergence();
    for (const sim::Finding& finding :
         result_.plan ? result_.plan->findings : std::vector<sim::Finding>()) {
      causes.push_back({finding});
    }
    for (Cause& cause : causes) {
      std::erase_if(cause.finding.where, [](const SourcePlace& place) { return place.line == 0; });
    }
  }

  void add_divergence() {
    for (const Comparison::Divergence& divergence : comparison_.divergences) {
      if (result_.causes.empty()) {
        result_.warnings.push_back(
            {"different-lines", "Ranks met from different lines in " + divergence.text});
        return;
      }
      sim::Finding& first = result_.causes[0].finding;
      if (!std::ranges::includes(first.ranks, divergence.odd_ranks)) continue;
      first.message +=
          "\nThe ranks may have lost step earlier. They first met from different lines in " +
          divergence.text;
      return;
    }
  }

  void add_gap(const char* kind, std::string message) {
    result_.unchecked.push_back({kind, std::move(message)});
  }

  void add_gaps() {
    result_.unchecked = evidence_.gaps;
    if (result_.plan && !result_.plan->gap.empty())
      add_gap("plan", "The printed plan is not whole: " + result_.plan->gap + ".");
    add_silent_ranks();
    add_doubts();
    const Group* flawed = nullptr;
    for (const auto& [key, group] : evidence_.groups) {
      if (!group.flaw.empty()) flawed = &group;
    }
    if (flawed != nullptr) {
      add_gap("group", fmt::format("The calls of {} are not compared, since {}.", flawed->title,
                                   flawed->flaw));
    }
    if (!result_.causes.empty()) return;
    if (!waits_.waits.empty()) {
      add_gap("waits", "Some calls did not finish, and the evidence shows no rank at fault.");
    } else if (!evidence_.symptoms.empty()) {
      const std::vector<std::string> symptoms(evidence_.symptoms.begin(), evidence_.symptoms.end());
      add_gap("symptoms", fmt::format("The evidence has {}, but does not show the cause.",
                                      joined(symptoms, ", and ")));
    } else if (!evidence_.failure_line.empty()) {
      add_gap("symptoms",
              "A log tells of a failure that no call explains: " + evidence_.failure_line);
    }
    if (waits_.waits.empty() && !comparison_.unpaired.empty())
      add_gap("transfers", comparison_.unpaired);
    if (result_.unchecked.empty() && comparison_.call_count == 0) {
      add_gap("calls", "No call was recorded by two ranks, so none could be compared.");
    }
  }

  void add_silent_ranks() {
    std::vector<Rank> silent;
    for (Rank rank = 0; rank < result_.world_size; ++rank) {
      if (!evidence_.ranks.contains(rank)) silent.push_back(rank);
    }
    if (!silent.empty()) {
      add_gap("silent-ranks", fmt::format("No dump or line is from {}. Such a rank may have died, "
                                          "or be stuck outside any call, so read its own output.",
                                          describe_ranks(silent)));
    }
    for (const auto& [key, group] : evidence_.groups) {
      const bool has_collectives = std::ranges::any_of(
          group.tracks, [](const auto& own) { return own.second.enqueued > 0; });
      std::vector<Rank> lacking;
      for (const Rank rank : evidence_.dump_count > 0 ? evidence_.members_of(group) : lacking) {
        const auto own = evidence_.ranks.find(rank);
        if (own != evidence_.ranks.end() && !group.tracks.contains(rank) && has_collectives)
          lacking.push_back(rank);
      }
      if (lacking.empty() || !result_.causes.empty() || !waits_.waits.empty()) continue;
      return add_gap("unlisted-calls", fmt::format("No call of {} is recorded for {}.", group.title,
                                                   describe_ranks(lacking)));
    }
  }

  void add_doubts() {
    if (!result_.causes.empty()) return;
    std::map<std::string, std::vector<Rank>> by_doubt;
    for (const auto& [rank, doubt] : waits_.doubts) {
      const auto own = evidence_.ranks.find(rank);
      const SourcePlace* const place = own == evidence_.ranks.end() ? nullptr : own->second.place;
      by_doubt[doubt + (place != nullptr ? ", at " + place->text : "")].push_back(rank);
    }
    std::vector<std::pair<std::string, std::vector<Rank>>> doubts(by_doubt.begin(), by_doubt.end());
    std::ranges::stable_sort(doubts, {}, [](const auto& doubt) { return doubt.second.size(); });
    doubts.resize(std::min(doubts.size(), kMostDoubtsShown));
    for (const auto& [doubt, ranks] : doubts)
      add_gap("ranks", describe_ranks(ranks) + ": " + doubt + ".");
  }

  void add_limits() {
    const auto add = [&](const char* kind, std::string message) {
      result_.not_covered.push_back({kind, std::move(message)});
    };
    const bool is_cleared = result_.judgement() == sim::Judgement::Pass;
    const bool has_gloo =
        std::ranges::any_of(evidence_.groups, [](const auto& own) { return own.second.is_gloo; });
    if (!evidence_.is_world_certain && result_.world_size > 0) {
      add("world-size", fmt::format("The job may have had more than {}; --world says how many.",
                                    counted(result_.world_size, "rank")));
    }
    if (evidence_.dump_count == 0) {
      add("dumps",
          "Dumps would show every rank's calls and lines. For NCCL, set TORCH_FR_BUFFER_SIZE=2000 "
          "and TORCH_NCCL_DUMP_ON_TIMEOUT=1; for gloo, call _dump_fr_trace when a call raises.");
      return;
    }
    if (result_.causes.empty()) {
      add("unrecorded",
          "Dumps record no operators, roots, splits, waits or values. `launch` checks those.");
    }
    if (result_.causes.empty() && evidence_.lacks_dtypes)
      add("dtypes", "These dumps have no dtypes, so none were compared.");
    if (has_gloo && (result_.causes.empty() || result_.causes[0].finding.check == "no-deadlock")) {
      add("gloo",
          "Gloo records no sends or receives, so a rank may be stuck in one, and it records a "
          "failed call like a finished one. The log of a timeout shows both.");
    }
    if (evidence_.has_wrapped)
      add("wrapped",
          "The oldest calls were not kept, so they and finished sends and receives are not "
          "compared. TORCH_FR_BUFFER_SIZE says how many calls are.");
    if (!is_cleared && evidence_.script.empty()) {
      add("frames",
          "The dumps have no lines of yours. A pickle has them under TORCH_INCLUDE_STACK_TRACE=1, "
          "and JSON never does.");
    }
  }

  void add_command() {
    const Rank size = result_.world_size;
    std::vector<std::string>& words = result_.reproduce = {"launch", "--spawns"};
    if (!evidence_.spawns) {
      words = {"launch", "--world",
               size > 1 && size <= kMostLaptopRanks ? std::to_string(size) : "2..8"};
    }
    std::error_code absent;
    const std::filesystem::path script =
        evidence_.script.empty() ? "YOUR_SCRIPT.py" : evidence_.script;
    const std::string path = std::filesystem::exists(script, absent) ? script : script.filename();
    words.push_back(path.starts_with('-') ? "./" + path : path);
  }

  const Evidence& evidence_;
  Comparison comparison_;
  Waits waits_;
  Explanation result_;
};

}  // namespace

sim::Judgement Explanation::judgement() const {
  if (!causes.empty()) return sim::Judgement::Fail;
  return unchecked.empty() ? sim::Judgement::Pass : sim::Judgement::Unchecked;
}

Explanation explain(const Evidence& evidence, std::optional<sim::targets::PrintedPlan> plan) {
  return Explainer(evidence).run(std::move(plan));
}

}  // namespace shardsim::explain
