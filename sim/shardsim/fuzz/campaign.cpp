#include "shardsim/fuzz/campaign.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "shardsim/core/text.h"

namespace shardsim::sim::fuzz {
namespace {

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
      if (outcome.failed()) note_failure(number, outcome);
    }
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
