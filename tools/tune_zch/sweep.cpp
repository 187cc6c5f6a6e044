#include "tools/tune_zch/sweep.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <future>
#include <map>
#include <thread>

#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/report/remap_figures.h"

namespace shardsim::sim::tuning {
namespace {

// Until a table fills they tie, and ties go to the first, which can follow ids that drift.
constexpr std::array kMchPolicies = {EvictionPolicy::DistanceLfu, EvictionPolicy::Lru,
                                     EvictionPolicy::Lfu};
constexpr std::int64_t kSizeCount = 7;
// A round reads all the residents. Keeping that to so many for each id since the last round keeps
// the sweep, and the training that it recommends, linear in the data.
constexpr std::int64_t kMostResidentsPerId = 64;
// Each replay holds a table's residents.
constexpr unsigned kMostThreads = 8;

/// Runs the tasks on several threads, and reports from the caller's.
void run_tasks(const std::vector<std::function<void()>>& tasks,
               const std::function<void()>& report) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&](bool reports) {
    for (std::size_t i = next++; i < tasks.size(); i = next++) {
      tasks[i]();
      if (reports) report();
    }
  };
  std::vector<std::future<void>> workers;
  for (unsigned i = 1; i < std::min(std::thread::hardware_concurrency(), kMostThreads); ++i) {
    workers.push_back(std::async(std::launch::async, work, false));
  }
  work(true);
  for (std::future<void>& worker : workers) worker.get();
}

double earlier_rate(const Trial& trial) { return hit_rate_of(trial.earlier); }

bool is_close_to(const Trial& trial, double rate) {
  return earlier_rate(trial) >= rate - kCloseHitRate;
}

/// Of those close to the best: plain hashing, which forgets nothing; then the smallest table; then
/// the kind and policy that hit most, with as few rounds as stay close.
std::size_t choose_trial(const std::vector<Trial>& trials) {
  const double best = earlier_rate(*std::ranges::max_element(trials, {}, earlier_rate));
  const auto leader = std::ranges::min_element(trials, {}, [&](const Trial& trial) {
    return std::tuple(!is_close_to(trial, best), !trial.is(CollisionKind::Hash), trial.slots,
                      -trial.earlier.hits);
  });
  const auto chosen = std::ranges::min_element(trials, {}, [&](const Trial& trial) {
    const bool is_alike = trial.slots == leader->slots && trial.is(leader->config.kind) &&
                          trial.config.eviction_policy == leader->config.eviction_policy;
    return std::tuple(!is_alike || !is_close_to(trial, best), -trial.config.eviction_interval,
                      -trial.earlier.hits);
  });
  return chosen - trials.begin();
}

ManagedCollisionConfig mpzch_config(EvictionPolicy policy, std::int64_t ttl = 1) {
  return {.kind = CollisionKind::Mpzch, .eviction_policy = policy, .single_ttl = ttl};
}

class Sweep {
 public:
  Sweep(const IdStream& stream, const Options& options)
      : stream_(stream),
        options_(options),
        result_{stream.feature, profile_of(stream)},
        ids_per_step_(std::max<std::int64_t>(
            1, result_.profile.earlier_id_count / stream.earlier_step_count())) {}

  FeatureTuning run() {
    result_.unlimited = hit_bound_of(stream_, INT64_MAX);
    std::vector<Trial>& trials = result_.trials;
    for (const std::int64_t slots : sizes()) add_sizing_trials(slots);
    measure(trials);
    for (const std::int64_t slots : sizes())
      result_.sizes.push_back({slots, bounds_.at({slots, 0})});

    const std::int64_t slots = trials[choose_trial(trials)].slots;
    const std::size_t measured_count = trials.size();
    add_detailed_trials(slots);
    measure(std::span(trials).subspan(measured_count));
    result_.chosen = choose_trial(trials);
    try_torchrec(result_.recommended().slots);
    return std::move(result_);
  }

 private:
  /// Powers of two, up to one with room for twice the ids.
  [[nodiscard]] std::vector<std::int64_t> sizes() const {
    if (options_.slots) return {*options_.slots};
    const auto power_from = [](std::int64_t count) {
      return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
    };
    const std::int64_t least = power_from(std::int64_t{2} * options_.world_size);
    const std::int64_t most =
        std::max(least, power_from(2 * result_.profile.earlier_distinct_count));
    std::vector<std::int64_t> sizes;
    for (std::int64_t slots = std::max(least, most >> (kSizeCount - 1)); slots <= most; slots *= 2)
      sizes.push_back(slots);
    return sizes;
  }

  /// Ascending. All but the first have a few rounds in the earlier steps.
  [[nodiscard]] std::vector<std::int64_t> intervals(std::int64_t slots) const {
    const std::int64_t residents = std::min(slots, result_.profile.earlier_distinct_count);
    std::vector<std::int64_t> intervals = {1};
    while (intervals[0] * ids_per_step_ * kMostResidentsPerId < residents) intervals[0] *= 2;
    while (intervals.size() < 4 && 16 * intervals.back() <= stream_.earlier_step_count()) {
      intervals.push_back(4 * intervals.back());
    }
    return intervals;
  }

  void add_sizing_trials(std::int64_t slots) {
    std::vector<Trial>& trials = result_.trials;
    trials.push_back(
        {slots, {.kind = CollisionKind::Hash, .eviction_policy = EvictionPolicy::None}});
    for (const EvictionPolicy policy : kMchPolicies) {
      trials.push_back(
          {slots, {.eviction_policy = policy, .eviction_interval = intervals(slots).front()}});
    }
    // After MCH, so that it loses ties: its misses train other ids' rows.
    trials.push_back({slots, mpzch_config(EvictionPolicy::Lru)});
  }

  // Ties go to the first, so policies that can still evict once the table fills come before `none`.
  void add_detailed_trials(std::int64_t slots) {
    std::vector<Trial>& trials = result_.trials;
    const std::vector<std::int64_t> rounds = intervals(slots);
    for (const EvictionPolicy policy : kMchPolicies) {
      for (const std::int64_t interval : std::span(rounds).subspan(1)) {
        trials.push_back({slots, {.eviction_policy = policy, .eviction_interval = interval}});
      }
      for (const std::int64_t mch_size : {slots / 16, slots / 4}) {
        if (mch_size == 0) continue;
        trials.push_back({slots,
                          {.eviction_policy = policy,
                           .mch_size = mch_size,
                           .eviction_interval = rounds.front()}});
      }
    }
    for (const EvictionPolicy policy : {EvictionPolicy::Lru, EvictionPolicy::SingleTtl}) {
      for (const std::int64_t ttl : {16, 256}) trials.push_back({slots, mpzch_config(policy, ttl)});
    }
    trials.push_back({slots, mpzch_config(EvictionPolicy::None)});
  }

  /// An input_hash_size equal to the world routes by remainder, and one just past the largest id by
  /// range. Either can pile the ids on one rank, so this takes the one that spreads them better.
  std::int64_t best_input_hash_size(ManagedCollisionConfig config, std::int64_t slots) {
    if (options_.world_size == 1) return INT64_MAX;
    const std::uint64_t largest =
        std::min<std::uint64_t>(result_.profile.largest_id, INT64_MAX - 1);
    std::vector<Trial> routings;
    for (const std::int64_t size :
         {std::int64_t{options_.world_size}, static_cast<std::int64_t>(largest) + 1}) {
      config.input_hash_size = size;
      routings.push_back({slots, config});
    }
    measure(routings);
    // Remainders stay even as new ids come, so ranges must be clearly better.
    return routings[routings[1].busiest_share() < 0.9 * routings[0].busiest_share() ? 1 : 0]
        .config.input_hash_size;
  }

  void try_torchrec(std::int64_t slots) {
    TorchRecTrials& torchrec = result_.torchrec;
    ManagedCollisionConfig config{.eviction_interval = intervals(slots).back(),
                                  .history = CollisionHistory::FirstBatch};
    config.input_hash_size = best_input_hash_size(config, slots);
    for (const EvictionPolicy policy : kMchPolicies) {
      for (const std::int64_t interval : intervals(slots)) {
        config.eviction_policy = policy;
        config.eviction_interval = interval;
        torchrec.trials.push_back({slots, config});
      }
    }
    measure(torchrec.trials);
    torchrec.chosen = choose_trial(torchrec.trials);
    torchrec.default_routing = {slots, torchrec.recommended().config};
    torchrec.default_routing.config.input_hash_size = INT64_MAX;
    measure({&torchrec.default_routing, 1});
  }

  void measure(std::span<Trial> trials) {
    const auto key_of = [](const Trial& trial) {
      return std::pair(trial.slots,
                       trial.is(CollisionKind::Mch) ? trial.config.eviction_interval - 1 : 0);
    };
    std::vector<std::function<void()>> tasks;
    for (Trial& trial : trials) {
      tasks.emplace_back([&] {
        replay(stream_, options_, trial);
        ++replay_count_;
      });
      const auto entry = bounds_.try_emplace(key_of(trial));
      if (!entry.second) continue;
      tasks.emplace_back([this, bound = entry.first] {
        bound->second = hit_bound_of(stream_, bound->first.first, bound->first.second);
      });
    }
    run_tasks(tasks, [&] {
      options_.on_progress([&] {
        return fmt::format("{}: {}", printable(stream_.feature), counted(replay_count_, "replay"));
      });
    });
    for (Trial& trial : trials) {
      trial.bound = bounds_.at(key_of(trial));
      trial.memory_bytes = memory_of(trial, options_, result_.profile, ids_per_step_);
    }
  }

  const IdStream& stream_;
  const Options& options_;
  FeatureTuning result_;
  std::int64_t ids_per_step_;
  std::map<std::pair<std::int64_t, std::int64_t>, HitBound> bounds_;  ///< By slots and delay.
  std::atomic<std::int64_t> replay_count_ = 0;
};

}  // namespace

const HitBound& FeatureTuning::bound_at(std::int64_t slots) const {
  return std::ranges::find(sizes, slots, &SizeBound::slots)->bound;
}

const Trial& FeatureTuning::best_later() const {
  return *std::ranges::max_element(trials, {}, [](const Trial& trial) { return trial.later.hits; });
}

std::optional<bool> FeatureTuning::is_confirmed() const {
  if (recommended().later.ids == 0) return std::nullopt;
  return hit_rate_of(recommended().later) >= hit_rate_of(best_later().later) - 2 * kCloseHitRate;
}

FeatureTuning tune_feature(const IdStream& stream, const Options& options) {
  return Sweep(stream, options).run();
}

Tuning tune(const Options& options) {
  const Recording recording = record_ids(options);
  Tuning tuning{options, recording.data};
  for (const IdStream& stream : recording.streams)
    tuning.features.push_back(tune_feature(stream, options));
  return tuning;
}

}  // namespace shardsim::sim::tuning
