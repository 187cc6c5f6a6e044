#include "shardsim/fuzz/campaign.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "shardsim/core/text.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/targets/target.h"

namespace shardsim::sim::fuzz {
namespace {

/// Effort is counted in runs rather than seconds, so that the result repeats.
constexpr std::int64_t kMostEffort = 4000;
constexpr std::int64_t kEffortOfHang = 100;
constexpr std::int64_t kEffortOfTargetRun = 5;
/// A target that has crashed or hung must be started again, and a hang is waited out in full.
constexpr std::int64_t kEffortOfTargetCrash = 50;
constexpr std::int64_t kEffortOfTargetHang = 500;

class Investigation {
 public:
  Investigation(const CampaignOptions& options, Failure& failure)
      : options_(options), failure_(failure) {}

  bool run() {
    const Case original = failure_.smallest;
    const Outcome again = run_in_worker(original, options_.inject);
    if (is_interrupted_) return false;
    if (again.was_refused) {
      failure_.remark = "The generator made an illegal scenario, or preflight refuses a legal one.";
    } else if (!is_alike(again)) {
      failure_.remark = "It did not fail so again in a new process, and was not shrunk.";
    } else {
      shrink_from(original);
      failure_.size = size_of(failure_.smallest.scenario);
      if (failure_.remark.empty() && is_interrupted_) failure_.remark = "Shrinking was cut short.";
    }
    return !is_interrupted_;
  }

 private:
  [[nodiscard]] bool is_alike(const Outcome& outcome) const {
    return outcome.check == failure_.check && outcome.kind == failure_.kind;
  }

  [[nodiscard]] std::int64_t effort_of(const Outcome& outcome) const {
    if (!options_.has_target) return outcome.check == kHang ? kEffortOfHang : 1;
    if (outcome.check == kHang || outcome.kind == targets::kTargetHang) return kEffortOfTargetHang;
    if (outcome.kind == targets::kTargetCrash) return kEffortOfTargetCrash;
    return outcome.was_refused || !outcome.unsupported.empty() ? 0 : kEffortOfTargetRun;
  }

  void shrink_from(const Case& original) {
    failure_.needs_fault = !options_.inject.empty() && !run_in_worker(original, "").failed();
    if (!options_.inject.empty() && !failure_.needs_fault) {
      failure_.remark = "It also fails without the injected bug.";
    }
    // Waiting out every candidate that hangs would take too long, so only the last is waited out.
    const bool is_hang = failure_.check == kHang;
    if (is_hang) use_time_limit(options_.case_time_limit / 10);
    failure_.smallest = shrink(original, [this](const Case& each) { return attempt(each); });
    if (!is_hang) return;
    use_time_limit(options_.case_time_limit);
    const Outcome last = run_in_worker(failure_.smallest, options_.inject);
    if (last.check != kHang) failure_.smallest = original;
  }

  Trial attempt(const Case& candidate) {
    if (is_interrupted_ || effort_ >= kMostEffort) return Trial::GiveUp;
    ++failure_.shrink_runs;
    const Outcome outcome = run_in_worker(candidate, options_.inject);
    if (outcome.was_refused || !is_alike(outcome)) return Trial::DoesNot;
    if (failure_.needs_fault && run_in_worker(candidate, "").failed()) return Trial::DoesNot;
    if (outcome.check != kHang) failure_.message = outcome.message;
    return Trial::StillFails;
  }

  void use_time_limit(std::chrono::milliseconds limit) {
    time_limit_ = limit;
    worker_.reset();
  }

  [[nodiscard]] std::unique_ptr<Worker> make_worker() const {
    const Handler handler = [this](const Message& request) {
      return answer_with([&] {
        const Case given{parse_scenario(request[0]), std::stoull(request[1]),
                         failure_.check == kDeterminism, compute_device_named(request[3])};
        return examine(given, request[2], options_.run);
      });
    };
    return std::make_unique<Worker>(handler,
                                    WorkerLimits{time_limit_, limits_of(options_, 1).memory_bytes});
  }

  Outcome run_in_worker(const Case& given, const std::string& inject) {
    if (is_interrupted_) return {};
    if (!worker_) worker_ = make_worker();
    worker_->send({to_toml(given.scenario), std::to_string(given.schedule_seed), inject,
                   name_of_device(given.device)});
    do {
      is_interrupted_ = !options_.proceed([&] {
        return fmt::format("shrinking case {}, which fails {}: {}", failure_.case_number,
                           failure_.check, counted(failure_.shrink_runs, "run"));
      });
      if (is_interrupted_) return {};
    } while (Worker::wait_for_any({&worker_, 1}).empty());
    Outcome outcome = outcome_of(worker_->receive());
    // After a kernel's fault, CUDA fails every call of that process, so any candidate would fail.
    if (given.device == ComputeDevice::Cuda && outcome.failed()) worker_.reset();
    effort_ += effort_of(outcome);
    return outcome;
  }

  const CampaignOptions& options_;
  Failure& failure_;
  std::chrono::milliseconds time_limit_ = options_.case_time_limit;
  std::unique_ptr<Worker> worker_;
  std::int64_t effort_ = 0;
  bool is_interrupted_ = false;
};

/// A reason for skipping ends with the table or the step in brackets, which differ from case to
/// case.
std::string without_place(const std::string& reason) {
  return reason.substr(0, std::min(reason.rfind(" (table \""), reason.rfind(" (step ")));
}

// Replies are taken in the order of the cases, whichever worker is quickest.
class Search {
 public:
  explicit Search(const CampaignOptions& options)
      : options_(options), end_(options.case_count), numbers_(options.worker_count) {
    for (std::int32_t i = 0; i < options.worker_count; ++i) workers_.push_back(make_worker());
  }

  CampaignResult run() {
    while (result_.case_count < end_ && !result_.was_interrupted) {
      hand_out_cases();
      for (const std::size_t i : Worker::wait_for_any(workers_)) collect_from(i);
      take_in_order();
      if (options_.duration && elapsed() >= *options_.duration) end_ = std::min(end_, next_);
      result_.was_interrupted = !options_.proceed([&] { return describe_progress(); });
    }
    result_.seconds = elapsed().count();
    result_.coverage = coverage_.summary(options_.space.around.has_value());
    return std::move(result_);
  }

 private:
  [[nodiscard]] std::chrono::duration<double> elapsed() const {
    return std::chrono::steady_clock::now() - start_;
  }

  [[nodiscard]] std::unique_ptr<Worker> make_worker() const {
    const Handler handler = [&options = options_](const Message& request) {
      return answer_with([&] {
        const Case given = case_at(options.space, std::stoll(request.front()));
        return examine(given, options.inject, options.run);
      });
    };
    return std::make_unique<Worker>(handler, limits_of(options_, options_.worker_count));
  }

  void collect_from(std::size_t i) {
    Reply reply = workers_[i]->receive();
    // After a kernel's fault, CUDA fails every call of that process.
    if (options_.space.device == ComputeDevice::Cuda && outcome_of(reply).failed()) {
      workers_[i] = make_worker();
    }
    early_.emplace(numbers_[i], std::move(reply));
  }

  void hand_out_cases() {
    for (std::size_t i = 0; i < workers_.size() && next_ < end_; ++i) {
      if (workers_[i]->is_busy()) continue;
      numbers_[i] = next_++;
      workers_[i]->send({std::to_string(numbers_[i])});
    }
  }

  void take_in_order() {
    while (result_.case_count < end_ && early_.contains(result_.case_count)) {
      const std::int64_t number = result_.case_count++;
      const Reply reply = std::move(early_.extract(number).mapped());
      const Outcome outcome = outcome_of(reply);
      coverage_.add(outcome.reach);
      if (outcome.was_rerun) ++result_.rerun_count;
      if (!outcome.unsupported.empty()) ++result_.skipped[without_place(outcome.unsupported)];
      if (outcome.was_emulated) ++result_.emulated_count;
      if (outcome.has_run_fault) result_.has_run_fault = true;
      if (options_.space.around && is_unchanged_model(options_.space, number))
        note_model(*options_.space.around, outcome);
      if (outcome.failed()) note_failure(number, outcome);
    }
  }

  /// Another world size mostly repeats a note with other numbers.
  template <typename Note>
  static void add_new_topics(std::vector<Note> notes, std::vector<Note>& known) {
    std::erase_if(notes, [&](const Note& note) {
      return std::ranges::any_of(
          known, [&](const Note& old) { return old.kind == note.kind && old.table == note.table; });
    });
    known.insert(known.end(), notes.begin(), notes.end());
  }

  /// For the user's own model, whose bad data is the user's to fix.
  void note_model(const Scenario& model, const Outcome& outcome) {
    if (outcome.check == checks::name_of_check(checks::Check::Preflight) && !outcome.was_refused &&
        options_.inject.empty()) {
      throw InputError(outcome.message, "`shardsim run` on this scenario says how to fix that.");
    }
    std::vector<Unchecked> unchecked = outcome.unchecked;
    // Another case may yet reach the injected bug.
    std::erase_if(unchecked, [](const Unchecked& each) { return each.kind == "inject"; });
    if (model.faults.dead_rank >= 0) {
      unchecked.push_back(
          {"dead_rank",
           "dead_rank ends a case before its values are compared. Remove it to fuzz this model."});
    }
    add_new_topics(std::move(unchecked), result_.unchecked);
    add_new_topics(outcome.warnings, result_.warnings);
  }

  void note_failure(std::int64_t number, const Outcome& outcome) {
    if (options_.stops_at_failure) end_ = number + 1;
    const auto known = std::ranges::find_if(result_.failures, [&](const Failure& failure) {
      return failure.check == outcome.check && failure.kind == outcome.kind;
    });
    if (known != result_.failures.end()) {
      ++known->case_count;
      return;
    }
    Case given = case_at(options_.space, number);
    if (outcome.needs_next_schedule) ++given.schedule_seed;
    const CaseSize size =
        outcome.check == checks::name_of_check(checks::Check::Preflight)
            ? CaseSize{given.scenario.world_size, count_of(given.scenario.embeddings.tables)}
            : size_of(given.scenario);
    result_.failures.push_back({.check = outcome.check,
                                .message = outcome.message,
                                .case_number = number,
                                .smallest = std::move(given),
                                .size = size,
                                .original_size = size,
                                .kind = outcome.kind});
  }

  [[nodiscard]] std::string describe_progress() const {
    const double seconds = elapsed().count();
    return fmt::format("{}{} cases in {:.0f} s, {:.0f} a second, {}",
                       with_commas(result_.case_count),
                       options_.duration ? "" : " of " + with_commas(options_.case_count), seconds,
                       static_cast<double>(result_.case_count) / seconds,
                       counted(count_of(result_.failures), "failed check"));
  }

  const CampaignOptions& options_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::int64_t next_ = 0;
  std::int64_t end_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::int64_t> numbers_;  ///< The case that each worker has.
  std::map<std::int64_t, Reply> early_;
  Coverage coverage_;
  CampaignResult result_;
};

/// Shrinks the failure's case, running each candidate in a worker, so that a crash or a hang can be
/// shrunk too. Returns false if `options.proceed` cut it short.
bool investigate(const CampaignOptions& options, Failure& failure) {
  return Investigation(options, failure).run();
}

}  // namespace

std::int64_t CampaignResult::skipped_count() const {
  std::int64_t count = 0;
  for (const auto& entry : skipped) count += entry.second;
  return count;
}

WorkerLimits limits_of(const CampaignOptions& options, std::int32_t worker_count) {
  const bool is_unlimited = options.has_target || options.space.device == ComputeDevice::Cuda;
  return {options.case_time_limit, is_unlimited ? 0 : memory_share(worker_count)};
}

CampaignResult run_campaign(const CampaignOptions& options) {
  SHARDSIM_ASSERT(options.worker_count > 0);
  CampaignResult result = Search(options).run();
  for (Failure& failure : result.failures) {
    if (!options.shrinks || result.was_interrupted) break;
    result.was_interrupted = !investigate(options, failure);
  }
  return result;
}

}  // namespace shardsim::sim::fuzz
