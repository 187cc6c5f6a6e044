#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/config.h"

// Who gains and who loses a slot in an MCH eviction round.
namespace shardsim::collision {

struct Usage {
  std::int64_t id = 0;
  std::int64_t count = 0;
  std::int64_t time = 0;
};

/// A policy's scores as integers in the same order: a float that is not negative sorts as its bits.
class Scorer {
 public:
  explicit Scorer(const ManagedCollisionConfig& config)
      : policy_(config.eviction_policy), exponent_(config.decay_exponent) {}

  /// Higher is better. Requires count >= 0 and time <= now.
  [[nodiscard]] std::int64_t score(std::int64_t count, std::int64_t time, std::int64_t now) {
    if (policy_ == EvictionPolicy::Lfu) return count;
    const std::int64_t age = now - time + 1;
    const float decay = age < count_of(decays_) ? decays_[age] : uncached_decay(age);
    if (policy_ == EvictionPolicy::Lru) return -std::int64_t{std::bit_cast<std::int32_t>(decay)};
    return std::bit_cast<std::int32_t>(static_cast<float>(count) / decay);
  }

 private:
  float uncached_decay(std::int64_t age);

  EvictionPolicy policy_;
  float exponent_;
  std::vector<float> decays_;  ///< By age, since pow costs more than all else in a score.
};

struct Contender {
  std::int64_t score = 0;
  std::int64_t count = 0;  ///< Breaks ties between candidates; 0 for a resident.
  std::int64_t id = 0;
  std::int64_t position = 0;  ///< In the caller's list.
};

/// By descending score and count, then ascending id. `scratch` is working room.
void sort_best_first(std::vector<Contender>& contenders, std::vector<Contender>& scratch);

/// The outcome of a round. The k-th winner takes the k-th row of: the losers' rows, and then the
/// highest free rows in ascending order.
struct RoundResult {
  std::vector<Contender> winners;  ///< Best first.
  std::vector<Contender> losers;   ///< Residents, best first.
};

/// TorchRec ranks every slot and candidate in one stable sort. A free slot never outranks a
/// resident, so it is the same to pit the k-th best candidate against the k-th worst slot, free
/// ones first, until one fails to beat it. That never lists the free slots, and looks at the
/// residents only once those run out.
class Ranking {
 public:
  explicit Ranking(const ManagedCollisionConfig& config) : scorer_(config) {}

  void add_candidate(const Usage& usage, std::int64_t position, std::int64_t now) {
    candidates_.push_back(
        {scorer_.score(usage.count, usage.time, now), usage.count, usage.id, position});
  }

  /// Uses up the candidates. The result lasts until the next call.
  const RoundResult& decide(std::span<const Usage> residents, std::int64_t free_count,
                            std::int64_t now);

 private:
  [[nodiscard]] Contender contender_at(std::span<const Usage> residents, std::int64_t position,
                                       std::int64_t now) {
    const Usage& usage = residents[position];
    return {scorer_.score(usage.count, usage.time, now), 0, usage.id, position};
  }

  void list_endangered(std::span<const Usage> residents, std::int64_t free_count, std::int64_t now);
  void list_worse_than(const Contender& cutoff, std::span<const Usage> residents, std::int64_t now);

  Scorer scorer_;
  std::vector<Contender> candidates_;
  std::vector<Contender> sample_;
  std::vector<Contender> scratch_;
  RoundResult result_;
};

}  // namespace shardsim::collision
