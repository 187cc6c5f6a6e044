#include <fmt/core.h>

#include "shardsim/core/text.h"
#include "shardsim/fuzz/campaign.h"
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

}  // namespace

bool investigate(const CampaignOptions& options, Failure& failure) {
  return Investigation(options, failure).run();
}

}  // namespace shardsim::sim::fuzz
