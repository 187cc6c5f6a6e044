#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "shardsim/collision/mch_residents.h"
#include "shardsim/core/config.h"

// Who gains and who loses a slot in an MCH eviction round.
namespace shardsim::collision {

/// A policy's scores as integers in the same order: a float that is not negative sorts as its bits.
class Scorer {
 public:
  explicit Scorer(const ManagedCollisionConfig& config)
      : policy_(config.eviction_policy), exponent_(config.decay_exponent) {}

  /// Whether the score of an id that is not seen falls. It never rises.
  [[nodiscard]] bool ages() const { return policy_ != EvictionPolicy::Lfu; }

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

/// Sorts by descending score and count, then ascending id, and keeps its working room.
class ContenderSorter {
 public:
  void sort(std::vector<Contender>& contenders) { keep_best(contenders, count_of(contenders)); }
  /// Leaves at most `count`, sorted.
  void keep_best(std::vector<Contender>& contenders, std::int64_t count);

 private:
  template <int Key>
  void radix_sort(std::span<Contender> items, std::size_t needed);

  std::vector<Contender> scratch_;
  std::vector<std::size_t> cursors_;  ///< Of all the calls in progress, end to end.
};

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
///
/// From round to round the residents must change only by being seen, and as the results say.
class Ranking {
 public:
  explicit Ranking(const ManagedCollisionConfig& config)
      : scorer_(config), interval_(config.eviction_interval) {}

  void add_candidate(const Usage& usage, std::int64_t position, std::int64_t now) {
    const std::int64_t score = scorer_.score(usage.count, usage.time, now);
    if (score <= hopeless_score_) return;
    candidates_.emplace_back() = {score, usage.count, usage.id, position};
  }

  /// Uses up the candidates. The result lasts until the next call.
  const RoundResult& decide(std::span<const Usage> residents, std::int64_t free_count,
                            std::int64_t now);

 private:
  /// The few residents that the next rounds need to read: until step `until`, no other can be worse
  /// than `bound`. A winner takes its loser's position, and so its place in the list.
  struct Watch {
    std::int64_t until = -1;
    Contender bound;
    std::vector<std::int64_t> positions;
  };

  [[nodiscard]] Contender contender_at(std::int64_t position, std::int64_t time) {
    const Usage& usage = residents_[position];
    return {scorer_.score(usage.count, usage.time, time), 0, usage.id, position};
  }

  [[nodiscard]] std::int64_t challenger_count(const Contender& cutoff) const;
  void list_endangered();
  [[nodiscard]] std::int64_t draw_sample(bool of_watched);
  [[nodiscard]] bool start_watch(std::int64_t first_cutoff);
  [[nodiscard]] bool list_from_watch();
  [[nodiscard]] bool list_enough(const Contender& cutoff, bool of_watched);

  Scorer scorer_;
  std::int64_t interval_;
  std::int64_t hopeless_score_ = std::numeric_limits<std::int64_t>::min();
  Watch watch_;

  // Of the round in progress.
  std::span<const Usage> residents_;
  std::int64_t free_count_ = 0;
  std::int64_t now_ = 0;
  std::vector<Contender> candidates_;
  std::vector<Contender> sample_;  ///< Worst first.
  ContenderSorter sorter_;
  RoundResult result_;
};

}  // namespace shardsim::collision
